"""How much memory a step may take from a device, given what other programs and limits leave."""

import contextlib
import math
import pathlib

import psutil
import torch

from tracesplit.kernels.devices import CPU, free_bytes, has_statistics, is_accelerator

SPLITTING, _EXPANDABLE = 0.3, 0.15
"""The reserve under CUDA's default allocator, and under one with expandable segments."""
_AFTER_RETRY, _MOST_EXTRA, _STEPS_TO_FORGET = 0.05, 0.2, 100

_CGROUPS = pathlib.Path("/sys/fs/cgroup")
_MEMBERSHIP = pathlib.Path("/proc/self/cgroup")
_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
"""Each cgroup controller's files with the limit and the use, and its statistic that counts
reclaimable cache. In cgroups version 2 the controller's name is empty."""


class Reserve:
    """The share of a device's free memory that "auto" leaves for fragmentation.

    The base shares come from ragged steps on a simulated CUDA allocator, as docs/devices.md
    says. The share grows while the allocator has to empty its cache and try again.
    """

    def __init__(self) -> None:
        self.extra = 0.0
        self.retries: int | None = None

    def share(self, device: torch.device, is_new_step: bool) -> float:
        if not is_accelerator(device) or not has_statistics(device):
            return 0.5 if device == CPU else _EXPANDABLE  # malloc also keeps freed memory.
        stats = torch.accelerator.memory_stats(device)
        before, self.retries = self.retries, stats.get("num_alloc_retries", 0)
        if before is not None and self.retries != before:
            self.extra = min(self.extra + _AFTER_RETRY, _MOST_EXTRA)
        elif is_new_step:
            self.extra = max(self.extra - _AFTER_RETRY / _STEPS_TO_FORGET, 0)
        splits_segments = stats.get("inactive_split_bytes.all.peak", 0) > 0
        return (SPLITTING if splits_segments else _EXPANDABLE) + self.extra


def available_bytes(device: torch.device) -> int:
    if device != CPU:
        return free_bytes(device)
    return max(int(min(psutil.virtual_memory().available, _in_cgroups(), _address_space())), 0)


def _in_cgroups() -> float:
    """Returns the fewest bytes that the process's cgroup, or any of its ancestors, has left."""
    least = math.inf
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, group = line.split(":", 2)
        path = pathlib.PurePath(group.lstrip("/"))
        for each in (path, *path.parents) if controller in _FILES else ():
            with contextlib.suppress(OSError, ValueError):  # A file is absent, or says "max".
                least = min(least, _left(_CGROUPS / controller / each, *_FILES[controller]))
    return least


def _left(folder: pathlib.Path, limit: str, use: str, cache: str) -> int:
    left = int((folder / limit).read_text()) - int((folder / use).read_text())
    statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
    return left + int(statistics.get(cache, 0))


def _address_space() -> float:
    if not psutil.LINUX:
        return math.inf
    process = psutil.Process()
    limit = process.rlimit(psutil.RLIMIT_AS)[0]
    return math.inf if limit == psutil.RLIM_INFINITY else limit - process.memory_info().vms
