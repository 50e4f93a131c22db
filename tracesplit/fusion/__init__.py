"""Finished passes -> the same, with short runs of ops compiled into kernels by Inductor.

Given a whole pass, Inductor orders and frees as it likes, and the plan's peak is lost. So it gets
only segments. A kernel is used only if, as measured, it is quick and fits under that peak. Matmuls
are offered another library on the same terms.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tracesplit import costs
from tracesplit.fusion import matmuls
from tracesplit.fusion.forecasts import forecasts_of
from tracesplit.fusion.segments import Segment, is_fusable, kernel_op, require_compiler
from tracesplit.ir import Op, Trace
from tracesplit.ir.checker import check
from tracesplit.ir.dataflow import last_uses
from tracesplit.ir.resizing import Resizer
from tracesplit.ir.sizes import evaluated, largest, names_for, tuple_of
from tracesplit.kernels import Operands, devices_of, measure, size_on
from tracesplit.partitioner import Schedule
from tracesplit.reconstructor import Passes

__all__ = ["Fused", "Sizes", "fused"]

_LONGEST = 48
_BENEFIT_OF_DOUBT = 2.0
"""Single ops are timed on operands in the cache. In a run they take about twice as long."""
_CLEAR_WIN = 0.9
"""A matmul changes library only for less than this share of its time."""
_MOST_KERNELS = 20
_LEAST_SHARE = 0.002
"""Of the step's time, that equal segments must take together to be worth a compilation."""


class Sizes(NamedTuple):
    """A trace without symbols has `()` for all values."""

    traced: tuple[int, ...]
    settled: Resizer
    """To those of this call, at which kernels are measured."""
    peaks: Mapping[tuple[int, ...], int]
    """The plan's peak at the values that kernels must fit, this call's first."""


class Fused(NamedTuple):
    passes: Passes
    holds: Callable[[Sequence[int], int], bool]
    """Whether the kernels are valid at these values of the symbols, and stay under this peak."""


def fused(
    passes: Passes, priced: costs.PricedTrace, schedule: Schedule, operands: Operands, sizes: Sizes
) -> Fused:
    timed = costs.resized(priced, sizes.settled).problem
    forecasts = forecasts_of(passes, priced.problem, schedule, timed)
    devices = devices_of(forecasts)
    require_compiler(devices[0])
    peaks = [(names_for(values), peak) for values, peak in sizes.peaks.items()]

    def need(segment: Segment) -> int:
        made = sum(size_on(value, devices) for value in segment.results)
        return forecasts[segment.ops[0]].live_bytes + made

    def fits(segment: Segment, workspace: int = 0) -> bool:
        return all(evaluated(need(segment) + workspace, names) <= peak for names, peak in peaks)

    def seconds(ops: Iterable[Op]) -> float:
        return sum(forecasts[op].seconds for op in ops if op in forecasts)

    def worth(segments: list[Segment]) -> float:
        return seconds(segments[0].ops) * len(segments)

    replaced: dict[Op, Op | None] = {}
    needs: set[int] = set()

    def offer(op: Op, segment: Segment, most_time: float, least_workspace: int = 0) -> None:
        if not fits(segment, least_workspace) or not _accepts([op], sizes.settled.values):
            return
        measure([sizes.settled(op)], operands, peaks[0][1], may_skip=True)
        (cost,) = costs.Formulas(sizes.settled).upper([op])
        workspace = largest(cost.workspace, least_workspace)
        is_quick = cost.time < most_time * seconds(segment.ops)
        if cost.layouts and is_quick and fits(segment, workspace):
            replaced.update({**dict.fromkeys(segment.ops), segment.ops[0]: op})
            needs.add(need(segment) + workspace)

    equal: dict[Any, list[Segment]] = defaultdict(list)
    for trace in (passes.forward, passes.backward):
        for segment in _segments(trace, forecasts, fits):
            equal[segment.key].append(segment)
    least = _LEAST_SHARE * seconds(forecasts)
    worthy = [same for same in equal.values() if worth(same) >= least]
    for segments in sorted(worthy, key=worth, reverse=True)[:_MOST_KERNELS]:
        for segment in segments:
            if kernel := kernel_op(segment, sizes.traced):
                offer(kernel, segment, _BENEFIT_OF_DOUBT)
    for op in forecasts:
        if other := matmuls.alternative(op):
            offer(other, Segment((op,), op.defines), _CLEAR_WIN, matmuls.most_workspace(other))

    def rewritten(trace: Trace) -> Trace:
        ops = filter(None, (replaced.get(op, op) for op in trace.ops))
        return check(dataclasses.replace(trace, ops=tuple(ops)))

    forward, backward = rewritten(passes.forward), rewritten(passes.backward)
    kernels = {op.target: op for op in replaced.values() if op}.values()
    holds = functools.partial(_holds, list(kernels), tuple_of(needs))
    return Fused(dataclasses.replace(passes, forward=forward, backward=backward), holds)


def _holds(kernels: Sequence[Op], needs: Any, values: Sequence[int], peak: int) -> bool:
    return max(eval(needs, names_for(values)), default=0) <= peak and _accepts(kernels, values)


def _accepts(kernels: Sequence[Op], values: Sequence[int]) -> bool:
    """Inductor may have relied on more than the trace's own conditions."""
    return all(op.target.accepts(values) for op in kernels if hasattr(op.target, "accepts"))


def _segments(
    trace: Trace, forecasts: Container[Op], fits: Callable[[Segment], bool]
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
            if results and fits(segment := Segment(run, results)):
                yield segment
                start = end - 1
                break
        start += 1
