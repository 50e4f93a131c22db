"""The partitioner's entry points. Their results are cached for as long as the problem lives."""

import heapq
import itertools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tracesplit.partitioner.checkpoints import nested
from tracesplit.partitioner.descent import STEP, lowered, step_for
from tracesplit.partitioner.eviction import evict
from tracesplit.partitioner.frontier import SLOWEST, Caps, Search, starting_policies
from tracesplit.partitioner.offloading import offloading_policies
from tracesplit.partitioner.plan import COARSE, LONG, SHORT, Plan, Trial, undominated
from tracesplit.partitioner.policy import Policy, like_eager, saving
from tracesplit.partitioner.problem import Problem
from tracesplit.partitioner.profile import Profile

NEARLY_FREE = 1.02
"""The time, relative to eager, that the plan of a call without a budget may take."""
_SAVED_STEP, _SAVED_EFFORT = 0.25, 0.05
"""The size of a round, and the share of the usual work, in a coarse `saved_plans`."""

_MOST_TRIED = 4
"""`rough_plans` tries this many min-cuts."""

Result = TypeVar("Result")

_results: weakref.WeakKeyDictionary[Problem, dict[Any, Any]] = weakref.WeakKeyDictionary()
_NO_CAPS = Caps()


def _cached(problem: Problem, key: Any, compute: Callable[[], Result]) -> Result:
    """Caches `compute()`. Equal problems, such as those of equal blocks, share one cache."""
    results = _results.setdefault(problem, {})
    if key not in results:
        results[key] = compute()
        problem.forget()
    return results[key]


def _searched(
    problem: Problem, caps: Caps, limit: int | None
) -> tuple[tuple[Plan, ...], Policy | None]:
    """Returns the plans, and the policy from which a descent would find smaller ones."""
    limit = limit if problem.length > SHORT else None

    def run() -> tuple[tuple[Plan, ...], Policy | None]:
        search = Search(problem, caps, limit, lambda: safe_plans(problem))
        for plan in _for_repeated_backward(problem, limit):
            search.add(plan)
        return search.run(), search.stopped_at

    plans, _ = found = _cached(problem, ("search", limit, caps), run)
    if limit and all(plan.peak > limit for plan in plans):  # Any lower limit gives the same.
        _cached(problem, ("search", 0, caps), lambda: found)
    return found


def _for_repeated_backward(problem: Problem, limit: int | None) -> tuple[Plan, ...]:
    """Eviction gains nothing by dropping a saved storage during a backward that will run again."""
    if problem.backwards == 1 or eager_plan(problem).peak <= (limit or 0):
        return ()
    return saved_plans(problem, problem.length > COARSE)


def eager_plan(problem: Problem) -> Plan:
    return Trial(problem, like_eager(problem)).plan


def best_plan(problem: Problem, limit: int, caps: Caps = _NO_CAPS) -> Plan | None:
    """Returns the fastest plan that fits, or else the smallest, or None if all are too slow."""
    plans, _ = _searched(problem, caps, limit)
    fitting = [plan for plan in plans if plan.peak <= limit]
    return fitting[-1] if fitting else next(iter(plans), None)


def rough_plans(problem: Problem, limit: int) -> tuple[Plan, ...]:
    """Returns a few plans, among them a small one and one for the limit, without a search."""
    profile, eager = Profile(problem), eager_plan(problem)
    policies = [nested(profile, 1), nested(profile, 2), *offloading_policies(profile)]
    plans = [eager, *(Trial(problem, policy).plan for policy in policies)]
    if min(plan.peak for plan in plans) <= limit < eager.peak:
        lazy = [each for each in starting_policies(profile, True) if 0 < each.needs < limit]
        for each in heapq.nlargest(_MOST_TRIED, lazy, key=lambda each: each.needs):
            plans.append(Trial(problem, each.make()).plan)
    problem.forget()
    return tuple(plans)


def plans_beside(problem: Problem, limit: int, caps: Caps) -> tuple[Plan, ...]:
    """Returns the plans that `best_plan` has passed, and goes on to those that eviction reaches."""
    plans, policy = _searched(problem, caps, limit)
    if policy is None:
        return plans
    search = Search(problem, caps, None, tuple, is_coarse=True)
    return _cached(problem, ("beside", limit, caps), lambda: search.resumed(plans, policy))


def peak_plans(problem: Problem, caps: Caps = _NO_CAPS) -> tuple[Plan, ...]:
    """Returns the frontier of time against peak, from the smallest plan to the fastest."""
    return _searched(problem, caps, None)[0]


def coarse_plans(problem: Problem, caps: Caps) -> tuple[Plan, ...]:
    """Returns a sparser frontier than `peak_plans`, for a fraction of the work."""
    search = Search(problem, caps, None, tuple, is_coarse=True)
    return _cached(problem, ("coarse", caps), search.run)


def safe_plans(problem: Problem) -> tuple[Plan, ...]:
    """Returns nearly free plans that rerun nothing from an input which eager would not save."""

    def search() -> tuple[Plan, ...]:
        safe = problem.pinning(lambda task: task.reads_unsaved)
        slowest, last = NEARLY_FREE * problem.base_time, Trial(safe, like_eager(safe))
        plans, step = [last.plan], step_for(safe, STEP / 2)
        # A long step's coarse rounds can overshoot by much, so finer rounds follow them.
        for each in (step,) if problem.length <= LONG else (step, step / 4):
            for trial in lowered(last, each, slowest):
                if trial.plan.time <= slowest:
                    plans.append((last := trial).plan)
        return tuple(undominated(plans, lambda plan: plan))

    return _cached(problem, "safe", search)


def saved_plans(problem: Problem, is_coarse: bool = False) -> tuple[Plan, ...]:
    """Returns plans that trade time against the bytes held between the passes."""
    is_long = is_coarse or problem.length > LONG

    def search() -> tuple[Plan, ...]:
        step = _SAVED_STEP if is_coarse else step_for(problem, 2 * STEP)
        slowest, trial = SLOWEST * problem.base_time, Trial(problem, like_eager(problem), True)
        lazy_policies = starting_policies(Profile(problem), is_long)
        plans = [trial.plan, *(Trial(problem, lazy.make()).plan for lazy in lazy_policies)]
        for _ in range(20 if is_long else 400):
            policy = evict(trial, int(trial.plan.saved * (1 - step)), between_passes=True)
            if policy is None:
                break
            trial = Trial(problem, policy, by_saved=True)
            plans.append(trial.plan)
        bare = Trial(problem, saving(problem, ()))
        smaller = lowered(bare, step, slowest, _SAVED_EFFORT if is_coarse else 1)
        plans += [bare.plan, *(each.plan for each in smaller)]
        return tuple(plan for plan in plans if plan.time <= slowest)

    return _cached(problem, ("saved", is_coarse), search)


def resume(problem: Problem, limit: int, drops: Mapping[int, tuple[int, ...]]) -> Plan:
    """Plans backward from what a forward left: the fastest that fits, or else the smallest.

    `drops` are those of the backward that this forward was planned with. The search starts from
    them too, since eviction alone may not find them again.
    """
    eager = Trial(problem, like_eager(problem))
    # Reruns are forward's ops, so the cap is relative to the whole step's time.
    slowest = SLOWEST * sum(task.time for task in problem.tasks[: problem.length])
    plans = []
    for start in (Trial(problem, Policy(dict(drops), eager.policy.packed)), eager):
        for trial in itertools.chain([start], lowered(start, step_for(problem), slowest)):
            plans.append(trial.plan)
            if trial.plan.peak <= limit:
                break
    return min(plans, key=lambda plan: (max(plan.peak, limit), plan.time))
