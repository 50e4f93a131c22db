"""Makes efficient attention pad a mask of symbolic size only where eager would pad it.

That kernel needs a mask whose strides are multiples of 8, and `scaled_dot_product_attention` pads
any other. It takes every symbolic stride for unaligned, so a trace would have a copy of the mask
that eager does not make. Here alignment is a condition of the guard, so ragged batches get one
trace for aligned lengths and one for the rest.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tracesplit import compat
from tracesplit.tracer.hollow import active
from tracesplit.tracer.recording import like_cuda

_ALIGNMENT = 8


class _NeedlessPadding(Exception):
    """Carries the mask out of torch's C++, as it is just before it would be padded."""


class _StoppingAtPadding(compat.DispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.constant_pad_nd.default:
            with compat.no_torch_function():
                *outer, inner = args[0].stride()
            if all(step % _ALIGNMENT == 0 for step in outer) and inner == 1:
                raise _NeedlessPadding(args[0])
        return op(*args, **(kwargs or {}))


def follow_alignment() -> None:
    compat.wrap_under_modes("attention_masks", _attention)


def _attention(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Torch omits trailing arguments that have their default, so a fourth one may be absent."""
    recorder = active.recorder
    if recorder is not None and recorder.for_cuda:
        with compat.no_torch_function():
            return like_cuda.attention(*args, **kwargs)
    if recorder is None or not recorder.symbols.is_open or len(args) < 4 or args[3] is None:
        return original(*args, **kwargs)
    try:
        with compat.dispatch_mode(_StoppingAtPadding()):
            return original(*args, **kwargs)
    except _NeedlessPadding as stop:
        (mask,) = stop.args
    query, key, value, _, *options = args
    with compat.no_torch_function():
        mask = mask.expand(*query.shape[:3], key.shape[2])
        wants_sums = torch.is_grad_enabled() and any(t.requires_grad for t in (query, key, value))
        return compat.efficient_attention(
            query, key, value, mask, wants_sums, *options, scale=kwargs.get("scale")
        )[0]
