"""Plans from priced min-cuts over blocks of the forward.

One cut through the whole forward cannot bound the peak: at a high price it saves nothing, and
backward then rebuilds everything at once. Holding what crosses a few narrow places bounds each
rebuild to one block.
"""

import itertools
import math
from collections.abc import Iterator

from tracesplit.partitioner.mincut import Cut, min_cut, prices, readers_from
from tracesplit.partitioner.policy import Policy, saving
from tracesplit.partitioner.problem import Problem

_PRICES = 7
_MIXES = 3
_LARGEST_BLOCK = 400


def block_policies(problem: Problem) -> Iterator[Policy]:
    """Policies for several block sizes and prices, with the dearer price on the earlier blocks."""
    readers = readers_from(problem, problem.boundary)
    last_read = problem.last_forward_read
    free = problem.held - problem.volatile
    for blocks in _partitions(problem, last_read, set(readers)):
        crossing = {
            storage
            for block in blocks
            for index in block
            for storage in problem.tasks[index].writes
            if last_read.get(storage, index) >= block.stop
        }
        cheaper: list[Cut] = []
        for price in prices(problem, _PRICES):
            cuts = [min_cut(problem, b, readers, price, free, crossing) for b in blocks]
            if [cut[1:] for cut in cuts] == [cut[1:] for cut in cheaper]:
                continue
            mixes = {math.ceil(len(blocks) * (i + 1) / _MIXES) for i in range(_MIXES)}
            for count in sorted(mixes) if cheaper else [len(blocks)]:
                mixed = cuts[:count] + cheaper[count:]
                saved = crossing.union(free, *(cut.saved for cut in mixed))
                yield saving(problem, saved, {s for cut in mixed for s in cut.packed})
            cheaper = cuts


def _partitions(
    problem: Problem, last_read: dict[int, int], saved: set[int]
) -> Iterator[list[range]]:
    """Splits of the forward at its narrowest places, into ever fewer blocks."""
    end = problem.boundary
    change, weight = [0] * (end + 1), [0] * end
    for index, task in enumerate(problem.tasks[:end]):
        for storage in task.writes:
            change[index + 1] += problem.sizes[storage]
            change[last_read.get(storage, index) + 1] -= problem.sizes[storage]
            weight[index] += problem.sizes[storage] * (storage in saved)
    width = list(itertools.accumulate(change))
    total = list(itertools.accumulate(weight, initial=0))
    typical = sorted(width)[len(width) // 4]
    seen: list[list[int]] = []
    for factor in (4, 10, 30, math.inf):
        target = max(typical, 1) * factor
        starts = [0]
        while total[end] - total[starts[-1]] > 1.5 * target:
            base = total[starts[-1]]
            reach = itertools.takewhile(
                lambda i, top=base + 1.5 * target: total[i - 1] <= top,  # type: ignore[misc]
                range(starts[-1] + 1, end),
            )
            window = [i for i in reach if total[i] - base >= 0.5 * target]
            if not window:
                break
            starts.append(min(window, key=lambda i: (width[i], abs(total[i] - base - target))))
        blocks = [range(a, b) for a, b in itertools.pairwise([*starts, end])]
        if starts not in seen and max(map(len, blocks)) <= _LARGEST_BLOCK:
            seen.append(starts)
            yield blocks
