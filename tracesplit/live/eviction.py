"""Which held storage to drop next: the one whose rebuilding costs the least time for each byte.

The cost includes a part of the reruns next to it, which it would join into one stretch. So cheap
values go first, and what stays of a long chain is evenly spaced. In backward, what is wanted last
goes first, which nests the reruns.
"""

import heapq
import itertools
from collections import deque
from typing import NamedTuple

from tracesplit.live.log import Cell, Entry, Stretch
from tracesplit.live.store import Store

_NEIGHBOURS = 0.25
"""They are rerun anyway. They count because all of a stretch is rebuilt at once."""
_UNNEEDED = 0.5
"""For a value that no rerun needs yet."""
_LONG_WAY = 32
_RECHECKS = 8
"""How many of the storages that the program was using are looked at again for each op."""


class Victim(NamedTuple):
    cell: Cell
    score: float
    reruns: list[Entry]
    """Those that dropping it adds."""
    neighbours: set[Stretch]

    @property
    def stretch_size(self) -> int:
        return self.cell.size + sum(stretch.size for stretch in self.neighbours)


class Queue:
    """The held cells of one device that can be rebuilt.

    Dropping only raises the others' scores, so a score is brought up to date when it comes first.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self.heap: list[tuple[float, int, Cell]] = []
        self.unscored: list[Cell] = []
        self.busy: deque[Cell] = deque()
        self.serial = itertools.count()
        self.position: int | None = None
        """In backward: the entry whose saved tensors are being unpacked."""

    def move_to(self, position: int) -> None:
        if self.position is None:
            self.unscored += [cell for _, _, cell in self.heap]
            self.heap.clear()
        self.position = position

    def refresh(self, thoroughly: bool) -> None:
        count = len(self.busy) if thoroughly else min(len(self.busy), _RECHECKS)
        cells, self.unscored = [*self.unscored, *(self.busy.popleft() for _ in range(count))], []
        for cell in dict.fromkeys(cells):
            if self._is_free(cell):
                self.push(self.appraise(cell))

    def push(self, victim: Victim) -> None:
        heapq.heappush(self.heap, (victim.score, next(self.serial), victim.cell))

    def pop(self) -> Victim | None:
        while self.heap:
            cell = heapq.heappop(self.heap)[2]
            if self._is_free(cell):
                victim = self.appraise(cell)
                if not self.heap or victim.score <= 1.05 * self.heap[0][0]:
                    return victim
                self.push(victim)
        return None

    def _is_free(self, cell: Cell) -> bool:
        if cell not in self.store.held or not cell.can_rebuild or not cell.size:
            return False
        if is_busy := self.store.is_busy(cell):
            self.busy.append(cell)
        return not is_busy

    def appraise(self, cell: Cell) -> Victim:
        entries, held = self.store.log.entries, self.store.held
        after = {_root(s) for number in cell.readers if (s := entries[number].stretch)}
        neighbours, reruns, pending, seen = set(after), [], [cell.maker], {cell.maker}
        while pending:
            entry = entries[pending.pop()]
            if entry.stretch is not None:
                neighbours.add(_root(entry.stretch))
                continue
            reruns.append(entry)
            for read in entry.reads:
                if read.can_rebuild and read not in held and read.maker not in seen:
                    seen.add(read.maker)
                    pending.append(read.maker)
        time = sum([entry.need.time for entry in reruns])
        time += _NEIGHBOURS * sum([stretch.time for stretch in neighbours])
        if not cell.proxies and not after and len(reruns) < _LONG_WAY:
            time, reruns, neighbours = time * _UNNEEDED, [], set()
        if self.position is not None:
            time /= 1 + max(self.position - max(cell.readers, default=cell.maker), 0)
        return Victim(cell, time / max(cell.size, 1), reruns, neighbours)

    def drop(self, victim: Victim) -> None:
        stretch = Stretch(sum([entry.need.time for entry in victim.reruns]), victim.stretch_size)
        for neighbour in victim.neighbours:
            neighbour.parent = stretch
            stretch.time += neighbour.time
        for entry in victim.reruns:
            entry.stretch = stretch
        self.store.let_go(victim.cell)


def note_rerun(entry: Entry) -> None:
    """The stretch is not split, so what is left of it looks longer than it is."""
    if entry.stretch is not None:
        stretch, entry.stretch = _root(entry.stretch), None
        stretch.time = max(stretch.time - entry.need.time, 0.0)
        stretch.size = max(stretch.size - sum(c.size for c in entry.made if c.proxies), 0)


def _root(stretch: Stretch) -> Stretch:
    while stretch.parent is not None:
        stretch.parent = stretch.parent.parent or stretch.parent
        stretch = stretch.parent
    return stretch
