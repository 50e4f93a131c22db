"""Rewrites ops that would keep a large value whole into ones that can be chunked."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from tracesplit.ir import Joint, Layout, Op, Value, View, primitives
from tracesplit.ir.operators import argument, fill_op, new_value
from tracesplit.kernels.traits import traits_of
from tracesplit.rewrites.chunking.dimensions import ELEMENTWISE_LOSSES

aten = torch.ops.aten

_NONE, _MEAN, _SUM = range(3)


def prepared(joint: Joint, smallest: int, fixed: Collection[Op]) -> Joint:
    """Rewrites the ops that touch a value of at least `smallest` bytes."""
    renamed: dict[Value, Value] = {}
    blank = {op.results for op in joint.forward if op.target is primitives.filled}
    counting = {op.results for op in joint.forward if op.target is aten.arange.default}

    def rewritten(ops: tuple[Op, ...]) -> Iterator[Op]:
        for op in ops:
            # A loss for each row and a sum is deterministic, where the reduced kernel is not.
            may_change = not op.pinned or op.target is aten.nll_loss2d_forward.default
            is_open = op not in fixed and not op.has_modes and may_change
            if not renamed.keys().isdisjoint(op.reads):
                op = op.reading(renamed)
            if not is_open or all(value.nbytes < smallest for value in (*op.reads, *op.defines)):
                yield op
            elif _is_mask_draw(op, blank) and op.defines[0] not in (*joint.outputs, *joint.reserve):
                *draw, widen = _narrow_draw(op)
                renamed[op.defines[0]] = widen.results
                yield from (*draw, widen)
            elif _picks_from_each_row(op, counting):
                yield from _gathered(_Ops(op))
            else:
                yield from _RULES[op.target](_Ops(op)) if op.target in _RULES else [op]

    return joint.replace(
        forward=tuple(rewritten(joint.forward)), backward=tuple(rewritten(joint.backward))
    )


class _Ops(list[Op]):
    """The ops that replace `op`, with methods that append to them."""

    def __init__(self, op: Op) -> None:
        self.op = op

    def add(self, like: Layout | Value, target: Any, *args: Any, **kwargs: Any) -> View:
        value = like if isinstance(like, Value) else self.value(like)
        self.append(Op(target, args, kwargs, value, origin=self.op.origin))
        return value.whole

    def value(self, layout: Layout, suffix: str = "") -> Value:
        return new_value(f"{self.op.defines[0].name}__step_{len(self)}{suffix}", layout)

    def filled(self, layout: Layout, fill: Any) -> View:
        return self.add(layout, primitives.filled, *layout[:2], fill, *layout[2:4])

    def copy_into(self, place: View, source: View, new: Value) -> None:
        writes = ((place.value, new),)
        self.append(Op(aten.copy_.default, (place, source), writes=writes, origin=self.op.origin))

    def wide_sum(self, like: Value, target: Any, *args: Any, **kwargs: Any) -> View:
        """Appends a sum that has the shape of `like`, and at least the precision of float32."""
        wide = like.layout._replace(dtype=torch.promote_types(like.layout.dtype, torch.float32))
        return self.add(wide, target, *args, **{**kwargs, "dtype": wide.dtype})

    def cast_into(self, result: Value, source: View) -> None:
        self.add(result, aten._to_copy.default, source, dtype=result.layout.dtype)


def _is_mask_draw(op: Op, blank: Collection[Value]) -> bool:
    """Whether the op draws a mask that could be boolean. The CPU's draws ignore the dtype."""
    if op.target is not aten.bernoulli_.float or op.reads[0] not in blank:
        return False
    view = op.args[0]
    is_whole = view == view.value.whole and view.covers_storage
    return is_whole and view.layout.device.type == "cpu" and view.layout.dtype.itemsize > 1


def _narrow_draw(op: Op) -> list[Op]:
    ops, (wide,) = _Ops(op), op.defines
    blank = ops.filled(wide.layout._replace(dtype=torch.bool), None)
    drawn = new_value(wide.name, blank.layout)  # A redraw finds its state by name.
    ops.append(op.replace(args=(blank, *op.args[1:]), writes=((blank.value, drawn),)))
    ops.cast_into(ops.value(wide.layout), drawn.whole)
    return ops


def _likelihood(ops: _Ops) -> list[Op]:
    """Splits `nll_loss` into a loss for each row, and a total weight from the labels alone."""
    op = ops.op
    scores, labels, weight, reduction, ignored = op.args
    if len(scores.layout.shape) < 2 or labels.layout.dtype != torch.int64:
        return [op]
    (loss, total), (shape, _, _, device, *_) = op.results, labels.layout
    real = Layout.contiguous(shape, loss.layout.dtype, device)
    if reduction == _NONE:  # The total weight is zero, and backward should not wait for it.
        ops.append(fill_op(total, 0, op.origin))
        return [*ops, op.replace(results=(loss, ops.value(total.layout)))]
    counted = ops.add(real._replace(dtype=torch.bool), aten.ne.Scalar, labels, ignored)
    if weight is not None:
        valid = ops.add(real._replace(dtype=torch.int64), aten.mul.Tensor, labels, counted)
        weights = ops.add(real, aten.take.default, weight, valid)
        counted = ops.add(real, aten.mul.Tensor, weights, counted)
    count = ops.wide_sum(total, aten.sum.default, counted)
    ops.cast_into(total, count)
    each = ops.value(real), ops.value(total.layout, "_zero")
    ops.append(op.replace(args=(scores, labels, weight, _NONE, ignored), results=each, pinned=""))
    summed = ops.wide_sum(total, aten.sum.default, each[0].whole)
    if reduction == _MEAN:
        summed = ops.add(summed.layout, aten.div.Tensor, summed, count)
    ops.cast_into(loss, summed)
    return ops


def _mean(ops: _Ops) -> list[Op]:
    """Replaces a mean with a sum and a division, since only a sum can be added up by chunks."""
    op = ops.op
    count = op.args[0].layout.numel // max(op.results.layout.numel, 1)
    if op.target is aten.mean.dim and argument(op, "dim") == [-1]:
        return [op]
    target = aten.sum.dim_IntList if op.target is aten.mean.dim else aten.sum.default
    summed = ops.wide_sum(op.results, target, *op.args, **op.kwargs)
    ops.cast_into(op.results, ops.add(summed.layout, aten.div.Scalar, summed, count))
    return ops


def _padded(ops: _Ops) -> list[Op]:
    """Replaces the backward of a slice with zeros, and a copy of the gradient into a view."""
    op = ops.op
    gradient, sizes, dim, start, *rest = op.args
    whole = op.results.layout
    first = (start + sizes[dim] if start < 0 else start) if gradient.layout.numel else 0
    stride = list(whole.stride)
    offset = max(first, 0) * stride[dim] * whole.dtype.itemsize
    if rest:
        stride[dim] *= rest[1]
    else:
        del stride[dim]
    zeros = ops.filled(whole, 0).value
    place = View(zeros, whole._replace(shape=gradient.layout.shape, stride=tuple(stride)), offset)
    ops.copy_into(place, gradient, op.results)
    return ops


def _stacked(ops: _Ops) -> list[Op]:
    """Replaces `stack` with zeros, and a copy of each part into its place."""
    op, whole = ops.op, ops.op.results.layout
    dim, parts = (argument(op, "dim") or 0) % len(whole.shape), op.args[0]
    stride, step = (*whole.stride[:dim], *whole.stride[dim + 1 :]), whole.stride[dim]
    old = ops.filled(whole, 0).value
    for number, part in enumerate(parts):
        new = op.results if number == len(parts) - 1 else ops.value(whole)
        layout = whole._replace(shape=part.layout.shape, stride=stride)
        ops.copy_into(View(old, layout, number * step * whole.dtype.itemsize), part, new)
        old = new
    return ops


def _picks_from_each_row(op: Op, counting: Collection[Value]) -> bool:
    """Whether the op is `x[torch.arange(len(x)), columns]`, or the backward of that."""
    is_backward = op.target is aten.index_put.default and argument(op, "accumulate")
    if op.target is not aten.index.Tensor and not is_backward:
        return False
    shape, indices = op.args[0].layout.shape, op.args[1]
    if len(shape) != 2 or len(indices) != 2 or None in indices:
        return False
    return (
        indices[0].value in counting
        and indices[0] == indices[0].value.whole
        and all(view.layout.dtype == torch.int64 for view in indices)
        and all(view.layout.shape == shape[:1] for view in op.operands[1:])
        and len({view.layout.device for view in op.operands}) == 1
    )


def _gathered(ops: _Ops) -> list[Op]:
    """Replaces indexing of one column in each row with `gather`, or with `scatter_add`."""

    def column(view: View) -> View:
        shape, stride = (*view.layout.shape, 1), (*view.layout.stride, 1)
        return View(view.value, view.layout._replace(shape=shape, stride=stride), view.offset)

    op = ops.op
    source, chosen = op.args[0], column(op.args[1][1])
    plain = Layout.contiguous(chosen.layout.shape, torch.int64, chosen.layout.device)
    is_negative = ops.add(plain._replace(dtype=torch.bool), aten.lt.Scalar, chosen, 0)
    index = ops.add(plain, aten.add.Tensor, chosen, is_negative, alpha=source.layout.shape[1])
    if op.target is aten.index.Tensor:
        layout = plain._replace(dtype=source.layout.dtype)
        picked = ops.add(layout, aten.gather.default, source, 1, index)
        ops.add(op.results, aten.clone.default, View(picked.value, op.results.layout))
    else:
        ops.add(op.results, aten.scatter_add.default, source, 1, index, column(op.args[2]))
    return ops


def _with_reduction(op: Op, reduction: int) -> Op:
    names = traits_of(op.target).arguments
    place = names.index("reduction")
    given = [argument(op, name) for name in names[:place]]
    return op.replace(args=(*given, reduction, *op.args[place + 1 :]))


def _elementwise_loss(ops: _Ops) -> list[Op]:
    """Splits a loss into one for each element and a sum. Backward scales the gradient first."""
    op, reduction = ops.op, argument(ops.op, "reduction")
    scores = argument(op, "self").layout
    if reduction == _NONE or argument(op, "target").layout.shape != scores.shape:
        return [op]
    count = scores.numel if reduction == _MEAN else 1
    if traits_of(op.target).is_backward:
        share = ops.add(op.args[0].layout, aten.div.Scalar, op.args[0], count)
        return [*ops, _with_reduction(op.replace(args=(share, *op.args[1:])), _SUM)]
    result = op.results.layout
    each = ops.value(Layout.contiguous(scores.shape, result.dtype, result.device))
    ops.append(_with_reduction(op, _NONE).replace(results=each))
    summed = ops.wide_sum(op.results, aten.sum.default, each.whole)
    ops.cast_into(op.results, ops.add(summed.layout, aten.div.Scalar, summed, count))
    return ops


def _extremum(ops: _Ops) -> list[Op]:
    """Replaces a maximum or minimum of all elements with that of each row, and one of those."""
    op, (shape, _, dtype, device, *_) = ops.op, ops.op.args[0].layout
    if len(shape) < 2 or dtype.is_complex:
        return [op]
    by_row = aten.amax.default if op.target is aten.max.default else aten.amin.default
    rows = ops.add(Layout.contiguous(shape[:-1], dtype, device), by_row, op.args[0], [-1])
    return [*ops, op.replace(args=(rows,))]


_RULES: dict[Any, Callable[[_Ops], list[Op]]] = {
    aten.nll_loss_forward.default: _likelihood,
    aten.nll_loss2d_forward.default: _likelihood,
    **{getattr(aten, name).default: _elementwise_loss for name in ELEMENTWISE_LOSSES},
    aten.max.default: _extremum,
    aten.min.default: _extremum,
    aten.stack.default: _stacked,
    aten.mean.default: _mean,
    aten.mean.dim: _mean,
    aten.slice_backward.default: _padded,
    aten.select_backward.default: _padded,
}
