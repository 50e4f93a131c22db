"""The most tokens that would fit, from the formulas of plans that were made for another number."""

import bisect
from typing import NamedTuple

from tracesplit import costs
from tracesplit.estimating.plans import Found, RoughPlanner, estimates
from tracesplit.planner.curves import Table, curve_of
from tracesplit.tracer import Call

_MOST_TOKENS = 2**24


class Context(NamedTuple):
    other_call: Call
    """The same call with another number of tokens, which makes that number a symbol."""
    most_tokens: float
    """The most that the model takes, however much memory there is."""


def longest_context(planner: RoughPlanner, found: list[Found], context: Context) -> int:
    """Returns 0 if no length fits. A search at that length may find a plan for a longer one."""

    def load(each: Found) -> float:
        """Returns the share of the device or of the host that a plan takes, whichever is more."""
        parked = sum(each.priced.problem.parked_by(each.plan.schedule))
        return max(each.plan.peak / max(planner.room, 1), parked / planner.options.offload)

    return int(min(_longest_for(planner, min(found, key=load)), context.most_tokens))


def _longest_for(planner: RoughPlanner, found: Found) -> int:
    symbols, fits_now = planner.settled.values, found.plan.peak <= planner.safe_room
    tokens = symbols[0]
    table, schedule, holds = Table(), found.plan.schedule, planner.program.symbols.test()
    general = costs.price(found.general, None, estimates).problem
    curve = curve_of(general, found.priced.problem, schedule, table)
    parked = table.number(sum(general.parked_by(schedule)))

    def is_too_long(length: int) -> bool:
        sizes = (length,) * len(symbols)
        if length > tokens and not holds(sizes):  # The model would take another path.
            return True
        values = table.at(sizes)
        return curve.peak(values) > planner.safe_room or values[parked] > general.host_limit

    unit = 256 if tokens >= 1024 else 16
    longest = unit * bisect.bisect(range(unit, _MOST_TOKENS, unit), False, key=is_too_long)
    return max(longest, tokens) if fits_now else min(longest, tokens - 1)
