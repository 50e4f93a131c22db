"""How much memory a step may take from a device now."""

import contextlib
import math
import pathlib

import psutil
import torch

from tracesplit.kernels.devices import CPU, free_bytes

_CGROUPS = pathlib.Path("/sys/fs/cgroup")
_MEMBERSHIP = pathlib.Path("/proc/self/cgroup")
_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
"""By controller, which has no name in version 2: the limit, the use, and the cache within that."""


def reserve_share(device: torch.device) -> float:
    """For fragmentation. On the CPU malloc also keeps much of what is freed."""
    return 0.5 if device == CPU else 0.1


def available_bytes(device: torch.device) -> int:
    if device != CPU:
        return free_bytes(device)
    return max(int(min(psutil.virtual_memory().available, _in_cgroups(), _address_space())), 0)


def _in_cgroups() -> float:
    """A limit may be set on any ancestor of the process's group."""
    least = math.inf
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, group = line.split(":", 2)
        path = pathlib.PurePath(group.lstrip("/"))
        for each in (path, *path.parents) if controller in _FILES else ():
            with contextlib.suppress(OSError, ValueError):  # It is absent, or it says "max".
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
