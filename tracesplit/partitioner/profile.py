"""Describes forward as a chain, to find the places at which checkpoints are cheap."""

import bisect
import itertools

from tracesplit.partitioner.problem import Problem


class Profile:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        end, saved = problem.boundary, problem.first_backward_read
        change, weight = [0] * (end + 1), [0] * end
        for index, task in enumerate(problem.tasks[:end]):
            for storage in task.writes:
                size = problem.sizes[storage]
                change[index + 1] += size
                change[problem.last_forward_read.get(storage, index) + 1] -= size
                weight[index] += size * (storage in saved)
        self.width = list(itertools.accumulate(change))
        """The bytes, before each task, that forward has computed and will still read."""
        self.total = list(itertools.accumulate(weight, initial=0))
        """The bytes that eager has saved before each task."""
        self.typical_width = max(sorted(self.width)[len(self.width) // 4], 1)

    def split(self, segment: range, target: float) -> list[range]:
        """Splits a segment at narrow places, into parts in which eager saves about `target`."""
        total, starts = self.total, [segment.start]
        while total[segment.stop] - total[starts[-1]] > 1.5 * target:
            base = total[starts[-1]]
            first = bisect.bisect_left(total, base + 0.5 * target, starts[-1] + 1)
            last = min(bisect.bisect_right(total, base + 1.5 * target), segment.stop - 1)
            if first > last:
                break
            places = range(first, last + 1)
            starts.append(min(places, key=lambda i: (self.width[i], abs(total[i] - base - target))))
        return [range(a, b) for a, b in itertools.pairwise([*starts, segment.stop])]

    def made_in(self, part: range) -> list[int]:
        writes = self.problem.columns.writes
        return [storage for index in part for storage in writes[index]]

    def leaving(self, part: range) -> set[int]:
        """Returns the storages that the part computes for later tasks of forward."""
        last_read = self.problem.last_forward_read
        return {s for s in self.made_in(part) if last_read.get(s, 0) >= part.stop}
