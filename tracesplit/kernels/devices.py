"""Which devices a step uses, and their clocks and allocators. Measuring resets no statistic."""

import contextlib
import ctypes
import functools
import itertools
import os
import platform
import time
from collections.abc import Collection, Iterable, Iterator

import torch

from tracesplit import _torch
from tracesplit.ir import Op, Value
from tracesplit.ir.loader import no_collections

CPU = torch.device("cpu")

_BLOCK = 512
"""Accelerators' allocators round sizes up to this."""

_warm: set[torch.Stream] = set()


@functools.cache
def is_accelerator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def devices_of(ops: Iterable[Op]) -> tuple[torch.device, ...]:
    """The devices whose memory counts: those that the ops use, and the CPU only if it is alone."""
    layouts = {id(v.layout): v.layout for op in ops for v in (*op.defines, *op.reads)}
    used = dict.fromkeys(layout.device for layout in layouts.values())
    return tuple(device for device in used if device.type != "cpu") or (CPU,)


def rounded(nbytes: int, device: torch.device) -> int:
    return -(-nbytes // _BLOCK) * _BLOCK if is_accelerator(device) else nbytes


def size_on(value: Value, devices: Collection[torch.device]) -> int:
    """The bytes that the value takes from these devices' allocators."""
    device = value.layout.device
    return rounded(value.nbytes, device) if device in devices else 0


def now(devices: Iterable[torch.device]) -> float:
    for device in filter(is_accelerator, devices):
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def free_bytes(device: torch.device) -> int:
    """The most that a measurement may allocate."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    if is_accelerator(device):
        accelerator = torch.accelerator
        cached = accelerator.memory_reserved(device) - accelerator.memory_allocated(device)
        return accelerator.get_memory_info(device)[0] + cached
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    except (AttributeError, ValueError):
        return 2**33


def release_host_memory() -> None:
    """Gives the system back what glibc has kept of the blocks that measuring freed.

    Other C libraries have no such call, and a user who has set when to trim is left alone.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        ctypes.CDLL(None).malloc_trim(0)


def has_statistics(device: torch.device) -> bool:
    """MPS tells only how much is allocated now, which says nothing of a kernel's workspace."""
    return device.type != "mps"


@contextlib.contextmanager
def most_allocated(devices: Collection[torch.device]) -> Iterator[dict[torch.device, int]]:
    """Fills the dict, on exit, with the most bytes that this thread's block had live at once.

    An accelerator's own peak would have to be reset, so there it is the sum of all that the block
    allocated. For one op that is nearly the same, and never less.
    """
    peaks: dict[torch.device, int] = {}
    if CPU in devices:
        # Older garbage that was collected meanwhile would hide as much of the peak.
        with no_collections(), _torch.allocations() as sizes:
            yield peaks
        peaks[CPU] = max(itertools.accumulate(sizes), default=0)
    else:
        before = {device: _ever_allocated(device) for device in filter(has_statistics, devices)}
        yield peaks
        peaks.update((device, _ever_allocated(device) - old) for device, old in before.items())


def _ever_allocated(device: torch.device) -> int:
    return torch.accelerator.memory_stats(device).get("allocated_bytes.all.allocated", 0)


@contextlib.contextmanager
def step_peak(devices: Collection[torch.device]) -> Iterator[list[int]]:
    """Puts into the list, on exit, the block's peak on the fullest device.

    An accelerator's backward runs on another thread, so only its allocator sees the whole step.
    That allocator's peak statistic is reset.
    """
    peak: list[int] = []
    accelerator = torch.accelerator
    if CPU in devices:
        with most_allocated(devices) as peaks:
            yield peak
    else:
        with no_collections():
            before = {d: accelerator.memory_allocated(d) for d in filter(has_statistics, devices)}
            for device in before:
                accelerator.reset_peak_memory_stats(device)
            yield peak
        peaks = {d: accelerator.max_memory_allocated(d) - old for d, old in before.items()}
    peak.append(max(peaks.values(), default=0))


def warm_up_matmuls(device: torch.device) -> int:
    """Makes the device's BLAS take its lasting workspace now. Returns the bytes that it took.

    cuBLAS takes one for each thread and stream at their first matmul, and keeps it. Backward has a
    thread of its own, which no measurement of a single op would reach.
    """
    if not is_accelerator(device) or not has_statistics(device):
        return 0
    if (stream := torch.accelerator.current_stream(device)) in _warm:
        return 0
    _warm.add(stream)
    before = torch.accelerator.memory_allocated(device)
    with (
        _torch.no_transforms(),
        _torch.no_torch_function(),
        _torch.no_dispatch_modes(),
        _torch.no_saved_tensor_hooks(),
        torch.inference_mode(False),  # Turns autograd and its threads on, even inside an op.
    ):
        _matmuls_in_both_passes(device)
    return max(torch.accelerator.memory_allocated(device) - before, 0)


def _matmuls_in_both_passes(device: torch.device) -> None:
    """A matmul with a bias goes to cuBLASLt, and backward may rerun one."""

    def both_kinds(square: torch.Tensor) -> torch.Tensor:
        return torch.addmm(square[0], square, square) @ square

    square = torch.ones(16, 16, device=device, requires_grad=True)
    product = both_kinds(square)
    product.register_hook(both_kinds)
    torch.autograd.grad(product, square, torch.ones_like(product))
