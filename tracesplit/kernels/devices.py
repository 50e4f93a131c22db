"""A device's clock and allocator. Nothing here resets the caller's statistics."""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator

import torch

from tracesplit import _torch
from tracesplit.ir import Joint, Value

_BLOCK = 512
"""Accelerators' allocators round sizes up to this."""


def device_of(joint: Joint) -> torch.device:
    """The step's device: the accelerator if it uses one."""
    devices = (value.layout.device for op in joint.ops for value in op.defines)
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def size_on(value: Value, device: torch.device) -> int:
    if value.layout.device != device:
        return 0
    return value.nbytes if device.type in ("cpu", "meta") else -(-value.nbytes // _BLOCK) * _BLOCK


def now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def free_bytes(device: torch.device) -> int:
    """The most that a measurement may allocate."""
    if device.type not in ("cpu", "meta"):
        accelerator = torch.accelerator
        cached = accelerator.memory_reserved(device) - accelerator.memory_allocated(device)
        return accelerator.get_memory_info(device)[0] + cached
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    except (AttributeError, ValueError):
        return 2**33


@contextlib.contextmanager
def most_allocated(device: torch.device) -> Iterator[list[int]]:
    """Puts into the list, on exit, the most bytes that the block had allocated at once.

    An accelerator's own peak would have to be reset, so there it is the sum of all that the block
    allocated. For one op that is nearly the same, and never less.
    """
    peak: list[int] = []
    if device.type == "cpu":
        with _torch.allocations(device) as sizes:
            yield peak
        peak.append(max(itertools.accumulate(sizes), default=0))
    else:
        before = _ever_allocated(device)
        yield peak
        peak.append(_ever_allocated(device) - before)


def _ever_allocated(device: torch.device) -> int:
    return torch.accelerator.memory_stats(device).get("allocated_bytes.all.allocated", 0)
