"""Lets an op write its result over an operand that nothing reads afterwards.

The ops are only marked here. For each run of an op, the partitioner's simulator decides whether the
operand is really dead.
"""

import torch

from tracesplit.ir import Joint, Op, View
from tracesplit.ir.dataflow import last_uses, producers
from tracesplit.ir.inplace import candidates

aten = torch.ops.aten


def with_reuse(joint: Joint) -> Joint:
    """Marks an operand that each op could overwrite, preferably one that eager frees there."""
    ops, boundary = joint.ops, len(joint.forward)
    last, last_in_forward = last_uses(ops), last_uses(joint.forward)
    kept, from_forward = joint.boundary_values, producers(joint.forward)

    def mark(position: int, op: Op) -> Op:
        def rank(view: View) -> tuple[bool, bool]:
            is_last = last[view.value] == position
            may_be_saved = position >= boundary and view.value in from_forward
            ends_forward_use = last_in_forward.get(view.value) == position
            return is_last and not may_be_saved, is_last or ends_forward_use

        views = [view for view in candidates(op) if view.value not in kept]
        return op.replace(reuse=max(views, key=rank)) if views and _rounds_alike(op) else op

    marked = tuple(mark(position, op) for position, op in enumerate(ops))
    return joint.replace(forward=marked[:boundary], backward=marked[boundary:])


def as_eager_sums(joint: Joint) -> Joint:
    """Marks only what eager does in place itself: the sums of gradients."""
    given = {*joint.inputs, *joint.cotangents, *joint.gradient_values}

    def mark(op: Op) -> Op:
        views = candidates(op) if op.target is aten.add.Tensor else []
        return op.replace(reuse=views[0]) if views and views[0].value not in given else op

    return joint.replace(backward=tuple(map(mark, joint.backward)))


def _rounds_alike(op: Op) -> bool:
    """Whether the op gives the same bits in place. Strided complex products do not."""
    is_sum = op.target is aten.add.Tensor and not op.kwargs
    return is_sum or not op.results.layout.dtype.is_complex
