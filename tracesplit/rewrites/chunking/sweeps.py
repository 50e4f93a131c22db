"""Cuts a loop's rows into runs of equal chunks.

Where the number of rows is a formula, the chunks keep their length. Their count becomes a formula,
and so does the length of the last one, unless each chunk is one row.
"""

import itertools
import math

from tracesplit.ir import Size
from tracesplit.rewrites.chunking.grouping import LoopGroup
from tracesplit.rewrites.chunking.rows import Chunk, Rows, Span, clipped

_SHORTEST_TAIL = 2
"""The fewest rows in the last chunk. With a single row, kernels may choose other strides."""


def _windows(group: LoopGroup) -> list[Rows | Span]:
    """Returns the ranges of the loop's rows that its values and its ops cover."""
    return [*set(group.rows.values()), *{member.span for member in group.members}]


def _longest_chunk(windows: list[Rows | Span]) -> int:
    """Returns the longest chunk size with which a whole chunk lies inside all the windows."""
    shared = min(w.first + w.size for w in windows) - max(w.first for w in windows)
    return (int(shared) - _SHORTEST_TAIL) // 2


def can_be_swept(group: LoopGroup) -> bool:
    """Whether the windows begin at fixed rows, and end at fixed distances from each other."""
    windows = _windows(group)
    ends = [window.first + window.size for window in windows]
    if Size in map(type, (*(w.first for w in windows), *(end - ends[0] for end in ends))):
        return False
    return type(ends[0]) is int or _longest_chunk(windows) > 0 or _coincide(windows)


def _coincide(windows: list[Rows | Span]) -> bool:
    return all(w.first == windows[0].first and w.size == windows[0].size for w in windows)


def sweeps_of(group: LoopGroup, nbytes: int) -> list[tuple[int, Chunk]]:
    """Returns each run's count and first chunk. The largest value's chunks take about `nbytes`."""
    windows, parts = _windows(group), max(math.ceil(group.largest.nbytes / nbytes), 2)
    size = math.ceil(group.rows[group.largest].size / parts)
    start, ends = min(w.first for w in windows), [w.first + w.size for w in windows]
    if type(ends[0]) is int:
        return _runs(windows, range(start, max(ends), size))
    size = min(size, _longest_chunk(windows))
    if size <= 1 and _coincide(windows):
        return [(ends[0] - start, Chunk(start, start + 1))]
    head = range(start, max(window.first for window in windows), size)
    middle = start + len(head) * size
    count = (min(ends) - middle - _SHORTEST_TAIL) // size
    tail = Chunk(middle + count * size, max(ends))
    return [*_runs(windows, head), (count, Chunk(middle, middle + size)), (1, tail)]


def _runs(windows: list[Rows | Span], starts: range) -> list[tuple[int, Chunk]]:
    def outline(chunk: Chunk) -> list[tuple[int, int]]:
        parts = [(window, clipped(window, chunk)) for window in windows]
        return [(p.size, w.first + p.start - chunk.start if p.size else 0) for w, p in parts]

    chunks = [Chunk(row, row + starts.step) for row in starts]
    runs = [list(run) for _, run in itertools.groupby(chunks, outline)]
    return [(len(run), run[0]) for run in runs]
