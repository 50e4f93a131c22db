"""A live call under a shared `Budget`. Its menu is how much it drops when forward ends."""

import math
import weakref
from collections.abc import Sequence
from fractions import Fraction

from torch import Tensor

from tracesplit.live.limits import History, Limits
from tracesplit.live.room import Room
from tracesplit.planner.shared import Menu, Offer, Visit

_EARLIER = "for its gradients to fit beside the backward of an earlier call"
_LATE = (
    "A live forward passed the shared Budget before earlier calls gave way to it. Later steps plan "
    "for it."
)
_LEVELS = 16
_REBUILT_AT_ONCE = 0.2
"""Of all that can be dropped, about the least that backward gets by with."""


def limits_for(visit: Visit, history: History) -> Limits:
    visit.is_live = True
    if visit.room == math.inf:
        return Limits("min", history)
    if isinstance(visit.ledger.limit, Fraction):  # Its bytes are known when forward has ended.
        return Limits(visit.ledger.limit, history)
    limits = Limits(max(int(visit.room) - visit.extra, 0), history)
    limits.target = max(visit.aim - visit.extra, limits.ceiling / 2)
    limits.ask_for_room = visit.reclaim
    return limits


def make_way(
    room: Room, visit: Visit, leaves: Sequence[Tensor], kept: int, cotangents: int
) -> None:
    """Leaves later calls their part. `kept` bytes are saved where they cannot be dropped."""
    device = visit.ledger.devices[0]
    pool, limits = room.store.pools[device], room.limits
    outputs = sum(cell.size for cell in room.store.log.outputs if cell.device == device)
    droppable = sum(c.size for c in room.store.held if c.can_rebuild and c.device == device)
    fixed = max(pool.live - droppable, kept)
    whole = max(pool.eager - fixed, droppable)
    rest = visit.expect(leaves)
    largest = max((life.cell.size for life in room.store.log.lives), default=0)
    working = 2 * max(pool.eager_peak - pool.eager, largest) + cotangents + visit.extra
    working += sum(visit.users.values()) if rest is None else rest

    def offer(share: float) -> Offer:
        peak = fixed + int(max(share, _REBUILT_AT_ONCE) * whole) + working
        return Offer(fixed + int(share * whole), peak, (1 - share) ** 2 * room.forward_time)

    offers = tuple(offer(level / _LEVELS) for level in range(_LEVELS + 1))
    chosen = visit.take(menu := Menu(offers, offers[-1], outputs, cotangents))
    assert chosen is not None
    is_share = not limits.is_bytes
    if is_share and visit.room < math.inf:
        _settle_share(room, visit, pool.peak)
    if lack := visit.shortfall(menu):
        raise room.refusal(int(limits.ceiling) + lack, limits.ceiling, *room.peak_at, _EARLIER)
    room.drop_down_to(device, pool.held - max(pool.live - chosen.held, 0))
    visit.offer = chosen._replace(held=pool.live + room.unseen(device))
    # A share is granted of an estimate of eager's peak, but aims at what forward has shown of it.
    doubt = limits.share * (menu.eager.peak - pool.eager_peak) if is_share else 0
    own, rooms = weakref.ref(limits), weakref.ref(room)

    def squeeze(nbytes: float) -> None:
        if (limits := own()) is not None and limits.is_bytes:
            limits.ceiling = nbytes - visit.extra
            aim = limits.ceiling - (visit.room - visit.aim)
            limits.target = max(aim - doubt, offers[0].peak if is_share else limits.target)

    def give_up() -> int:
        if (room := rooms()) is None:
            return 0
        with room.store.lock:
            before = pool.live
            room.drop_down_to(device, 0)
            return before - pool.live

    visit.squeeze, visit.give_up = squeeze, give_up


def _settle_share(room: Room, visit: Visit, peak: int) -> None:
    """From here on the limit is in bytes."""
    limits, was_over = room.limits, peak > visit.room - visit.extra
    if was_over:
        visit.reclaim()
    limits.budget = limits.ceiling = max(int(visit.room) - visit.extra, 0)
    limits.ask_for_room = visit.reclaim
    if peak > limits.ceiling:
        raise room.refusal(peak, limits.ceiling, *room.peak_at)
    if was_over:
        limits.history.warn("late", _LATE)
