"""Forward as a chain: how much crosses each place in it, and how much eager saves on the way."""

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
        """Before each task: the bytes that forward has made and will still read."""
        self.total = list(itertools.accumulate(weight, initial=0))
        """Before each task: the bytes that eager has saved so far."""
        self.typical_width = max(sorted(self.width)[len(self.width) // 4], 1)

    def split(self, stretch: range, target: float) -> list[range]:
        """Parts in which eager saves about `target` bytes each, with ends at narrow places."""
        total, starts = self.total, [stretch.start]
        while total[stretch.stop] - total[starts[-1]] > 1.5 * target:
            base = total[starts[-1]]
            first = bisect.bisect_left(total, base + 0.5 * target, starts[-1] + 1)
            last = min(bisect.bisect_right(total, base + 1.5 * target), stretch.stop - 1)
            if first > last:
                break
            places = range(first, last + 1)
            starts.append(min(places, key=lambda i: (self.width[i], abs(total[i] - base - target))))
        return [range(a, b) for a, b in itertools.pairwise([*starts, stretch.stop])]

    def made_in(self, part: range) -> list[int]:
        writes = self.problem.columns.writes
        return [storage for index in part for storage in writes[index]]

    def leaving(self, part: range) -> set[int]:
        """The storages that the part makes for later tasks of forward."""
        last_read = self.problem.last_forward_read
        return {s for s in self.made_in(part) if last_read.get(s, 0) >= part.stop}
