"""A compact description of a plan, and the schedule that follows from it.

A policy names the moments at which storages are dropped. Whatever a task then misses is rebuilt
just before it, from whatever has not been dropped. Every policy gives a valid schedule, so a search
may edit one freely.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from tracesplit.partitioner.problem import Problem, Schedule

_MISSING, _PARTIAL, _WHOLE = range(3)


@dataclass
class Policy:
    cuts: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """Storage -> the tasks before which it is dropped."""
    packed: set[int] = field(default_factory=set)
    """Storages that are packed when first made, and unpacked where they are missed."""

    def copy(self) -> "Policy":
        return Policy(dict(self.cuts), set(self.packed))

    def cut(self, storage: int, moment: int) -> None:
        self.cuts[storage] = (*self.cuts.get(storage, ()), moment)

    def uncut(self, storage: int, after: int, until: int) -> None:
        moments = self.cuts.get(storage, ())
        self.cuts[storage] = tuple(m for m in moments if not after < m <= until)


def saving(problem: Problem, saved: Collection[int], packed: Collection[int] = ()) -> Policy:
    """The policy that drops all but `saved` at the end of forward."""
    cuts = {s: (problem.boundary,) for s in problem.rebuildable if s not in saved}
    return Policy(dict(cuts), set(packed))


def like_eager(problem: Problem) -> Policy:
    if problem.resumed is not None:
        return Policy({}, {p.storage for p in problem.packings if p.packed in problem.resumed})
    backward = problem.tasks[problem.boundary : problem.length]
    return saving(problem, {storage for task in backward for storage in task.reads})


def unroll(problem: Problem, policy: Policy) -> tuple[Schedule, list[int]]:
    """The schedule, and for each position the step's own task that it works towards."""
    tasks = problem.tasks
    drops = defaultdict(list)
    for storage, cut_moments in policy.cuts.items():
        if storage in problem.rebuildable:
            for moment in cut_moments:
                drops[moment].append(storage)
    drops[problem.boundary].extend(problem.volatile)
    state = [_MISSING] * len(problem.sizes)
    for storage in problem.resumed or ():
        state[storage] = _WHOLE

    order: list[int] = []
    moments: list[int] = []
    for moment in range(problem.start, problem.length):
        task = tasks[moment]
        for storage in drops.get(moment, ()):
            state[storage] = _MISSING
        for storage in task.reads:
            if state[storage] != _WHOLE:
                rebuilt = _rebuild(problem, policy, state, moment)
                order += rebuilt
                moments += [moment] * len(rebuilt)
                break
        order.append(moment)
        moments.append(moment)
        for storage in task.writes:
            state[storage] = _WHOLE
            if storage in policy.packed:
                order.append(problem.packing_of[storage].pack)
                moments.append(moment)
    if policy.packed:
        present = set(order)
        idle = {p.pack for p in problem.packings if p.unpack not in present}
        moments = [m for m, index in zip(moments, order, strict=True) if index not in idle]
        order = [index for index in order if index not in idle]
    boundary = sum(moment < problem.boundary for moment in moments)
    return Schedule(tuple(order), boundary), moments


def _rebuild(problem: Problem, policy: Policy, state: list[int], moment: int) -> list[int]:
    """The tasks that make what the task at `moment` misses. Marks their results as present."""
    tasks, producer = problem.tasks, problem.producer
    reruns: set[int] = set()
    first_reader: dict[int, int] = {}
    pending = [moment]
    while pending:
        reader = pending.pop()
        for storage in tasks[reader].reads:
            if state[storage] == _WHOLE:
                continue
            if storage in policy.packed and problem.packing_of[storage].serves(reader):
                if state[storage] == _MISSING:
                    first_reader[storage] = min(reader, first_reader.get(storage, reader))
            elif producer[storage] not in reruns:
                reruns.add(producer[storage])
                pending.append(producer[storage])
    keyed = [(index, 1, index) for index in reruns]
    for index in reruns:
        for storage in tasks[index].writes:
            state[storage] = _WHOLE
    for storage, reader in first_reader.items():
        if state[storage] == _MISSING:
            packing = problem.packing_of[storage]
            state[storage] = _WHOLE if packing.readers is None else _PARTIAL
            keyed.append((reader, 0, packing.unpack))
    return [index for _, _, index in sorted(keyed)]
