"""Uses the bytes that a plan leaves free under a limit to keep what it would rebuild."""

import itertools

from tracesplit.partitioner.plan import Trial
from tracesplit.partitioner.simulator import Instance

# Slack is tracked in at most this many parts of the schedule, so that long steps stay cheap.
_BUCKETS = 1024


def spend_slack(trial: Trial, limit: int) -> Trial:
    """Returns a faster plan whose peak is at most `limit`, or else the same plan."""
    problem, policy = trial.simulation.problem, trial.policy.copy()
    memory, order = trial.simulation.memory, trial.schedule.order
    width = len(memory) // _BUCKETS + 1
    slack = [limit - max(memory[i : i + width]) for i in range(0, len(memory), width)]
    tightest = slack.index(min(slack)) if slack else 0

    reruns: dict[int, list[tuple[Instance, Instance]]] = {}
    for instances in trial.instances_of.values():
        for earlier, later in itertools.pairwise(instances):
            if later.uses:
                reruns.setdefault(later.birth, []).append((earlier, later))

    def worth(position: int) -> float:
        size = sum(problem.sizes[later.storage] for _, later in reruns[position])
        return problem.tasks[order[position]].time / max(size, 1)

    for position in sorted(reruns, key=worth, reverse=True):
        pairs = reruns[position]
        size = sum(problem.sizes[later.storage] for _, later in pairs)
        start = min(earlier.death + 1 for earlier, _ in pairs) // width
        end = position // width + (width > 1)
        if start <= tightest < end and slack[tightest] < size:
            continue
        if min(slack[start:end], default=size) >= size:
            slack[start:end] = [each - size for each in slack[start:end]]
            for earlier, later in pairs:
                until = trial.index_at(later.birth)
                policy.keep(later.storage, trial.index_at(earlier.birth), until)
    if policy.drops == trial.policy.drops:
        return trial
    reruns.clear()
    result = Trial(trial.compacted().problem, policy)
    return result if result.plan.peak <= limit and result.plan.time <= trial.plan.time else trial
