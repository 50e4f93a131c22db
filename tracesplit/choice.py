"""The plans for one trace, and the one among them that the limits select."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from tracesplit import partitioner
from tracesplit.costs import Model
from tracesplit.errors import BudgetError
from tracesplit.ir import Op
from tracesplit.options import Limit, Options, format_bytes
from tracesplit.partitioner import Plan, Simulation
from tracesplit.partitioner.plan import undominated
from tracesplit.partitioner.search import NEARLY_FREE


class Candidate(NamedTuple):
    plan: Plan
    model: Model

    def simulate(self) -> Simulation:
        return partitioner.simulate(self.model.problem, self.plan.schedule)

    def op_at_peak(self) -> Op | None:
        memory = self.simulate().memory
        return (
            self.model.ops[self.plan.schedule.order[memory.index(max(memory))]] if memory else None
        )


@dataclass(frozen=True, eq=False)
class Choice:
    """Searches run when their plans are first wanted, and never look at the limits."""

    model: Model
    eager: Candidate
    options: Options

    @property
    def base_time(self) -> float:
        return self.model.problem.base_time

    def relative_time(self, plan: Plan) -> float:
        return plan.time / self.base_time if self.base_time else 1.0

    @cached_property
    def safe(self) -> list[Candidate]:
        return [Candidate(plan, self.model) for plan in partitioner.safe_plans(self.model.problem)]

    @cached_property
    def frontier(self) -> list[Candidate]:
        found = [Candidate(plan, self.model) for plan in partitioner.peak_plans(self.model.problem)]
        return undominated([*self.safe, *found], lambda each: each.plan)

    @cached_property
    def chosen(self) -> Candidate:
        options = self.options
        if not options.has_limit:
            slowest = max(self.base_time * NEARLY_FREE, self.safe[-1].plan.time)
            return next(each for each in self.safe if each.plan.time <= slowest)
        pool = self.frontier
        if options.saved_budget is not None:
            plans = partitioner.saved_plans(self.model.problem)
            pool = pool + [Candidate(plan, self.model) for plan in plans]
        fitting = pool
        for field, limit in sorted(self.limits.items(), key=lambda item: item[1] == "min"):
            if isinstance(limit, str):
                limit = min(getattr(each.plan, field) for each in fitting)
            if limit is not None:
                within = [each for each in fitting if getattr(each.plan, field) <= limit]
                if not within:
                    raise self.refusal(field, limit, fitting)
                fitting = within
        return min(fitting, key=lambda each: (each.plan.time, each.plan.peak))

    @cached_property
    def limits(self) -> dict[str, int | str | None]:
        """By field of `Plan`, with shares turned into bytes."""
        return {
            "saved": _in_bytes(self.options.saved_budget, self.eager.plan.saved),
            "peak": _in_bytes(self.options.budget, self.eager.plan.peak),
        }

    def limit(self, field: str) -> int | None:
        """A limit in bytes. `"min"` is what the chosen plan needs."""
        limit = self.limits[field]
        return getattr(self.chosen.plan, field) if isinstance(limit, str) else limit

    def refusal(self, field: str, limit: int, pool: Sequence[Candidate]) -> BudgetError:
        smallest = min(pool, key=lambda each: each.plan.peak)
        op = smallest.op_at_peak()
        name, source = (op.name, op.origin.source) if op else ("", "")
        least = min(getattr(each.plan, field) for each in pool)
        option = "budget" if field == "peak" else "saved_budget"
        message = (
            f"No plan fits {option}={format_bytes(limit)} ({limit:,} bytes). "
            f"The smallest that can be met is {format_bytes(least)} ({least:,} bytes)."
        )
        if field == "peak" and op:
            place = " in ".join(filter(None, (name, op.origin.module)))
            message += f" That peak is set by {place}{f' at {source}' if source else ''}."
        message += f' Raise the limit, pass {option}="min", or use a smaller batch.'
        return BudgetError(message, smallest.plan.peak, name, source)


def _in_bytes(limit: Limit, eager: int) -> int | str | None:
    return int(limit * eager) if isinstance(limit, Fraction) else limit
