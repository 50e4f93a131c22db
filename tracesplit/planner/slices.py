"""Keeps the budget while tracing, where a part of forward runs to give Python a value."""

from collections.abc import Collection, Sequence

from tracesplit import costs, partitioner, rewrites
from tracesplit.ir import Joint, Op, Value
from tracesplit.ir.dataflow import producers
from tracesplit.options import Options
from tracesplit.reconstructor import written

_SMALL = 32 * 1024


def shrunk(
    options: Options, ops: Sequence[Op], wanted: Collection[Value], reader: Op
) -> Sequence[Op]:
    """Returns ops that compute `wanted`, with chunks or reruns if they need those to fit.

    A float must come out as it will in the planned step, which may have no chunks. So it is
    computed whole, unless that is sure to pass the budget.
    """
    is_float = any(value.layout.dtype.is_floating_point for value in reader.reads)
    budget = options.budget
    if budget is None or all(value.nbytes < _SMALL for op in ops for value in op.defines):
        return ops
    made = producers(ops)
    inputs = dict.fromkeys(value for op in ops for value in op.reads if value not in made)
    outputs = tuple(value for value in wanted if value in made)
    whole = Joint(tuple(inputs), tuple(ops), outputs, (), (), (), ())
    limit = budget.at(_peak(whole)).target  # Eager's step takes no less than this part.
    if _peak(whole) <= limit:
        return ops
    may_chunk = not options.exact and (budget.nbytes is not None or not is_float)
    versions = [whole, *(rewrites.chunked(whole, ()) if may_chunk else ())]
    versions = [rewrites.tighten(each) for each in versions if each.outputs == outputs]
    best = min(versions, key=lambda each: max(_peak(each), limit // 2))
    if _peak(best) <= limit or any(op.generator is not None for op in ops):
        return best.forward
    priced = costs.price(best, {})
    plan = partitioner.best_plan(priced.problem, limit) or partitioner.eager_plan(priced.problem)
    return written(priced, plan.schedule)


def _peak(joint: Joint) -> int:
    return partitioner.eager_plan(costs.price(joint, {}).problem).peak
