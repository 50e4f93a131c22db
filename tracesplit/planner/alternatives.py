"""Picks the few plans to keep beside the chosen one, for calls with other sizes or other room.

Each plan that is used needs generated code of its own, so plans of nearly equal time are dropped.
"""

import math
from collections.abc import Callable, Sequence

from tracesplit import costs, partitioner
from tracesplit.partitioner.plan import COARSE
from tracesplit.planner.choice import Candidate, Choice

_FIRST_BAND, _BAND_GROWTH = 0.01, 1.5
"""One plan is kept for each band of extra time: up to 1%, up to 1.5%, up to 2.25%, and so on."""
_LIKELY_CALLS = 8


def peak_if_repeated(peak: int, held: int) -> int:
    """Returns the peak of a step that makes several such calls before its backward."""
    return peak + _LIKELY_CALLS * held


def worth_keeping(choice: Choice, chosen: Candidate) -> list[Candidate]:
    """Returns the chosen plan and its alternatives, from the fastest to the slowest."""
    options, kept = choice.options, [chosen]
    limits = [limit for limit in (options.budget, options.saved_budget) if limit is not None]
    has_min = any(limit.is_min for limit in limits)
    if options.shared is not None:
        problem = chosen.priced.problem
        is_coarse = problem.length > COARSE and "peak" in choice.limits
        limit = choice.limits["peak"].target if is_coarse else None
        others = _of_nearby_versions(choice, chosen.priced, limit)
        kept += _one_per_band(choice, others, lambda plan: plan.peak)
        others += [Candidate(p, chosen.priced) for p in partitioner.saved_plans(problem, is_coarse)]
        kept += _one_per_band(choice, others, lambda plan: plan.saved)
        kept += _one_per_band(choice, others, lambda plan: peak_if_repeated(plan.peak, plan.saved))
    elif options.budget is not None and not has_min:
        others = _of_nearby_versions(choice, chosen.priced, choice.limits["peak"].target)
        for backwards in (1, 2):
            alike = [each for each in others if each.priced.problem.backwards == backwards]
            kept += _one_per_band(choice, alike, lambda plan: plan.peak)
    if options.saved_budget is not None and not has_min:
        kept += _one_per_band(choice, choice.for_both_limits, lambda plan: plan.saved)
    distinct = {id(each.plan): each for each in kept}
    return sorted(distinct.values(), key=lambda each: (each.plan.time, each.plan.peak))


def _of_nearby_versions(
    choice: Choice, chosen: costs.PricedTrace, limit: int | None
) -> list[Candidate]:
    """Searching all chunked versions would take a minute. One finer version serves longer calls.

    With a `limit`, the search for that limit is continued. A later call that needs less than
    eviction reaches then searches again.
    """

    def plans_of(priced: costs.PricedTrace) -> Sequence[partitioner.Plan]:
        if limit is None:
            return partitioner.coarse_plans(priced.problem, choice.caps(priced))
        return partitioner.plans_beside(priced.problem, limit, choice.caps(priced))

    by_time = sorted(choice.versions, key=lambda priced: priced.problem.base_time)
    finer = [priced for priced in by_time if 2 * priced.problem.floor <= chosen.problem.floor]
    # In a `train_step`, the same ops with the optimizer's other way may serve other sizes.
    others = [
        priced
        for priced in by_time
        if priced.joint.backward is chosen.joint.backward and _may_fit(priced.problem, limit)
    ]
    nearby = dict.fromkeys((chosen, *finer[:1], *others))
    found = [Candidate(plan, each) for each in nearby for plan in plans_of(each)]
    faster = by_time[: by_time.index(chosen)]
    return found + [Candidate(partitioner.eager_plan(each.problem), each) for each in faster]


def _may_fit(problem: partitioner.Problem, limit: int | None) -> bool:
    """Whether a smaller batch could fit. The gradients that are kept do not shrink with it."""
    return limit is None or sum(problem.sizes[storage] for storage in problem.held) < limit


def _one_per_band(
    choice: Choice, candidates: Sequence[Candidate], size: Callable[[partitioner.Plan], int]
) -> list[Candidate]:
    """Returns the smallest plan in each band of time, if it is smaller than all faster ones."""

    def band(each: Candidate) -> int:
        problem = each.priced.problem
        extra = choice.relative_time(each.plan) - 1
        if problem.backwards > 1:  # The second backward would put all plans into a few wide bands.
            extra = each.plan.time / problem.base_time - 1
        return (
            -1 if extra < 1e-9 else math.ceil(math.log(max(extra / _FIRST_BAND, 1), _BAND_GROWTH))
        )

    kept: list[Candidate] = []
    for each in sorted(candidates, key=lambda each: (band(each), size(each.plan))):
        if not kept or size(each.plan) < size(kept[-1].plan):
            kept.append(each)
    return kept
