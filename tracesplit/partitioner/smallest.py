"""Finds a smallest plan that is reproducible: it does not depend on measured times.

Eviction ends in a local minimum, and which one depends on the times that it sees. This search sees
only nominal times, so a budget that its plan meets is met in every process.
"""

import heapq
from collections.abc import Iterator

from tracesplit.partitioner.blocks import block_policies
from tracesplit.partitioner.checkpoints import nested
from tracesplit.partitioner.descent import STEP, lowered, step_for
from tracesplit.partitioner.offloading import offloading_policies
from tracesplit.partitioner.plan import LONG, SHORT, Trial
from tracesplit.partitioner.policy import Policy, like_eager
from tracesplit.partitioner.problem import Problem
from tracesplit.partitioner.profile import Profile

_DEEPEST = 3
_EFFORT = 0.2
_NEARLY = 1.03
"""The last rounds gain little for much time, so the fastest plan this near the lowest is taken."""
_MORE_STARTS = 8
_QUICK = 400
"""A step of up to this many tasks gets descents from more policies, and in finer rounds."""


def reproducible_trials(profile: Profile, checkpointed: Trial, slowest: float) -> list[Trial]:
    """Returns nested checkpoints and, last, the smallest plan that eviction makes of them.

    `slowest` is the limit on their nominal time.
    """
    problem = profile.problem
    nestings = [checkpointed]
    for levels in range(2, _DEEPEST + 1):
        trial = Trial(problem, nested(profile, levels))
        if problem.nominal_time_of(trial.schedule.order) > slowest:
            break
        nestings.append(trial.compacted())
    parking = (Trial(problem, policy).compacted() for policy in offloading_policies(profile))
    quick = (t for t in parking if problem.nominal_time_of(t.schedule.order) <= slowest)
    nestings += heapq.nsmallest(1, quick, key=lambda trial: trial.plan.peak)
    reached = [(t.plan.peak, problem.nominal_time_of(t.schedule.order), t.policy) for t in nestings]
    for start, step in _starts(problem.nominal, [trial.policy for trial in nestings]):
        rounds = lowered(Trial(problem.nominal, start), step, slowest, _EFFORT)
        reached += [(t.plan.peak, t.plan.time, t.policy) for t in rounds if t.plan.time <= slowest]
    lowest = min(peak for peak, _, _ in reached)
    nearly = (each for each in reached if each[0] <= _NEARLY * lowest)
    peak, _, policy = min(nearly, key=lambda each: (each[1], each[0]))
    larger = [trial for trial in nestings[1:] if trial.plan.peak > peak]
    known = [trial for trial in nestings if trial.policy is policy]
    return [*larger, *(known or [Trial(problem, policy).compacted()])]


def _starts(nominal: Problem, nestings: list[Policy]) -> Iterator[tuple[Policy, float]]:
    """Yields the policy from which each descent starts, and the share that its rounds take off."""
    step = step_for(nominal, 2 * STEP)
    yield nestings[-1], step
    if nominal.length <= LONG and len(nestings) > 1:  # This start often gets furthest, but slowly.
        yield nestings[0], step
    if SHORT < nominal.length <= _QUICK:
        yield like_eager(nominal), STEP
        for lazy in heapq.nsmallest(
            _MORE_STARTS, block_policies(Profile(nominal)), key=lambda s: s.needs
        ):
            yield lazy.make(), STEP
