"""Policies that park storages on the host, which eviction alone would be slow to reach."""

from collections.abc import Iterator

from tracesplit.partitioner.policy import Policy, saving
from tracesplit.partitioner.profile import Profile

_SEGMENT_WIDTHS = (4, 12, 36, 108)
"""The segment sizes to try: the bytes that eager saves in one, over those that cross its ends."""


def offloading_policies(profile: Profile) -> Iterator[Policy]:
    """Yields one policy that parks all that eager saves, and others that park only checkpoints.

    The device then holds one segment at a time, however long forward is. The longer the segments,
    the less host memory they take.
    """
    problem, seen = profile.problem, set()
    if not problem.host_bytes:
        return
    cuts = [frozenset(problem.first_backward_read)]
    for factor in _SEGMENT_WIDTHS:
        parts = profile.split(range(problem.boundary), profile.typical_width * factor)
        cuts.append(frozenset().union(*map(profile.leaving, parts)))
    for saved in cuts:
        if saved not in seen:
            seen.add(saved)
            parked = (saved | problem.unrebuildable) & problem.host_bytes.keys()
            policy = saving(problem, saved, parked)
            for storage in parked:
                policy.drop(storage, problem.boundary)
            yield policy
