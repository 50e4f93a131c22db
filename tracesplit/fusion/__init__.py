"""Finished passes -> the same, with short runs of ops compiled into kernels by Inductor.

Given a whole pass, Inductor orders and frees as it likes, and the plan's peak is lost. So it gets
only segments. A kernel is used only if, as measured, it is quick and fits under that peak. Matmuls
are offered another library on the same terms.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

from tracesplit.fusion import matmuls
from tracesplit.fusion.forecasts import forecasts_of
from tracesplit.fusion.segments import Segment, is_fusable, kernel_op, require_compiler
from tracesplit.ir import Op, Trace
from tracesplit.ir.checker import check
from tracesplit.ir.dataflow import last_uses
from tracesplit.kernels import Operands, cost_of, devices_of, measure, size_on
from tracesplit.partitioner import Plan, Problem
from tracesplit.reconstructor import Passes

__all__ = ["fused"]

_LONGEST = 48
_BENEFIT_OF_DOUBT = 2.0
"""Single ops are timed on operands in the cache. In a run they take about twice as long."""
_CLEAR_WIN = 0.9
"""A matmul changes library only for less than this share of its time."""
_MOST_KERNELS = 20
_LEAST_SHARE = 0.002
"""Of the step's time, that equal segments must take together to be worth a compilation."""


def fused(passes: Passes, problem: Problem, plan: Plan, operands: Operands) -> Passes:
    forecasts, peak = forecasts_of(passes, problem, plan.schedule), plan.peak
    devices = devices_of(forecasts)
    require_compiler(devices[0])

    def room(segment: Segment) -> int:
        made = sum(size_on(value, devices) for value in segment.results)
        return peak - forecasts[segment.ops[0]].live_bytes - made

    def seconds(ops: Iterable[Op]) -> float:
        return sum(forecasts[op].seconds for op in ops if op in forecasts)

    def worth(segments: list[Segment]) -> float:
        return seconds(segments[0].ops) * len(segments)

    replaced: dict[Op, Op | None] = {}

    def offer(op: Op | None, segment: Segment, most_time: float) -> None:
        if op is not None:
            measure([op], operands, peak, may_skip=True)
            cost = cost_of(op)
            is_quick = cost.time < most_time * seconds(segment.ops)
            if cost.layouts and cost.workspace <= room(segment) and is_quick:
                replaced.update({**dict.fromkeys(segment.ops), segment.ops[0]: op})

    equal: dict[Any, list[Segment]] = defaultdict(list)
    for trace in (passes.forward, passes.backward):
        for segment in _segments(trace, forecasts, room):
            equal[segment.key].append(segment)
    least = _LEAST_SHARE * seconds(forecasts)
    worthy = [same for same in equal.values() if worth(same) >= least]
    for segments in sorted(worthy, key=worth, reverse=True)[:_MOST_KERNELS]:
        for segment in segments:
            offer(kernel_op(segment), segment, _BENEFIT_OF_DOUBT)
    for op in forecasts:
        alone = Segment((op,), op.defines)
        offer(matmuls.alternative(op, room(alone)), alone, _CLEAR_WIN)

    def rewritten(trace: Trace) -> Trace:
        ops = filter(None, (replaced.get(op, op) for op in trace.ops))
        return check(dataclasses.replace(trace, ops=tuple(ops)))

    forward, backward = rewritten(passes.forward), rewritten(passes.backward)
    return dataclasses.replace(passes, forward=forward, backward=backward)


def _segments(
    trace: Trace, forecasts: Container[Op], room: Callable[[Segment], int]
) -> Iterator[Segment]:
    """From each place, the longest run whose results fit beside all that was live before it."""
    ops, start = trace.ops, 0
    last_use = last_uses(ops)
    last_use.update((value, len(ops)) for values in trace.returns for value in values)
    can_fuse = [is_fusable(op) for op in ops]
    while start < len(ops):
        stop = start
        while stop < min(start + _LONGEST, len(ops)) and can_fuse[stop]:
            stop += 1
        for end in range(stop, start + 1, -1) if ops[start] in forecasts else ():
            run = ops[start:end]
            results = tuple(v for op in run for v in op.defines if last_use[v] >= end)
            if results and room(segment := Segment(run, results)) >= 0:
                yield segment
                start = end - 1
                break
        start += 1
