"""A compact description of a plan, and the schedule that follows from it.

A policy names the moments at which storages are dropped. Whatever a task then misses is rebuilt
just before it, from whatever has not been dropped. Every policy gives a valid schedule, so a search
may edit one freely.
"""

import bisect
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple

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


class Seed(NamedTuple):
    """A policy that is worth making only for a limit of at least `needs` bytes."""

    needs: int
    make: Callable[[], Policy]


def saving(problem: Problem, saved: Collection[int], packed: Collection[int] = ()) -> Policy:
    """The policy that drops all but `saved` at the end of forward."""
    cuts = dict.fromkeys(problem.rebuildable.difference(saved), (problem.boundary,))
    return Policy(dict(cuts), set(packed))


def like_eager(problem: Problem) -> Policy:
    if problem.resumed is not None:
        return Policy({}, {p.storage for p in problem.packings if p.packed in problem.resumed})
    return saving(problem, problem.first_backward_read)


def unroll(
    problem: Problem, policy: Policy, not_before: Mapping[int, int] = MappingProxyType({})
) -> tuple[Schedule, list[int]]:
    """The schedule, and for each position the step's own task that it works towards.

    A storage that is rebuilt before its moment in `not_before` is dropped again at once. The cuts
    that do so are added to the policy.
    """
    reads, writes, *_ = problem.columns
    drops, rebuildable, packed = defaultdict(list), problem.rebuildable, policy.packed
    for storage, cut_moments in policy.cuts.items():
        if storage in rebuildable:
            for moment in cut_moments:
                drops[moment].append(storage)
    drops[problem.boundary].extend(problem.volatile)
    state = [_MISSING] * len(problem.sizes)
    for storage in problem.resumed or ():
        state[storage] = _WHOLE

    order: list[int] = []
    moments: list[int] = []
    for moment in range(problem.start, problem.length):
        if moment in drops:
            for storage in drops[moment]:
                state[storage] = _MISSING
        for storage in reads[moment]:
            if state[storage] != _WHOLE:
                rebuilt = _rebuild(problem, policy, state, moment)
                order += rebuilt
                moments += [moment] * len(rebuilt)
                for made in (s for index in rebuilt for s in writes[index]) if not_before else ():
                    if moment < not_before.get(made, 0):
                        policy.cut(made, moment + 1)
                        drops[moment + 1].append(made)
                break
        order.append(moment)
        moments.append(moment)
        for storage in writes[moment]:
            state[storage] = _WHOLE
            if storage in packed:
                order.append(problem.packing_of[storage].pack)
                moments.append(moment)
    if packed:
        present = set(order)
        if idle := {
            problem.packing_of[s].pack
            for s in packed
            if problem.packing_of[s].unpack not in present
        }:
            moments = [m for m, index in zip(moments, order, strict=True) if index not in idle]
            order = [index for index in order if index not in idle]
    return Schedule(array("I", order), bisect.bisect_left(moments, problem.boundary)), moments


def _rebuild(problem: Problem, policy: Policy, state: list[int], moment: int) -> list[int]:
    """The tasks that make what the task at `moment` misses. Marks their results as present."""
    (reads, writes, *_), producer = problem.columns, problem.producer
    reruns: set[int] = set()
    first_reader: dict[int, int] = {}
    pending = [moment]
    while pending:
        reader = pending.pop()
        for storage in reads[reader]:
            if state[storage] == _WHOLE:
                continue
            if storage in policy.packed and problem.packing_of[storage].serves(reader):
                if state[storage] == _MISSING:
                    first_reader[storage] = min(reader, first_reader.get(storage, reader))
            elif producer[storage] not in reruns:
                reruns.add(producer[storage])
                pending.append(producer[storage])
    for index in reruns:
        for storage in writes[index]:
            state[storage] = _WHOLE
    if not first_reader:
        return sorted(reruns)
    keyed = [(index, 1, index) for index in reruns]
    for storage, reader in first_reader.items():
        if state[storage] == _MISSING:
            packing = problem.packing_of[storage]
            state[storage] = _WHOLE if packing.readers is None else _PARTIAL
            keyed.append((reader, 0, packing.unpack))
    return [index for _, _, index in sorted(keyed)]
