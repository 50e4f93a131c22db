"""The questions that the planner asks of a problem, and their remembered answers."""

import itertools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tracesplit.partitioner.descent import STEP, lowered, step_for
from tracesplit.partitioner.eviction import evict
from tracesplit.partitioner.frontier import SLOWEST, Caps, Search, seeds_of
from tracesplit.partitioner.plan import LONG, SHORT, Plan, Trial, undominated
from tracesplit.partitioner.policy import Policy, like_eager, saving
from tracesplit.partitioner.problem import Problem
from tracesplit.partitioner.profile import Profile

NEARLY_FREE = 1.02
"""The default plan takes no longer than this."""

Answer = TypeVar("Answer")

_answers: weakref.WeakKeyDictionary[Problem, dict[Any, Any]] = weakref.WeakKeyDictionary()


_NO_CAPS = Caps()


def _remembered(problem: Problem, question: Any, answer: Callable[[], Answer]) -> Answer:
    """Equal problems, such as those of equal blocks, share their answers while one is alive."""
    answers = _answers.setdefault(problem, {})
    if question not in answers:
        answers[question] = answer()
        problem.forget()
    return answers[question]


def _searched(problem: Problem, caps: Caps, limit: int | None) -> tuple[Plan, ...]:
    return Search(problem, caps, limit, lambda: safe_plans(problem)).run()


def eager_plan(problem: Problem) -> Plan:
    return Trial(problem, like_eager(problem)).plan


def best_plan(problem: Problem, limit: int, caps: Caps = _NO_CAPS) -> Plan | None:
    """The fastest plan that fits, or else the smallest. None if all are too slow."""

    def search() -> Plan | None:
        if problem.length <= SHORT:
            plans = peak_plans(problem, caps)
        else:
            plans = _searched(problem, caps, limit)
        fitting = [plan for plan in plans if plan.peak <= limit]
        if fitting or not plans:
            return fitting[-1] if fitting else None
        return plans[0]

    return _remembered(problem, ("best", limit, caps), search)


def peak_plans(problem: Problem, caps: Caps = _NO_CAPS) -> tuple[Plan, ...]:
    """The frontier of time against peak, from the smallest plan to the fastest."""
    return _remembered(problem, ("all", caps), lambda: _searched(problem, caps, None))


def coarse_plans(problem: Problem, caps: Caps) -> tuple[Plan, ...]:
    """A sparser frontier, for a fraction of the work."""
    search = Search(problem, caps, None, tuple, is_coarse=True)
    return _remembered(problem, ("coarse", caps), search.run)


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
        seeds = seeds_of(Profile(problem))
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
