"""The few functions, besides ATen ops, that traces call."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tracesplit import _torch
from tracesplit.errors import TraceError
from tracesplit.ir.nodes import Layout, View


def strided(
    base: Tensor,
    shape: Sequence[int],
    stride: Sequence[int],
    offset: int = 0,
    dtype: torch.dtype | None = None,
    conj: bool = False,
    neg: bool = False,
) -> Tensor:
    """A view that starts `offset` bytes after the first element of `base`."""
    dtype = dtype or base.dtype
    start = (base.storage_offset() * base.element_size() + offset) // dtype.itemsize
    if dtype == base.dtype and (conj, neg) == (base.is_conj(), base.is_neg()):
        return base.as_strided(shape, stride, start)
    alias = base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), start, shape, stride)
    _torch.set_conj(alias, conj)
    _torch.set_neg(alias, neg)
    view = base.detach()  # Shares the version counter.
    view.data = alias
    return view


def apply_view(view: View, base: Tensor) -> Tensor:
    if view.offset == 0 and view.layout == view.value.layout:
        return base
    shape, stride, dtype, _, conj, neg = view.layout
    return strided(base, shape, stride, view.offset, dtype, conj, neg)


def copy_storage(tensor: Tensor) -> Tensor:
    """A copy with the same strides, gaps and overlaps included."""
    layout = Layout.of(tensor)
    flat = strided(tensor, (layout.span // layout.dtype.itemsize,), (1,)).clone()
    return strided(flat, layout.shape, layout.stride, 0, None, layout.conj, layout.neg)


def filled(
    shape: Sequence[int], stride: Sequence[int], fill: Any, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """A new tensor, left uninitialised if `fill` is None."""
    tensor = torch.empty_strided(shape, stride, dtype=dtype, device=device)
    return tensor if fill is None else tensor.fill_(fill)


def _without_overlap(tensor: Tensor, stride: Sequence[int]) -> Tensor:
    for dim, step in enumerate(stride):
        if step == 0 and tensor.shape[dim] > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def relaid(tensor: Tensor, stride: Sequence[int], conj: bool = False, neg: bool = False) -> Tensor:
    """A copy with these strides."""
    copy = filled(tensor.shape, stride, None, tensor.dtype, tensor.device)
    _torch.set_conj(copy, conj)
    _torch.set_neg(copy, neg)
    _without_overlap(copy, stride).copy_(_without_overlap(tensor, stride))
    return copy


def conformed(tensor: Tensor, layout: Layout) -> Tensor:
    """The tensor in the traced layout: itself if it has that layout, and else a copy."""
    actual = Layout.of(tensor)
    if actual == layout:
        return tensor
    if (actual.shape, actual.dtype) != (layout.shape, layout.dtype):
        raise TraceError(
            f"An op returned {actual} where its fake kernel promised {layout}. "
            "Correct the fake kernel, or call the op outside the compiled function."
        )
    if actual.addresses_like(layout):
        return tensor.as_strided(layout.shape, layout.stride)
    return relaid(tensor.to(layout.device), layout.stride, layout.conj, layout.neg)


def conforming(layouts: Any, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls an op whose result layouts were not confirmed, and holds it to the traced ones."""

    def conform(result: Any, layout: Any) -> Any:
        if isinstance(layout, Layout):
            return conformed(result, layout)
        if layout is None:
            return result
        return [conform(*pair) for pair in zip(result, layout, strict=True)]

    return conform(op(*args, **kwargs), layouts)


def write_back(target: Tensor, source: Tensor, bump_version: bool) -> None:
    """Gives a mutated input its final contents."""
    stride = target.stride()
    _without_overlap(target, stride).copy_(_without_overlap(source, stride))
    if bump_version:
        torch.autograd.graph.increment_version(target)


def with_grad_mode(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch.enable_grad():
        return op(*args, **kwargs)


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


def with_default_dtype(
    dtype: torch.dtype, op: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with default_dtype(dtype):
        return op(*args, **kwargs)


def awaited(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs a collective to its end, so that its operands can be freed or overwritten."""
    result = op(*args, **kwargs)
    for tensor in result if isinstance(result, list) else [result]:
        _torch.wait_for_collective(tensor)
    return result


class Diverged(Exception):
    """A tensor's value leads the program down another branch than the traced one."""

    def __init__(self, index: int, found: str) -> None:
        self.index = index
        self.found = found


def expect(index: int, expected: str, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Guards on a value that Python read. Reprs are compared, which tells -0.0 from 0.0."""
    found = repr(op(*args, **kwargs))
    if found != expected:
        raise Diverged(index, found)


def failure(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """The message of the error that a linear algebra check raises, which Python may catch."""
    try:
        op(*args, **kwargs)
    except torch.linalg.LinAlgError as error:
        return str(error)
    return ""


def tolist(tensor: Tensor) -> Any:
    return tensor.tolist()


def hand_over(slot: int, *gradient: Tensor) -> None:
    """Marks where an input's gradient is final. The printer turns it into a `yield`."""
    raise NotImplementedError
