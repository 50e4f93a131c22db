"""`Split`: a planned call, for reading and, if it was traced, for running by hand."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tracesplit.errors import TraceError
from tracesplit.ir import Trace
from tracesplit.live import Summary
from tracesplit.options import format_bytes
from tracesplit.planner import Choice
from tracesplit.reconstructor import Saved
from tracesplit.report import Report, progress
from tracesplit.report.facts import facts_of
from tracesplit.report.saved_values import SavedValue, saved_values
from tracesplit.runtime import manual
from tracesplit.runtime.manual import Gradients
from tracesplit.runtime.step import Step


@dataclass(frozen=True)
class FrontierPlan:
    peak_bytes: int
    relative_time: float
    """Predicted step time over eager's."""


class Split:
    """A forward and a backward that fit the limits. All figures are predictions."""

    mode = "traced"

    def __init__(self, step: Step, function: Callable[..., Any]) -> None:
        self._planned = step
        self._function = function

    @property
    def _step(self) -> Step:
        return self._planned.settled

    @property
    def _choice(self) -> Choice:
        return self._step.choice

    def forward(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Saved]:
        """The outputs, without gradient history, and the pytree of what backward reads."""
        return manual.forward(self._step, (args, kwargs, self._function))

    def backward(self, saved: Saved, cotangents: Any) -> Gradients:
        """The gradients. `cotangents` is shaped like the outputs, with None for those unused."""
        return manual.backward_by_hand(self._step, saved, cotangents)

    @property
    def forward_trace(self) -> Trace:
        return self._step.passes.forward

    @property
    def backward_trace(self) -> Trace:
        return self._step.passes.backward

    @property
    def peak_bytes(self) -> int:
        return self._planned.peak

    @property
    def eager_peak_bytes(self) -> int:
        return self._planned.eager_peak

    @property
    def min_peak_bytes(self) -> int:
        return min(self._choice.smallest.plan.peak, self.peak_bytes)

    @property
    def saved_bytes(self) -> int:
        return sum(value.nbytes for value in self.saved_values)

    @cached_property
    def saved_values(self) -> tuple[SavedValue, ...]:
        return saved_values(self._choice, manual.saved_spec(self._step))

    @property
    def frontier(self) -> tuple[FrontierPlan, ...]:
        """The undominated plans, from the smallest to the fastest."""
        choice = self._choice
        return tuple(FrontierPlan(p.peak, choice.relative_time(p)) for p, _ in choice.frontier)

    @cached_property
    def optimality_gap(self) -> float:
        """The most of the step's predicted time that a better plan within the limits could save."""
        time = self._choice.chosen.plan.time
        return 1 - self._choice.least_time() / time if time else 0.0

    def report(self) -> Report:
        """Where the memory goes, as text, as a page or as data."""
        with progress.shown() as shown:
            shown.stage = "searching the other plans"
            scalars = self._step.convention.returns.scalar_fields
            return Report(facts_of(self._choice, self._step.passes, self.saved_values, scalars))

    def _relative_time(self) -> float:
        return self._choice.relative_time(self._choice.chosen.plan)

    def __repr__(self) -> str:
        return (
            f"Split({'live, ' * (self.mode == 'live')}peak {format_bytes(self.peak_bytes)} "
            f"of eager's {format_bytes(self.eager_peak_bytes)}, "
            f"saved {format_bytes(self.saved_bytes)}, "
            f"time {self._relative_time():.2f}x)"
        )


class LiveSplit(Split):
    """A live call. Its figures cover the step so far, so read them after backward."""

    mode = "live"

    def __init__(self, summary: Summary) -> None:
        self._summary = summary

    @property
    def _step(self) -> Step:
        raise TraceError(f"This call ran live, so it has no trace. {self._summary.cause}")

    @property
    def peak_bytes(self) -> int:
        return self._summary.log.peak

    @property
    def eager_peak_bytes(self) -> int:
        return self._summary.log.eager_peak

    @property
    def min_peak_bytes(self) -> int:
        return self._summary.min_peak

    @cached_property
    def saved_values(self) -> tuple[SavedValue, ...]:
        return self._summary.saved_values()

    @property
    def frontier(self) -> tuple[FrontierPlan, ...]:
        return tuple(FrontierPlan(*plan) for plan in self._summary.frontier())

    @property
    def optimality_gap(self) -> float:
        return self._summary.optimality_gap()

    def report(self) -> Report:
        with progress.shown() as shown:
            shown.stage = "searching the other plans"
            return Report(self._summary.facts())

    def _relative_time(self) -> float:
        return self._summary.relative(self._summary.seconds)
