"""The three stages that turn a call into code: trace, plan and lower.

The caller runs them inside `planner.planning()`. Nothing of the user's step runs here.
"""

import copy
import functools
from collections.abc import Callable

import torch

from tracesplit import compat, fusion, planner, progress, tracer
from tracesplit.errors import TraceError, as_recording_failure
from tracesplit.ir.resizing import Resizer
from tracesplit.kernels import Operands, devices_of
from tracesplit.kernels.devices import CPU
from tracesplit.kernels.host_memory import is_worth_trimming
from tracesplit.options import Options
from tracesplit.planner import SearchResult, SizedPlan, TracedCall
from tracesplit.reconstructor import reconstruct
from tracesplit.runtime.chain import Chain
from tracesplit.runtime.step import Step
from tracesplit.tracer import Bound, Call, SizeHistory


def trace(
    call: Call,
    options: Options,
    history: SizeHistory | None = None,
    device: torch.device | None = None,
) -> TracedCall:
    """Records forward and backward. Raises `RecordingFailed`.

    The trace has a symbol for each size that has changed since the calls in `history`.
    """
    progress.set_stage(progress.TRACING)
    may_go_live = history is not None and options.mode == "auto"
    shrink = functools.partial(planner.shrunk, options) if options.budget else None
    trace_options = tracer.TraceOptions(
        options.outputs,
        may_go_live,
        shrink,
        needs_trace=not options.exact,
        splits_uses=options.is_part and options.exact,
        only_loss=options.training is not None,
        has_gradients=torch.is_grad_enabled(),
        device=device,
    )
    with as_recording_failure():
        if problem := compat.why_no_traces():
            raise TraceError(problem)
        options.check_traceable()
        if history is None:
            program = tracer.trace(call, trace_options)
        else:
            program = tracer.generalised(call, history, trace_options)
        bound = program.convention.bind(call)

    def retrace(other: Options) -> TracedCall:
        return trace(call, other, history if other is options else None, device)

    return TracedCall(program, program.convention.lineage.usual, bound, retrace)


def plan(traced: TracedCall, options: Options) -> SearchResult:
    """Rewrites the trace, measures its ops, and searches for plans at the call's sizes.

    If no plan fits, and no later call could have other sizes or more room, it raises `BudgetError`.
    """
    with traced.program.convention.plainly():
        step_planner = planner.StepPlanner.measured(traced, options)
        progress.set_stage(progress.SEARCHING)
        result = SearchResult(step_planner)
    if result.refusal is not None and not result.serves_other_calls:
        raise copy.copy(result.refusal)
    return result


def lower(plan: SizedPlan, bound: Bound) -> Callable[[SizedPlan, int], Chain]:
    """Writes a plan out as two passes. Its code then serves all sizes.

    Returns a function that takes the plan at a call's sizes, and eager's peak there.
    """
    search, (schedule, priced) = plan.search, plan.general.scheduled
    arguments, symbols = search.program.convention.arguments, search.program.symbols
    trims = is_worth_trimming(search.options.budget) and devices_of(priced.joint.forward) == (CPU,)
    passes = reconstruct(priced, schedule, arguments.labels, tuple(symbols.sources), trims)
    step = functools.partial(
        Step, search.program, search.cotangents, search.structures, plan.choice()
    )
    plain = Chain(step(passes))
    tensors = arguments.tensors(bound)
    if search.options.executor != "inductor" or any(t.is_meta for t in tensors.values()):
        return plain.at
    progress.set_stage("compiling kernels")
    sizes = fusion.KernelSizes(tuple(symbols.values), Resizer(bound.sizes), plan.peaks_around())
    operands = Operands(*sizes.settled(([priced.joint], tensors)))
    passes, holds = fusion.fused(passes, priced, schedule, operands, sizes)
    fused = Chain(step(passes))
    return lambda at, eager: (fused if holds(at.values, at.peak) else plain).at(at, eager)
