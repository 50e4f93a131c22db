"""A run of ops as a pure function, and that function compiled by Inductor."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tracesplit import _torch
from tracesplit.errors import TraceSplitError
from tracesplit.fusion.views import flattened, viewed
from tracesplit.ir import Op, Value, View, primitives
from tracesplit.ir.dataflow import producers
from tracesplit.ir.interpreter import pairs
from tracesplit.ir.nodes import signature
from tracesplit.ir.operators import family
from tracesplit.ir.resizing import Resizer
from tracesplit.ir.sizes import Size, symbol
from tracesplit.ir.trees import map_arguments

aten = torch.ops.aten
logger = logging.getLogger("tracesplit")

_FUSABLE = frozenset(
    {"_to_copy", "copy", "masked_fill", "cat", "sum", "mean"}
    | {"_softmax", "_safe_softmax", "_softmax_backward_data"}
    | {"_log_softmax", "_log_softmax_backward_data", "nll_loss_backward"}
    | {f"native_{n}_norm{part}" for n in ("layer", "group", "batch") for part in ("", "_backward")}
)
"""Besides pointwise ops. Matmuls and convolutions gain nothing. Random ops and collectives
have effects, and so are never fused."""
_DESTINATIONS = ("out", "grad_input")

_kernels: dict[Any, Callable[..., Any] | None] = {}


def require_compiler(device: torch.device) -> None:
    if device.type == "cpu" and not _torch.has_cpp_compiler():
        raise TraceSplitError(
            'executor="inductor" needs a C++ compiler, and found none. Install g++ or clang++, '
            'name one in the CXX environment variable, or use executor="torch".'
        )


def _bare(op: Op) -> Op:
    """A kernel's layouts are measured, so its ops need no check of their own."""
    return op.with_modes(checks_layouts=False)


def _written(op: Op) -> list[View]:
    """The views that the op overwrites, in the order of `op.writes`."""
    given = [op.kwargs[name] for name in _DESTINATIONS if name in op.kwargs]
    views = [*given, *op.operands]
    return [next(view for view in views if view.value is old) for old, _ in op.writes]


def is_fusable(op: Op) -> bool:
    op = _bare(op)
    if op.has_effect or op.has_modes or not op.name.startswith("aten."):
        return op.target is primitives.copy_storage and op.results.whole.covers_storage
    if family(op) not in _FUSABLE and not _is_pointwise(op):
        return False
    if family(op) == "nll_loss_backward" and op.results.layout.shape[-1] < 2:
        return False  # A kernel is measured on integers of one, which must be valid labels.
    is_narrowing = family(op) == "_to_copy" and op.results.layout.dtype.itemsize <= 2
    if is_narrowing and not _torch.INDUCTOR_KEEPS_CASTS:
        return False
    views = (*op.operands, *(value.whole for value in op.defines))
    return (
        all(view.covers_storage for view in (*_written(op), *(value.whole for value in op.defines)))
        and len({view.layout.device for view in views}) == 1
        and all(v.layout.dtype == v.value.layout.dtype and v.layout.numel for v in views)
        and not any(v.layout.dtype.is_complex or v.layout.neg for v in views)
    )


def _is_pointwise(op: Op) -> bool:
    """Some in-place and `out=` overloads lack the tag that their twins have."""
    target: Any = op.target
    packet = getattr(aten, family(op), None) if op.writes else None
    twins = [getattr(packet, name) for name in packet.overloads()] if packet else [target]
    return any(torch.Tag.pointwise in twin.tags for twin in twins)


@dataclass(frozen=True, eq=False)
class Segment:
    ops: tuple[Op, ...]
    results: tuple[Value, ...]

    @cached_property
    def operands(self) -> tuple[View, ...]:
        """What it reads from outside. An operand that it only overwrites is not among them."""
        made = producers(self.ops)
        views = (view for op in self.pure for view in op.operands if view.value not in made)
        return tuple(dict.fromkeys(views))

    @cached_property
    def pure(self) -> list[Op]:
        return [
            op.replace(kwargs={k: v for k, v in op.kwargs.items() if k not in _DESTINATIONS})
            for op in map(_bare, self.ops)
        ]

    @cached_property
    def key(self) -> tuple[Any, ...]:
        """Equal for segments that do the same work on other data."""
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
        """Each result as its storage's elements in order. `sizes` are for the trace's symbols."""
        given, sized = dict(zip(self.operands, tensors, strict=True)), Resizer(sizes)
        flat: dict[Value, Tensor] = {}

        def read(view: View) -> Tensor:
            return given[view] if view in given else viewed(flat[view.value], view, sized)

        for whole, op in zip(map(_bare, self.ops), self.pure, strict=True):
            args, kwargs = map_arguments(sized, op.args, op.kwargs, Size)
            returned, updated = _call(op, *map_arguments(read, args, kwargs, View))
            for value, tensor in pairs(op.results, returned):
                flat[value] = flattened(tensor, value.layout)
            for (_, new), view, tensor in zip(op.writes, _written(whole), updated, strict=False):
                flat[new] = flattened(tensor, view.layout)
        return [flat[value] for value in self.results]


def _call(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Sequence[Tensor]]:
    """What the op returns, and the new contents of what it would overwrite."""
    if op.target is primitives.copy_storage:
        return args[0].clone(), ()
    if not op.writes:
        return op.target(*args, **kwargs), ()
    if family(op) == "native_batch_norm":
        *returned, mean, variance = _torch.functional_batch_norm(*args)
        return returned, (mean, variance)
    return None, [getattr(aten, family(op))(*args, **kwargs)]


def kernel_op(segment: Segment, traced: Sequence[int]) -> Op | None:
    """One op for the segment, or None if Inductor cannot compile it.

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
        run, accepts = _torch.inductor(segment.compute, operands, traced)
    except Exception:
        logger.warning("Inductor failed on %s, which will run unfused.", names, exc_info=True)
        return None

    def kernel(sizes: Sequence[int], layouts: Sequence[Any], *tensors: Tensor) -> list[Tensor]:
        pairs = zip(run(*sizes, *tensors), layouts, strict=True)
        return [flat.as_strided(*layout) for flat, layout in pairs]

    kernel.__name__ = f"fused_{len(_kernels)}_{'_'.join(names[:4])}"
    vars(kernel).update(is_compiled=True, accepts=accepts)
    return kernel
