"""Runs the input gradient and the weight gradient of a convolution as two ops.

Each backend has a kernel for each, so the bits stay the same. Their workspaces are then not live
together, and the input can be freed before its gradient exists.
"""

from collections.abc import Iterator

import torch

from tracesplit.ir import Joint, Op, View, surely_at_most
from tracesplit.ir.operators import fill_op, new_value
from tracesplit.kernels.traits import traits_of
from tracesplit.rewrites.cleanup import SHAPE_ONLY_ON

_BACKWARD = torch.ops.aten.convolution_backward.default
_NEAR_THE_FLOOR = 0.6
"""A convolution is split if its working set is at least this share of the largest op's."""


def _working_set(op: Op) -> int:
    """Returns the bytes that the op needs at once. A convolution also copies its operands."""
    nbytes = sum(value.nbytes for value in (*op.reads, *op.defines))
    return nbytes * 3 // 2 if traits_of(op.target).is_convolution else nbytes


def with_split_gradients(joint: Joint) -> Joint | None:
    """Splits the convolutions that may set the lowest possible peak. Returns None if none do."""
    least = _NEAR_THE_FLOOR * max(map(_working_set, joint.ops), default=0)
    large = {op for op in joint.backward if _has_both(op) and _working_set(op) >= least}
    ops = (each for op in joint.backward for each in (_halves(op) if op in large else [op]))
    return joint.replace(backward=tuple(ops)) if large else None


def _has_both(op: Op) -> bool:
    if op.target is not _BACKWARD or op.args[0].layout.device.type not in SHAPE_ONLY_ON:
        return False
    return op.args[-1][0] and op.args[-1][1] and not op.modes.checks_layouts


def _halves(op: Op) -> Iterator[Op]:
    (gradient, source, *rest, mask), (for_input, *others) = op.args, op.results
    yield op.replace(args=(gradient, source, *rest, [False, *mask[1:]]), results=(None, *others))
    # This half takes the input only for its layout, so any memory of that size will do.
    layout = source.layout
    has_dtype = gradient.value.layout.dtype is layout.dtype
    if has_dtype and surely_at_most(layout.span, gradient.value.nbytes):
        stand_in = View(gradient.value, layout)
    else:
        stand_in = new_value(f"{for_input.name}__like", layout).whole
        yield fill_op(stand_in.value, None, op.origin)
    only_input = (gradient, stand_in, *rest, [True, False, False])
    yield op.replace(args=only_input, results=(for_input, None, None))
