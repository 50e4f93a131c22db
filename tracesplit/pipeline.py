"""Calls the stages in order: record, rewrite and measure, choose a plan, reconstruct, fuse.

A first call, a plan for other cotangents and an unplanned backward differ only in what they record.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import torch

from tracesplit import fusion, tracer
from tracesplit.errors import BudgetError, TraceError, as_recording_failure
from tracesplit.ir import Value
from tracesplit.ir.loader import no_collections
from tracesplit.ir.resizing import Resizer
from tracesplit.kernels import Operands
from tracesplit.kernels.devices import release_host_memory
from tracesplit.options import Options, is_function
from tracesplit.planner import (
    BackwardPlanner,
    Candidate,
    Choice,
    FinishedForward,
    Ladder,
    Pick,
    Planner,
    Rung,
    StepPlanner,
    confirmed,
    shrunk,
)
from tracesplit.reconstructor import Passes, reconstruct
from tracesplit.report import progress
from tracesplit.report.progress import Progress
from tracesplit.runtime.step import Resumed, Step
from tracesplit.tracer import LOCK, Call, Cotangents, History, Program


def prepare(
    call: Call,
    options: Options,
    device: torch.device | None = None,
    history: History | None = None,
    granted: int = 0,
) -> Step | Ladder:
    """Traces and plans a call. Nothing of it runs. Raises `RecordingFailed`.

    If sizes have changed since the calls in `history`, it gives plans for all sizes.
    """
    if functions := [each for each in (*options.save, *options.recompute) if is_function(each)]:
        name = functions[0].__name__
        raise TraceError(f"The options name {name}, and a trace has only the ops inside it.")
    lasting: dict[torch.device, int] = {}

    def planner_for(options: Options, history: History | None = None) -> StepPlanner:
        may_go_live = history is not None and options.mode == "auto" and options.exact
        shrink = None if options.budget is None else functools.partial(shrunk, options)
        brief = tracer.Brief(options.outputs, may_go_live, shrink)

        def record(again: bool) -> StepPlanner:
            shown.stage = progress.TRACING
            with as_recording_failure():
                if history is None:
                    program = tracer.trace(call, device, brief)
                else:
                    program = tracer.generalised(call, history, brief)
            shown.stage = progress.MEASURING
            usual, bound = program.convention.lineage.usual, program.convention.bind(call)
            return StepPlanner(program, usual, bound, options, lasting, granted=granted)

        return confirmed(record)

    with _planning() as shown:
        planner = planner_for(options, history)
        if planner.settled.values or options.shared:
            return _ladder(planner, shown, lambda: planner.way_out(planner_for))
        try:
            return _step(planner, shown)
        except BudgetError as error:
            raise error.adding(planner.way_out(planner_for)) from None


def replan(
    program: Program, cotangents: Cotangents, bound: list[Any], options: Options, granted: int
) -> Step:
    """Plans a traced call for other cotangents. Raises `RecordingFailed`."""
    with _planning() as shown:
        planner = confirmed(
            lambda again: StepPlanner(program, cotangents, bound, options, {}, again, granted)
        )
        return _step(planner, shown)


def ladder_for(
    program: Program, cotangents: Cotangents, bound: list[Any], options: Options
) -> Ladder:
    """Plans a trace with symbols at this call's sizes. Raises `RecordingFailed`."""
    with _planning() as shown:
        program, cotangents = program.at(resizer := Resizer(bound[-1], True)), resizer(cotangents)
        planner = confirmed(
            lambda again: StepPlanner(program, cotangents, bound, options, {}, again)
        )
        return _ladder(planner, shown, str)


def _ladder(planner: StepPlanner, shown: Progress, advice: Callable[[], str]) -> Ladder:
    shown.stage, planner.granted = "searching for plans", 0
    try:
        planner.choose()
    except BudgetError as error:
        is_share = isinstance(planner.options.budget, Fraction)
        return Ladder(planner, error.adding("" if is_share else advice()))
    return Ladder(planner, None)


def lowered(ladder: Ladder, rung: Rung) -> Step:
    """The step that has formulas for its sizes."""
    program, choice, (plan, priced) = ladder.program, ladder.choice_for(rung), rung.candidate
    labels, symbols = program.convention.arguments.labels, tuple(program.symbols.sources)
    with no_collections():
        passes = reconstruct(priced, plan.schedule, labels, symbols)
    return Step(
        program, ladder.cotangents, ladder.structures, choice, passes, _resumer(program, choice)
    )


def fused(
    step: Step, pick: Pick, bound: list[Any]
) -> tuple[Step, Callable[[Sequence[int], int], bool]]:
    """Such a step with compiled kernels, and `Fused.holds`."""
    program, (plan, priced), settled = step.program, pick.rung.candidate, Resizer(bound[-1])
    operands = Operands([], settled(program.convention.arguments.tensors(bound)))
    sizes = fusion.Sizes(tuple(program.symbols.values), settled, pick.ladder.peaks_around(pick))
    with _planning() as shown:
        shown.stage = "compiling kernels"
        passes, holds = fusion.fused(step.passes, priced, plan.schedule, operands, sizes)
    return Step(program, step.cotangents, step.structures, step.choice, passes, step.resumer), holds


def settled(step: Step, values: Sequence[int], granted: int) -> Step:
    """Such a step at plain sizes. It shares the generated code."""
    with no_collections():
        resizer = Resizer(values)
        program, choice = step.program.at(resizer), step.choice.at(resizer, granted)
        spec, saved = resizer((step.passes.spec, step.passes.saved))
        passes = dataclasses.replace(step.passes, spec=spec, saved=saved)
        cotangents, structures = resizer((step.cotangents, step.structures))
    plain = Step(program, cotangents, structures, choice, passes, _resumer(program, choice))
    return plain.at(Resizer(values[: len(program.symbols.values)]))


def _resumer(program: Program, choice: Choice) -> "UnplannedBackwards":
    return UnplannedBackwards(FinishedForward.of(program, choice))


class UnplannedBackwards:
    """Plans the backwards that a finished forward meets unplanned, each kind once."""

    def __init__(self, forward: FinishedForward) -> None:
        self.forward = forward
        self.natural = forward.autograd.natural
        self.known: dict[object, Resumed] = {}

    def backward(
        self,
        cotangents: Cotangents,
        leaves: Sequence[torch.Tensor],
        kept: Mapping[Value, torch.Tensor],
        create_graph: bool = False,
    ) -> Resumed:
        forward, key = self.forward, (cotangents, frozenset(kept), create_graph)
        working_sets: list[int] = []

        def record(again: bool) -> BackwardPlanner:
            backward = forward.autograd.backward(cotangents, create_graph, again)
            return BackwardPlanner(forward, backward, leaves, kept, working_sets)

        with LOCK:
            if key in self.known:
                return self.known[key]
            with _planning() as shown:
                planner = confirmed(record)
                chosen, passes = _lowered(planner, {}, shown)
            longer = forward.followed_by(planner.backward)
            next_order = UnplannedBackwards(longer) if longer else None
            resumed = Resumed(passes, planner.backward, chosen.plan.peak, next_order)
            self.known[key] = resumed
        return dataclasses.replace(resumed, peak=max(resumed.peak, planner.planning_peak(chosen)))


def _lowered(
    planner: Planner, labels: Mapping[Value, str], shown: Progress
) -> tuple[Candidate, Passes]:
    shown.stage = "searching for plans"
    chosen = planner.choose()
    return chosen, reconstruct(chosen.priced, chosen.plan.schedule, labels)


def _step(planner: StepPlanner, shown: Progress) -> Step:
    program = planner.program
    chosen, passes = _lowered(planner, program.convention.arguments.labels, shown)
    if planner.options.executor == "inductor" and planner.has_data:
        shown.stage = "compiling kernels"
        (plan, priced), sizes = chosen, fusion.Sizes((), planner.settled, {(): chosen.plan.peak})
        passes = fusion.fused(passes, priced, plan.schedule, planner.operands, sizes).passes
    resumer = _resumer(program, planner.choice)
    structures = planner.backward.structures
    return Step(program, planner.cotangents, structures, planner.choice, passes, resumer)


@contextlib.contextmanager
def _planning() -> Iterator[Progress]:
    try:
        with no_collections(), progress.shown() as shown:
            yield shown
    finally:
        release_host_memory()
