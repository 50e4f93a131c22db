"""The memory of one step, op by op, in the same form for a traced plan and for a live call.

`Split` and the report read only what is defined here. A `Timeline` says what the step does, and is
cheap to make. What other plans would do takes a search, so the `TimelineSource` is asked for that
separately.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from tracesplit.ir import Value
from tracesplit.options import Way
from tracesplit.report.saved_values import SavedValue


class Site(NamedTuple):
    """An op's name, with the module and the line that called it. Empty at the end of the step."""

    op: str = ""
    module: str = ""
    source: str = ""


class Sample(NamedTuple):
    """One run of an op, with its time and the bytes that are allocated while it runs."""

    position: int
    site: Site
    seconds: float
    nbytes: int


class Allocation(NamedTuple):
    """A storage that exists from position `start` up to, and not including, position `end`."""

    value: Value
    nbytes: int
    site: Site
    start: int
    end: float
    is_gradient: bool
    is_rerun: bool
    """Whether a forward op made it. This matters only if it starts in backward."""
    is_output: bool
    is_saved: bool


@dataclass(frozen=True)
class Timeline:
    """A step on its fullest device. Positions count the ops in the order in which they run."""

    samples: Sequence[Sample]
    boundary: int
    """The position at which backward begins."""
    allocations: Sequence[Allocation]
    peak: Sample
    workspace: int | None
    """The bytes at the peak that belong to no storage. None stands for all that are left over."""
    incoming: int
    """The bytes of the cotangents, if they are not among the allocations."""
    saved: tuple[SavedValue, ...]
    seconds: float
    relative_time: float
    budget: int | None
    saved_budget: int | None
    eager_samples: Sequence[Sample]
    eager_boundary: int
    eager_peak: int
    eager_saved: int
    way: Way
    """When the optimizer runs, if the call is a `train_step`."""
    why_live: str | None = None
    code: tuple[object, object] | None = None
    """The forward and backward traces, which print as the code that runs."""

    @property
    def saved_bytes(self) -> int:
        return sum(value.nbytes for value in self.saved)


class SmallestPlan(NamedTuple):
    peak: int
    relative_time: float
    site: Site
    """The op that sets the peak."""


class TimelineSource(Protocol):
    """A traced plan or a live log. Every member but `timeline` may run a search."""

    def timeline(self) -> Timeline: ...

    def smallest(self) -> SmallestPlan: ...

    def frontier(self) -> list[tuple[int, float]]:
        """Returns the peak and the relative time of each undominated plan, smallest first."""

    def lower_floors(self) -> Sequence[tuple[dict[str, Any], int]]:
        """Returns other options that would lower the smallest peak, each with that peak."""

    @property
    def optimality_gap(self) -> float: ...
