"""Policies that come from min-cuts over blocks of the forward pass.

One min-cut through the whole forward cannot bound the peak: if memory is expensive it saves
nothing, and backward then rebuilds everything at once. Saving what crosses a few narrow places
bounds each rebuild to one block. Blocks repeat, as layers and the iterations of a loop do, so each
distinct block is solved once.
"""

import functools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence

from tracesplit.partitioner.mincut import min_cut, prices, readers_from
from tracesplit.partitioner.policy import LazyPolicy, Policy, saving
from tracesplit.partitioner.profile import Profile

_PRICES = 7
_MIXES = 3
_LARGEST_BLOCK = 400
_BLOCK_WIDTHS = (4, 10, 30, math.inf)
"""The block sizes to try: the bytes that eager saves in a block, over those that cross its ends."""

_Choice = tuple[list[int], list[int]]
"""The storages that a block saves whole, and those that it saves packed."""


def block_policies(profile: Profile, is_coarse: bool = False) -> Iterator[LazyPolicy]:
    """Yields policies for several block sizes and prices of memory.

    Where a policy mixes two prices, the earlier blocks get the higher one, since what they save is
    held for longer.
    """
    problem = profile.problem
    readers = readers_from(problem, problem.boundary)
    levels = prices(problem, _PRICES // 2 + 1 if is_coarse else _PRICES)
    seen: list[list[range]] = []
    for factor in _BLOCK_WIDTHS[1:2] if is_coarse else _BLOCK_WIDTHS:
        blocks = profile.split(range(problem.boundary), profile.typical_width * factor)
        if blocks not in seen and max(map(len, blocks)) <= _LARGEST_BLOCK:
            seen.append(blocks)
            yield from _Partition(profile, blocks, readers).policies(levels)


class _Partition:
    """One division of the forward pass into blocks."""

    def __init__(
        self, profile: Profile, blocks: list[range], readers: dict[int, Sequence[int]]
    ) -> None:
        self.problem, self.blocks, self.readers = profile.problem, blocks, readers
        self.free = self.problem.held - self.problem.volatile
        self.crossing = set().union(*map(profile.leaving, blocks))
        self.storages = [profile.made_in(block) for block in blocks]
        self.crossing_bytes = self.bytes_of(self.crossing.intersection(readers))
        kinds: dict[Hashable, int] = {}
        self.like = [kinds.setdefault(self.kind(i), i) for i in range(len(blocks))]
        """The number of the first block that is equal to each block."""

    def bytes_of(self, storages: Iterable[int]) -> int:
        """Returns the total size of the storages, averaged over the devices."""
        total = sum(self.problem.sizes[storage] for storage in storages)
        return total // max(len(self.problem.pools), 1)

    def kind(self, number: int) -> Hashable:
        """Returns a key that is equal for blocks with the same min-cut.

        The key numbers storages from the start of the block.
        """
        problem, tasks = self.problem, self.problem.tasks
        place = {storage: i for i, storage in enumerate(self.storages[number])}

        def described(storage: int) -> Hashable:
            marks = [
                storage in each
                for each in (self.free, self.crossing, problem.volatile, self.readers)
            ]
            if packing := problem.packing_of.get(storage):
                readers = (*self.blocks[number], *self.readers.get(storage, ()))
                served = None if packing.readers is None else tuple(map(packing.serves, readers))
                return *marks, problem.sizes[storage], problem.sizes[packing.packed], served
            return *marks, problem.sizes[storage]

        block = (tasks[index] for index in self.blocks[number])
        wiring = [(t.time, t.rerunnable, len(t.writes), *map(place.get, t.reads)) for t in block]
        return tuple(wiring), tuple(map(described, place))

    def cuts(self, price: float) -> list[_Choice]:
        """Returns what each block saves at this price of memory."""
        solved = {}
        for number in set(self.like):
            cut = min_cut(
                self.problem, self.blocks[number], self.readers, price, self.free, self.crossing
            )
            own = self.storages[number]
            solved[number] = [[i for i, s in enumerate(own) if s in part] for part in cut[1:]]
        return [
            ([own[i] for i in solved[first][0]], [own[i] for i in solved[first][1]])
            for first, own in zip(self.like, self.storages, strict=True)
        ]

    def policies(self, levels: list[float]) -> Iterator[LazyPolicy]:
        cheaper: list[_Choice] = []
        for cuts in map(self.cuts, levels):
            if cuts != cheaper:
                mixes = {math.ceil(len(cuts) * (i + 1) / _MIXES) for i in range(_MIXES)}
                for count in sorted(mixes) if cheaper else [len(cuts)]:
                    mixed = cuts[:count] + cheaper[count:]
                    held = {s for whole, _ in mixed for s in whole} - self.crossing
                    needs = self.crossing_bytes + self.bytes_of(held)
                    yield LazyPolicy(needs, functools.partial(self.policy, mixed))
                cheaper = cuts

    def policy(self, cuts: list[_Choice]) -> Policy:
        saved = self.crossing.union(self.free, *(whole for whole, _ in cuts))
        return saving(self.problem, saved, {s for _, packed in cuts for s in packed})
