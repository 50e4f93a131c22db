"""A step's devices, with their clocks and allocators."""

import contextlib
import functools
import itertools
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator

import torch

from tracesplit import compat
from tracesplit.ir import Op, Value
from tracesplit.ir.loader import no_collections

CPU = torch.device("cpu")

_BLOCK = 512
"""Accelerators' allocators round sizes up to this."""

_warm: set[torch.Stream] = set()
"""The streams for which BLAS has its persistent workspace."""


@functools.cache
def is_accelerator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def devices_of(ops: Iterable[Op]) -> tuple[torch.device, ...]:
    """Returns the devices whose memory counts. The CPU counts only if the ops use no other."""
    layouts = {id(v.layout): v.layout for op in ops for v in (*op.defines, *op.reads)}
    used = dict.fromkeys(layout.device for layout in layouts.values())
    return tuple(device for device in used if device.type != "cpu") or (CPU,)


def rounded(nbytes: int, device: torch.device) -> int:
    return -(-nbytes // _BLOCK) * _BLOCK if is_accelerator(device) else nbytes


def size_on(value: Value, devices: Collection[torch.device]) -> int:
    """Returns the bytes that the value takes from these devices' allocators."""
    device = value.layout.device
    return rounded(value.nbytes, device) if device in devices else 0


def now(devices: Iterable[torch.device]) -> float:
    """Waits for the devices to finish their work, and returns the time."""
    for device in filter(is_accelerator, devices):
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def free_bytes(device: torch.device) -> int:
    """Returns the most bytes that a measurement may allocate."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    if is_accelerator(device):
        free, total = torch.accelerator.get_memory_info(device)
        module, stats = torch.get_device_module(device), torch.accelerator.memory_stats(device)
        share = getattr(module, "get_per_process_memory_fraction", lambda device: 1)(device)
        reserved, used = (stats.get(f"{k}_bytes.all.current", 0) for k in ("reserved", "allocated"))
        return max(min(free + reserved, int(share * total)) - used, 0)
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    except (AttributeError, ValueError):
        return 2**33


def has_statistics(device: torch.device) -> bool:
    """Whether the allocator can show a kernel's workspace. MPS reports only its current total."""
    return device.type != "mps"


@contextlib.contextmanager
def most_allocated(devices: Collection[torch.device]) -> Iterator[dict[torch.device, int]]:
    """Yields a dict that gets, on exit, the peak bytes of the `with` block on each device.

    Reading an accelerator's own peak would mean resetting it, so there the figure is the sum of all
    that the block allocated. For a single op that is nearly the same, and never less.
    """
    peaks: dict[torch.device, int] = {}
    if CPU in devices:
        # Older garbage that was collected meanwhile would hide as much of the peak.
        with no_collections(), compat.allocations() as sizes:
            yield peaks
        peaks[CPU] = max(itertools.accumulate(sizes), default=0)
    else:
        readers = {device: _growth_from_now(device) for device in filter(has_statistics, devices)}
        yield peaks
        peaks.update((device, read()) for device, read in readers.items())


def _ever_allocated(device: torch.device) -> int:
    return torch.accelerator.memory_stats(device).get("allocated_bytes.all.allocated", 0)


def _growth_from_now(device: torch.device) -> Callable[[], int]:
    if before := _ever_allocated(device):
        return lambda: _ever_allocated(device) - before
    return _peak_from_now(device)  # The cudaMallocAsync backend keeps no total.


def _peak_from_now(device: torch.device) -> Callable[[], int]:
    before = torch.accelerator.memory_allocated(device)
    torch.accelerator.reset_peak_memory_stats(device)
    return lambda: torch.accelerator.max_memory_allocated(device) - before


@contextlib.contextmanager
def step_peak(devices: Collection[torch.device]) -> Iterator[list[int]]:
    """Yields a list that gets, on exit, the peak bytes of the `with` block on the fullest device.

    An accelerator's backward runs on another thread, so only its allocator sees the whole step.
    This function therefore resets that allocator's peak statistic.
    """
    peak: list[int] = []
    if CPU in devices:
        with most_allocated(devices) as peaks:
            yield peak
    else:
        with no_collections():
            readers = {d: _peak_from_now(d) for d in filter(has_statistics, devices)}
            yield peak
        peaks = {device: read() for device, read in readers.items()}
    peak.append(max(peaks.values(), default=0))


def warm_up_matmuls(device: torch.device) -> int:
    """Makes the device's BLAS allocate its persistent workspace. Returns the bytes that it took.

    cuBLAS allocates a workspace for each thread and stream at their first matmul, and keeps it.
    Backward has a thread of its own, which no measurement of a single op would reach.
    """
    if not is_accelerator(device) or not has_statistics(device):
        return 0
    if (stream := torch.accelerator.current_stream(device)) in _warm:
        return 0
    _warm.add(stream)
    before = torch.accelerator.memory_allocated(device)
    with (
        compat.no_transforms(),
        compat.no_torch_function(),
        compat.no_dispatch_modes(),
        compat.no_saved_tensor_hooks(),
        torch.inference_mode(False),  # Turns autograd and its threads on, even inside an op.
    ):
        _matmuls_in_both_passes(device)
        # The device's thread lets go of a backward's tensors before it starts the next one.
        with torch.enable_grad():
            empty = torch.empty(0, device=device, requires_grad=True)
            torch.autograd.grad(empty.neg(), empty, empty.detach())
    return max(torch.accelerator.memory_allocated(device) - before, 0)


def _matmuls_in_both_passes(device: torch.device) -> None:
    """Runs matmuls with and without a bias in both passes. With a bias they go to cuBLASLt."""

    def both_kinds(square: torch.Tensor) -> torch.Tensor:
        return torch.addmm(square[0], square, square) @ square

    square = torch.ones(16, 16, device=device, requires_grad=True)
    product = both_kinds(square)
    product.register_hook(both_kinds)
    torch.autograd.grad(product, square, torch.ones_like(product))
