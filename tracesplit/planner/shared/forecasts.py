"""The fastest combination of plans for a known order of calls.

Backward runs the calls in reverse. So the peak of a call and of all that follow it is
`max(own peak + what those leave behind, what it holds + their peak)`.
"""

import bisect
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

_MOST_POINTS = 200
_LIKELY_CALLS = 8


class Offer(NamedTuple):
    """One plan of one call."""

    held: int
    """Between its passes, outputs included."""
    peak: int
    seconds: float


class Menu(NamedTuple):
    offers: tuple[Offer, ...]
    eager: Offer
    outputs: int
    cotangents: int


class Seen(NamedTuple):
    """A call in a finished forward."""

    menu: Menu
    waiting: int = 0
    """The bytes of its cotangents, if they come before later calls have run their backward."""
    left: int = 0
    """What later calls leave behind for the time of its backward: gradients and outputs."""

    def merged(self, other: "Seen") -> "Seen":
        menu = max(self.menu, other.menu, key=lambda menu: menu.eager.held)
        return Seen(menu, max(self.waiting, other.waiting), max(self.left, other.left))


class Frontier(NamedTuple):
    """Rising peaks, and the least time at each."""

    peaks: Sequence[int]
    seconds: Sequence[float]

    def time_within(self, room: float) -> float:
        return self.seconds[max(bisect.bisect(self.peaks, room) - 1, 0)]


def leanness(offer: Offer) -> int:
    """The peak if several such calls followed each other. The least is for an unknown future."""
    return offer.peak + _LIKELY_CALLS * offer.held


class Forecast:
    def __init__(self, calls: tuple[Seen, ...], is_nested: bool = True) -> None:
        """If it is not nested, a backward has begun while later calls still awaited theirs."""
        self.calls, self.is_nested = calls, is_nested

    def merged(self, calls: Sequence[Seen]) -> "Forecast":
        """With each call at the largest that it has been."""
        merged = tuple(map(Seen.merged, self.calls, calls))
        return self if merged == self.calls else Forecast(merged, self.is_nested)

    def held(self, offer: Offer) -> int:
        """A backward that may come at any moment needs its whole peak set aside."""
        return offer.held if self.is_nested else offer.peak

    def scale(self, position: int, menu: Menu) -> float:
        return (menu.eager.held + 1) / (self.calls[position].menu.eager.held + 1)

    @cached_property
    def eager_peak(self) -> int:
        peak = 0
        for menu, waiting, left in reversed(self.calls):
            peak = max(menu.eager.peak + left, menu.eager.held + waiting + peak)
        return peak

    @cached_property
    def after(self) -> list[Frontier]:
        """For each call, that of the calls which follow it.

        A step of several calls may have one more the next time, so the last leaves room for that.
        """
        spare = min(self.calls[-1].menu.offers, key=leanness).peak if self.calls[1:] else 0
        frontiers = [Frontier([spare], [0.0])]
        for menu, waiting, left in reversed(self.calls[1:]):
            points = (
                (max(offer.peak + left, self.held(offer) + waiting + peak), offer.seconds + seconds)
                for offer in menu.offers
                for peak, seconds in zip(*frontiers[-1], strict=True)
            )
            frontiers.append(_frontier(sorted(points)))
        return frontiers[::-1]

    def best(self, position: int, menu: Menu, offers: Sequence[Offer], room: float) -> Offer:
        """The offer that makes the step fastest, or else the one with which it takes the least.

        Later calls are expected to grow and shrink with this one, but there is room for their
        smallest plans even if they do not shrink.
        """
        (_, waiting, left), later = self.calls[position], self.after[position]
        scale = self.scale(position, menu)

        def rank(offer: Offer) -> tuple[float, float, int]:
            held, growth = self.held(offer) + waiting * scale, max(scale, 1)
            loss = offer.held + 3 * menu.cotangents  # The caller may compute one from the outputs.
            need = max(offer.peak + left * growth, held + later.peaks[0] * growth, loss)
            seconds = offer.seconds + scale * later.time_within((room - held) / scale)
            return max(need, room), seconds, offer.peak

        return min(offers, key=rank)


def _frontier(points: list[tuple[int, float]]) -> Frontier:
    kept = points[:1]
    for point in points:
        if point[1] < kept[-1][1]:
            kept.append(point)
    step = len(kept) // _MOST_POINTS + 1
    return Frontier(*zip(*kept[:-1:step], kept[-1], strict=True))
