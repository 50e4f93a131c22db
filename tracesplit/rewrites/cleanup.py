"""Rewrites that shorten lifetimes without changing what any op computes."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from tracesplit.ir import Joint, Op, Value, primitives
from tracesplit.ir.dataflow import last_uses, producers

aten = torch.ops.aten

_SHAPE_ONLY: dict[Any, int] = {
    aten.avg_pool2d_backward.default: 1,
    aten.avg_pool3d_backward.default: 1,
    aten._adaptive_avg_pool2d_backward.default: 1,
    aten._adaptive_avg_pool3d_backward.default: 1,
    aten.adaptive_max_pool2d_backward.default: 1,
    aten.adaptive_max_pool3d_backward.default: 1,
    aten.max_pool2d_with_indices_backward.default: 1,
    aten.max_pool3d_with_indices_backward.default: 1,
    aten.reflection_pad1d_backward.default: 1,
    aten.reflection_pad2d_backward.default: 1,
    aten.reflection_pad3d_backward.default: 1,
    aten.replication_pad1d_backward.default: 1,
    aten.replication_pad2d_backward.default: 1,
    aten.replication_pad3d_backward.default: 1,
}
"""Backward ops that take forward's input, at this position, only for its sizes and strides."""
SHAPE_ONLY_ON = ("cpu", "cuda", "meta")
"""Other devices' kernels may read it: that of MPS finds a window's maximum anew."""


def without_shape_reads(ops: Iterable[Op]) -> tuple[Op, ...]:
    """Gives such ops an uninitialised stand-in, so that forward's tensor need not be saved."""
    rewritten = []
    for op in ops:
        position = _SHAPE_ONLY.get(op.target)
        if position is not None and op.args[position].layout.device.type in SHAPE_ONLY_ON:
            layout = op.args[position].layout._replace(conj=False, neg=False)
            blank = Value(f"{op.defines[0].name}__like", layout, layout.span)
            args = (layout.shape, layout.stride, None, layout.dtype, layout.device)
            rewritten.append(Op(primitives.filled, args, results=blank, origin=op.origin))
            op = op.replace(args=(*op.args[:position], blank.whole, *op.args[position + 1 :]))
        rewritten.append(op)
    return tuple(rewritten)


def without_dead_ops(joint: Joint) -> Joint:
    needed = {*joint.outputs, *joint.gradient_values, *joint.reserve}

    def alive(ops: Sequence[Op]) -> tuple[Op, ...]:
        kept = []
        for op in reversed(ops):
            if op.has_effect or not needed.isdisjoint(op.defines):
                kept.append(op)
                needed.update(op.reads)
        return tuple(reversed(kept))

    backward = alive(joint.backward)
    return joint.replace(forward=alive(joint.forward), backward=backward)


def with_reserve(joint: Joint, other_backward: Sequence[Op], is_separate: bool) -> Joint:
    """Keeps the values from which a backward from other outputs can rebuild what it reads.

    What the planned backward reads is saved anyway. But with `is_separate` the other backward may
    run after the planned one has freed that, and so cannot count on it.
    """
    producer = producers(joint.forward)
    inputs = set(joint.inputs)
    seen = (
        set() if is_separate else {v for op in without_dead_ops(joint).backward for v in op.reads}
    )
    pending = [value for op in other_backward for value in op.reads]
    reserve = []
    while pending:
        value = pending.pop()
        if value not in seen and (value in inputs or value in producer):
            seen.add(value)
            if value in inputs or producer[value].pinned:
                reserve.append(value)
            else:
                pending += producer[value].reads
    return joint.replace(reserve=tuple(reserve))


def reordered(joint: Joint) -> Joint:
    """Moves each backward op that frees more than it allocates up to where it first can run."""
    ops = joint.backward
    last, local, kept = last_uses(ops), producers(ops), joint.boundary_values
    place: dict[Op, tuple[int, int]] = {}
    defined: dict[Value, tuple[int, int]] = {}
    touched: dict[Value, tuple[int, int]] = {}
    barrier = -1, -1
    for index, op in enumerate(ops):
        place[op] = index, index
        if op.target is primitives.synchronize:
            barrier = place[op]
        freed = [v for v in op.reads if last[v] == index and v in local and v not in kept]
        gain = sum(value.nbytes for value in freed) - sum(value.nbytes for value in op.defines)
        # An op that reads a saved value stays: moving it could move a rerun with it.
        if gain > 0 and not op.has_effect and all(v in local or v in kept for v in op.reads):
            after = [barrier, *(defined[v] for v in op.reads if v in local)]
            after += [touched[v] for v in (*freed, *(old for old, _ in op.writes)) if v in touched]
            place[op] = max(after)[0], index
        defined.update(dict.fromkeys(op.defines, place[op]))
        for value in op.reads:
            touched[value] = max(place[op], touched.get(value, place[op]))
    return joint.replace(backward=tuple(sorted(ops, key=place.__getitem__)))
