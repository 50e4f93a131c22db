"""All the plans that a trace has for one kind of backward, and when to search for more."""

import bisect
import copy
import math
from collections.abc import Callable
from typing import NamedTuple

from tracesplit.errors import BudgetError
from tracesplit.partitioner.search import NEARLY_FREE
from tracesplit.planner.general_plans import SearchResult, SizedPlan, Sizes
from tracesplit.tracer import Bound

MOST_SIZES = 32
"""This many sizes are remembered, with their plans."""
_MOST_SEARCHES = 4
_DRIFT, _MOST_DRIFT = 2.0, 64.0
"""A call has drifted if its eager peak is over twice the largest that was searched. Old plans are
nearly as good as new ones, so under a limit the search waits until such ratios add up to 64."""
_NEAR = 1.25
"""A share that a search could not meet is not tried again below this multiple of its size."""


class PlansAtSizes(NamedTuple):
    eager: SizedPlan
    """Eager's plan, from the search whose sizes are nearest."""
    plans: list[SizedPlan]
    """The plans of all searches, from the fastest to the slowest."""

    def within_host(self, nbytes: int) -> "PlansAtSizes":
        """Leaves out the plans that park more than this on the host."""
        return self._replace(plans=[plan for plan in self.plans if plan.host <= nbytes])


class PlanSet:
    def __init__(self, first: SearchResult) -> None:
        self.searches: tuple[SearchResult, ...] = (first,)
        self.cotangents, self.symbols = first.cotangents, first.program.symbols
        self.is_valid_at = self.symbols.test()
        """Whether the plans are valid at some sizes. Recording a backward can add conditions."""
        self.known: dict[Sizes, PlansAtSizes] = {}
        self.drift = 0.0

    def at(self, sizes: Sizes) -> PlansAtSizes:
        if sizes not in self.known:
            eagers, plans = zip(*(search.at(sizes) for search in self.searches), strict=True)
            by_time = sorted((p for each in plans for p in each), key=_time)
            self.known = dict(list(self.known.items())[1 - MOST_SIZES :])
            self.known[sizes] = PlansAtSizes(min(eagers, key=_distance), by_time)
        return self.known[sizes]

    def add(self, search: SearchResult) -> None:
        self.searches = (*self.searches[1 - _MOST_SEARCHES :], search)
        self.known, self.drift = {}, 0.0

    def measure(self, bound: Bound, most_bytes: int) -> None:
        for search in self.searches:
            search.measure(bound, most_bytes)
        self.known.pop(bound.sizes, None)

    def needs_search(self, sizes: Sizes, best: SizedPlan | None, limit: float, host: int) -> bool:
        """Returns whether to search again at these sizes, and may add to `drift`.

        The call takes `best` if there is no new search. `limit` is its target in bytes, or 0,
        and `host` is its room on the host.
        """
        if any(search.covers(sizes, limit, host) for search in self.searches):
            return False
        if best is None:
            return True
        if (options := best.search.options).shared is not None:
            # A search with more room on the host keeps none of the small plans that need less.
            return all(search.options.offload > host for search in self.searches)
        eager = self.at(sizes).eager.peak
        if best.peak > limit > 0:
            missed = (search.eager_peak for search in self.searches if search.missed_target)
            return eager > _NEAR * max(missed, default=0)
        if options.has_limit and best.general.relative_time <= NEARLY_FREE:
            return False
        ratio = eager / max(1, *(search.eager_peak for search in self.searches))
        self.drift += ratio if ratio > _DRIFT else 0
        # With no limit, the search is all that keeps the peak low, so it is not put off.
        return self.drift > (_MOST_DRIFT if options.has_limit else 0)

    def refusal(
        self, sizes: Sizes, room: int, host: int, fits: Callable[[PlansAtSizes], bool]
    ) -> BudgetError:
        """Returns a new error each time, since a traceback would keep the caller's batch alive."""
        search = max(
            reversed(self.searches),
            key=lambda search: (search.sizes == sizes, search.options.offload == host),
        )
        error = copy.copy(search.refusal) or search.choice.refusal("peak", room)

        def largest_that_fits(number: int) -> int:
            def with_value(value: int) -> Sizes:
                return (*sizes[:number], value, *sizes[number + 1 :])

            smaller = range(2, sizes[number])
            at = bisect.bisect(
                smaller, False, key=lambda n: not fits(self.at(with_value(n)).within_host(host))
            )
            return smaller[at - 1] if at and self.is_valid_at(with_value(smaller[at - 1])) else 0

        fitting = [(name, largest_that_fits(n)) for n, name in enumerate(self.symbols.sources)]
        ways = ", or with ".join(f"{name} = {value:,}" for name, value in fitting if value)
        return error.adding(ways and f"It would fit with {ways}.")


def _time(plan: SizedPlan) -> float:
    return plan.general.relative_time


def _distance(eager: SizedPlan) -> tuple[bool, float]:
    ratio = (eager.peak + 1) / (eager.search.eager_peak + 1)
    return eager.sizes != eager.search.sizes, abs(math.log(ratio))
