"""What earlier steps say about the calls to come, and the fastest combination of their plans.

Backward usually runs the calls in reverse. Then the peak of a call and of all that follow it is
`max(own peak + what those leave behind, what it holds + their peak)`. Working back from the last
call gives, for each call, the least time in which the later ones can run within any room.
"""

import bisect
import enum
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from tracesplit.planner.alternatives import peak_if_repeated

_MOST_POINTS = 200


class PlanCost(NamedTuple):
    """One plan of one call."""

    held: int
    """The bytes that are live between its passes, outputs included."""
    peak: int
    seconds: float

    @property
    def peak_if_repeated(self) -> int:
        """Returns the peak if eight such calls came first. With no profile, a call minimises it."""
        return peak_if_repeated(self.peak, self.held)


class PlanOptions(NamedTuple):
    """All the plans of one call, and the bytes of its outputs and of their cotangents."""

    plans: tuple[PlanCost, ...]
    eager: PlanCost
    outputs: int
    cotangents: int


class CallProfile(NamedTuple):
    """One call, as it stood when the step's backward began."""

    options: PlanOptions
    waiting: int = 0
    """The bytes of its cotangents, if they come before later calls have run their backward."""
    left: int = 0
    """The gradients and outputs of later calls that are live during its backward."""
    gradients: int = 0

    def merged(self, other: "CallProfile") -> "CallProfile":
        options = max(self.options, other.options, key=lambda options: options.eager.held)
        return CallProfile(options, *map(max, self[1:], other[1:]))


class BackwardOrder(enum.IntEnum):
    """How a step runs its backwards. Plans that fit one kind also fit the kinds before it."""

    REVERSED = 0
    ANY = 1
    """A backward begins while later calls still await theirs."""
    RETAINED = 2
    """A traced call runs its backward with `retain_graph`, and so frees nothing that it saved."""


class _Frontier(NamedTuple):
    """Rising peaks, and the least time at each."""

    peaks: Sequence[int]
    seconds: Sequence[float]

    @staticmethod
    def of(points: list[tuple[int, float]]) -> "_Frontier":
        kept = [min(points)]
        for point in sorted(points):
            if point[1] < kept[-1][1]:
                kept.append(point)
        step = len(kept) // _MOST_POINTS + 1
        return _Frontier(*zip(*kept[:-1:step], kept[-1], strict=True))

    def time_within(self, room: float) -> float:
        return self.seconds[max(bisect.bisect(self.peaks, room) - 1, 0)]


class StepProfile:
    """One sequence of calls that has been seen, with each call at the largest that it has been."""

    def __init__(
        self, calls: tuple[CallProfile, ...], order: BackwardOrder = BackwardOrder.REVERSED
    ) -> None:
        self.calls, self.order = calls, order
        self.variants: dict[BackwardOrder, StepProfile] = {}

    def merged(self, calls: Sequence[CallProfile]) -> "StepProfile":
        merged = tuple(map(CallProfile.merged, self.calls, calls))
        return self if merged == self.calls else StepProfile(merged, self.order)

    def allowing(self, order: BackwardOrder) -> "StepProfile":
        """Returns a profile that covers this order of backwards too."""
        if order <= self.order:
            return self
        return self.variants.setdefault(order, StepProfile(self.calls, order))

    def peak(self, call: CallProfile, plan: PlanCost) -> int:
        """A retained graph keeps its saved tensors, and a second backward finds its gradients."""
        is_retained = self.order is BackwardOrder.RETAINED
        return plan.peak + (plan.held + call.gradients if is_retained else 0)

    def held(self, call: CallProfile, plan: PlanCost) -> int:
        """A backward that may come at any moment needs its whole peak set aside."""
        return plan.held if self.order is BackwardOrder.REVERSED else self.peak(call, plan)

    def scale(self, position: int, options: PlanOptions) -> float:
        """Returns how much larger a call is now than in the profile."""
        return (options.eager.held + 1) / (self.calls[position].options.eager.held + 1)

    @cached_property
    def eager_peak(self) -> int:
        peak = 0
        for options, waiting, left, _ in reversed(self.calls):
            peak = max(options.eager.peak + left, options.eager.held + waiting + peak)
        return peak

    @cached_property
    def after(self) -> list[_Frontier]:
        """The frontier of all the calls that follow each call.

        A step of several calls may have one more the next time, so the last leaves room for that.
        """
        smallest = min(self.calls[-1].options.plans, key=lambda plan: plan.peak_if_repeated)
        frontiers = [_Frontier([smallest.peak if self.calls[1:] else 0], [0.0])]
        for call in reversed(self.calls[1:]):
            own = [
                (self.peak(call, plan) + call.left, self.held(call, plan) + call.waiting, plan)
                for plan in call.options.plans
            ]
            points = [
                (max(peak, held + later), plan.seconds + seconds)
                for peak, held, plan in own
                for later, seconds in zip(*frontiers[-1], strict=True)
            ]
            frontiers.append(_Frontier.of(points))
        return frontiers[::-1]

    def least_room(self, position: int, options: PlanOptions, plan: PlanCost) -> float:
        """Returns the least room in which a call and the later ones can run, if it takes the plan.

        Later calls are expected to grow and shrink with this one, but there is room for their
        smallest plans even if they do not shrink.
        """
        call, scale = self.calls[position], self.scale(position, options)
        held, growth = self.held(call, plan) + call.waiting * scale, max(scale, 1)
        loss = plan.held + 3 * options.cotangents  # The caller may compute one from the outputs.
        later = self.after[position].peaks[0] * growth
        return max(self.peak(call, plan) + call.left * growth, held + later, loss)

    def best(
        self, position: int, options: PlanOptions, plans: Sequence[PlanCost], room: float
    ) -> PlanCost:
        """Returns the plan that makes the step fastest within `room`, or else smallest."""
        call, later = self.calls[position], self.after[position]
        scale = self.scale(position, options)

        def rank(plan: PlanCost) -> tuple[float, float, int]:
            held = self.held(call, plan) + call.waiting * scale
            seconds = plan.seconds + scale * later.time_within((room - held) / scale)
            return max(self.least_room(position, options, plan), room), seconds, plan.peak

        return min(plans, key=rank)
