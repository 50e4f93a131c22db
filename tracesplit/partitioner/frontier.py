"""The search: gathers plans from all sources, and keeps those that none beats in peak and time.

The sources are checkpoints (`checkpoints.py`, `smallest.py`), eviction from eager's plan
(`descent.py`), min-cuts (`blocks.py`), checkpoints on the host (`offloading.py`) and, on a short
step, local search (`neighbours.py`).

Which plans exist does not depend on the limit. The limit only spares the work on plans that cannot
be its answer, so a larger limit never gets a slower plan. To keep that true, a part of the search
that some limits skip may add no plan that is faster than a stated time, `fastest`.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tracesplit.partitioner.blocks import block_policies
from tracesplit.partitioner.checkpoints import nested, partly_checkpointed
from tracesplit.partitioner.descent import STEP, lowered, lowest_reachable, step_for
from tracesplit.partitioner.neighbours import neighbours
from tracesplit.partitioner.offloading import offloading_policies
from tracesplit.partitioner.plan import COARSE, LONG, SHORT, Plan, Trial, undominated
from tracesplit.partitioner.policy import LazyPolicy, Policy, like_eager
from tracesplit.partitioner.problem import Problem
from tracesplit.partitioner.profile import Profile
from tracesplit.partitioner.slack import spend_slack
from tracesplit.partitioner.smallest import reproducible_trials

SLOWEST = 3.0
"""A plan is dropped if its measured and its nominal time are both above this, relative to eager."""
_REPRODUCIBLE = 0.96
"""A plan is dropped if its peak is below this share of the smallest reproducible one. Other
measured times might not lead to it, so a budget that one run accepts could be refused by the next.
"""
_RECOVERY = 1.06
"""A descent's plan is dropped if it is faster than an earlier one by more than this factor. So a
descent can stop once it is that much slower than a plan that fits."""
_WORTH_ANOTHER = 0.997
"""`spend_slack` runs again if it has brought the time down to this share."""
_EXPLORATION = 100_000
"""The number of tasks that the local search may simulate."""
_CLOSE = 1.04
"""The local search goes on from plans within this factor of the best time for their peak."""
_COARSE_STEP = 0.1


class Caps(NamedTuple):
    """Limits on a plan's measured and nominal time. A plan is too slow only if it passes both."""

    seconds: float = math.inf
    nominal_seconds: float = math.inf

    @staticmethod
    def of(problem: Problem, factor: float) -> "Caps":
        return Caps(factor * problem.base_time, factor * problem.nominal_base_time)

    def allow(self, problem: Problem, plan: Plan) -> bool:
        if plan.time <= self.seconds:
            return True
        return problem.nominal_time_of(plan.schedule.order) <= self.nominal_seconds


def starting_policies(profile: Profile, is_coarse: bool) -> list[LazyPolicy]:
    parking = (LazyPolicy(0, policy.copy) for policy in offloading_policies(profile))
    return [*block_policies(profile, is_coarse), *partly_checkpointed(profile, 6), *parking]


class Search:
    def __init__(
        self,
        problem: Problem,
        caps: Caps,
        limit: int | None,
        nearly_free: Callable[[], Iterable[Plan]],
        is_coarse: bool = False,
    ) -> None:
        """With no limit, the search finds the best plan for every limit.

        `nearly_free` returns the plans that a call without a budget chooses from.
        """
        self.nearly_free = nearly_free
        self.is_coarse = is_coarse or problem.length > COARSE
        self.is_thorough = not is_coarse and problem.length <= LONG
        """Whether the plans below plain checkpoints get a descent of their own."""
        step = _COARSE_STEP if is_coarse else min(STEP * problem.length / COARSE, _COARSE_STEP)
        self.step = max(step, step_for(problem))
        self.problem, self.caps, self.limit = problem, caps, limit
        self.own_caps = Caps.of(problem, SLOWEST)
        self.lowest = 0.0
        """Plans with a lower peak are dropped."""
        self.plans: list[Plan] = []
        self.policies: dict[int, Policy] = {}
        """The policy of the plan with each peak, from which the local search starts."""
        self.stopped_at: Policy | None = like_eager(problem)
        """The policy at which the limit has ended the descent from eager's plan, if it has."""

    def run(self) -> tuple[Plan, ...]:
        problem = self.problem
        eager = Trial(problem, like_eager(problem)).compacted()
        if self.caps.allow(problem, eager.plan):
            self.plans = undominated([eager.plan, *self.plans], lambda plan: plan)
        if self.limit is not None and eager.plan.peak <= self.limit and self.is_free(eager.plan):
            return tuple(self.plans)
        profile = Profile(problem)
        lazy_policies = starting_policies(profile, self.is_coarse)
        checkpointed = Trial(problem, nested(profile, 1)).compacted()
        self.add(checkpointed.plan)
        if self.limit is None or self.best_time(self.limit) > checkpointed.plan.time:
            self.add_smallest(profile, checkpointed, lazy_policies)
        self.refine(checkpointed)
        del checkpointed
        if self.could_fit(lowest_reachable(eager)):
            self.stopped_at = self.descend(eager, self.step)
            if self.limit is None or self.best_time(self.limit) < _RECOVERY * eager.plan.time:
                for plan in self.nearly_free():
                    self.add(plan)
        for lazy in lazy_policies:
            if self.could_fit(lazy.needs):
                self.refine(Trial(problem, lazy.make()))
        if problem.length <= SHORT and not self.is_coarse:
            self.explore()
        return tuple(self.plans)

    def resumed(self, plans: Iterable[Plan], policy: Policy) -> tuple[Plan, ...]:
        """Returns an earlier search's plans, and those that the rest of its descent passes."""
        self.plans = list(plans)
        self.add(Trial(self.problem, nested(Profile(self.problem), 1)).plan)
        for trial in lowered(Trial(self.problem, policy), self.step, self.own_caps.seconds):
            self.add(trial.plan)
        return tuple(self.plans)

    def add_smallest(
        self, profile: Profile, checkpointed: Trial, lazy_policies: list[LazyPolicy]
    ) -> None:
        """Adds the plans that are smaller than plain checkpoints.

        None of them counts as faster than plain checkpoints, so this work can be left out where
        those fit the limit.
        """
        problem, fastest = self.problem, checkpointed.plan.time
        cap = min(self.own_caps.nominal_seconds, self.caps.nominal_seconds)
        trials = reproducible_trials(profile, checkpointed, cap)
        for trial in trials:
            self.add(trial.plan._replace(time=max(trial.plan.time, fastest)))
        if self.plans and problem.length > SHORT:
            self.lowest = self.plans[0].peak * _REPRODUCIBLE
        while trials:
            self.refine(trials.pop(), fastest)
        has_gained = not self.plans or self.plans[0].peak < checkpointed.plan.peak
        if not (has_gained and self.is_thorough):
            return
        if lazy_policies := starting_policies(profile, False) if self.is_coarse else lazy_policies:
            smallest = heapq.nsmallest(3, lazy_policies, key=lambda lazy: lazy.needs)
            starts = (Trial(problem, lazy.make()) for lazy in smallest)
            self.descend(min(starts, key=lambda trial: trial.plan[:2]), STEP, fastest)

    def is_free(self, plan: Plan) -> bool:
        return plan.time <= self.problem.base_time * (1 + 1e-12)

    def could_fit(self, peak: int) -> bool:
        """Returns whether a plan with this peak could be the answer: it fits, or is smallest."""
        return self.limit is None or not self.plans or peak <= max(self.limit, self.plans[0].peak)

    def best_time(self, peak: float) -> float:
        return min((plan.time for plan in self.plans if plan.peak <= peak), default=math.inf)

    def add(self, plan: Plan, fastest: float = 0.0) -> None:
        """Adds a plan to the frontier, unless it is beaten, too slow, or faster than `fastest`."""
        is_timing_dependent = plan.peak < self.lowest and not self.is_free(plan)
        wins = fastest <= plan.time < self.best_time(plan.peak)
        if is_timing_dependent or not wins:
            return
        if self.own_caps.allow(self.problem, plan) and self.caps.allow(self.problem, plan):
            self.plans = undominated([*self.plans, plan], lambda plan: plan)

    def refine(self, trial: Trial, fastest: float = 0.0) -> None:
        """Adds a plan and its improvements. Eviction drops too much, and never undoes a drop."""
        trials, looks = [trial], 1 if self.is_coarse else 4
        while self.could_fit(trial.plan.peak) and len(trials) <= looks:
            trials.append(spend_slack(trials[-1], trial.plan.peak))
            if trials[-1].plan.time > _WORTH_ANOTHER * trials[-2].plan.time:
                break
        for each in trials:
            self.add(each.plan, fastest)
            if self.problem.length <= SHORT and each.plan in self.plans:
                self.policies[each.plan.peak] = each.policy

    def descend(self, trial: Trial, step: float, fastest: float = 0.0) -> Policy | None:
        """Returns the policy at which it has stopped, if the limit has made it stop early."""
        self.refine(trial, fastest)
        for lower in lowered(trial, step, self.own_caps.seconds):
            if lower.plan.peak < self.lowest:
                break
            if self.problem.length > SHORT:
                fastest = max(fastest, lower.plan.time / _RECOVERY)
            if self.limit is not None and fastest >= self.best_time(self.limit):
                return lower.policy
            self.refine(lower, fastest)
        return None

    def explore(self) -> None:
        """Tries small edits to the frontier's plans, and to the edited plans that come close."""
        starts = [self.policies[plan.peak] for plan in self.plans if plan.peak in self.policies]
        queue = [(1.0, i, policy) for i, policy in enumerate(starts)]
        seen = {tuple(plan.schedule.order) for plan in self.plans}
        work, serial = 0, itertools.count(len(queue))
        while queue and work < _EXPLORATION:
            for policy in neighbours(Trial(self.problem, heapq.heappop(queue)[2])):
                trial = Trial(self.problem, policy)
                work += len(trial.indices)
                if (order := tuple(trial.schedule.order)) not in seen:
                    seen.add(order)
                    best = min(self.best_time(trial.plan.peak), self.own_caps.seconds)
                    self.add(trial.plan)
                    if trial.plan.time < _CLOSE * best:
                        heapq.heappush(queue, (trial.plan.time / best, next(serial), policy))
