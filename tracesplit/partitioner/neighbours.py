"""Small edits to a plan. On short steps there is time to try them all."""

import itertools
from collections.abc import Iterator

from tracesplit.partitioner.plan import Trial
from tracesplit.partitioner.policy import Policy

_Cut = tuple[int, int]


def neighbours(trial: Trial) -> Iterator[Policy]:
    """The policies that drop one more storage, keep one more, or do both."""
    problem = trial.problem
    cuts: set[_Cut] = set()
    gaps: list[_Cut] = []
    for instance in trial.simulation.instances:
        if instance.storage in problem.rebuildable:
            moments = [trial.moment(position) for position in (instance.birth, *instance.uses)]
            cuts.add((instance.storage, moments[-1] + 1))
            gaps += [(instance.storage, a + 1) for a, b in itertools.pairwise(moments) if b > a + 1]

    def policy(chosen: set[_Cut]) -> Policy:
        made = Policy({}, set(trial.policy.packed))
        for cut in sorted(chosen):
            made.cut(*cut)
        return made

    order = trial.schedule.order
    for gap in (None, *gaps):
        more = cuts | {gap} if gap else cuts
        if gap:
            yield policy(more)
        # Keeping helps only for a storage that is made again, or that a new rebuild may read.
        for cut in sorted(cuts):
            if gap or order.count(problem.producer[cut[0]]) > 1:
                yield policy(more - {cut})
