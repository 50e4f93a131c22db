"""Which of a trace's ladders a call takes a rung from, and when another search is due."""

import bisect
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

from tracesplit.errors import BudgetError
from tracesplit.kernels.devices import CPU, devices_of
from tracesplit.options import Options
from tracesplit.partitioner.search import NEARLY_FREE
from tracesplit.planner.ladder import Ladder, Pick

_MOST_LADDERS = 4
_DRIFT, _MOST_DRIFT = 2.0, 64.0
"""A call has drifted if its eager peak is more than twice that of any search. Old schedules are
nearly as good as new ones, so the search is repeated only once such ratios add up to the second."""
_NEAR = 1.25
"""A share that a search could not meet is not tried again below this multiple of its size."""

Values = tuple[int, ...]


class Ladders:
    def __init__(self, first: Ladder, options: Options) -> None:
        self.ladders: tuple[Ladder, ...] = (first,)
        self.options, self.drift = options, 0.0

    def pick(self, bound: list[Any], granted: int, search: Callable[[], Ladder]) -> Pick | None:
        """None if no plan fits. It estimates, then measures, and only then calls `search`."""
        values = bound[-1]
        pick = self.fastest(values)
        if all(ladder.values != values for ladder in self.ladders):
            if (known := pick or self.smallest(values)) and _is_in_doubt(known):
                limit = known.limits["peak"]
                ceiling = limit if isinstance(limit, int) else known.peak
                pick = self.fastest(values, lambda ladder: ladder.measure(bound, ceiling))
            if self.needs_search(values, pick, granted):
                self.add(search())
                pick = self.fastest(values)
        return pick or self.granted(values, granted)

    def add(self, ladder: Ladder) -> None:
        self.ladders, self.drift = (*self.ladders[1 - _MOST_LADDERS :], ladder), 0.0

    def fastest(
        self, values: Values, workspaces: Callable[[Ladder], Values] = lambda ladder: ()
    ) -> Pick | None:
        options = self.options
        each = (ladder.picks(values, workspaces(ladder)) for ladder in self.ladders)
        firsts = (next((pick for pick in picks if pick.fits), None) for picks in each)
        picks = [pick for pick in firsts if pick is not None]
        if not options.has_limit:
            return min(picks, key=_distance, default=None)
        if "min" in (options.budget, options.saved_budget):
            name = "peak" if options.budget == "min" else "saved"
            return min(picks, key=lambda pick: getattr(pick, name), default=None)
        return min(picks, key=lambda pick: pick.rung.time, default=None)

    def smallest(self, values: Values) -> Pick | None:
        picks = (pick for ladder in self.ladders for pick in ladder.picks(values))
        return min(picks, key=lambda pick: pick.peak, default=None)

    def granted(self, values: Values, granted: int) -> Pick | None:
        """A share that cannot be met falls back on the largest limit that was granted before."""
        if not isinstance(self.options.budget, Fraction) or not (pick := self.smallest(values)):
            return None
        pick = pick._replace(limits={**pick.limits, "peak": granted})
        return pick if pick.fits else None

    def needs_search(self, values: Values, pick: Pick | None, granted: int) -> bool:
        if pick is None:
            last = self.granted(values, granted)
            refused = [each.eager_peak for each in self.ladders if each.refusal]
            return last is None or last.eager_peak > _NEAR * max(refused, default=0)
        if self.options.has_limit and pick.rung.time <= NEARLY_FREE:
            return False
        ratio = pick.eager_peak / max(1, *(each.eager_peak for each in self.ladders))
        self.drift += ratio if ratio > _DRIFT else 0
        # With no limit to keep, the choice of plan is all that there is, so it is not put off.
        return self.drift > (_MOST_DRIFT if self.options.has_limit else 0)

    def refusal(
        self, values: Values, sources: Sequence[str], holds: Callable[[Values], bool]
    ) -> BudgetError:
        """For values at which a search has been refused. `holds` is the guard's test of values."""
        error = next(
            each.refusal for each in self.ladders if each.values == values and each.refusal
        )

        def changed(number: int, value: int) -> Values:
            return (*values[:number], value, *values[number + 1 :])

        def largest(number: int) -> int:
            smaller = range(2, values[number])
            at = bisect.bisect(smaller, False, key=lambda n: not self.fastest(changed(number, n)))
            return smaller[at - 1] if at and holds(changed(number, smaller[at - 1])) else 0

        fitting = [(source, largest(number)) for number, source in enumerate(sources)]
        ways = ", or with ".join(f"{source} = {value:,}" for source, value in fitting if value)
        return error.adding(ways and f"It would fit with {ways}.")


def _is_in_doubt(pick: Pick) -> bool:
    """Whether estimates will not do. No estimate bounds what cuDNN takes for a convolution."""
    erratic = pick.ladder.erratic
    convolutions = [op for op in erratic if "convolution" in op.name]
    has_limit = isinstance(pick.limits["peak"], int)
    return bool(erratic) and has_limit and (not pick.fits or devices_of(convolutions) != (CPU,))


def _distance(pick: Pick) -> float:
    return abs(math.log((pick.eager_peak + 1) / (pick.ladder.eager_peak + 1)))
