"""The calls on one device that share a `Budget`, and still await their backward."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from tracesplit import _torch
from tracesplit.kernels.availability import available_bytes, reserve_share
from tracesplit.kernels.devices import CPU, release_host_memory
from tracesplit.kernels.needs import parts_of, size_of
from tracesplit.options import Limit, format_bytes
from tracesplit.planner.shared.forecasts import Forecast, Menu, Offer, Seen, leanness

_MOST_ORDERS = 8
_MEMORY = 40
"""An order is forgotten once this many backwards have gone by without it."""
_AFTER_FAILURE = 0.8
"""Of the peak of a plan that has run out of memory, what the next may take."""
_PATIENCE = 1.0
"""Seconds. The wait is this long only while another thread's backward is still running."""

Order = tuple[Hashable, ...]


class Ledger:
    def __init__(self, limit: Limit | str, devices: Sequence[torch.device]) -> None:
        self.limit, self.devices = limit, devices
        self.open: list[Visit] = []
        self.spent: dict[int, int] = {}
        """By leaf, the gradients that this step's finished backwards have left."""
        self.forecasts: dict[Order, Forecast] = {}
        self.recent: deque[Order] = deque(maxlen=_MEMORY)
        self.aim = self.granted = 0.0
        """What a share should come to in this step, or 0, and the most that it has come to."""
        self.guess = 0.0
        """What it comes to if all calls have grown like the first. It only prevents refusals."""
        self.lost = 0.0
        """Bytes that the device calls free, and that a forward has failed to get."""
        self.is_tight = False
        """Whether the latest call would have been faster with more room."""

    @property
    def most(self) -> float:
        """What a share allows in this step."""
        return max(self.granted, self.guess)

    def visit(self, caller: Hashable) -> "Visit":
        for each in self.open:
            each.await_end()
        self.forget_deleted()
        for each in self.open:
            self.spent |= each.new_gradients if each.is_done else {}
            if each.has_failed:
                each.give_up()
        self.open = [each for each in self.open if each.is_open]
        if not self.open:
            self.spent.clear()
            self.aim = self.guess = 0.0
        return Visit(self, caller)

    def forget_deleted(self) -> None:
        """Later calls get the room of those whose graph is gone. Their outputs may live on."""
        calls, self.open, freed = self.open, [], 0
        for each in calls:
            each.widen(freed)
            if each.is_open or each.is_done:
                self.open.append(each)
            else:
                gradients = sum(each.new_gradients.values()) if each.has_begun else 0
                freed += max(each.offer.held + each.waiting - each.menu.outputs - gradients, 0)

    def bounds(self, order: Order, taken: int, waiting: int) -> tuple[float, float]:
        """The most that the last call of `order` may take, and the most that it should."""
        if isinstance(self.limit, int):
            return (self.limit - taken - waiting,) * 2
        if self.limit != "auto":
            is_known = self.granted and (self.aim or self.forecast(order))
            return self.most - taken - waiting if is_known else math.inf, 0
        if self.is_tight and not self.open and CPU in self.devices:
            release_host_memory()
        free = min(map(available_bytes, self.devices)) - waiting
        return free, free * (1 - reserve_share(self.devices[0])) - self.lost

    def forecast(self, order: Order) -> Forecast | None:
        """Of the known orders that begin like this one, that which takes the most."""
        known = [each for key, each in self.forecasts.items() if key[: len(order)] == order]
        return max(known, key=lambda each: each.eager_peak, default=None)

    def grant(self, earlier: Sequence["Visit"], menu: Menu, forecast: Forecast | None) -> None:
        """A share follows the first call's size, and rises if a later call is larger than that."""
        assert isinstance(self.limit, Fraction)
        before = self.most
        if forecast is not None:
            largest = float(self.limit * forecast.eager_peak)
            self.granted = max(self.granted, largest)
            if not earlier:
                self.guess = largest * forecast.scale(0, menu)
                self.aim = min(self.guess, largest)
        if forecast is not None or self.aim:
            so_far = self.share_of((*(each.seen for each in earlier), Seen(menu)))
            self.aim, self.granted = max(self.aim, so_far), max(self.granted, so_far)
        for each in earlier:
            each.room += self.most - before

    def share_of(self, calls: tuple[Seen, ...]) -> float:
        assert isinstance(self.limit, Fraction)
        return float(self.limit) * (Forecast(calls).eager_peak + sum(self.spent.values()))

    def backward_begins(self, visit: "Visit") -> bool:
        """Notes the order of calls. Returns whether the step is still sure to fit."""
        self.forget_deleted()
        calls = [each for each in self.open if each.is_open]
        if visit not in calls:
            return True
        order = tuple(each.key for each in calls)
        if not any(each.has_begun for each in calls):
            seen = tuple(each.seen for each in calls)
            if isinstance(self.limit, Fraction) and self.aim:  # Only now are all sizes known.
                unused = self.most - self.share_of(seen)
                for each in calls:
                    each.aim = each.room - unused
            known = self.forecasts.pop(order, None)
            self.forecasts[order] = known.merged(seen) if known else Forecast(seen)
            self.recent.append(order)
            wanted = [(key, each) for key, each in self.forecasts.items() if key in self.recent]
            self.forecasts = dict(wanted[-_MOST_ORDERS:])
        later = calls[calls.index(visit) + 1 :]
        for each in later if _torch.keeps_graph() else ():
            if each.is_live and each.has_begun:
                each.give_up()  # What its backward has rebuilt.
        skipped = sum(each.offer.held - each.menu.outputs for each in later if not each.has_begun)
        if not all(each.has_begun for each in later) and order in self.forecasts:
            self.forecasts[order] = Forecast(self.forecasts[order].calls, is_nested=False)
        done = [each for each in self.open[: self.open.index(visit)] if each.is_done]
        left = {key: nbytes for each in done for key, nbytes in each.new_gradients.items()}
        skipped += sum(left.values()) - sum(each.offer.held - each.menu.outputs for each in done)
        visit.squeeze(visit.room - visit.left - skipped)
        return visit.is_live or visit.offer.peak + visit.left + skipped <= visit.room


class Visit:
    """One call. `expect` and `take` come before it is recorded with `stay`."""

    menu: Menu
    offer: Offer

    def __init__(self, ledger: Ledger, caller: Hashable) -> None:
        self.ledger, self.caller, self.key = ledger, caller, (caller, False)
        self.is_apart = _torch.backward_id() != -1
        """A checkpoint is rerunning it, inside a backward whose room has been set aside."""
        self.earlier = [] if self.is_apart else list(ledger.open)
        self.nodes = range(_torch.sequence_number(), 0)
        self.waiting = self.left = self.extra = self.taken = 0
        self.new_gradients: dict[int, int] = {}
        self.users: dict[int, int] = {}
        """For each tensor that gets a gradient, the bytes of that."""
        self.leaves: list[int] = []
        """What it leaves behind for each earlier call."""
        self.has_begun = self.is_done = self.has_failed = self.is_live = False
        self.token: Callable[[], Any] = lambda: None
        self.squeeze: Callable[[float], None] = lambda room: None
        """Tells a live call how much room its backward has."""
        self.give_up: Callable[[], int] = int
        """Frees what it has saved, as far as that can be had again. Gives the bytes."""
        self.ending: threading.Event | None = None
        """While a backward that frees its graph is under way."""
        self.was_foreseen = False
        self.room, self.aim = math.inf, 0.0

    @property
    def is_open(self) -> bool:
        return not self.is_done and self.token() is not None

    @property
    def order(self) -> Order:
        return *(each.key for each in self.earlier), self.key

    @property
    def seen(self) -> Seen:
        return Seen(self.menu, self.waiting, self.left)

    def arrive(self, arguments: Iterable[Tensor], extra: int) -> None:
        """`extra` bytes are taken while it runs, beside its own."""
        numbers = [_torch.node_number(each.grad_fn) for each in arguments if each.grad_fn]
        for each in self.earlier if numbers else ():
            if each.waiting and any(number in each.nodes for number in numbers):
                each.waiting = 0  # Its cotangents will be this call's gradients.
        self.extra = extra
        self.taken = sum(each.offer.held for each in self.earlier) + sum(self.ledger.spent.values())
        waiting = sum(each.waiting for each in self.earlier)
        self.room, self.aim = self.ledger.bounds(self.order, self.taken, waiting)

    def widen(self, freed: int) -> None:
        self.room, self.aim, self.taken = self.room + freed, self.aim + freed, self.taken - freed

    def reclaim(self) -> int:
        """Takes back what earlier calls hold, if they have counted on another future."""
        calls, freed = self.ledger.open, 0
        for each in calls[: calls.index(self)] if self in calls else self.earlier:
            each.widen(freed)
            nbytes = each.give_up() if each.was_foreseen and not each.has_begun else 0
            each.offer = each.offer._replace(held=each.offer.held - nbytes)
            freed += nbytes
        self.widen(freed)
        return freed

    def expect(self, sources: Sequence[Tensor]) -> int | None:
        """Takes the tensors that get gradients.

        If some gradients will be added into `.grad` as they come, it gives the bytes of the rest.
        """
        leaves, added = [0] * (len(self.earlier) + 1), 0
        self.users = {id(each): sum(map(size_of, parts_of([each]))) for each in sources}
        for source in sources:
            nbytes, first = self.users[id(source)], self.first_to_wait_for(source)
            is_shared = bool(self.earlier) and any(id(source) in e.users for e in self.earlier)
            if self.ledger.limit == "auto" and source.is_leaf and source.grad is not None:
                added += 0 if is_shared else nbytes
                first = first if is_shared else len(self.earlier)
            elif source.is_leaf:
                self.new_gradients[id(source)] = nbytes
            leaves[first] += nbytes
        self.leaves = [sum(leaves[: position + 1]) for position in range(len(self.earlier))]
        self.key = self.caller, bool(added)
        return sum(self.users.values()) - added if added else None

    def first_to_wait_for(self, source: Tensor) -> int:
        """The first of the earlier calls during whose backward this gradient is one more."""
        number = -1 if source.grad_fn is None else _torch.node_number(source.grad_fn)
        for position in reversed(range(len(self.earlier))):
            if id(source) in self.earlier[position].users:
                return position
            if self.earlier[position].nodes.start <= number:
                return position + 1
        return 0

    def shortfall(self, menu: Menu) -> int:
        """The bytes that the backward of some earlier call would lack after this one.

        One that has counted on another future is left to warn, since its backward may never come.
        """
        pairs = zip(self.earlier, self.leaves, strict=True)
        lacks = (
            e.offer.peak + e.left + n + menu.outputs - e.room
            for e, n in pairs
            if not e.is_live and not e.was_foreseen
        )
        lack = int(max([0, *lacks]))
        return self.shortfall(menu) if lack and self.reclaim() else lack

    def take(self, menu: Menu, is_fixed: bool = False) -> Offer | None:
        """Chooses a plan, or None if none fits. A fixed choice depends on the menu alone."""
        ledger, position = self.ledger, len(self.earlier)
        forecast = ledger.forecast(self.order)
        if isinstance(ledger.limit, Fraction):
            ledger.grant(self.earlier, menu, forecast)
            if ledger.aim:
                used = self.taken + sum(each.waiting for each in self.earlier)
                self.room, self.aim = ledger.most - used, ledger.aim - used
        offers = [offer for offer in menu.offers if self.is_live or offer.peak <= self.room]
        if not offers:
            return None
        if is_fixed:
            offer = min(offers, key=lambda offer: offer.peak)
        elif forecast is None:
            offer = min(offers, key=lambda offer: (offer.peak > self.aim > 0, leanness(offer)))
        else:
            aside = sum(forecast.held(each.offer) - each.offer.held for each in self.earlier)
            offer = forecast.best(position, menu, offers, self.aim - aside)
        self.menu, self.offer, self.waiting = menu, offer, menu.cotangents
        self.was_foreseen = forecast is not None
        ledger.is_tight = offer.seconds > min(each.seconds for each in menu.offers)
        return offer

    def ran_out_of_memory(self) -> None:
        """From now on the device is trusted less."""
        lower = min(self.aim, _AFTER_FAILURE * self.offer.peak)
        self.ledger.lost += self.aim - lower
        self.room, self.aim = self.offer.peak - 1, lower

    def stay(self, token: Any) -> None:
        """Its forward has run. It is open until its backward ends, or `token` dies."""
        for each, nbytes in zip(self.earlier, self.leaves, strict=True):
            each.left += nbytes + self.menu.outputs
            each.squeeze(each.room - each.left)
        self.token, self.earlier = weakref.ref(token), []
        if not self.is_apart:
            self.ledger.open.append(self)

    def begin(self) -> None:
        self.has_begun = True
        self.ending = None if _torch.keeps_graph() else threading.Event()

    def end(self, has_failed: bool) -> None:
        self.has_failed, self.is_done = has_failed, True
        if (ending := self.ending) is not None:
            ending.set()

    def await_end(self) -> None:
        """A device's thread lets go of a failed backward just after the caller gets the error."""
        if (ending := self.ending) is not None and _torch.backward_id() == -1:
            ending.wait(_PATIENCE)
            self.ending = None

    def explanation(self) -> str:
        ledger = self.ledger
        whole = "the device's free memory" if ledger.limit == "auto" else "a shared Budget"
        others = f", after {len(self.earlier)} earlier calls that hold {format_bytes(self.taken)}"
        extra = f", less {format_bytes(self.extra)} for gathered weights"
        cure = " If they need no backward, delete their results, or make them under no_grad."
        others, cure = (others, cure) if self.earlier else ("", "")
        return f"That limit is {whole}{others}{extra * bool(self.extra)}.{cure}"
