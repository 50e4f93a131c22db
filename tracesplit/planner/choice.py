"""The plans for one trace, and the one among them that the limits select."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from tracesplit import costs, partitioner
from tracesplit.costs import PricedTrace
from tracesplit.errors import BudgetError
from tracesplit.ir import Op, Value
from tracesplit.ir.resizing import Resizer
from tracesplit.options import Limit, Options, format_bytes
from tracesplit.partitioner import Caps, Plan, Simulation
from tracesplit.partitioner.frontier import SLOWEST
from tracesplit.partitioner.plan import undominated
from tracesplit.partitioner.search import NEARLY_FREE
from tracesplit.planner.own_checkpoints import within_their_time


class Candidate(NamedTuple):
    plan: Plan
    priced: PricedTrace

    def simulate(self) -> Simulation:
        return partitioner.simulate(self.priced.problem, self.plan.schedule)

    def op_at_peak(self) -> Op | None:
        memory = self.simulate().memory
        return (
            self.priced.ops[self.plan.schedule.order[memory.index(max(memory))]] if memory else None
        )


@dataclass(frozen=True, eq=False)
class Choice:
    """Searches run when their plans are first wanted."""

    versions: tuple[PricedTrace, ...]
    """The trace as it was recorded, and then its versions with a lower floor."""
    eager: Candidate
    options: Options
    granted: int = 0
    """The largest limit that a share has come to in earlier calls."""
    given: Candidate | None = None
    """A plan that was chosen from formulas, with no search at these sizes."""
    checkpoints: tuple[frozenset[Value], ...] = ()
    """As in `Program`."""

    @property
    def base_time(self) -> float:
        return self.versions[0].problem.base_time

    def relative_time(self, plan: Plan) -> float:
        return plan.time / self.base_time if self.base_time else 1.0

    def safe_plans(self, priced: PricedTrace) -> list[Candidate]:
        return [Candidate(plan, priced) for plan in partitioner.safe_plans(priced.problem)]

    def caps(self, priced: PricedTrace) -> Caps:
        """A chunked version is held to the time of the recorded one, and not only to its own."""
        return Caps() if priced is self.versions[0] else Caps.of(self.versions[0].problem, SLOWEST)

    def best(self, priced: PricedTrace, limit: int) -> list[Candidate]:
        """The version's fastest plan within the limit, or else its smallest, if it has any."""
        plan = partitioner.best_plan(priced.problem, limit, self.caps(priced))
        return [] if plan is None else [Candidate(plan, priced)]

    @cached_property
    def frontier(self) -> list[Candidate]:
        candidates = (
            Candidate(plan, priced)
            for priced in self.versions
            for plan in partitioner.peak_plans(priced.problem, self.caps(priced))
        )
        return undominated(candidates, lambda each: each.plan)

    @cached_property
    def smallest(self) -> Candidate:
        candidates: list[Candidate] = []
        for priced in sorted(self.versions, key=lambda priced: priced.problem.floor):
            if all(priced.problem.floor <= each.plan.peak for each in candidates):
                candidates += self.best(priced, 0)
        return min(candidates, key=lambda each: each.plan[:2])

    @cached_property
    def chosen(self) -> Candidate:
        if self.given is not None or not self.options.has_limit:
            return self.given or self.nearly_free()
        try:
            return self.within_limits()
        except BudgetError:
            if not self.granted or not isinstance(self.options.budget, Fraction):
                raise
            least = replace(self, options=replace(self.options, budget="min")).chosen
            if least.plan.peak > self.granted:
                raise
            return least

    def within_limits(self) -> Candidate:
        if self.options.saved_budget is not None:
            return self.within_both()
        limit = self.limits["peak"]
        return self.fastest(limit) if isinstance(limit, int) else self.smallest

    def nearly_free(self) -> Candidate:
        candidates = self.safe_plans(self.versions[0])
        slowest = max(self.base_time * NEARLY_FREE, candidates[-1].plan.time)
        if self.checkpoints:
            plan = within_their_time(self.versions[0], self.checkpoints)
            candidates.append(Candidate(plan, self.versions[0]))
            slowest = max(slowest, plan.time)
        for priced in self.versions[1:]:
            if priced.problem.base_time <= slowest and not priced.reads_unsaved_inputs():
                candidates += self.safe_plans(priced)
        return min(
            (e for e in candidates if e.plan.time <= slowest), key=lambda each: each.plan[:2]
        )

    def fastest(self, limit: int) -> Candidate:
        """Skips the search of a version that is too large to fit or too slow to win."""
        fitting: list[Candidate] = []
        for priced in sorted(self.versions, key=lambda priced: priced.problem.base_time):
            problem = priced.problem
            if problem.floor <= limit and all(problem.base_time <= e.plan.time for e in fitting):
                fitting += [each for each in self.best(priced, limit) if each.plan.peak <= limit]
        if not fitting and self.smallest.plan.peak <= limit:
            return self.smallest
        if not fitting:
            raise self.refusal("peak", limit, [self.smallest])
        return min(fitting, key=lambda each: (each.plan.time, each.plan.peak))

    @cached_property
    def for_both_limits(self) -> list[Candidate]:
        fitting = list(self.frontier)
        for priced in self.versions:
            plans, caps = partitioner.saved_plans(priced.problem), self.caps(priced)
            fitting += [
                Candidate(plan, priced) for plan in plans if caps.allow(priced.problem, plan)
            ]
        return fitting

    def within_both(self) -> Candidate:
        fitting = self.for_both_limits
        for name, limit in sorted(self.limits.items(), key=lambda item: item[1] == "min"):
            if isinstance(limit, str):
                limit = min(getattr(each.plan, name) for each in fitting)
            if limit is not None:
                within = [each for each in fitting if getattr(each.plan, name) <= limit]
                if not within:
                    raise self.refusal(name, limit, fitting)
                fitting = within
        return min(fitting, key=lambda each: (each.plan.time, each.plan.peak))

    @cached_property
    def limits(self) -> dict[str, int | str | None]:
        """By field of `Plan`, with shares turned into bytes."""
        return {
            "saved": in_bytes(self.options.saved_budget, self.eager.plan.saved),
            "peak": in_bytes(self.options.budget, self.eager.plan.peak),
        }

    def limit(self, name: str) -> int | None:
        """A limit in bytes. `"min"` is what the chosen plan needs."""
        limit = self.limits[name]
        needed = getattr(self.chosen.plan, name)
        if limit is None or isinstance(limit, str):
            return None if limit is None else needed
        return limit if needed <= limit else max(self.granted, needed)

    def at(self, resizer: Resizer, granted: int) -> "Choice":
        """A choice with a given plan, at plain sizes."""
        versions = {
            each: costs.resized(each, resizer) for each in (*self.versions, self.eager.priced)
        }

        def resized(candidate: Candidate) -> Candidate:
            priced, schedule = versions[candidate.priced], candidate.plan.schedule
            result = partitioner.simulate(priced.problem, schedule)
            return Candidate(Plan(result.peak, result.time, result.saved, schedule), priced)

        own = tuple(map(versions.__getitem__, self.versions))
        return Choice(own, resized(self.eager), self.options, granted, resized(self.chosen))

    def least_time(self) -> float:
        """No plan within the limits is faster, for any version of the trace."""
        plan = self.chosen.plan
        peak = self.limit("peak") if self.options.has_limit else plan.peak
        best = plan.time
        for problem in (priced.problem for priced in self.versions):
            if problem.base_time < best and (peak is None or problem.floor <= peak):
                best = min(best, partitioner.least_time(problem, peak, self.limit("saved")))
        return best

    def refusal(self, name: str, limit: int, pool: Sequence[Candidate]) -> BudgetError:
        smallest = min(pool, key=lambda each: each.plan.peak)
        op = smallest.op_at_peak()
        kernel, source = (op.name, op.origin.source) if op else ("", "")
        least = min(getattr(each.plan, name) for each in pool)
        option = "budget" if name == "peak" else "saved_budget"
        message = shortfall(option, limit, least)
        if name == "peak" and op:
            place = " in ".join(filter(None, (kernel, op.origin.module)))
            message += f" That peak is set by {place}{f' at {source}' if source else ''}."
        return BudgetError(message + remedy(option), smallest.plan.peak, kernel, source)


def shortfall(option: str, limit: int, least: int) -> str:
    return (
        f"No plan fits {option}={format_bytes(limit)} ({limit:,} bytes). "
        f"The smallest that can be met is {format_bytes(least)} ({least:,} bytes)."
    )


def remedy(option: str) -> str:
    """Accelerate's search for a batch size looks for the first sentence's last words."""
    return (
        f' The step is out of memory. Raise the limit, pass {option}="min", or use a smaller batch.'
    )


def in_bytes(limit: Limit, eager: int) -> int | str | None:
    return int(limit * eager) if isinstance(limit, Fraction) else limit
