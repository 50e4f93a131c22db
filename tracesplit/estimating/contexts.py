"""The most tokens that would fit, from the formulas of plans that were made for another number."""

import bisect
from typing import NamedTuple

from tracesplit import costs
from tracesplit.estimating.plans import Found, RoughPlanner
from tracesplit.estimating.prices import guessed_costs
from tracesplit.ir import Joint, Size
from tracesplit.planner.curves import Table, curve_of

_MOST_TOKENS = 2**24


class Context(NamedTuple):
    tokens: int
    source: str
    """The size that holds that number, such as "input_ids.shape[1]"."""
    most_tokens: float
    """The most that the model takes, however much memory there is."""


class LongestContexts:
    @classmethod
    def of(cls, planner: RoughPlanner, context: Context | None) -> "LongestContexts | None":
        """Returns None if the model needs the exact number of tokens, as a Python loop does."""
        return cls(planner, context) if context and planner.settled.values else None

    def __init__(self, planner: RoughPlanner, context: Context) -> None:
        self.planner, self.tokens = planner, context.tokens
        unit = 256 if self.tokens >= 1024 else 16
        lengths = range(unit, int(min(context.most_tokens, _MOST_TOKENS)) + 1, unit)
        holds = planner.program.symbols.test()
        end = bisect.bisect(lengths, False, key=lambda n: n > self.tokens and not holds([n]))
        self.lengths = lengths[:end]
        self.last_valid = max([self.tokens, *self.lengths[-1:]]) if end < len(lengths) else None
        """Beyond this length the model takes another path, as with a sliding window."""

    def among(self, found: list[Found]) -> int:
        """Returns 0 if no length fits. A search at that length may find a plan for a longer one.

        It tries the plan that is smallest now, and one whose largest tensor grows the least.
        """
        growth = {each: _growing_bytes(each) for each in {e.general for e in found}}
        smallest = min(found, key=self.load)
        leanest = min(found, key=lambda each: (growth[each.general], self.load(each)))
        return max(map(self.longest, [smallest] if leanest is smallest else [smallest, leanest]))

    def load(self, found: Found) -> tuple[float, int]:
        """Returns the larger of a plan's shares of the device and the host, and what it saves."""
        planner, parked = self.planner, sum(found.priced.problem.parked_by(found.plan.schedule))
        share = max(found.plan.peak / max(planner.room, 1), parked / planner.options.offload)
        return share, found.plan.saved

    def longest(self, found: Found) -> int:
        table, schedule, room = Table(), found.plan.schedule, self.planner.safe_room
        general = costs.price(found.general, None, guessed_costs).problem
        curve = curve_of(general, found.priced.problem, schedule, table)
        parked = table.number(sum(general.parked_by(schedule)))

        def is_too_long(tokens: int) -> bool:
            values = table.at((tokens,))
            return curve.peak(values) > room or values[parked] > general.host_limit

        count = bisect.bisect(self.lengths, False, key=is_too_long)
        tokens = self.lengths[count - 1] if count else 0
        return max(tokens, self.tokens) if found.plan.peak <= room else min(tokens, self.tokens - 1)


def _growing_bytes(joint: Joint) -> int:
    sizes = (value.nbytes for op in joint.ops for value in op.defines)
    return max((int(each) for each in sizes if isinstance(each, Size)), default=0)
