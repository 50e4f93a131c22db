"""Plans from priced min-cuts over blocks of the forward.

One cut through the whole forward cannot bound the peak: at a high price it saves nothing, and
backward then rebuilds everything at once. Holding what crosses a few narrow places bounds each
rebuild to one block. Blocks repeat, as layers and the steps of a loop do, so each is cut once.
"""

import functools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence

from tracesplit.partitioner.mincut import min_cut, prices, readers_from
from tracesplit.partitioner.policy import Policy, Seed, saving
from tracesplit.partitioner.profile import Profile

_PRICES = 7
_MIXES = 3
_LARGEST_BLOCK = 400
_BLOCK_WIDTHS = (4, 10, 30, math.inf)
"""What eager saves in a block, as multiples of what crosses its ends."""

_Choice = tuple[list[int], list[int]]
"""What a block saves whole, and what it saves packed."""


def block_seeds(profile: Profile, is_coarse: bool = False) -> Iterator[Seed]:
    """Policies for several block sizes and prices, with the dearer price on the earlier blocks."""
    problem = profile.problem
    readers = readers_from(problem, problem.boundary)
    levels = prices(problem, _PRICES // 2 + 1 if is_coarse else _PRICES)
    seen: list[list[range]] = []
    for factor in _BLOCK_WIDTHS[1:2] if is_coarse else _BLOCK_WIDTHS:
        blocks = profile.split(range(problem.boundary), profile.typical_width * factor)
        if blocks not in seen and max(map(len, blocks)) <= _LARGEST_BLOCK:
            seen.append(blocks)
            yield from _Partition(profile, blocks, readers).seeds(levels)


class _Partition:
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
        """For each block, the first one of its kind."""

    def bytes_of(self, storages: Iterable[int]) -> int:
        """On average for each pool."""
        total = sum(self.problem.sizes[storage] for storage in storages)
        return total // max(len(self.problem.pools), 1)

    def kind(self, number: int) -> Hashable:
        """All that a block's cut depends on, with storages numbered from the block's first."""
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

    def seeds(self, levels: list[float]) -> Iterator[Seed]:
        cheaper: list[_Choice] = []
        for cuts in map(self.cuts, levels):
            if cuts != cheaper:
                mixes = {math.ceil(len(cuts) * (i + 1) / _MIXES) for i in range(_MIXES)}
                for count in sorted(mixes) if cheaper else [len(cuts)]:
                    mixed = cuts[:count] + cheaper[count:]
                    held = {s for whole, _ in mixed for s in whole} - self.crossing
                    needs = self.crossing_bytes + self.bytes_of(held)
                    yield Seed(needs, functools.partial(self.policy, mixed))
                cheaper = cuts

    def policy(self, cuts: list[_Choice]) -> Policy:
        saved = self.crossing.union(self.free, *(whole for whole, _ in cuts))
        return saving(self.problem, saved, {s for _, packed in cuts for s in packed})
