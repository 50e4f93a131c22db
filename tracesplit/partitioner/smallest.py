"""The smallest plan that is found whatever the measured times are.

Eviction ends in a local minimum, and which one depends on the times that it sees. This search sees
only nominal ones, so a budget that its plan meets is met in every process.
"""

from tracesplit.partitioner.checkpoints import nested
from tracesplit.partitioner.descent import STEP, lowered, step_for
from tracesplit.partitioner.plan import LONG, Trial
from tracesplit.partitioner.profile import Profile

_DEEPEST = 3
_EFFORT = 0.2
_WEIGHT_OF_TIME = 0.25
"""The last rounds gain little for much time. A hundredth of the peak is worth four of the time."""


def steady_trials(profile: Profile, checkpointed: Trial, slowest: float) -> list[Trial]:
    """Checkpoints that nest ever deeper, and what eviction makes of them, in `slowest` seconds."""
    problem = profile.problem
    nestings = [checkpointed]
    for levels in range(2, _DEEPEST + 1):
        trial = Trial(problem, nested(profile, levels))
        if problem.nominal_time_of(trial.schedule.order) > slowest:
            break
        nestings.append(trial.shelved())
    # From one level eviction often gets furthest, but on a long step it would take too many rounds.
    starts = [nestings[-1]] if problem.length > LONG else [checkpointed, nestings[-1]]
    reached = [(t.plan.peak, problem.nominal_time_of(t.schedule.order), t.policy) for t in nestings]
    for start in dict.fromkeys(starts):
        rounds = lowered(
            Trial(problem.nominal, start.policy), step_for(problem, 2 * STEP), slowest, _EFFORT
        )
        reached += [(t.plan.peak, t.plan.time, t.policy) for t in rounds if t.plan.time <= slowest]
    peak, _, policy = min(reached, key=lambda each: each[0] * each[1] ** _WEIGHT_OF_TIME)
    larger = [trial for trial in nestings[1:] if trial.plan.peak > peak]
    known = [trial for trial in nestings if trial.policy is policy]
    return [*larger, *(known or [Trial(problem, policy).shelved()])]
