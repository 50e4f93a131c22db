"""The bytes that `budget` allows a live step, whose eager peak is known only when it has ended."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from tracesplit.errors import Warner
from tracesplit.ir import Origin
from tracesplit.limits import Limit, format_bytes
from tracesplit.live.part_plans import Surroundings
from tracesplit.live.records import Records
from tracesplit.live.refusals import refusal
from tracesplit.live.store import DeviceBytes


@dataclass
class LiveHistory:
    """What the steps of one compiled callable have shown."""

    warn: Warner
    may_chunk: bool
    """Whether `exact=False` would be a way to a lower peak."""
    largest_forward: int = 0
    """The highest eager peak that a recorded forward has had."""
    least_share: float = 0.0
    """The peak of the smallest plan for a recorded step, as a share of eager's."""
    eager_correction: float = 1.0
    """The ratio of eager's real peak to its estimate, in the latest step under a shared budget."""
    refusals: int = 0
    refusals_with_parts: int = 0
    was_audited: bool = False
    has_unseen_writes: bool = False
    """Whether some step's memory was changed without a watched op."""
    largest_literal: int = 0
    """The size of the largest tensor that a forward has made from Python data."""
    raw_functions: set[type] = field(default_factory=set)
    """The custom Functions that have been seen to use raw kernels."""
    has_plain_checkpoints: bool = False
    """Whether one of the program's checkpoints has been left to torch."""
    has_run_backward: bool = False
    has_higher_order: bool = False
    """Whether a backward has run inside forward, or with `create_graph`."""
    watches_gradients: bool = False
    """Whether the program has asked for the gradients of other tensors than leaves."""
    surroundings: dict[Hashable, Surroundings] = field(default_factory=dict)
    records: Records = field(default_factory=Records)
    matched: set[object] = field(default_factory=set)
    """The patterns of `save` and `recompute` that have named an op."""


class StepLimits:
    def __init__(self, budget: Limit | None, history: LiveHistory) -> None:
        self.budget, self.history = budget, history
        self.is_bytes = budget is not None and budget.nbytes is not None
        self.hard_limit = budget.at(0).most if budget and self.is_bytes else math.inf
        """An op that would pass this many bytes is refused."""
        self.shared_target = budget.at(0).target if budget and budget.is_soft else math.inf
        """The target of a shared budget. Values are dropped to stay below this too."""
        self.reclaim: Callable[[], int] = lambda: 0
        """Makes the other calls of a shared budget free memory, and returns the bytes freed."""
        self.update: Callable[[], None] = lambda: None
        """Lets a shared budget set the limits for a backward that is about to begin."""
        self.report_eager_peak: Callable[[int], None] = lambda nbytes: None
        self.share = float(budget.share) if budget and budget.share else history.least_share
        self.resident = budget.resident if budget and not budget.is_min else 0
        self.gradients = 0
        """The bytes of the leaves' gradients, below which no step ends."""
        self.surplus = 0
        """The most bytes that an op has taken beyond eager's because it was watched."""
        self.unseen = self.copies = 0
        """Small additions to eager's memory: Python numbers, and copies of buffers."""
        self.persistent = 0
        """The workspace that BLAS has taken for good in this step."""
        self.working = 0
        """The bytes that a shared budget wants free of saved tensors, for backward to work in."""
        self.forward_peak = 0
        self.for_optimizer = 0
        """The most bytes that an optimizer may take during backward."""

    def set_bytes(self, nbytes: int) -> None:
        self.budget, self.hard_limit, self.is_bytes = Limit(nbytes), nbytes, True

    def target(self, pool: DeviceBytes, coming: int) -> float:
        """Returns the most bytes that should be live. A share is of eager's peak so far."""
        if self.budget is None or self.is_bytes:
            return min(self.hard_limit, self.shared_target)
        share = self._share_of(max(pool.eager_peak, pool.eager + coming))
        return max(share, pool.peak, self.gradients + coming)

    def step_limit(self, pool: DeviceBytes) -> int | None:
        """Returns the limit of this step, as far as it has run."""
        budget = self.budget
        return None if budget is None or budget.is_min else budget.at(pool.eager_peak).target

    def allowed(self, pool: DeviceBytes, coming: int = 0) -> float:
        """Returns the most bytes that may be live without an error."""
        if self.is_bytes or self.hard_limit == math.inf:
            return self.hard_limit + self.persistent
        eager = max(pool.eager_peak, pool.eager + coming)
        return max(self.hard_limit, self._share_at_most(eager)) + self.persistent

    def _share_of(self, eager: int) -> float:
        return self.share * (eager + self.resident) - self.resident

    def _share_at_most(self, eager: int) -> int:
        return int(self._share_of(eager + self.surplus)) + self.unseen + self.copies

    def end_forward(self, pool: DeviceBytes) -> None:
        """Sets a hard limit for a call that is no larger than an earlier one."""
        budget = self.budget
        if budget and budget.share and 0 < pool.eager_peak <= self.history.largest_forward:
            self.hard_limit = self._share_at_most(budget.largest_eager)
        self.forward_peak = pool.eager_peak

    def end_backward(self, pool: DeviceBytes, op: str, origin: Origin) -> bool:
        """Returns whether the step has kept its limit."""
        self.report_eager_peak(pool.eager_peak)
        if self.budget is None or self.budget.share is None:
            return pool.peak <= self.hard_limit
        self.budget.admit(pool.eager_peak)
        history, largest = self.history, self.budget.largest
        is_first = not history.largest_forward
        history.largest_forward = max(history.largest_forward, self.forward_peak)
        if pool.peak > max(largest, self._share_at_most(pool.eager_peak)):
            if not is_first:  # An error in a variable would form a cycle that holds the batch.
                history.refusals += 1
                raise refusal(pool.peak, largest, op, origin, resident=self.resident)
            error = refusal(pool.peak, largest, op, origin, resident=self.resident)
            history.warn("share", f"{error} The first live step runs on, and later ones raise.")
        elif (excess := pool.peak - largest - self.unseen - self.copies) > 0:
            history.warn(
                "surplus",
                f"The live call passed its share of eager's peak by {format_bytes(excess)}, at "
                f"{op}. Eager adds up gradients in place, and a live call cannot.",
            )
        return pool.peak <= largest + self.unseen + self.copies
