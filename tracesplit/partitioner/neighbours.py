"""The edits of the local search, which only a short step has the time for.

In a single block, one storage can be a large share of the peak, so a wrong greedy choice costs
much. Without these edits an attention block is up to a quarter slower at the same budget.
"""

import itertools
from collections.abc import Collection, Iterator

from tracesplit.partitioner.plan import Trial
from tracesplit.partitioner.policy import Policy

_Drop = tuple[int, int]


def neighbours(trial: Trial) -> Iterator[Policy]:
    """Yields the policies that drop one more storage, keep one more, do both, or park others."""
    problem = trial.problem
    drops: set[_Drop] = set()
    gaps: list[_Drop] = []
    for instance in trial.simulation.instances:
        if instance.storage in problem.rebuildable or instance.storage in problem.host_bytes:
            uses = [(at, trial.index_at(at)) for at in (instance.birth, *instance.uses)]
            drops.add((instance.storage, uses[-1][1] + 1))
            for (first, before), (second, after) in itertools.pairwise(uses):
                if after > before and second > first + 1:
                    gaps.append((instance.storage, before + 1))

    order = trial.schedule.order
    packed = {each for each in trial.policy.packed if problem.packing_of[each].pack in order}

    def policy(chosen: set[_Drop], toggled: Collection[int] = ()) -> Policy:
        made = Policy({}, packed.symmetric_difference(toggled))
        for drop in sorted(chosen):
            made.drop(*drop)
        return made

    for storage in problem.host_bytes:
        yield policy(drops, [storage])
        for own in (each for each in gaps if each[0] == storage and storage not in packed):
            yield policy(drops | {own}, [storage])
            for drop in sorted(drops):
                if order.count(problem.producer[drop[0]]) > 1:
                    yield policy(drops - {drop} | {own}, [storage])
            for other in packed & problem.host_bytes.keys():
                yield policy(drops | {own}, [storage, other])
    for gap in (None, *gaps):
        more = drops | {gap} if gap else drops
        if gap:
            yield policy(more)
        # Keeping helps only for a storage that is made again, or that a new rebuild may read.
        for drop in sorted(drops):
            if gap or order.count(problem.producer[drop[0]]) > 1:
                yield policy(more - {drop})
