"""Compiles short runs of a plan's ops, called segments, into kernels with Inductor.

Given a whole pass, Inductor would reorder and free as it likes, and the plan's peak would be lost.
A segment's kernel is used only if a measurement shows that it is quick, and that it fits under that
peak. A matmul is moved to oneDNN on the same terms.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tracesplit import costs
from tracesplit.fusion import matmuls
from tracesplit.fusion.planned import planned_ops
from tracesplit.fusion.segments import Segment, is_fusable, kernel_op, require_compiler
from tracesplit.ir import Op, Resizer, Trace
from tracesplit.ir.checker import check
from tracesplit.ir.dataflow import last_uses
from tracesplit.ir.sizes import evaluated, largest, names_for, tuple_of
from tracesplit.kernels import Operands, devices_of, measure, size_on
from tracesplit.kernels.host_memory import trim_if_grown
from tracesplit.partitioner import Schedule
from tracesplit.reconstructor import Passes

_LONGEST = 48
"""The most ops in a segment."""
_COLD_CACHE = 2.0
"""Single ops are timed on operands in the cache. Within a step they take about twice as long."""
_CLEAR_WIN = 0.9
"""A matmul changes library only for less than this share of its time."""
_MOST_KERNELS = 20
_LEAST_SHARE = 0.002
"""The share of the step's time that equal segments must take together to be worth compiling."""


class KernelSizes(NamedTuple):
    """The sizes for which kernels are made. A trace without symbols has `()` as their values."""

    traced: tuple[int, ...]
    """The values that the symbols had when the trace was recorded."""
    settled: Resizer
    """Converts formulas to the sizes of this call, at which kernels are measured."""
    peaks: Mapping[tuple[int, ...], int]
    """The plan's peak at each of the sizes that kernels must fit, with this call's first."""


class Fused(NamedTuple):
    passes: Passes
    holds: Callable[[Sequence[int], int], bool]
    """Whether the kernels are valid at these values of the symbols, and stay under this peak."""


def fused(
    passes: Passes,
    priced: costs.PricedTrace,
    schedule: Schedule,
    operands: Operands,
    sizes: KernelSizes,
) -> Fused:
    timed = costs.resized(priced, sizes.settled).problem
    planned = planned_ops(passes, priced.problem, schedule, timed)
    devices = devices_of(planned)
    require_compiler(devices[0])
    peaks = [(names_for(values), peak) for values, peak in sizes.peaks.items()]

    def bytes_after(segment: Segment) -> int:
        made = sum(size_on(value, devices) for value in segment.results)
        return planned[segment.ops[0]].live_bytes + made

    def fits(segment: Segment, workspace: int = 0) -> bool:
        level = bytes_after(segment) + workspace
        return all(evaluated(level, names) <= peak for names, peak in peaks)

    def seconds(ops: Iterable[Op]) -> float:
        return sum(planned[op].seconds for op in ops if op in planned)

    replaced: dict[Op, Op | None] = {}
    levels: set[int] = set()

    def try_replacing(op: Op, segment: Segment, most_time: float, least_workspace: int = 0) -> None:
        if not fits(segment, least_workspace) or not _accepts([op], sizes.settled.values):
            return
        measure([sizes.settled(op)], operands, peaks[0][1], may_skip=True)
        (cost,) = costs.CostFormulas(sizes.settled).upper([op])
        workspace = largest(cost.workspace, least_workspace)
        is_quick = cost.time < most_time * seconds(segment.ops)
        if cost.layouts and is_quick and fits(segment, workspace):
            replaced.update({**dict.fromkeys(segment.ops), segment.ops[0]: op})
            levels.add(bytes_after(segment) + workspace)

    segments = (s for t in (passes.forward, passes.backward) for s in _segments(t, planned, fits))
    for segment in _worth_compiling(segments, seconds, _LEAST_SHARE * seconds(planned)):
        if kernel := kernel_op(segment, sizes.traced):
            try_replacing(kernel, segment, _COLD_CACHE)
    for op in planned:
        if other := matmuls.alternative(op):
            alone = Segment((op,), op.defines)
            try_replacing(other, alone, _CLEAR_WIN, matmuls.most_workspace(other))

    def rewritten(trace: Trace) -> Trace:
        ops = filter(None, (replaced.get(op, op) for op in trace.ops))
        return check(dataclasses.replace(trace, ops=tuple(ops)))

    forward, backward = rewritten(passes.forward), rewritten(passes.backward)
    kernels = {op.target: op for op in replaced.values() if op}.values()
    holds = functools.partial(_holds, list(kernels), tuple_of(levels))
    return Fused(dataclasses.replace(passes, forward=forward, backward=backward), holds)


def _worth_compiling(
    segments: Iterable[Segment], seconds: Callable[[Iterable[Op]], float], least: float
) -> list[Segment]:
    """Returns the segments that take the most time, counting equal ones together."""
    equal: dict[Any, list[Segment]] = defaultdict(list)
    for segment in segments:
        equal[segment.key].append(segment)
    total = {key: seconds(same[0].ops) * len(same) for key, same in equal.items()}
    slowest = sorted(total, key=total.__getitem__, reverse=True)[:_MOST_KERNELS]
    return [segment for key in slowest if total[key] >= least for segment in equal[key]]


def _holds(kernels: Sequence[Op], levels: Any, values: Sequence[int], peak: int) -> bool:
    return max(eval(levels, names_for(values)), default=0) <= peak and _accepts(kernels, values)


def _accepts(kernels: Sequence[Op], values: Sequence[int]) -> bool:
    """Whether Inductor's own guards hold. It may have assumed more than the trace does."""
    return all(op.target.accepts(values) for op in kernels if hasattr(op.target, "accepts"))


def _segments(
    trace: Trace, planned: Container[Op], fits: Callable[[Segment], bool]
) -> Iterator[Segment]:
    """Yields the longest runs of ops whose results fit beside all that was live before them."""
    ops, start = tuple(op for op in trace.ops if op.target is not trim_if_grown), 0
    last_use = last_uses(ops)
    last_use.update((value, len(ops)) for values in trace.returns for value in values)
    can_fuse = [is_fusable(op) for op in ops]
    while start < len(ops):
        stop = start
        while stop < min(start + _LONGEST, len(ops)) and can_fuse[stop]:
            stop += 1
        for end in range(stop, start + 1, -1) if ops[start] in planned else ():
            run = ops[start:end]
            results = tuple(v for op in run for v in op.defines if last_use[v] >= end)
            if results and fits(segment := Segment(run, results)):
                yield segment
                start = end - 1
                break
        start += 1
