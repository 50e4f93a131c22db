"""Calls the stages in order: record, rewrite and measure, choose a plan, reconstruct, fuse.

A first call, a plan for other cotangents and an unplanned backward differ only in what they record.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from tracesplit import fusion, tracer
from tracesplit.errors import BudgetError, TraceError, as_recording_failure
from tracesplit.ir import Value
from tracesplit.ir.loader import no_collections
from tracesplit.kernels.devices import release_host_memory
from tracesplit.options import Options, is_function
from tracesplit.planner import (
    BackwardPlanner,
    Candidate,
    FinishedForward,
    Planner,
    StepPlanner,
    confirmed,
)
from tracesplit.reconstructor import Passes, reconstruct
from tracesplit.report import progress
from tracesplit.report.progress import Progress
from tracesplit.runtime.step import Resumed, Step
from tracesplit.tracer import LOCK, Call, Cotangents, Program


def prepare(call: Call, options: Options, device: torch.device | None = None) -> Step:
    """Traces and plans a call. Nothing of it runs. Raises `RecordingFailed`."""
    if functions := [each for each in (*options.save, *options.recompute) if is_function(each)]:
        name = functions[0].__name__
        raise TraceError(f"The options name {name}, and a trace has only the ops inside it.")
    lasting: dict[torch.device, int] = {}

    def planner_for(options: Options) -> StepPlanner:
        def record(again: bool) -> StepPlanner:
            shown.stage = progress.TRACING
            with as_recording_failure():
                program = tracer.trace(call, device, options.outputs)
            shown.stage = progress.MEASURING
            usual, bound = program.convention.lineage.usual, program.convention.bind(call)
            return StepPlanner(program, usual, bound, options, lasting)

        return confirmed(record)

    with _planning() as shown:
        planner = planner_for(options)
        try:
            return _step(planner, shown)
        except BudgetError as error:
            raise error.adding(planner.way_out(planner_for)) from None


def replan(program: Program, cotangents: Cotangents, bound: list[Any], options: Options) -> Step:
    """Plans a traced call for other cotangents. Raises `RecordingFailed`."""
    with _planning() as shown:
        planner = confirmed(
            lambda again: StepPlanner(program, cotangents, bound, options, {}, again)
        )
        return _step(planner, shown)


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
        passes = fusion.fused(passes, chosen.priced.problem, chosen.plan, planner.operands)
    resumer = UnplannedBackwards(FinishedForward.of(program, planner.choice))
    structures = planner.backward.structures
    return Step(program, planner.cotangents, structures, planner.choice, passes, resumer)


@contextlib.contextmanager
def _planning() -> Iterator[Progress]:
    try:
        with no_collections(), progress.shown() as shown:
            yield shown
    finally:
        release_host_memory()
