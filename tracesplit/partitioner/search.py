"""Finds plans for every budget at once, so that more memory never selects a slower one."""

import functools
import heapq
import itertools
import math
from collections.abc import Iterator, Mapping

from tracesplit.partitioner.blocks import block_policies
from tracesplit.partitioner.eviction import evict
from tracesplit.partitioner.neighbours import neighbours
from tracesplit.partitioner.plan import Plan, Trial, undominated
from tracesplit.partitioner.policy import Policy, like_eager, saving
from tracesplit.partitioner.problem import Problem
from tracesplit.partitioner.slack import spend_slack

SLOWEST = 3.0
"""No plan takes longer than this, relative to eager."""
NEARLY_FREE = 1.02
"""The default plan takes no longer than this."""

_STEP = 0.03
_PATIENCE = 6
_SHORT = 64
_EXPLORATION = 100_000
"""Tasks simulated, in all, while exploring a short step."""
_CLOSE = 1.04


def eager_plan(problem: Problem) -> Plan:
    return Trial(problem, like_eager(problem)).plan


@functools.lru_cache(maxsize=32)
def peak_plans(problem: Problem) -> tuple[Plan, ...]:
    """The frontier of time against peak."""
    trials = _Frontier(problem)
    trials.descend(Trial(problem, like_eager(problem)))
    seeds = [Trial(problem, policy) for policy in block_policies(problem)]
    winners = [seed for seed in sorted(seeds, key=lambda t: t.plan[:2]) if trials.add(seed)]
    for seed in winners[:1]:
        trials.descend(seed)
    trials.spend_slack()
    if problem.length <= _SHORT:
        trials.explore()
    return tuple(trials.plans)


@functools.lru_cache(maxsize=32)
def safe_plans(problem: Problem) -> tuple[Plan, ...]:
    """Nearly free plans, that rerun nothing from an input which eager would not have saved."""
    safe = problem.pinning(lambda task: task.reads_unsaved)
    trials = _Frontier(safe, NEARLY_FREE)
    trials.descend(Trial(safe, like_eager(safe)), _STEP / 2)
    return tuple(trials.plans)


@functools.lru_cache(maxsize=32)
def saved_plans(problem: Problem) -> tuple[Plan, ...]:
    """Plans that trade time against the bytes held between the passes."""
    trial = Trial(problem, like_eager(problem), by_saved=True)
    plans = [trial.plan, *(Trial(problem, policy).plan for policy in block_policies(problem))]
    for _ in range(400):
        policy = evict(trial, int(trial.plan.saved * (1 - 2 * _STEP)), between_passes=True)
        if policy is None:
            break
        trial = Trial(problem, policy, by_saved=True)
        plans.append(trial.plan)
    bare = Trial(problem, saving(problem, ()))
    slowest = SLOWEST * problem.base_time
    plans += [bare.plan, *(each.plan for each in _lowered(bare, _STEP * 2, slowest))]
    return tuple(plan for plan in plans if plan.time <= slowest)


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
        for trial in itertools.chain([seed], _lowered(seed, _STEP, slowest)):
            plans.append(trial.plan)
            if trial.plan.peak <= limit:
                break
    return min(plans, key=lambda plan: (max(plan.peak, limit), plan.time))


def _lowered(trial: Trial, step: float, slowest: float) -> Iterator[Trial]:
    """Ever smaller plans, until they take more than `slowest` seconds or stop getting smaller."""
    problem, lowest, failures = trial.problem, trial.plan.peak, 0
    while failures < _PATIENCE * max(len(problem.pools), 1) and trial.plan.time <= slowest:
        policy = evict(trial, min(math.floor(lowest * (1 - step)), lowest - 1))
        if policy is None:
            return
        trial = Trial(problem, policy)
        failures = 0 if trial.plan.peak < lowest * (1 - step / 8) else failures + 1
        lowest = min(lowest, trial.plan.peak)
        yield trial


class _Frontier:
    def __init__(self, problem: Problem, slowest: float = SLOWEST) -> None:
        self.problem = problem
        self.slowest = slowest * problem.base_time
        self.plans: list[Plan] = []
        self.policies: dict[int, Policy] = {}
        """By the peak of their plans."""

    def best_time(self, peak: int) -> float:
        fitting = [plan.time for plan in self.plans if plan.peak <= peak]
        return min(fitting, default=self.slowest if self.plans else math.inf)

    def add(self, trial: Trial) -> bool:
        """Whether the trial's plan is on the frontier so far."""
        if trial.plan.time >= self.best_time(trial.plan.peak) * (1 - 1e-12):
            return False
        self.plans = undominated([*self.plans, trial.plan], lambda plan: plan)
        self.policies[trial.plan.peak] = trial.policy
        return True

    def descend(self, trial: Trial, step: float = _STEP) -> None:
        self.add(trial)
        for lower in _lowered(trial, step, self.slowest):
            self.add(lower)

    def spend_slack(self) -> None:
        """Eviction overshoots and never takes a move back, so each plan gets a second look."""
        for plan in self.plans:
            self.add(spend_slack(Trial(self.problem, self.policies[plan.peak]), plan.peak))

    def explore(self) -> None:
        """Tries small edits to the frontier's plans, and to the edits that come close to it."""
        queue = [(1.0, i, self.policies[plan.peak]) for i, plan in enumerate(self.plans)]
        seen = {plan.schedule for plan in self.plans}
        work, serial = 0, itertools.count(len(queue))
        while queue and work < _EXPLORATION:
            for policy in neighbours(Trial(self.problem, heapq.heappop(queue)[2])):
                trial = Trial(self.problem, policy)
                work += len(trial.moments)
                if trial.schedule not in seen:
                    seen.add(trial.schedule)
                    ratio = trial.plan.time / self.best_time(trial.plan.peak)
                    self.add(trial)
                    if ratio < _CLOSE:
                        heapq.heappush(queue, (ratio, next(serial), policy))
