"""The fake tensors that traced code computes with: sizes, strides and a storage, but no data.

They are not torch's `FakeTensor`, because libraries look for that type and take other branches.
"""

import threading
from typing import Any, Protocol

import torch

from tracesplit import _torch
from tracesplit.errors import TraceError
from tracesplit.ir import Layout
from tracesplit.tracer.symbols.integers import for_torch, from_torch
from tracesplit.tracer.symbols.table import Symbols

ANY_SIZE = 2**60
"""Of a storage whose size is a formula. View kernels need a number."""


class Dispatcher(Protocol):
    symbols: Symbols

    def dispatch(self, op: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any: ...


class _Active(threading.local):
    recorder: Dispatcher | None = None
    """That of the trace which this thread is in."""


active = _Active()


class Hollow(torch.Tensor):
    __torch_function__ = _torch.disabled_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if active.recorder is None:
            raise TraceError(
                "A tensor from a tracesplit trace was used outside it, where it has no data. "
                "Return tensors from the compiled function, and do not hand them to other threads."
            )
        return active.recorder.dispatch(op, types, args, kwargs or {})

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else format(repr(self), spec)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"tensor(<traced {layout_of(self)}>)"


def layout_of(tensor: torch.Tensor) -> Layout:
    if not _torch.has_symbols(tensor):
        return Layout.of(tensor)
    shape, stride = (tuple(map(from_torch, each)) for each in (tensor.shape, tensor.stride()))
    return Layout(shape, stride, tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg())


def hollow(layout: Layout, nbytes: int | None, offset: int = 0) -> torch.Tensor:
    """A tensor on a new storage. `offset` is in elements."""
    shape, stride = layout[:2]
    if active.recorder is not None and (symbols := active.recorder.symbols).is_open:
        shape, stride = ([for_torch(n, symbols) for n in each] for each in (shape, stride))  # type: ignore[assignment]
        offset = for_torch(offset, symbols)
    tensor = _torch.make_wrapper(
        Hollow,
        shape,
        strides=stride,
        storage_offset=offset,
        dtype=layout.dtype,
        device=layout.device,
        storage_size=nbytes if type(nbytes) is int else ANY_SIZE,
    )
    if layout.conj or layout.neg:
        _torch.set_conj(tensor, layout.conj)
        _torch.set_neg(tensor, layout.neg)
    return tensor


def alias(base: torch.Tensor, layout: Layout, offset: int) -> torch.Tensor:
    """A view, made without the view kernels, which take no symbols."""
    tensor = hollow(layout, None, offset)
    _torch.share_storage(tensor, base)
    return tensor


def settled(tensor: torch.Tensor) -> torch.Tensor:
    """For while the symbols are plain numbers: the tensor with those in their place."""
    if not _torch.has_symbols(tensor):
        return tensor
    return alias(tensor, layout_of(tensor), offset_of(tensor))


def offset_of(tensor: torch.Tensor) -> int:
    return from_torch(tensor.storage_offset())


def as_hollow(view: torch.Tensor) -> torch.Tensor:
    """Gives its type back to what a view kernel made of a hollow tensor."""
    return _torch.make_subclass(Hollow, view)
