"""The smallest plan that is found whatever the measured times are.

Eviction ends in a local minimum, and which one depends on the times that it sees. This search sees
only nominal ones, so a budget that its plan meets is met in every process.
"""

import heapq
from collections.abc import Iterator

from tracesplit.partitioner.blocks import block_seeds
from tracesplit.partitioner.checkpoints import nested
from tracesplit.partitioner.descent import STEP, lowered, step_for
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
"""Up to this many tasks there is time to descend from more places, and in finer steps."""


def steady_trials(profile: Profile, checkpointed: Trial, slowest: float) -> list[Trial]:
    """Checkpoints that nest ever deeper, and what eviction makes of them, in `slowest` seconds."""
    problem = profile.problem
    nestings = [checkpointed]
    for levels in range(2, _DEEPEST + 1):
        trial = Trial(problem, nested(profile, levels))
        if problem.nominal_time_of(trial.schedule.order) > slowest:
            break
        nestings.append(trial.shelved())
    reached = [(t.plan.peak, problem.nominal_time_of(t.schedule.order), t.policy) for t in nestings]
    for start, step in _starts(problem.nominal, [trial.policy for trial in nestings]):
        rounds = lowered(Trial(problem.nominal, start), step, slowest, _EFFORT)
        reached += [(t.plan.peak, t.plan.time, t.policy) for t in rounds if t.plan.time <= slowest]
    lowest = min(peak for peak, _, _ in reached)
    nearly = (each for each in reached if each[0] <= _NEARLY * lowest)
    peak, _, policy = min(nearly, key=lambda each: (each[1], each[0]))
    larger = [trial for trial in nestings[1:] if trial.plan.peak > peak]
    known = [trial for trial in nestings if trial.policy is policy]
    return [*larger, *(known or [Trial(problem, policy).shelved()])]


def _starts(nominal: Problem, nestings: list[Policy]) -> Iterator[tuple[Policy, float]]:
    """Where each descent starts, and its step."""
    step = step_for(nominal, 2 * STEP)
    yield nestings[-1], step
    if nominal.length <= LONG and len(nestings) > 1:  # It often gets furthest, in many rounds.
        yield nestings[0], step
    if SHORT < nominal.length <= _QUICK:
        yield like_eager(nominal), STEP
        for seed in heapq.nsmallest(
            _MORE_STARTS, block_seeds(Profile(nominal)), key=lambda s: s.needs
        ):
            yield seed.make(), STEP
