"""How a tensor reads a storage: its shape, strides, dtype and device."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    conj: bool = False
    neg: bool = False

    @staticmethod
    def of(tensor: torch.Tensor) -> "Layout":
        flags = tensor.is_conj(), tensor.is_neg()
        return _shared_layout(tensor.shape, tensor.stride(), tensor.dtype, tensor.device, *flags)

    @staticmethod
    def contiguous(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> "Layout":
        stride = tuple(math.prod(max(n, 1) for n in shape[i + 1 :]) for i in range(len(shape)))
        return Layout(shape, stride, dtype, device)

    @property
    def plain(self) -> "Layout":
        """The layout with plain integers in place of symbolic sizes."""
        return self._replace(shape=tuple(map(int, self.shape)), stride=tuple(map(int, self.stride)))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        """Whether the dtype is floating-point or complex."""
        return self.dtype.is_floating_point or self.dtype.is_complex

    @property
    def span(self) -> int:
        """Bytes from the first element to the end of the last."""
        return _span(self.shape, self.stride) * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill the span, with no gap or overlap."""
        return _is_dense(self.shape, self.stride)

    def addresses_like(self, other: "Layout") -> bool:
        """Returns whether the layouts are equal, apart from strides that address no element."""
        steps = zip(self.shape, self.stride, other.stride, strict=False)
        return self._replace(stride=()) == other._replace(stride=()) and (
            0 in self.shape or all(n == 1 or a == b for n, a, b in steps)
        )

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


@functools.lru_cache(maxsize=4096)
def _is_dense(shape: tuple[int, ...], stride: tuple[int, ...]) -> bool:
    expected = 1
    for step, n in sorted(zip(stride, shape, strict=True)):
        if n not in (0, 1) and step != expected:
            return False
        expected *= n
    return True


@functools.lru_cache(maxsize=4096)
def _span(shape: tuple[int, ...], stride: tuple[int, ...]) -> int:
    return 0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, stride, strict=True))


def span_of(tensor: torch.Tensor) -> int:
    """Returns `Layout.of(tensor).span`, in less time."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return _span(tensor.shape, tensor.stride()) * tensor.itemsize


@functools.lru_cache(maxsize=4096)
def _shared_layout(shape: torch.Size, *rest: Any) -> Layout:
    """Interns a layout, since a long trace has many tensors but few distinct layouts."""
    return Layout(tuple(shape), *rest)


def strides_like(
    real: Layout, shape: tuple[int, ...], unexplained: Callable[[int], int]
) -> tuple[int, ...]:
    """Returns symbolic strides for a real tensor, given its symbolic shape.

    Each stride is that of the next inner dimension times that dimension's size. Where the real
    stride is not, `unexplained(dim)` gives it.
    """
    stride, known = list(real.stride), {0: 0, 1: 1}
    for dim in sorted(range(len(shape)), key=lambda d: (real.stride[d], real.shape[d] > 1, -d)):
        step = real.stride[dim]
        stride[dim] = known[step] = known[step] if step in known else unexplained(dim)
        known.setdefault(step * real.shape[dim], stride[dim] * shape[dim])
    return tuple(stride)


def dense_like(layout: Layout, shape: tuple[int, ...]) -> Layout:
    """Returns a layout of `shape` without gaps, with the same dimension order and broadcasts."""
    stride, step = [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda d: (layout.stride[d], -d)):
        if layout.stride[dim]:
            stride[dim], step = step, step * max(shape[dim], 1)
    return layout._replace(shape=shape, stride=tuple(stride))
