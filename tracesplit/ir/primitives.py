"""The few functions, besides ATen ops, that traces call."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tracesplit import compat
from tracesplit.errors import TraceError
from tracesplit.ir.layouts import Layout
from tracesplit.ir.nodes import View


def strided(
    base: Tensor,
    shape: Sequence[int],
    stride: Sequence[int],
    offset: int = 0,
    dtype: torch.dtype | None = None,
    conj: bool = False,
    neg: bool = False,
) -> Tensor:
    """Returns a view that starts `offset` bytes after the first element of `base`."""
    dtype = dtype or base.dtype
    start = (base.storage_offset() * base.element_size() + offset) // dtype.itemsize
    if dtype == base.dtype and (conj, neg) == (base.is_conj(), base.is_neg()):
        return base.as_strided(shape, stride, start)
    alias = base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), start, shape, stride)
    compat.set_conj(alias, conj)
    compat.set_neg(alias, neg)
    if base.is_inference() or alias.is_inference():
        return alias
    view = base.detach()  # Shares the version counter.
    view.data = alias
    return view


def apply_view(view: View, base: Tensor) -> Tensor:
    if view.offset == 0 and view.layout == view.value.layout:
        return base
    shape, stride, dtype, _, conj, neg = view.layout
    return strided(base, shape, stride, view.offset, dtype, conj, neg)


def copy_storage(tensor: Tensor) -> Tensor:
    """Returns a copy with the same strides, gaps and overlaps included."""
    layout = Layout.of(tensor)
    flat = strided(tensor, (layout.span // layout.dtype.itemsize,), (1,)).clone()
    return strided(flat, layout.shape, layout.stride, 0, None, layout.conj, layout.neg)


_ANY_BYTES = ctypes.c_char * 2**48
"""One array type serves all sizes, since each such type is freed only by the garbage collector."""


def memory_at(address: int, nbytes: int) -> memoryview:
    """Returns a part of the host's memory, without a copy."""
    return memoryview(_ANY_BYTES.from_address(address))[:nbytes]


def filled(
    shape: Sequence[int], stride: Sequence[int], fill: Any, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Returns a new tensor, which is uninitialised if `fill` is None."""
    tensor = torch.empty_strided(shape, stride, dtype=dtype, device=device)
    return tensor if fill is None else tensor.fill_(fill)


def _without_overlap(tensor: Tensor, stride: Sequence[int]) -> Tensor:
    for dim, step in enumerate(stride):
        if step == 0 and tensor.shape[dim] > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def relaid(tensor: Tensor, stride: Sequence[int], conj: bool = False, neg: bool = False) -> Tensor:
    """Returns a copy with these strides."""
    copy = filled(tensor.shape, stride, None, tensor.dtype, tensor.device)
    compat.set_conj(copy, conj)
    compat.set_neg(copy, neg)
    _without_overlap(copy, stride).copy_(_without_overlap(tensor, stride))
    return copy


def conformed(tensor: Tensor, layout: Layout) -> Tensor:
    """Returns the tensor in the traced layout, which takes a copy if its own is different."""
    rest = tensor.stride(), tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg()
    if (tensor.shape, *rest) == layout:  # A plain tuple is quicker to make than a `Layout`.
        return tensor
    actual = Layout(tuple(tensor.shape), *rest)
    if (actual.shape, actual.dtype) != (layout.shape, layout.dtype):
        raise TraceError(
            f"An op returned {actual} where its fake kernel promised {layout}. "
            "Correct the fake kernel, or call the op outside the compiled function."
        )
    if actual.addresses_like(layout):
        return tensor.as_strided(layout.shape, layout.stride)
    return relaid(tensor.to(layout.device), layout.stride, layout.conj, layout.neg)


def write_back(target: Tensor, source: Tensor, bump_version: bool) -> None:
    """Gives a mutated input its final contents."""
    stride = target.stride()
    _without_overlap(target, stride).copy_(_without_overlap(source, stride))
    if bump_version:
        torch.autograd.graph.increment_version(target)


def tolist(tensor: Tensor) -> Any:
    return tensor.tolist()


def hand_over(slot: int, *gradient: Tensor) -> None:
    """Marks where an input's gradient is final. The printer turns it into a `yield`."""
    raise NotImplementedError


UNPACK = -1
"""A `hand_over` with this number asks the caller to unpack saved tensors, in its own modes."""


def unpacked(saved: Any) -> Tensor:
    """Takes the tensor out of a `Packed` that has just been unpacked."""
    return saved.take()


def synchronize(*devices: torch.device) -> None:
    for device in devices:
        torch.accelerator.synchronize(device)


def record_event(event: Any) -> None:
    event.record()
