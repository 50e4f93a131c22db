"""Gathers the plans from all sources, and keeps those that no other beats in both peak and time.

Which plans exist does not depend on the limit. The limit only spares the work on those that cannot
be its answer, so a larger limit never gets a slower plan.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tracesplit.partitioner.blocks import block_seeds
from tracesplit.partitioner.checkpoints import nested, partly_checkpointed
from tracesplit.partitioner.descent import STEP, lowered, reach, step_for
from tracesplit.partitioner.neighbours import neighbours
from tracesplit.partitioner.plan import LONG, SHORT, Plan, Trial, undominated
from tracesplit.partitioner.policy import Policy, Seed, like_eager
from tracesplit.partitioner.problem import Problem
from tracesplit.partitioner.profile import Profile
from tracesplit.partitioner.slack import spend_slack
from tracesplit.partitioner.smallest import steady_trials

SLOWEST = 3.0
"""A plan is dropped if its measured and its nominal time are both above this, relative to eager."""
_LUCK = 0.96
"""A plan whose peak is below this share of the steady one's is dropped: other times would not find
it again, and a budget that is accepted today would be refused tomorrow."""
_RECOVERY = 1.06
"""A descent's plan is dropped if it is faster than an earlier one by more than this factor. So a
descent can stop once it is that much slower than a plan that fits."""
_WORTH_ANOTHER = 0.997
"""Spending slack is tried again if it has brought the time down to this share."""
_EXPLORATION = 100_000
"""Tasks simulated, in all, while exploring a short step."""
_CLOSE = 1.04
_COARSER = 3


class Caps(NamedTuple):
    """A plan is too slow if it passes both."""

    seconds: float = math.inf
    nominal_seconds: float = math.inf

    @staticmethod
    def of(problem: Problem, factor: float) -> "Caps":
        return Caps(factor * problem.base_time, factor * problem.nominal_base_time)

    def allow(self, problem: Problem, plan: Plan) -> bool:
        if plan.time <= self.seconds:
            return True
        return problem.nominal_time_of(plan.schedule.order) <= self.nominal_seconds


def seeds_of(profile: Profile) -> Iterable[Seed]:
    is_long = profile.problem.length > LONG
    return itertools.chain(block_seeds(profile, is_long), partly_checkpointed(profile, 6))


class Search:
    def __init__(
        self,
        problem: Problem,
        caps: Caps,
        limit: int | None,
        nearly_free: Callable[[], Iterable[Plan]],
        is_coarse: bool = False,
    ) -> None:
        """With no limit, it finds the answers to all. `nearly_free` gives the default's plans."""
        self.nearly_free = nearly_free
        self.is_coarse = is_coarse or problem.length > LONG
        self.step = step_for(problem, STEP * (_COARSER if is_coarse else 1))
        self.problem, self.caps, self.limit = problem, caps, limit
        self.own_caps = Caps.of(problem, SLOWEST)
        self.lowest = 0.0
        """Plans with a lower peak are dropped."""
        self.plans: list[Plan] = []
        self.policies: dict[int, Policy] = {}
        """By the peak of their plans, on a short step."""

    def run(self) -> tuple[Plan, ...]:
        problem = self.problem
        eager = Trial(problem, like_eager(problem)).shelved()
        if self.caps.allow(problem, eager.plan):
            self.plans = [eager.plan]
        if self.limit is not None and eager.plan.peak <= self.limit and self.is_free(eager.plan):
            return tuple(self.plans)
        profile = Profile(problem)
        seeds = list(seeds_of(profile))
        checkpointed = Trial(problem, nested(profile, 1)).shelved()
        self.add(checkpointed.plan)
        if self.limit is None or self.best_time(self.limit) > checkpointed.plan.time:
            self.go_below(profile, checkpointed, seeds)
        self.offer(checkpointed)
        del checkpointed
        if self.could_fit(reach(eager)):
            for plan in self.nearly_free():
                self.add(plan)
            self.descend(eager)
        for seed in seeds:
            if self.could_fit(seed.needs):
                self.offer(Trial(problem, seed.make()))
        if problem.length <= SHORT and not self.is_coarse:
            self.explore()
        return tuple(self.plans)

    def go_below(self, profile: Profile, checkpointed: Trial, seeds: list[Seed]) -> None:
        """No plan from here counts as faster than plain checkpoints.

        So where those fit the limit, this work can be left out.
        """
        problem, fastest = self.problem, checkpointed.plan.time
        cap = min(self.own_caps.nominal_seconds, self.caps.nominal_seconds)
        trials = steady_trials(profile, checkpointed, cap)
        for trial in trials:
            self.add(trial.plan._replace(time=max(trial.plan.time, fastest)))
        if self.plans and problem.length > SHORT:
            self.lowest = self.plans[0].peak * _LUCK
        while trials:
            self.offer(trials.pop(), fastest)
        has_gained = not self.plans or self.plans[0].peak < checkpointed.plan.peak
        if seeds and has_gained and not self.is_coarse:
            leanest = heapq.nsmallest(3, seeds, key=lambda seed: seed.needs)
            starts = (Trial(problem, seed.make()) for seed in leanest)
            self.descend(min(starts, key=lambda trial: trial.plan[:2]), fastest)

    def is_free(self, plan: Plan) -> bool:
        return plan.time <= self.problem.base_time * (1 + 1e-12)

    def could_fit(self, peak: int) -> bool:
        """Where nothing fits the limit, the smallest plan is the answer."""
        return self.limit is None or not self.plans or peak <= max(self.limit, self.plans[0].peak)

    def best_time(self, peak: float) -> float:
        return min((plan.time for plan in self.plans if plan.peak <= peak), default=math.inf)

    def add(self, plan: Plan, fastest: float = 0.0) -> None:
        """A plan that takes less than `fastest` is dropped, since a larger limit may not see it."""
        is_lucky = plan.peak < self.lowest and not self.is_free(plan)
        wins = fastest <= plan.time < self.best_time(plan.peak)
        caps = self.own_caps, self.caps
        if wins and not is_lucky and all(each.allow(self.problem, plan) for each in caps):
            self.plans = undominated([*self.plans, plan], lambda plan: plan)

    def offer(self, trial: Trial, fastest: float = 0.0) -> None:
        """Eviction overshoots and never takes a move back, so each plan gets a second look."""
        trials, looks = [trial], 1 if self.is_coarse else 4
        while self.could_fit(trial.plan.peak) and len(trials) <= looks:
            trials.append(spend_slack(trials[-1], trial.plan.peak))
            if trials[-1].plan.time > _WORTH_ANOTHER * trials[-2].plan.time:
                break
        for each in trials:
            self.add(each.plan, fastest)
            if self.problem.length <= SHORT and each.plan in self.plans:
                self.policies[each.plan.peak] = each.policy

    def descend(self, trial: Trial, fastest: float = 0.0) -> None:
        self.offer(trial, fastest)
        for lower in lowered(trial, self.step, self.own_caps.seconds):
            if lower.plan.peak < self.lowest:
                return
            if self.problem.length > SHORT:
                fastest = max(fastest, lower.plan.time / _RECOVERY)
            if self.limit is not None and fastest >= self.best_time(self.limit):
                return
            self.offer(lower, fastest)

    def explore(self) -> None:
        """Tries small edits to the frontier's plans, and to the edits that come close to it."""
        starts = [self.policies[plan.peak] for plan in self.plans if plan.peak in self.policies]
        queue = [(1.0, i, policy) for i, policy in enumerate(starts)]
        seen = {tuple(plan.schedule.order) for plan in self.plans}
        work, serial = 0, itertools.count(len(queue))
        while queue and work < _EXPLORATION:
            for policy in neighbours(Trial(self.problem, heapq.heappop(queue)[2])):
                trial = Trial(self.problem, policy)
                work += len(trial.moments)
                if (order := tuple(trial.schedule.order)) not in seen:
                    seen.add(order)
                    best = min(self.best_time(trial.plan.peak), self.own_caps.seconds)
                    self.add(trial.plan)
                    if trial.plan.time < _CLOSE * best:
                        heapq.heappush(queue, (trial.plan.time / best, next(serial), policy))
