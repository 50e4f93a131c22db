"""The fastest plan under a limit on the peak.

Which plans exist does not depend on the limit. The limit only spares the work on those that cannot
be its answer, so a larger limit never gets a slower plan.
"""

import heapq
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from tracesplit.partitioner.blocks import block_seeds
from tracesplit.partitioner.checkpoints import nested, partly_checkpointed
from tracesplit.partitioner.descent import STEP, lowered, reach, step_for
from tracesplit.partitioner.eviction import evict
from tracesplit.partitioner.neighbours import neighbours
from tracesplit.partitioner.plan import LONG, Plan, Trial, undominated
from tracesplit.partitioner.policy import Policy, Seed, like_eager, saving
from tracesplit.partitioner.problem import Problem
from tracesplit.partitioner.profile import Profile
from tracesplit.partitioner.slack import spend_slack
from tracesplit.partitioner.smallest import steady_trials

SLOWEST = 3.0
"""No plan takes longer than this, relative to eager, by both measured and nominal times."""
NEARLY_FREE = 1.02
"""The default plan takes no longer than this."""

_LUCK = 0.96
"""A plan whose peak is below this share of the steady one's is dropped: other times would not find
it again, and a budget that is accepted today would be refused tomorrow."""
_RECOVERY = 1.06
"""A descent's plan is dropped if it is faster than an earlier one by more than this factor. So a
descent can stop once it is that much slower than a plan that fits."""
_WORTH_ANOTHER = 0.997
"""Spending slack is tried again if it has brought the time down to this share."""
_SHORT = 64
_EXPLORATION = 100_000
"""Tasks simulated, in all, while exploring a short step."""
_CLOSE = 1.04

Answer = TypeVar("Answer")

_answers: weakref.WeakKeyDictionary[Problem, dict[Any, Any]] = weakref.WeakKeyDictionary()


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


_NO_CAPS = Caps()


def _remembered(problem: Problem, question: Any, answer: Callable[[], Answer]) -> Answer:
    """Equal problems, such as those of equal blocks, share their answers while one is alive."""
    answers = _answers.setdefault(problem, {})
    if question not in answers:
        answers[question] = answer()
        problem.forget()
    return answers[question]


def eager_plan(problem: Problem) -> Plan:
    return Trial(problem, like_eager(problem)).plan


def best_plan(problem: Problem, limit: int, caps: Caps = _NO_CAPS) -> Plan | None:
    """The fastest plan that fits, or else the smallest. None if all are too slow."""

    def search() -> Plan | None:
        if problem.length <= _SHORT:
            plans = peak_plans(problem, caps)
        else:
            plans = _Search(problem, caps, limit).run()
        fitting = [plan for plan in plans if plan.peak <= limit]
        if fitting or not plans:
            return fitting[-1] if fitting else None
        return plans[0]

    return _remembered(problem, ("best", limit, caps), search)


def peak_plans(problem: Problem, caps: Caps = _NO_CAPS) -> tuple[Plan, ...]:
    """The frontier of time against peak, from the smallest plan to the fastest."""
    return _remembered(problem, ("all", caps), lambda: _Search(problem, caps, None).run())


def safe_plans(problem: Problem) -> tuple[Plan, ...]:
    """Nearly free plans, that rerun nothing from an input which eager would not have saved."""

    def search() -> tuple[Plan, ...]:
        safe = problem.pinning(lambda task: task.reads_unsaved)
        slowest, last = NEARLY_FREE * problem.base_time, Trial(safe, like_eager(safe))
        plans, step = [last.plan], step_for(safe, STEP / 2)
        # A long step's coarse rounds can overshoot by much, so finer ones go on from the last.
        for each in (step,) if problem.length <= LONG else (step, step / 4):
            for trial in lowered(last, each, slowest):
                if trial.plan.time <= slowest:
                    plans.append((last := trial).plan)
        return tuple(undominated(plans, lambda plan: plan))

    return _remembered(problem, "safe", search)


def saved_plans(problem: Problem) -> tuple[Plan, ...]:
    """Plans that trade time against the bytes held between the passes."""

    def search() -> tuple[Plan, ...]:
        step, slowest = step_for(problem, 2 * STEP), SLOWEST * problem.base_time
        trial = Trial(problem, like_eager(problem), by_saved=True)
        seeds = _seeds(Profile(problem))
        plans = [trial.plan, *(Trial(problem, seed.make()).plan for seed in seeds)]
        for _ in range(400 if problem.length <= LONG else 20):
            policy = evict(trial, int(trial.plan.saved * (1 - step)), between_passes=True)
            if policy is None:
                break
            trial = Trial(problem, policy, by_saved=True)
            plans.append(trial.plan)
        bare = Trial(problem, saving(problem, ()))
        plans += [bare.plan, *(each.plan for each in lowered(bare, step, slowest))]
        return tuple(plan for plan in plans if plan.time <= slowest)

    return _remembered(problem, "saved", search)


def resume(problem: Problem, limit: int, cuts: Mapping[int, tuple[int, ...]]) -> Plan:
    """The fastest backward from what a forward left that fits the limit, or else the smallest.

    `cuts` are those of the backward that this forward was planned with. Eviction alone may not find
    its way back to them.
    """
    eager = Trial(problem, like_eager(problem))
    # Reruns are forward's ops, so the cap is on the whole step, as it was for the plan.
    slowest = SLOWEST * sum(task.time for task in problem.tasks[: problem.length])
    plans = []
    for seed in (Trial(problem, Policy(dict(cuts), eager.policy.packed)), eager):
        for trial in itertools.chain([seed], lowered(seed, step_for(problem), slowest)):
            plans.append(trial.plan)
            if trial.plan.peak <= limit:
                break
    return min(plans, key=lambda plan: (max(plan.peak, limit), plan.time))


def _seeds(profile: Profile) -> Iterable[Seed]:
    is_long = profile.problem.length > LONG
    return itertools.chain(block_seeds(profile, is_long), partly_checkpointed(profile, 6))


class _Search:
    def __init__(self, problem: Problem, caps: Caps, limit: int | None) -> None:
        """With no limit, it finds the answers to all."""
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
        seeds = list(_seeds(profile))
        checkpointed = Trial(problem, nested(profile, 1)).shelved()
        self.add(checkpointed.plan)
        if self.limit is None or self.best_time(self.limit) > checkpointed.plan.time:
            self.go_below(profile, checkpointed, seeds)
        self.offer(checkpointed)
        del checkpointed
        if self.could_fit(reach(eager)):
            for plan in safe_plans(problem):
                self.add(plan)
            self.descend(eager)
        for seed in seeds:
            if self.could_fit(seed.needs):
                self.offer(Trial(problem, seed.make()))
        if problem.length <= _SHORT:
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
        if self.plans and problem.length > _SHORT:
            self.lowest = self.plans[0].peak * _LUCK
        while trials:
            self.offer(trials.pop(), fastest)
        if (
            seeds
            and problem.length <= LONG
            and (not self.plans or self.plans[0].peak < checkpointed.plan.peak)
        ):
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
        is_lucky = plan.peak < self.lowest and not self.is_free(plan)
        wins = fastest <= plan.time < self.best_time(plan.peak)
        if (
            wins
            and not is_lucky
            and all(caps.allow(self.problem, plan) for caps in (self.own_caps, self.caps))
        ):
            self.plans = undominated([*self.plans, plan], lambda plan: plan)

    def offer(self, trial: Trial, fastest: float = 0.0) -> None:
        """Eviction overshoots and never takes a move back, so each plan gets a second look."""
        trials, looks = [trial], 4 if self.problem.length <= LONG else 1
        while self.could_fit(trial.plan.peak) and len(trials) <= looks:
            trials.append(spend_slack(trials[-1], trial.plan.peak))
            if trials[-1].plan.time > _WORTH_ANOTHER * trials[-2].plan.time:
                break
        for each in trials:
            self.add(each.plan, fastest)
            if self.problem.length <= _SHORT and each.plan in self.plans:
                self.policies[each.plan.peak] = each.policy

    def descend(self, trial: Trial, fastest: float = 0.0) -> None:
        self.offer(trial, fastest)
        for lower in lowered(trial, step_for(self.problem), self.own_caps.seconds):
            if lower.plan.peak < self.lowest:
                return
            if self.problem.length > _SHORT:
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
