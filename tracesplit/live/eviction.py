"""Chooses the held storage to drop next: the one that costs the least time per byte to rebuild.

The cost includes a part of the evicted neighbourhoods that dropping the storage would join. So
cheap values go first, and what stays of a long chain is evenly spaced. In backward, the cost is
divided by the distance to the next use, which nests the reruns.
"""

import heapq
import itertools
from collections import deque
from typing import NamedTuple

import torch

from tracesplit.live.log import Entry, Neighbourhood, StorageVersion
from tracesplit.live.store import Store

_NEIGHBOURS = 0.25
"""The weight of the neighbours' time. They rerun anyway, but are then all rebuilt at once."""
_UNNEEDED = 0.5
"""The weight of the time for a value that no rerun needs yet."""
_LONG_WAY = 32
"""A value that takes this many reruns to rebuild does not get that lower weight."""
_RECHECKS = 8
"""The number of storages in use by the program that are looked at again before each op."""


class Victim(NamedTuple):
    version: StorageVersion
    score: float
    reruns: list[Entry]
    """The reruns that dropping the version adds."""
    neighbours: set[Neighbourhood]
    seconds: float
    """The time that dropping the version is expected to cost."""

    @property
    def joined_size(self) -> int:
        return self.version.size + sum(neighbourhood.size for neighbourhood in self.neighbours)


class EvictionQueue:
    """The held versions of one device that can be rebuilt, cheapest first.

    Dropping one only raises the scores of the others, so a score is updated when it reaches the
    top.
    """

    def __init__(self, store: Store, device: torch.device) -> None:
        self.store = store
        self.heap: list[tuple[float, int, StorageVersion]] = []
        self.unscored = store.pools[device].unscored
        self.busy: deque[StorageVersion] = deque()
        self.serial = itertools.count()
        self.position: int | None = None
        """The entry whose saved tensors backward is unpacking, or None during forward."""

    def move_to(self, position: int) -> None:
        if self.position is None:
            self.unscored += [version for _, _, version in self.heap]
            self.heap.clear()
        self.position = position

    def refresh(self, thoroughly: bool) -> None:
        count = len(self.busy) if thoroughly else min(len(self.busy), _RECHECKS)
        versions = [*self.unscored, *(self.busy.popleft() for _ in range(count))]
        self.unscored.clear()
        for version in dict.fromkeys(versions):
            if self._can_drop_now(version):
                self.push(self.appraise(version))

    def push(self, victim: Victim) -> None:
        heapq.heappush(self.heap, (victim.score, next(self.serial), victim.version))

    def pop(self) -> Victim | None:
        while self.heap:
            version = heapq.heappop(self.heap)[2]
            if self._can_drop_now(version):
                victim = self.appraise(version)
                if not self.heap or victim.score <= 1.05 * self.heap[0][0]:
                    return victim
                self.push(victim)
        return None

    def _can_drop_now(self, version: StorageVersion) -> bool:
        if version not in self.store.held or not version.can_rebuild or not version.size:
            return False
        if version.is_precious or version in self.store.parked:
            return False
        if is_busy := self.store.is_busy(version):
            self.busy.append(version)
        return not is_busy

    def appraise(self, version: StorageVersion) -> Victim:
        entries, held = self.store.log.entries, self.store.held
        after = {_root(s) for number in version.readers if (s := entries[number].neighbourhood)}
        neighbours, reruns, pending, seen = set(after), [], [version.maker], {version.maker}
        while pending:
            entry = entries[pending.pop()]
            if entry.neighbourhood is not None:
                neighbours.add(_root(entry.neighbourhood))
                continue
            reruns.append(entry)
            for read in entry.reads:
                if read.can_rebuild and read not in held and read.maker not in seen:
                    seen.add(read.maker)
                    pending.append(read.maker)
        time = sum([entry.memory.time for entry in reruns])
        time += _NEIGHBOURS * sum([neighbourhood.time for neighbourhood in neighbours])
        if not (version.proxies or version.is_kept or after) and len(reruns) < _LONG_WAY:
            time, reruns, neighbours = time * _UNNEEDED, [], set()
        score = time / max(version.size, 1)
        if self.position is not None:
            score /= 1 + max(self.position - max(version.readers, default=version.maker), 0)
        return Victim(version, score, reruns, neighbours, time)

    def drop(self, victim: Victim) -> None:
        time = sum([entry.memory.time for entry in victim.reruns])
        joined = Neighbourhood(time, victim.joined_size)
        for neighbour in victim.neighbours:
            neighbour.parent = joined
            joined.time += neighbour.time
        for entry in victim.reruns:
            entry.neighbourhood = joined
        self.store.let_go(victim.version)


def note_rerun(entry: Entry) -> None:
    """Subtracts a rerun entry's time and bytes from its neighbourhood.

    A neighbourhood is never split, so the cost of its remaining parts is overestimated.
    """
    if entry.neighbourhood is not None:
        root, entry.neighbourhood = _root(entry.neighbourhood), None
        root.time = max(root.time - entry.memory.time, 0.0)
        root.size = max(root.size - sum(c.size for c in entry.made if c.proxies), 0)


def _root(neighbourhood: Neighbourhood) -> Neighbourhood:
    while neighbourhood.parent is not None:
        neighbourhood.parent = neighbourhood.parent.parent or neighbourhood.parent
        neighbourhood = neighbourhood.parent
    return neighbourhood
