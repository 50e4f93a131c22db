"""Peak memory from the allocator's own events, independent of tracesplit's predictions.

Python's collector is paused, since older garbage that it freed would hide as much of the peak.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tracesplit.ir.loader import no_collections


def _events(step: Callable[[], Any]) -> tuple[list[int], Any]:
    """The CPU's allocations (positive) and frees during `step`, and what it returns."""
    config = torch.autograd.ProfilerConfig(
        torch.autograd.ProfilerState.CPU,
        *(False, True, False, False, False),  # Only `profile_memory` is on.
        torch._C._profiler._ExperimentalConfig(),
    )
    torch.autograd._enable_profiler_legacy(config)
    try:
        result = step()
    finally:
        threads = torch.autograd._disable_profiler_legacy()
    events = [event for thread in threads for event in thread if event.kind() == "memory_alloc"]
    return [event.cpu_memory_usage() for event in events], result


def _without_older_frees(sizes: list[int]) -> Iterator[int]:
    """An older block's free is reported only if some earlier profile saw that address, and then
    with the size of whatever was there. Events have no addresses, so frees are matched by size."""
    live = Counter[int]()
    for size in sizes:
        if size > 0 or live[-size]:
            live[abs(size)] += 1 if size > 0 else -1
            yield size


@no_collections()
def allocations(step: Callable[[], Any]) -> tuple[list[int], Any]:
    """Live bytes on the CPU after each allocation or free during `step`, and what it returns."""
    sizes, result = _events(step)
    return list(itertools.accumulate(sizes)) or [0], result


@no_collections()
def peak_of(step: Callable[[], Any], device: torch.device | str | None = None) -> int:
    """The most bytes that `step` has live at once, above what was live before it."""
    device = torch.device(device or torch.get_default_device())
    if device.type == "cpu":
        return max(itertools.accumulate(_without_older_frees(_events(step)[0])), default=0)
    torch.accelerator.synchronize(device)
    torch.accelerator.reset_peak_memory_stats(device)
    before = torch.accelerator.memory_allocated(device)
    step()
    return torch.accelerator.max_memory_allocated(device) - before


def storage_bytes(things: Any) -> int:
    """The bytes of the distinct storages in nested containers, with subclasses' inner tensors."""
    pending, storages = list(things), set()
    for thing in pending:
        if isinstance(thing, dict):
            pending += thing.values()
        elif hasattr(thing, "__tensor_flatten__"):
            pending += [getattr(thing, name) for name in thing.__tensor_flatten__()[0]]
        elif isinstance(thing, torch.Tensor):
            storages.add(thing.untyped_storage())
    return sum(storage.nbytes() for storage in storages)
