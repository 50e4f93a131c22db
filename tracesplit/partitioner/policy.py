"""A policy is a compact description of a plan, from which its schedule follows.

A policy names the tasks before which each storage is dropped. Whatever a task then misses is
rebuilt just before it, from whatever has not been dropped. Every policy gives a valid schedule, so
a search may edit one freely.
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
"""The states of a storage. A partial one was unpacked from a form that serves only some readers."""


@dataclass
class Policy:
    drops: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """The indices of the tasks before which each storage is dropped."""
    packed: set[int] = field(default_factory=set)
    """Storages that are packed when first made, and unpacked where they are missed."""

    def copy(self) -> "Policy":
        return Policy(dict(self.drops), set(self.packed))

    def drop(self, storage: int, index: int) -> None:
        self.drops[storage] = (*self.drops.get(storage, ()), index)

    def keep(self, storage: int, after: int, until: int) -> None:
        """Removes the storage's drops that lie between these two tasks."""
        indices = self.drops.get(storage, ())
        self.drops[storage] = tuple(i for i in indices if not after < i <= until)


def within_host_limit(problem: Problem, policy: Policy) -> Policy:
    """Returns a policy that keeps on the device what the host has no room for."""
    free, excess = problem.host_limit, set()
    for storage in sorted(policy.packed & problem.host_bytes.keys()):
        if problem.host_bytes[storage] <= free:
            free -= problem.host_bytes[storage]
        else:
            excess.add(storage)
    drops = {storage: at for storage, at in policy.drops.items() if storage not in excess}
    return Policy(drops, policy.packed - excess) if excess else policy


class LazyPolicy(NamedTuple):
    """A policy that is built on demand, since it can only meet a limit of `needs` bytes or more."""

    needs: int
    make: Callable[[], Policy]


def saving(problem: Problem, saved: Collection[int], packed: Collection[int] = ()) -> Policy:
    """Returns the policy that drops all but `saved` at the end of forward."""
    dropped = problem.rebuildable.difference(saved)
    return Policy(dict.fromkeys(dropped, (problem.boundary,)), set(packed))


def like_eager(problem: Problem) -> Policy:
    if problem.resumed is not None:
        return Policy({}, {p.storage for p in problem.packings if p.packed in problem.resumed})
    return saving(problem, problem.first_backward_read)


def unroll(
    problem: Problem, policy: Policy, not_before: Mapping[int, int] = MappingProxyType({})
) -> tuple[Schedule, list[int]]:
    """Returns the policy's schedule, and for each position the index of the task that it is for.

    A storage that is rebuilt before its index in `not_before` is dropped again at once. Those drops
    are added to the policy.
    """
    reads, writes, *_ = problem.columns
    drops, rebuildable, packed = defaultdict(list), problem.rebuildable, policy.packed
    for storage, drop_indices in policy.drops.items():
        if storage in rebuildable or storage in packed:
            for index in drop_indices:
                drops[index].append(storage)
    drops[problem.boundary].extend(problem.volatile)
    state = [_MISSING] * len(problem.sizes)
    for storage in problem.resumed or ():
        state[storage] = _WHOLE

    order: list[int] = []
    indices: list[int] = []
    for index in range(problem.start, problem.length):
        if index in drops:
            for storage in drops[index]:
                state[storage] = _MISSING
        for storage in reads[index]:
            if state[storage] != _WHOLE:
                rebuilt = _rebuild(problem, policy, state, index)
                order += rebuilt
                indices += [index] * len(rebuilt)
                for made in (s for task in rebuilt for s in writes[task]) if not_before else ():
                    if index < not_before.get(made, 0):
                        policy.drop(made, index + 1)
                        drops[index + 1].append(made)
                break
        order.append(index)
        indices.append(index)
        for storage in writes[index]:
            state[storage] = _WHOLE
            if storage in packed:
                order.append(problem.packing_of[storage].pack)
                indices.append(index)
    if packed:  # A storage that is never unpacked need not be packed.
        present, packings = set(order), (problem.packing_of[s] for s in packed)
        if idle := {packing.pack for packing in packings if packing.unpack not in present}:
            indices = [i for i, task in zip(indices, order, strict=True) if task not in idle]
            order = [task for task in order if task not in idle]
    return Schedule(array("I", order), bisect.bisect_left(indices, problem.boundary)), indices


def _rebuild(problem: Problem, policy: Policy, state: list[int], index: int) -> list[int]:
    """Returns the tasks that rebuild what task `index` misses, and marks their results present."""
    (reads, writes, *_), producer = problem.columns, problem.producer
    reruns: set[int] = set()
    first_reader: dict[int, int] = {}
    pending = [index]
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
    for task in reruns:
        for storage in writes[task]:
            state[storage] = _WHOLE
    if not first_reader:
        return sorted(reruns)
    keyed = [(task, 1, task) for task in reruns]
    for storage, reader in first_reader.items():
        if state[storage] == _MISSING:
            packing = problem.packing_of[storage]
            state[storage] = _WHOLE if packing.readers is None else _PARTIAL
            keyed.append((reader, 0, packing.unpack))
    return [task for _, _, task in sorted(keyed)]
