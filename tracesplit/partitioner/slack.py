"""Spends the room that a plan leaves under a limit on keeping what it would otherwise rebuild."""

import itertools

from tracesplit.partitioner.plan import Trial
from tracesplit.partitioner.simulator import Instance

# Room is tracked in at most this many stretches of the schedule, so that long steps stay cheap.
_STRETCHES = 1024


def spend_slack(trial: Trial, limit: int) -> Trial:
    """A faster plan whose peak is at most `limit`, or the same plan."""
    problem, policy = trial.simulation.problem, trial.policy.copy()
    memory, order = trial.simulation.memory, trial.schedule.order
    width = len(memory) // _STRETCHES + 1
    room = [limit - max(memory[i : i + width]) for i in range(0, len(memory), width)]
    tightest = room.index(min(room)) if room else 0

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
        if start <= tightest < end and room[tightest] < size:
            continue
        if min(room[start:end], default=size) >= size:
            room[start:end] = [each - size for each in room[start:end]]
            for earlier, later in pairs:
                until = trial.moment(later.birth)
                policy.uncut(later.storage, trial.moment(earlier.birth), until)
    if policy.cuts == trial.policy.cuts:
        return trial
    reruns.clear()
    result = Trial(trial.shelved().problem, policy)
    return result if result.plan.peak <= limit and result.plan.time <= trial.plan.time else trial
