"""Where a loop's rows lie in a storage, and in a view of it. This is arithmetic on strides only.

Views merge and split dimensions, so the rows may be one factor of a dimension: the positions in a
`[batch * positions, width]` matrix, say. A slice sees only a window of them.
"""

from typing import NamedTuple

from tracesplit.ir import Value, View, surely_at_most


class Rows(NamedTuple):
    """Element `e` of a dense storage is in the loop's row `first + e // stride % size`."""

    stride: int
    size: int
    first: int


class Span(NamedTuple):
    """A dimension of length `outer * size * inner`, whose middle factor starts at row `first`."""

    outer: int
    size: int
    inner: int
    first: int

    def resized(self, size: int) -> int:
        return self.outer * size * self.inner


class Chunk(NamedTuple):
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


def clipped(window: Rows | Span, chunk: Chunk) -> Chunk:
    """Returns the chunk's part of the window, counted from the window's start."""
    start = min(max(chunk.start - window.first, 0), window.size)
    return Chunk(start, min(max(chunk.stop - window.first, 0), window.size))


def carried(view: View, rows: Rows) -> tuple[int, Span] | None:
    """Returns the dimension along which the view passes through the rows, if it is only one."""
    layout = view.layout
    period, offset = rows.stride * rows.size, view.offset // layout.dtype.itemsize
    row, reach = divmod(offset % period, rows.stride)
    carrier = None
    for dim, (length, step) in enumerate(zip(layout.shape, layout.stride, strict=True)):
        if length == 1 or step % period == 0:
            continue
        inner, misfit = divmod(rows.stride, step)
        if surely_at_most((length - 1) * step + 1, rows.stride):
            reach += (length - 1) * step
        elif carrier or misfit or length % inner:
            return None
        elif surely_at_most(row + length // inner, rows.size):
            carrier = dim, Span(1, length // inner, inner, rows.first + row)
            reach += rows.stride - step
        elif row == 0 and length * step % period == 0:
            carrier = dim, Span(length * step // period, rows.size, inner, rows.first)
            reach += rows.stride - step
        else:
            return None
    return carrier if surely_at_most(reach + 1, rows.stride) else None


def rows_of(view: View, dim: int, span: Span) -> Rows | None:
    """Returns the rows of a storage, given where one view of it has them."""
    value, layout = view.value, view.layout
    stride, total = layout.stride[dim] * span.inner, value.layout.numel
    if not stride or not value.whole.covers_storage:
        return None
    # A view of one sequence of a batch fits two periods: that sequence's rows, or all rows of the
    # batch. The period that the storage's own shape has is tried first.
    own = [
        n * s for n, s in zip(value.layout.shape, value.layout.stride, strict=True) if s == stride
    ]
    for period in (*own, *sorted({total, stride * span.size, *layout.stride}, reverse=True)):
        if period > stride and period % stride == 0 and total % period == 0:
            row = view.offset // layout.dtype.itemsize % period // stride
            rows = Rows(stride, period // stride, span.first - row)
            if carried(view, rows) == (dim, span):
                return rows
    return None


def with_length(shape: tuple[int, ...], dim: int, *lengths: int) -> tuple[int, ...]:
    return (*shape[:dim], *lengths, *shape[dim + 1 :])


def in_chunk(view: View, dim: int, span: Span, rows: Rows, part: Value, chunk: Chunk) -> View:
    """Returns the view, moved to the storage `part` that holds only the chunk's rows."""
    layout, held, seen = view.layout, clipped(rows, chunk), clipped(span, chunk)
    period, smaller = rows.stride * rows.size, rows.stride * max(held.size, 1)
    stride = tuple(
        step // period * smaller if step % period == 0 else step for step in layout.stride
    )
    above, below = divmod(view.offset // layout.dtype.itemsize, period)
    row = span.first + seen.start - rows.first - held.start
    offset = above * smaller + row * rows.stride + below % rows.stride if seen.size else 0
    shape = with_length(layout.shape, dim, span.resized(seen.size))
    return View(part, layout._replace(shape=shape, stride=stride), offset * layout.dtype.itemsize)


def sliced(view: View, dim: int, span: Span, chunk: Chunk) -> View:
    """Returns the chunk's rows of a whole tensor. A merged dimension comes back split in two."""
    layout, seen = view.layout, clipped(span, chunk)
    step = layout.stride[dim]
    lengths, steps = [seen.size * span.inner], [step]
    if span.outer > 1:
        lengths, steps = [span.outer, *lengths], [span.size * span.inner * step, step]
    part = layout._replace(
        shape=with_length(layout.shape, dim, *lengths),
        stride=with_length(layout.stride, dim, *steps),
    )
    row_bytes = span.inner * step * layout.dtype.itemsize if seen.size else 0
    return View(view.value, part, view.offset + seen.start * row_bytes, chunk.size * row_bytes)


def stored(value: Value, rows: Rows) -> tuple[View, int, Span]:
    """Returns a three-dimensional view of a whole storage, with the rows in the middle."""
    period = rows.stride * rows.size
    shape = (value.layout.numel // period, rows.size, rows.stride)
    layout = value.layout._replace(shape=shape, stride=(period, rows.stride, 1))
    return View(value, layout), 1, Span(1, rows.size, 1, rows.first)
