"""What `budget` allows a live step, whose eager peak is known only when it has ended."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction

from tracesplit.errors import BudgetError
from tracesplit.ir import Origin
from tracesplit.live.scripts import Script
from tracesplit.live.store import Pool
from tracesplit.options import Limit, format_bytes
from tracesplit.planner.choice import remedy


@dataclass
class History:
    """What the steps of one compiled callable have shown."""

    warn: Callable[[object, str], None]
    """Takes a key and a message, and warns once for each key."""
    granted: int | None = None
    """The largest limit that a share has come to. None until a step has been recorded."""
    largest_forward: int = 0
    """The highest eager peak that a recorded forward has had."""
    least_share: float = 0.0
    """Of eager's peak, that of the smallest plan for a recorded step."""
    refusals: int = 0
    scripts: dict[object, Script] = field(default_factory=dict)
    matched: set[object] = field(default_factory=set)
    """The patterns of `save` and `recompute` that have named an op."""


class Limits:
    def __init__(self, budget: Limit, history: History) -> None:
        self.budget, self.history = budget, history
        self.ceiling: float = budget if isinstance(budget, int) else math.inf
        """An op that would pass this is refused."""
        self.target = math.inf
        """Values are dropped to stay below this too."""
        self.ask_for_room: Callable[[], int] = int
        """Under a shared budget, earlier calls may give up some bytes."""
        self.share = float(budget) if isinstance(budget, Fraction) else history.least_share
        self.gradients = 0
        """The bytes of the leaves' gradients, below which no step ends."""
        self.surplus = 0
        """The most that an op has taken beyond eager's, since it was watched."""
        self.unseen = self.copies = 0
        """Small additions to eager's memory: Python numbers, and copies of buffers."""
        self.forward_peak = 0

    @property
    def is_bytes(self) -> bool:
        return isinstance(self.budget, int)

    def aim(self, pool: Pool, coming: int) -> float:
        """The most that should be live. A share is of eager's peak so far, which can only rise."""
        if self.budget is None or self.is_bytes:
            return min(self.ceiling, self.target)
        share = self.share * max(pool.eager_peak, pool.eager + coming)
        return max(share, pool.peak, self.gradients + coming)

    def granted(self, pool: Pool) -> int | None:
        """The limit of this step, as far as it has run."""
        if not isinstance(self.budget, Fraction):
            return self.budget if isinstance(self.budget, int) else None
        return int(self.budget * pool.eager_peak)

    def most(self, pool: Pool, coming: int = 0) -> float:
        if self.is_bytes or self.ceiling == math.inf:
            return self.ceiling
        return max(self.ceiling, self._share_at_most(max(pool.eager_peak, pool.eager + coming)))

    def _share_at_most(self, eager: int) -> int:
        return int(self.share * (eager + self.surplus)) + self.unseen + self.copies

    def end_forward(self, pool: Pool) -> None:
        """A call that is no larger than an earlier one can be refused before its end."""
        history = self.history
        is_share = isinstance(self.budget, Fraction)
        if is_share and history.granted is not None and pool.eager_peak <= history.largest_forward:
            self.ceiling = history.granted + self._share_at_most(0)
        self.forward_peak = pool.eager_peak

    def end_backward(self, pool: Pool, op: str, origin: Origin) -> bool:
        """Returns whether the step has kept its limit."""
        if not isinstance(self.budget, Fraction):
            return pool.peak <= self.ceiling
        history, is_first = self.history, self.history.granted is None
        history.granted = max(history.granted or 0, self.granted(pool) or 0)
        history.largest_forward = max(history.largest_forward, self.forward_peak)
        if pool.peak > max(history.granted, self._share_at_most(pool.eager_peak)):
            if not is_first:
                history.refusals += 1
                raise refusal(pool.peak, history.granted, op, origin)
            error = refusal(pool.peak, history.granted, op, origin)
            history.warn("share", f"{error} The first live step runs on, and later ones raise.")
        elif (excess := pool.peak - history.granted - self.unseen - self.copies) > 0:
            history.warn(
                "surplus",
                f"The live call passed its share of eager's peak by {format_bytes(excess)}, at "
                f"{op}. Eager adds up gradients in place, and a live call cannot.",
            )
        return pool.peak <= history.granted + self.unseen + self.copies


def refusal(needed: int, limit: float, op: str, origin: Origin, cause: str = "") -> BudgetError:
    place = " in ".join(filter(None, (op, origin.module)))
    place += f" at {origin.source}" if origin.source else ""
    cause = cause or "with all dropped that can be rebuilt"
    message = (
        f"The live call is out of budget: {place} needs {format_bytes(needed)} ({needed:,} bytes) "
        f"{cause}, and budget={format_bytes(limit)} ({int(limit):,} bytes)."
    )
    return BudgetError(message + remedy("budget"), needed, op, origin.source)
