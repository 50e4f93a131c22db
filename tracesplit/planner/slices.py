"""Keeps the budget while tracing, where a part of forward runs to give Python a value."""

from collections.abc import Collection, Sequence
from fractions import Fraction

from tracesplit import costs, partitioner, rewrites
from tracesplit.ir import Joint, Op, Value
from tracesplit.ir.dataflow import producers
from tracesplit.options import Limit


def chunked_to_fit(
    budget: Limit, ops: Sequence[Op], wanted: Collection[Value], reader: Op
) -> Sequence[Op]:
    """Ops that compute `wanted`, in the largest chunks that fit.

    A float must come out as it will in the planned step, which may have no chunks. So it is
    computed whole, unless that is sure to pass the budget.
    """
    is_float = any(value.layout.dtype.is_floating_point for value in reader.reads)
    if not ops or budget is None or (is_float and not isinstance(budget, int)):
        return ops
    made = producers(ops)
    inputs = dict.fromkeys(value for op in ops for value in op.reads if value not in made)
    outputs = tuple(value for value in wanted if value in made)
    whole = Joint(tuple(inputs), tuple(ops), outputs, (), (), (), ())
    if isinstance(budget, Fraction):
        budget = int(budget * _peak(whole))  # Eager's step takes no less than this part.
    limit = budget if isinstance(budget, int) else 0
    if _peak(whole) <= limit:
        return ops
    versions = [whole, *rewrites.chunked(whole, ())]
    versions = [each for each in versions if each.outputs == outputs]
    return min(versions, key=lambda each: max(_peak(each), limit // 2)).forward


def _peak(joint: Joint) -> int:
    return partitioner.eager_plan(costs.price(joint, {}).problem).peak
