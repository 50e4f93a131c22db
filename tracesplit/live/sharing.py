"""A live call under a shared `Budget`. Its plan options are how much it drops when forward ends."""

import math
import weakref
from collections.abc import Sequence

from torch import Tensor

from tracesplit.budget import CallRecord, PlanCost, PlanOptions
from tracesplit.kernels.devices import CPU
from tracesplit.limits import Limit
from tracesplit.live.limits import LiveHistory, StepLimits
from tracesplit.live.memory_manager import MemoryManager

_EARLIER = "for its gradients to fit beside the backward of an earlier call"
_LATE = (
    "A live forward passed the shared Budget before earlier calls gave way to it. Later steps plan "
    "for it."
)
_LIVE_TARGET = 0.75
"""The share of the target of "auto" that a live call takes. Its evictions fragment a cache more."""
_LEVELS = 16
_REBUILT_AT_ONCE = 0.2
"""The share of the droppable bytes that backward needs at one time, at the least."""


def limits_for(budget: Limit | None, record: CallRecord | None, history: LiveHistory) -> StepLimits:
    if record is None:
        return StepLimits(budget, history)
    record.is_live = True
    if record.room == math.inf:
        return StepLimits(Limit(), history)
    # A share has no value in bytes until forward has ended.
    if (limit := record.budget.limit) and limit.share:
        return StepLimits(limit, history)
    limits = StepLimits(Limit(max(int(record.room) - record.extra, 0)), history)
    if record.budget.limit is None and record.budget.devices[0] != CPU:
        record.target *= _LIVE_TARGET
    limits.shared_target = max(record.target - record.extra, limits.hard_limit / 2)
    limits.reclaim = record.reclaim
    return limits


def join_budget(
    manager: MemoryManager, record: CallRecord, leaves: Sequence[Tensor], kept: int, cotangents: int
) -> None:
    """Chooses how much to hold until backward, and drops the rest for the sake of later calls.

    `kept` bytes are saved where they cannot be dropped.
    """
    device = record.budget.devices[0]
    pool, limits = manager.store.pools[device], manager.limits
    outputs = sum(version.size for version in manager.store.log.outputs if version.device == device)
    droppable = manager.evictor.droppable(device)
    fixed = max(pool.live - droppable, kept)
    whole = max(pool.eager - fixed, droppable)
    record.expect(leaves)
    rest = record.unadded_gradients
    versions = (lifetime.version for lifetime in manager.store.log.lifetimes)
    largest = max((version.size for version in versions if version.nbytes), default=0)
    working = 2 * max(pool.eager_peak - pool.eager, largest) + cotangents + record.extra
    working += sum(record.sources.values()) if rest is None else rest
    limits.working = working

    def cost_of(share: float) -> PlanCost:
        peak = fixed + int(max(share, _REBUILT_AT_ONCE) * whole) + working
        return PlanCost(
            fixed + int(share * whole), peak, (1 - share) ** 2 * manager.evictor.forward_time
        )

    costs = tuple(cost_of(level / _LEVELS) for level in range(_LEVELS + 1))
    history, estimate = limits.history, costs[-1].peak
    eager = costs[-1]._replace(peak=max(int(estimate * history.eager_correction), pool.eager_peak))
    chosen = record.choose(options := PlanOptions(costs, eager, outputs, cotangents))
    assert chosen is not None
    is_share = not limits.is_bytes
    if is_share and record.room < math.inf:
        _settle_share(manager, record, pool.peak)
    if lack := record.shortfall():
        needed = int(limits.hard_limit) + lack
        raise manager.refusal(needed, limits.hard_limit, *manager.peak_at, _EARLIER)
    manager.evictor.drop_down_to(device, pool.held - max(pool.live - chosen.held, 0))
    record.plan = chosen._replace(held=pool.live + manager.unseen(device))
    # The limit is a share of an estimate of eager's peak. The target uses the peak seen so far.
    overestimate = limits.share * (options.eager.peak - pool.eager_peak) if is_share else 0
    own, manager_ref, booked = weakref.ref(limits), weakref.ref(manager), pool.held

    def set_backward_limit(nbytes: float) -> None:
        if (limits := own()) is not None and limits.is_bytes:
            limits.hard_limit = nbytes - record.extra
            target = limits.hard_limit - (record.room - record.target)
            least = costs[0].peak if is_share else limits.shared_target
            limits.shared_target = max(target - overestimate, least)

    def give_up() -> int:
        """Drops all it can, and returns how much less the call holds than the budget has booked."""
        nonlocal booked
        if (manager := manager_ref()) is None:
            return 0
        with manager.store.lock:
            before = pool.live + booked - pool.held
            manager.evictor.drop_down_to(device, 0)
            booked = pool.held
            return before - pool.live

    def report_eager_peak(nbytes: int) -> None:
        history.eager_correction = nbytes / max(estimate, 1)
        record.budget.correct_eager_peak(record, nbytes)

    limits.report_eager_peak = report_eager_peak
    record.set_backward_room, record.give_up = set_backward_limit, give_up
    limits.update = record.update_room


def _settle_share(manager: MemoryManager, record: CallRecord, peak: int) -> None:
    """Turns a share into a limit in bytes, and refuses a forward that has passed it."""
    limits, was_over = manager.limits, peak > record.room - record.extra
    if was_over:
        record.reclaim()
    limits.set_bytes(max(int(record.room) - record.extra, 0))
    limits.reclaim = record.reclaim
    if peak > limits.hard_limit:
        raise manager.refusal(peak, limits.hard_limit, *manager.peak_at)
    if was_over:
        limits.history.warn("late", _LATE)
