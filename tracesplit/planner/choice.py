"""The plans for one trace, and the one among them that the limits select."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

from tracesplit import costs, partitioner, progress
from tracesplit.costs import PricedTrace
from tracesplit.errors import BudgetError
from tracesplit.ir import Op, Value
from tracesplit.ir.resizing import Resizer
from tracesplit.limits import ByteLimit, format_bytes
from tracesplit.options import Options
from tracesplit.partitioner import Caps, Plan, Simulation
from tracesplit.partitioner.frontier import SLOWEST
from tracesplit.partitioner.plan import undominated
from tracesplit.partitioner.search import NEARLY_FREE
from tracesplit.planner.own_checkpoints import within_their_time

AnyPlan = TypeVar("AnyPlan")


class Candidate(NamedTuple):
    """A plan, and the version of the trace that it schedules."""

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
    """Picks a plan among a trace's versions, at one size. Each search runs when first needed."""

    versions: tuple[PricedTrace, ...]
    """The trace as it was recorded, and then its versions that can reach a lower peak."""
    eager: Candidate
    options: Options
    given: Candidate | None = None
    """A plan that was chosen from formulas, with no search at these sizes."""
    checkpoints: tuple[frozenset[Value], ...] = ()
    """The values that each of the program's own checkpoints makes."""

    @property
    def base_time(self) -> float:
        return self.versions[0].problem.base_time

    def relative_time(self, plan: Plan) -> float:
        return plan.time / self.base_time if self.base_time else 1.0

    def safe_plans(self, priced: PricedTrace) -> list[Candidate]:
        return [Candidate(plan, priced) for plan in partitioner.safe_plans(priced.problem)]

    def caps(self, priced: PricedTrace) -> Caps:
        """A chunked version is held to the time of the recorded one, and not only to its own.

        A call with no backward is never refused. It would pass its budget, so it may be far slower.
        """
        factor = SLOWEST if self.versions[0].joint.backward else SLOWEST**2
        return Caps() if priced is self.versions[0] else Caps.of(self.versions[0].problem, factor)

    def best(self, priced: PricedTrace, limit: int) -> list[Candidate]:
        """Returns the version's fastest plan within the limit, or else its smallest, if any."""
        if len(self.versions) > 1:
            text = f"version {self.versions.index(priced) + 1} of {len(self.versions)}"
            progress.set_how_far(progress.SEARCHING, lambda: text)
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
        """Raises `BudgetError` if the limits allow no plan."""
        if self.given is not None or not self.options.has_limit:
            return self.given or self.nearly_free()
        return self.within_both() if "saved" in self.limits else self.fastest(self.limits["peak"])

    def nearly_free(self) -> Candidate:
        """Returns the smallest plan within 2% of eager's time, for a call with no limit.

        If the program has checkpoints of its own, the plan may be as slow as they are.
        """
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

    def fastest(self, limit: ByteLimit) -> Candidate:
        """Skips the search of a version that is too large to fit or too slow to win."""
        fitting: list[Candidate] = []
        for priced in sorted(self.versions, key=lambda priced: priced.problem.base_time):
            problem, target = priced.problem, limit.target
            if problem.floor <= target and all(problem.base_time <= e.plan.time for e in fitting):
                fitting += [each for each in self.best(priced, target) if each.plan.peak <= target]
        if not fitting and self.smallest.plan.peak > limit.most:
            raise self.refusal("peak", limit.target)
        return min(fitting or [self.smallest], key=lambda each: (each.plan.time, each.plan.peak))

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
        for name, limit in self.limits.items():
            allowed = within(fitting, operator.attrgetter(f"plan.{name}"), limit)
            if not allowed:
                raise self.refusal(name, limit.target, fitting)
            fitting = allowed
        return min(fitting, key=lambda each: (each.plan.time, each.plan.peak))

    @cached_property
    def limits(self) -> dict[str, ByteLimit]:
        return self.options.limits(self.eager.plan)

    def limit(self, name: str) -> int | None:
        """Returns the bytes that the chosen plan is allowed. Under "min" those are its own."""
        if (limit := self.limits.get(name)) is None:
            return None
        needed = getattr(self.chosen.plan, name)
        if needed <= limit.target:
            return limit.target
        return needed if limit.most == math.inf else max(int(limit.most), needed)

    def at(self, resizer: Resizer) -> "Choice":
        """Returns a choice of the same plan, with numbers in the place of its formulas."""
        versions = {
            each: costs.resized(each, resizer) for each in (*self.versions, self.eager.priced)
        }

        def resized(candidate: Candidate) -> Candidate:
            priced, schedule = versions[candidate.priced], candidate.plan.schedule
            result = partitioner.simulate(priced.problem, schedule)
            return Candidate(Plan(result.peak, result.time, result.saved, schedule), priced)

        own = tuple(map(versions.__getitem__, self.versions))
        return Choice(own, resized(self.eager), self.options, resized(self.chosen))

    def least_time(self) -> float:
        """Returns a lower bound on the time of any plan within the limits, for any version."""
        plan = self.chosen.plan
        peak = self.limit("peak") if self.options.has_limit else plan.peak
        best = plan.time
        for problem in (priced.problem for priced in self.versions):
            if problem.base_time < best and (peak is None or problem.floor <= peak):
                best = min(best, partitioner.least_time(problem, peak, self.limit("saved")))
        return best

    def refusal(self, name: str, limit: int, pool: Sequence[Candidate] = ()) -> BudgetError:
        pool = pool or [self.smallest]
        smallest = min(pool, key=lambda each: each.plan.peak)
        op = smallest.op_at_peak()
        kernel, source = (op.name, op.origin.source) if op else ("", "")
        least = min(getattr(each.plan, name) for each in pool)
        option = "budget" if name == "peak" else "saved_budget"
        resident = self.options.resident
        counted = resident * (name == "peak")
        message = shortfall(option, limit + counted, least + counted)
        if name == "peak" and op:
            place = " in ".join(filter(None, (kernel, op.origin.module)))
            message += f" That peak is set by {place}{f' at {source}' if source else ''}."
        return BudgetError(message + remedy(option), smallest.plan.peak + resident, kernel, source)


def within(
    plans: Sequence[AnyPlan], size: Callable[[AnyPlan], int], limit: ByteLimit
) -> list[AnyPlan]:
    """Returns the plans within the target, or else the smallest ones if the limit allows them."""
    least = min(map(size, plans), default=0)
    most = max(limit.target, min(least, limit.most))
    return [plan for plan in plans if size(plan) <= most]


def shortfall(option: str, limit: int, least: int) -> str:
    return (
        f"No plan fits {option}={format_bytes(limit)} ({limit:,} bytes). "
        f"The smallest that can be met is {format_bytes(least)} ({least:,} bytes)."
    )


def remedy(option: str) -> str:
    """Accelerate's search for a batch size recognises the error by the words "out of memory"."""
    return (
        f' The step is out of memory. Raise the limit, pass {option}="min", or use a smaller batch.'
    )
