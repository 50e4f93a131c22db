"""Peak memory from the allocator's own events, independent of tracesplit's predictions."""

import itertools
from collections.abc import Callable
from typing import Any

import torch


def allocations(step: Callable[[], Any]) -> tuple[list[int], Any]:
    """Live bytes on the CPU after each allocation or free during `step`, and what it returns."""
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
    return list(itertools.accumulate(e.cpu_memory_usage() for e in events)) or [0], result


def peak_of(step: Callable[[], Any], device: torch.device | str | None = None) -> int:
    """The most bytes that `step` has live at once, above what was live before it."""
    device = torch.device(device or torch.get_default_device())
    if device.type == "cpu":
        return max(0, *allocations(step)[0])
    torch.accelerator.synchronize(device)
    torch.accelerator.reset_peak_memory_stats(device)
    before = torch.accelerator.memory_allocated(device)
    step()
    return torch.accelerator.max_memory_allocated(device) - before
