"""`Split`: a planned call, for reading and, if it was traced, for running by hand."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tracesplit import progress
from tracesplit.errors import TraceError
from tracesplit.ir import Trace
from tracesplit.limits import format_bytes
from tracesplit.live import Summary
from tracesplit.reconstructor import Saved
from tracesplit.report import Report
from tracesplit.report.facts import facts_of
from tracesplit.report.saved_values import SavedValue
from tracesplit.report.timeline import TimelineSource
from tracesplit.report.traced import TracedSource
from tracesplit.runtime import manual
from tracesplit.runtime.manual import Gradients
from tracesplit.runtime.step import Step
from tracesplit.tracer import Call


@dataclass(frozen=True)
class FrontierPlan:
    peak_bytes: int
    relative_time: float
    """The predicted time of a step, divided by eager's."""


class Split:
    """A forward and a backward that fit the limits.

    A traced call's figures are predictions. A live call's cover the step so far, so read them
    after backward.
    """

    def __init__(self, ran: Step | Summary, function: Callable[..., Any]) -> None:
        self._ran, self._function = ran, function
        self.mode = "live" if isinstance(ran, Summary) else "traced"
        self._training = ran.training if isinstance(ran, Summary) else ran.choice.options.training
        self._resident = self._training.resident if self._training else 0
        """A `train_step`'s peaks count its parameters and its optimizer's state."""

    @property
    def _step(self) -> Step:
        if isinstance(self._ran, Summary):
            raise TraceError(f"This call ran live, so it has no trace. {self._ran.cause}")
        return self._ran.settled

    @cached_property
    def _source(self) -> TimelineSource:
        if isinstance(self._ran, Summary):
            return self._ran
        step, scalars = self._step, self._step.convention.returns.scalar_fields
        return TracedSource(step.choice, step.passes, manual.saved_spec(step), scalars)

    def forward(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Saved]:
        """Returns the outputs, without gradient history, and the pytree that backward reads."""
        return manual.forward(self._step, Call(args, kwargs, self._function))

    def backward(self, saved: Saved, cotangents: Any) -> Gradients:
        """Returns the gradients. `cotangents` is shaped like the outputs, with None if unused."""
        return manual.backward_by_hand(self._step, saved, cotangents)

    @property
    def forward_trace(self) -> Trace:
        return self._step.passes.forward

    @property
    def backward_trace(self) -> Trace:
        return self._step.passes.backward

    @property
    def peak_bytes(self) -> int:
        return self._ran.peak + self._resident

    @property
    def eager_peak_bytes(self) -> int:
        return self._ran.eager_peak + self._resident

    @property
    def min_peak_bytes(self) -> int:
        return self._source.smallest().peak + self._resident

    @property
    def saved_bytes(self) -> int:
        return sum(value.nbytes for value in self.saved_values)

    @cached_property
    def saved_values(self) -> tuple[SavedValue, ...]:
        return self._source.timeline().saved

    @property
    def frontier(self) -> tuple[FrontierPlan, ...]:
        """The undominated plans, from the smallest to the fastest."""
        return tuple(FrontierPlan(n + self._resident, time) for n, time in self._source.frontier())

    @property
    def optimality_gap(self) -> float:
        """The largest share of the step's time that a better plan within the limits could save."""
        return self._source.optimality_gap

    def report(self) -> Report:
        """Returns a report of where the memory goes, to read as text, as a page or as data."""
        with progress.shown("searching the other plans"):
            return Report(facts_of(self._source, self._training))

    def __repr__(self) -> str:
        return (
            f"Split({'live, ' * (self.mode == 'live')}peak {format_bytes(self.peak_bytes)} "
            f"of eager's {format_bytes(self.eager_peak_bytes)}, "
            f"saved {format_bytes(self.saved_bytes)}, "
            f"time {self._source.timeline().relative_time:.2f}x)"
        )
