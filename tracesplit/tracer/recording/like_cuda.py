"""What CUDA would do for attention, dropout and autocast, in a trace that is made without it.

torch decides these in C++, by the device. The rules for attention are those of its `sdp_utils.cpp`
from compute capability 8.0 on, without cuDNN's kernel, which saves what flash attention saves.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tracesplit import compat
from tracesplit.ir.trees import map_arguments
from tracesplit.tracer.hollow import active

_WIDEST_FLASH = 256
_IN_FLOAT32 = {
    *("softmax", "log_softmax", "layer_norm", "group_norm", "norm", "softplus"),
    *("sum", "cumsum", "logsumexp", "exp", "expm1", "log", "log1p", "log2", "log10"),
    *("pow", "__pow__", "rsqrt", "reciprocal"),
}
"""The common functions that autocast runs in float32 on CUDA, but not on the CPU."""


def adapted(function: Any, args: Any, kwargs: dict[str, Any], device: torch.device) -> Any:
    """Returns a call with the trace's `device` in place of CUDA, and with autocast's casts."""
    if function is Tensor.cuda:
        return Tensor.to, (args[0], device), {}
    if function is Tensor.to:
        args = tuple(device if _is_cuda(each) else each for each in args)
    if _is_cuda(kwargs.get("device")):
        kwargs = {**kwargs, "device": device}
    if getattr(function, "__name__", "") in _IN_FLOAT32 and torch.is_autocast_enabled(device.type):
        args, kwargs = map_arguments(_widened, args, kwargs, Tensor)
    return function, args, kwargs


def _is_cuda(thing: Any) -> bool:
    return isinstance(thing, str | torch.device) and str(thing).startswith("cuda")


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def autocast(original: Callable[..., None]) -> Callable[..., None]:
    """Makes an autocast for CUDA apply to the trace's device. Without CUDA, torch turns it off."""

    def init(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda" and active.recorder and (device := active.recorder.for_cuda):
            device_type, dtype = device.type, dtype or torch.float16
        original(self, device_type, dtype, *args, **kwargs)

    return init


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if torch.is_autocast_enabled(kind := query.device.type):
        query, key, value = (t.to(torch.get_autocast_dtype(kind)) for t in (query, key, value))
    if mask is not None and mask.dtype == torch.bool:
        mask = query.new_zeros(()).where(mask, -torch.inf)
    is_half, width = query.dtype.itemsize == 2, query.shape[-1]
    is_dense = all(each.dim() == 4 and each.stride(3) == 1 for each in (query, key, value))
    if is_dense and query.shape[0] == key.shape[0]:
        is_square = not is_causal or query.shape[2] == key.shape[2]
        if is_half and mask is None and is_square and width == value.shape[3] <= _WIDEST_FLASH:
            return compat.flash_attention(query, key, value, p, is_causal, scale=scale)[0]
        unit = 16 // query.dtype.itemsize
        is_aligned = width % unit == 0 and value.shape[3] % unit == 0
        if query.dtype != torch.float64 and is_aligned and query.shape[1] == key.shape[1]:
            bias = (
                mask
                if mask is None
                else mask.to(query.dtype).expand(*query.shape[:3], key.shape[2])
            )
            arguments = query, key, value, bias, torch.is_grad_enabled(), p, is_causal
            return compat.efficient_attention(*arguments, scale=scale)[0]
    options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
    return compat.math_attention(query, key, value, mask, p, is_causal, **options)[0]


def dropout(original: Callable[..., Tensor], tensor: Tensor, p: float, train: bool) -> Tensor:
    """CUDA's dropout is one kernel, and saves a mask of booleans."""
    recorder = active.recorder
    if recorder is None or not recorder.for_cuda or not (train and 0 < p < 1):
        return original(tensor, p, train)
    with compat.no_torch_function():
        return torch.native_dropout(tensor, p, train)[0]
