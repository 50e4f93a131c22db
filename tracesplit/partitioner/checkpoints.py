"""Plans that hold what crosses evenly spaced places in forward, and rebuild all that is between.

They depend on sizes alone. What crosses a place, such as the state of a simulation, is often
nothing that eager saves, so no single drop leads there. With `levels` of them nested, the peak of a
uniform chain is about `levels + 1` times the `levels + 1`th root of its length.
"""

import functools
from collections.abc import Iterator

from tracesplit.partitioner.policy import Policy, Seed, saving, unroll
from tracesplit.partitioner.profile import Profile


def partly_checkpointed(profile: Profile, count: int) -> Iterator[Seed]:
    """One level, with ever more of the end of forward saved as in eager."""
    parts = profile.split(range(profile.problem.boundary), _spacings(profile, 1)[0])
    for rebuilt in sorted({len(parts) * share // count for share in range(1, count)} - {0}):
        needs = profile.total[-1] - profile.total[parts[rebuilt].start]
        make = functools.partial(_saving, profile, parts[:rebuilt], parts[rebuilt:])
        yield Seed(needs // max(len(profile.problem.pools), 1), make)


def _saving(profile: Profile, rebuilt: list[range], kept: list[range]) -> Policy:
    saved = set().union(*map(profile.leaving, rebuilt), *map(profile.made_in, kept))
    return saving(profile.problem, saved)


def nested(profile: Profile, levels: int) -> Policy:
    problem, spacings = profile.problem, _spacings(profile, levels)
    first_read = problem.first_backward_read
    not_before: dict[int, int] = {}

    def visit(stretch: range, level: int, moment: int) -> None:
        """`moment` is when backward first wants something from inside the stretch."""
        parts = profile.split(stretch, spacings[level]) if level < levels else []
        for part in parts:
            leaving = profile.leaving(part)
            inside = [s for s in profile.made_in(part) if s not in leaving and s not in not_before]
            for storage in leaving:
                not_before.setdefault(storage, moment)
            wanted = min((first_read[s] for s in inside if s in first_read), default=problem.length)
            # The last part has only just been made, so it is not dropped to be made again.
            visit(part, level + 1, moment if part is parts[-1] else wanted)
        for storage in () if parts else profile.made_in(stretch):
            not_before.setdefault(storage, moment)

    visit(range(problem.boundary), 0, 0)
    policy = saving(problem, {storage for storage, moment in not_before.items() if not moment})
    if levels > 1:
        unroll(problem, policy, {s: m for s, m in not_before.items() if s in problem.rebuildable})
    return policy


def _spacings(profile: Profile, levels: int) -> list[float]:
    """The bytes that eager saves between two places of each level, from the outermost."""
    whole = max(profile.total[-1], 1)
    parts = max(whole / profile.typical_width, 1) ** (1 / (levels + 1))
    return [whole / parts ** (level + 1) for level in range(levels)]
