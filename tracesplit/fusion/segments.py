"""A run of ops as a pure function, and that function compiled by Inductor.

Views are written as reshapes, slices and permutations, since `as_strided` would end the fusion.
"""

import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tracesplit import compat
from tracesplit.errors import TraceSplitError
from tracesplit.ir import Layout, Op, Resizer, Size, Value, View, primitives, surely_at_most
from tracesplit.ir.dataflow import producers
from tracesplit.ir.interpreter import pairs
from tracesplit.ir.nodes import signature
from tracesplit.ir.operators import family
from tracesplit.ir.scalars import has_scalars
from tracesplit.ir.sizes import symbol
from tracesplit.ir.trees import map_arguments
from tracesplit.kernels.traits import traits_of

aten = torch.ops.aten
logger = logging.getLogger("tracesplit")

_DESTINATIONS = ("out", "grad_input")

_kernels: dict[Any, Callable[..., Any] | None] = {}


def require_compiler(device: torch.device) -> None:
    if device.type == "cpu" and not compat.has_cpp_compiler():
        raise TraceSplitError(
            'executor="inductor" needs a C++ compiler, and found none. Install g++ or clang++, '
            'name one in the CXX environment variable, or use executor="torch".'
        )


def _bare(op: Op) -> Op:
    """Returns the op without its check of layouts, since a kernel's layouts are measured."""
    return op.with_modes(checks_layouts=False)


def _written(op: Op) -> list[View]:
    """Returns the views that the op overwrites, in the order of `op.writes`."""
    given = [op.kwargs[name] for name in _DESTINATIONS if name in op.kwargs]
    views = [*given, *op.operands]
    return [next(view for view in views if view.value is old) for old, _ in op.writes]


def is_fusable(op: Op) -> bool:
    op, traits = _bare(op), traits_of(op.target)
    if op.has_effect or op.has_modes or not traits.is_aten:
        return op.target is primitives.copy_storage and op.results.whole.covers_storage
    if has_scalars([op]):
        return False  # A kernel would keep the traced value.
    if not traits.gains_from_fusion and not _is_pointwise(op):
        return False
    if family(op) == "nll_loss_backward" and op.results.layout.shape[-1] < 2:
        return False  # A kernel is measured on integers of one, which must be valid labels.
    is_narrowing = family(op) == "_to_copy" and op.results.layout.dtype.itemsize <= 2
    if is_narrowing and not compat.INDUCTOR_KEEPS_CASTS:
        return False
    views = (*op.operands, *(value.whole for value in op.defines))
    return (
        all(view.covers_storage for view in (*_written(op), *(value.whole for value in op.defines)))
        and len({view.layout.device for view in views}) == 1
        and all(v.layout.dtype == v.value.layout.dtype and v.layout.numel for v in views)
        and not any(v.layout.dtype.is_complex or v.layout.neg for v in views)
    )


def _is_pointwise(op: Op) -> bool:
    """Whether any overload of the op is pointwise. Some that write in place lack the tag."""
    target: Any = op.target
    packet = getattr(aten, family(op), None) if op.writes else None
    overloads = [getattr(packet, name) for name in packet.overloads()] if packet else [target]
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)


@dataclass(frozen=True, eq=False)
class Segment:
    """Consecutive ops, and the values of theirs that later ops read."""

    ops: tuple[Op, ...]
    results: tuple[Value, ...]

    @cached_property
    def operands(self) -> tuple[View, ...]:
        """Returns the views that the segment reads from outside, without mere destinations."""
        made = producers(self.ops)
        views = (view for op in self.pure for view in op.operands if view.value not in made)
        return tuple(dict.fromkeys(views))

    @cached_property
    def pure(self) -> list[Op]:
        """Returns the ops without their `out=` arguments."""
        return [
            op.replace(kwargs={k: v for k, v in op.kwargs.items() if k not in _DESTINATIONS})
            for op in map(_bare, self.ops)
        ]

    @cached_property
    def key(self) -> tuple[Any, ...]:
        """Returns a key that is equal for segments that do the same work on other data."""
        made = {v: i for i, v in enumerate(producers(self.ops))}
        given = {view: i for i, view in enumerate(self.operands)}
        wiring = tuple(
            given[view] if view in given else (made[view.value], view.offset)
            for op in self.pure
            for view in op.operands
        )
        layouts = tuple((value.layout, value in self.results) for value in made)
        return tuple(map(signature, self.pure)), wiring, layouts

    def compute(self, sizes: Sequence[int], tensors: Sequence[Tensor]) -> list[Tensor]:
        """Returns each result, flat and in storage order. `sizes` are the trace's symbols."""
        given, sized = dict(zip(self.operands, tensors, strict=True)), Resizer(sizes)
        flat: dict[Value, Tensor] = {}

        def read(view: View) -> Tensor:
            return given[view] if view in given else _viewed(flat[view.value], view, sized)

        for whole, op in zip(map(_bare, self.ops), self.pure, strict=True):
            args, kwargs = map_arguments(sized, op.args, op.kwargs, Size)
            returned, updated = _call(op, *map_arguments(read, args, kwargs, View))
            for value, tensor in pairs(op.results, returned):
                flat[value] = _flattened(tensor, value.layout)
            for (_, new), view, tensor in zip(op.writes, _written(whole), updated, strict=False):
                flat[new] = _flattened(tensor, view.layout)
        return [flat[value] for value in self.results]


def _call(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Sequence[Tensor]]:
    """Calls the op's functional form. Returns its results, and what it would write in place."""
    if op.target is primitives.copy_storage:
        return args[0].clone(), ()
    if not op.writes:
        return op.target(*args, **kwargs), ()
    if family(op) == "native_batch_norm":
        *returned, mean, variance = compat.functional_batch_norm(*args)
        return returned, (mean, variance)
    return None, [getattr(aten, family(op))(*args, **kwargs)]


def kernel_op(segment: Segment, traced: Sequence[int]) -> Op | None:
    """Returns one op for the segment, or None if Inductor cannot compile it.

    `traced` are the first values of the trace's symbols. The kernel takes others as an argument.
    """
    key = Resizer(traced, keeps_formulas=True)(segment.key), tuple(traced)
    if key not in _kernels:
        _kernels[key] = _compiled(segment, traced)
    if (kernel := _kernels[key]) is None:
        return None
    sizes = [symbol(number, value) for number, value in enumerate(traced)]
    args = (sizes, [value.layout[:2] for value in segment.results], *segment.operands)
    return Op(kernel, args, results=segment.results, origin=segment.ops[0].origin)


def _compiled(segment: Segment, traced: Sequence[int]) -> Callable[..., Any] | None:
    names = list(dict.fromkeys(family(op).strip("_") for op in segment.pure))

    def operands(sizes: Sequence[int]) -> list[Any]:
        return Resizer(sizes)([view.layout[:4] for view in segment.operands])

    try:
        run, accepts = compat.inductor(segment.compute, operands, traced)
    except Exception:
        logger.warning("Inductor failed on %s, which will run unfused.", names, exc_info=True)
        return None

    def kernel(sizes: Sequence[int], layouts: Sequence[Any], *tensors: Tensor) -> list[Tensor]:
        pairs = zip(run(*sizes, *tensors), layouts, strict=True)
        return [flat.as_strided(*layout) for flat, layout in pairs]

    kernel.__name__ = f"fused_{len(_kernels)}_{'_'.join(names[:4])}"
    vars(kernel).update(is_compiled=True, accepts=accepts)
    return kernel


def _by_stride(layout: Layout) -> list[int]:
    return sorted(range(len(layout.shape)), key=lambda dim: -layout.stride[dim])


def _flattened(tensor: Tensor, layout: Layout) -> Tensor:
    """Returns the elements in the order in which a storage with this dense layout holds them."""
    return tensor.to(layout.dtype).permute(_by_stride(layout)).contiguous().view(-1)


def _viewed(flat: Tensor, view: View, sized: Resizer) -> Tensor:
    """Returns a view of `flat`. `sized` turns formulas into the sizes that `flat` has."""
    layout, offset = view.layout, view.offset // view.layout.dtype.itemsize
    moving = [d for d in _by_stride(layout) if layout.shape[d] > 1 and layout.stride[d]]
    lengths = [*(layout.shape[d] for d in moving), 1]
    strides = [view.value.layout.numel, *(layout.stride[d] for d in moving), 1]
    steps = list(itertools.pairwise(strides))
    starts = [offset % outer // step for outer, step in steps]
    fits = (
        outer % step == 0 and surely_at_most(start + length, outer // step)
        for (outer, step), start, length in zip(steps, starts, lengths, strict=True)
    )
    if not all(fits):
        return flat.as_strided(*sized((layout.shape, layout.stride, offset)))
    tensor = flat.view(sized([outer // step for outer, step in steps]))
    ranges = (slice(sized(s), sized(s + n)) for s, n in zip(starts, lengths, strict=True))
    tensor = tensor[tuple(ranges)].squeeze(-1).permute([moving.index(d) for d in sorted(moving)])
    tensor = tensor[tuple(slice(None) if d in moving else None for d in range(len(layout.shape)))]
    return tensor.expand(sized(layout.shape))
