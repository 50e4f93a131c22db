"""Accelerators, the CPU's allocations, and the global flags by which an op picks its kernel."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tracesplit.compat.binding import needed, optional

_ATTENTION_GETTERS = [
    *(
        needed(f"torch._C._get_{name}_sdp_enabled")
        for name in ("flash", "mem_efficient", "math", "cudnn", "overrideable")
    ),
    needed("torch._C._get_math_sdp_allow_fp16_bf16_reduction"),
]
_only_warns = needed("torch._C._get_deterministic_algorithms_warn_only")
_get_precision = needed("torch._C._get_fp32_precision_getter")
_put_precision = needed("torch._C._set_fp32_precision_setter")

attention_priorities = needed("torch._C._get_sdp_priority_order")
is_profiling = needed("torch._C._autograd._profiler_enabled")
stop_profiler = needed("torch._C._autograd._disable_profiler_legacy")
mps_generator = needed("torch.mps._get_default_mps_generator")
_start_profiler = needed("torch._C._autograd._enable_profiler_legacy")
_ExperimentalConfig = needed("torch._C._profiler._ExperimentalConfig")


def _accessors(name: str) -> tuple[Any, Any]:
    return needed(f"torch._C._get_{name}"), needed(f"torch._C._set_{name}")


def _set_precision(library: str, op: str, precision: str) -> None:
    """The getter also returns inherited values, so a value that can be inherited is left unset."""
    _put_precision(library, op, "none")
    if _get_precision(library, op) != precision:
        _put_precision(library, op, precision)


_get_determinism, _set_determinism = _accessors("deterministic_algorithms")

SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], None]]] = {
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "mkldnn": _accessors("mkldnn_enabled"),
    "mkldnn.deterministic": _accessors("mkldnn_deterministic"),
    "nnpack": _accessors("nnpack_enabled"),
    "cudnn": _accessors("cudnn_enabled"),
    "cudnn.benchmark": _accessors("cudnn_benchmark"),
    "cudnn.deterministic": _accessors("cudnn_deterministic"),
    "deterministic": (
        lambda: (_get_determinism(), _only_warns()),
        lambda flags: _set_determinism(flags[0], warn_only=flags[1]),
    ),
    **{
        f"{library}.{op}.precision": (
            functools.partial(_get_precision, library, op),
            functools.partial(_set_precision, library, op),
        )
        for library in ("cuda", "mkldnn")
        for op in ("matmul", "conv", "rnn")
    },
}
"""The getter and the setter of each flag. Only the first two flags matter to a pointwise op."""

_GETTERS = [get for get, _ in SETTINGS.values()]
_is_mkldnn_enabled = SETTINGS["mkldnn"][0]


def settings() -> tuple[Any, ...]:
    return tuple(map(operator.call, _GETTERS))


def kernel_settings() -> dict[str, Any]:
    return dict(zip(SETTINGS, settings(), strict=True))


def numeric_flags(is_pointwise: bool) -> tuple[Any, ...]:
    """Returns the default dtype, followed by the flags that can change an op's result."""
    if is_pointwise:
        return torch.get_default_dtype(), torch.get_num_threads(), _is_mkldnn_enabled()
    return torch.get_default_dtype(), *settings()


def attention_flags() -> tuple[Any, ...]:
    """Returns the flags that allow each kernel of `scaled_dot_product_attention`."""
    return tuple(map(operator.call, _ATTENTION_GETTERS))


def accelerators_in_use() -> list[torch.device]:
    """Returns no device until the program has used one, since any query would start it up."""
    kind = torch.accelerator.current_accelerator()
    if kind is None or not getattr(torch.get_device_module(kind), "is_initialized", bool)():
        return []
    return [torch.device(kind.type, index) for index in range(torch.accelerator.device_count())]


@contextlib.contextmanager
def allocations() -> Iterator[list[int]]:
    """Fills the list, on exit, with this thread's CPU allocations (positive) and frees, in order.

    This uses the legacy profiler, because Kineto prints to stderr and erases the user's profile.
    """
    only_memory = False, True, False, False, False  # Shapes, memory, stacks, flops and modules
    state = torch.autograd.ProfilerState.CPU
    sizes: list[int] = []
    _start_profiler(torch.autograd.ProfilerConfig(state, *only_memory, _ExperimentalConfig()))
    try:
        yield sizes
    finally:
        events = [event for thread in stop_profiler() for event in thread]
        sizes += [event.cpu_memory_usage() for event in events if event.kind() == "memory_alloc"]


_empty_host_cache = optional("torch.accelerator.empty_host_cache", "torch._C._host_emptyCache")


def empty_host_cache(device: torch.device) -> None:
    """Frees the pinned memory that torch has cached. Other devices have none, and would crash."""
    if device.type in ("cuda", "xpu") and _empty_host_cache:
        _empty_host_cache()
