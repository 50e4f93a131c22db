"""The kernels that CUDA would pick for attention and dropout, for a trace that is made without it.

torch chooses these in C++, by the device. The rules here are those of its `sdp_utils.cpp` for
compute capability 8.0 and later, without cuDNN's attention, which saves what flash attention saves.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tracesplit import compat
from tracesplit.tracer.hollow import active

_WIDEST_FLASH = 256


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
    if recorder is None or not recorder.is_like_cuda or not (train and 0 < p < 1):
        return original(tensor, p, train)
    with compat.no_torch_function():
        return torch.native_dropout(tensor, p, train)[0]
