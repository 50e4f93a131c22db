"""`F.interpolate` on symbols. Torch works out its result's size in C++ that takes only numbers."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tracesplit import _torch
from tracesplit.tracer.hollow import active
from tracesplit.tracer.patches import Patch


def _scaled(size: int, factor: float) -> int:
    if factor == int(factor):
        return size * int(factor)
    return size // int(1 / factor) if factor in (0.5, 0.25, 0.125) else int(size * factor)


def _with_symbols(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    def upsample(*args: Any, **kwargs: Any) -> Any:
        is_open = active.recorder is not None and active.recorder.symbols.is_open
        if not is_open or kwargs or len(args) != 4 - ("nearest" in name):
            return original(*args, **kwargs)
        x, size, *align_corners, factors = args
        if size is None:
            size = list(map(_scaled, x.shape[2:], factors))
        return getattr(torch.ops.aten, name).default(x, size, *align_corners, *(factors or ()))

    return upsample


PATCHES: tuple[Patch, ...] = tuple(
    (owner, name, functools.partial(_with_symbols, name)) for owner, name in _torch.UPSAMPLERS
)
