"""The edits of the local search, which only a short step has the time for.

In a single block, one storage can be a large share of the peak, so a wrong greedy choice costs
much. Without these edits an attention block is up to a quarter slower at the same budget.
"""

import itertools
from collections.abc import Iterator

from tracesplit.partitioner.plan import Trial
from tracesplit.partitioner.policy import Policy

_Drop = tuple[int, int]


def neighbours(trial: Trial) -> Iterator[Policy]:
    """Yields the policies that drop one more storage, keep one more, or do both."""
    problem = trial.problem
    drops: set[_Drop] = set()
    gaps: list[_Drop] = []
    for instance in trial.simulation.instances:
        if instance.storage in problem.rebuildable:
            indices = [trial.index_at(position) for position in (instance.birth, *instance.uses)]
            drops.add((instance.storage, indices[-1] + 1))
            gaps += [(instance.storage, a + 1) for a, b in itertools.pairwise(indices) if b > a + 1]

    def policy(chosen: set[_Drop]) -> Policy:
        made = Policy({}, set(trial.policy.packed))
        for drop in sorted(chosen):
            made.drop(*drop)
        return made

    order = trial.schedule.order
    for gap in (None, *gaps):
        more = drops | {gap} if gap else drops
        if gap:
            yield policy(more)
        # Keeping helps only for a storage that is made again, or that a new rebuild may read.
        for drop in sorted(drops):
            if gap or order.count(problem.producer[drop[0]]) > 1:
                yield policy(more - {drop})
