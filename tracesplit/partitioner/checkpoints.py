"""Classic checkpointing: save what crosses evenly spaced places in forward, and rerun the rest.

These policies depend on sizes alone. What crosses a place, such as the state of a simulation, is
often nothing that eager saves, so eviction from eager's plan does not find them. With checkpoints
nested `levels` deep, the peak of a uniform chain is about `levels + 1` times the `levels + 1`th
root of its length.
"""

import functools
from collections.abc import Iterator

from tracesplit.partitioner.policy import LazyPolicy, Policy, saving, unroll
from tracesplit.partitioner.profile import Profile


def partly_checkpointed(profile: Profile, count: int) -> Iterator[LazyPolicy]:
    """Yields policies that checkpoint the start of forward, and save the rest as eager does."""
    parts = profile.split(range(profile.problem.boundary), _spacings(profile, 1)[0])
    for rebuilt in sorted({len(parts) * share // count for share in range(1, count)} - {0}):
        needs = profile.total[-1] - profile.total[parts[rebuilt].start]
        make = functools.partial(_saving, profile, parts[:rebuilt], parts[rebuilt:])
        yield LazyPolicy(needs // max(len(profile.problem.pools), 1), make)


def _saving(profile: Profile, rebuilt: list[range], kept: list[range]) -> Policy:
    saved = set().union(*map(profile.leaving, rebuilt), *map(profile.made_in, kept))
    return saving(profile.problem, saved)


def nested(profile: Profile, levels: int) -> Policy:
    """Returns the policy whose reruns are themselves checkpointed, `levels` deep."""
    problem, spacings = profile.problem, _spacings(profile, levels)
    first_read = problem.first_backward_read
    not_before: dict[int, int] = {}  # The task from which each storage is held. 0 means saved.

    def visit(segment: range, level: int, index: int) -> None:
        """Divides a segment. `index` is the first backward task that reads from inside it."""
        parts = profile.split(segment, spacings[level]) if level < levels else []
        for part in parts:
            leaving = profile.leaving(part)
            inside = [s for s in profile.made_in(part) if s not in leaving and s not in not_before]
            for storage in leaving:
                not_before.setdefault(storage, index)
            wanted = min((first_read[s] for s in inside if s in first_read), default=problem.length)
            # The last part has only just been made, so it is not dropped to be made again.
            visit(part, level + 1, index if part is parts[-1] else wanted)
        for storage in () if parts else profile.made_in(segment):
            not_before.setdefault(storage, index)

    visit(range(problem.boundary), 0, 0)
    policy = saving(problem, {storage for storage, index in not_before.items() if not index})
    if levels > 1:
        unroll(problem, policy, {s: m for s, m in not_before.items() if s in problem.rebuildable})
    return policy


def _spacings(profile: Profile, levels: int) -> list[float]:
    """Returns the bytes that eager saves between two checkpoints, from the outermost level in."""
    whole = max(profile.total[-1], 1)
    parts = max(whole / profile.typical_width, 1) ** (1 / (levels + 1))
    return [whole / parts ** (level + 1) for level in range(levels)]
