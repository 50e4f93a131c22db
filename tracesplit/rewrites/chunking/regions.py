"""Finds the ops around a large value that all treat the same rows independently."""

from collections import deque
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tracesplit.ir import Joint, Op, Value, View, dataflow
from tracesplit.rewrites.chunking.dimensions import Dimensions, dimensions_of, result_views
from tracesplit.rewrites.chunking.rows import Rows, Span, carried, rows_of

_LARGEST = 400
"""The most values in a region. With more that are as large as the seed, chunking gains little."""
_FINE_ENOUGH = 64
"""More rows than this do not make one region better than another."""


class RegionOp(NamedTuple):
    """An op of a region, with the places where its operands and results have the loop's rows."""

    op: Op
    span: Span
    dims: tuple[int | None, ...]
    """The dimension with the rows in each operand, or None for an operand that is read whole."""
    rows: dict[Value, Rows]
    """The rows of each result that has them. The other results are sums over the rows."""

    def reads_chunk(self, position: int, rows: Rows) -> bool:
        """Whether one chunk of a value with these rows is all that the operand needs."""
        view, dim = self.op.operands[position], self.dims[position]
        is_misfit = any(old is view.value and self.rows[new] != rows for old, new in self.op.writes)
        return not is_misfit and carried(view, rows) == (dim, self.span)

    def can_stream(self, value: Value, rows: Rows) -> bool:
        places = (i for i, view in enumerate(self.op.operands) if view.value is value)
        return all(self.reads_chunk(position, rows) for position in places)


class Scale(NamedTuple):
    """Defines a large value: one with more than `elements`, or a matrix with rows of `width`."""

    elements: float
    width: int | None = None

    def is_large(self, value: Value) -> bool:
        shape = value.layout.shape
        return value.layout.numel > self.elements or (len(shape) > 1 and shape[-1] == self.width)


@dataclass(frozen=True)
class Region:
    members: dict[Op, RegionOp]
    hidden: frozenset[Value]
    """The large values that need never exist whole."""
    scale: Scale


class Edges:
    """The producer and the readers of each value of a joint trace, and each op's dimensions."""

    def __init__(self, joint: Joint, dimensions: dict[Op, Dimensions | None]) -> None:
        self.producer = dataflow.producers(joint.ops)
        self.position = {op: i for i, op in enumerate(joint.ops)}
        self.readers = dataflow.readers(joint.ops)
        self.kept = {*joint.outputs, *joint.gradient_values, *joint.reserve}
        self._dimensions = dimensions

    def dimensions(self, op: Op) -> Dimensions | None:
        if op not in self._dimensions:
            self._dimensions[op] = dimensions_of(op)
        return self._dimensions[op]

    def member(self, op: Op, value: Value, rows: Rows) -> RegionOp | None:
        """Returns the op as a part of a loop over the `rows` of `value`, if it can be one."""
        if (table := self.dimensions(op)) is None:
            return None
        results = result_views(op)
        views = zip((*op.operands, *results), (*table.operands, *table.results), strict=True)
        view, labels = next(pair for pair in views if pair[0].value is value)
        carrier = carried(view, rows)
        if carrier is None or (label := labels[carrier[0]]) is None:
            return None
        span, made = carrier[1], {}
        for result, dim in zip(results, _places(table.results, label), strict=True):
            if dim is None and op.writes:
                return None
            if dim is not None:
                is_known = value is result.value or (op.writes and value is op.writes[0][0])
                if not (own := rows if is_known else rows_of(result, dim, span)):
                    return None
                made[result.value] = own
        return RegionOp(op, span, _places(table.operands, label), made)

    def around(self, seed: Value, scale: Scale) -> list[Value]:
        """Returns the large values that are connected to the seed by ops that can be chunked."""
        connected, seen = [seed], {seed}
        for value in connected:
            for op in (self.producer[value], *self.readers[value]):
                for other in (*op.reads, *op.defines) if self.dimensions(op) else ():
                    if other not in seen and self.is_large(other, scale):
                        seen.add(other)
                        connected.append(other)
        return connected

    def is_large(self, value: Value, scale: Scale) -> bool:
        return scale.is_large(value) and value in self.producer


def _places(tensors: Collection[Collection[Hashable]], label: Hashable) -> tuple[int | None, ...]:
    return tuple(list(labels).index(label) if label in list(labels) else None for labels in tensors)


def best_region(edges: Edges, values: list[Value], scale: Scale) -> Region | None:
    """Tries each way to cut these values into rows. Returns the region that hides most bytes."""
    if len(values) > _LARGEST:
        return None

    def merit(region: Region) -> tuple[int, int, int]:
        members = region.members.values()
        sums = [v.nbytes for m in members for v in m.op.defines if v not in m.rows]
        rows = min(min(member.span.size for member in members), _FINE_ENOUGH)
        return sum(value.nbytes for value in region.hidden), rows, -sum(sums)

    regions = (_grown(edges, *start, scale) for start in _starts(edges, values))
    return max((region for region in regions if region.hidden), key=merit, default=None)


def _starts(edges: Edges, values: list[Value]) -> Iterator[tuple[Value, Rows]]:
    """Yields rows along each dimension of each distinct shape in which the values are viewed."""
    shapes = set()
    for value in values:
        seen: list[View] = [v for op in edges.readers[value] for v in op.operands]
        for view in (value.whole, *(view for view in seen if view.value is value)):
            shape = tuple(sorted(view.layout.shape))
            if shape not in shapes:
                shapes.add(shape)
                for dim, length in enumerate(view.layout.shape):
                    if length > 1 and (rows := rows_of(view, dim, Span(1, length, 1, 0))):
                        yield value, rows


def _grown(edges: Edges, seed: Value, rows: Rows, scale: Scale) -> Region:
    """Follows the seed's rows through producers and readers, as far as the values are large."""
    members: dict[Op, RegionOp] = {}
    queue, seen = deque([(seed, rows)]), {seed}
    while queue:
        value, rows = queue.popleft()
        for op in (edges.producer[value], *edges.readers[value]):
            if op in members or (member := edges.member(op, value, rows)) is None:
                continue
            members[op] = member
            read = [
                (view.value, rows_of(view, dim, member.span))
                for view, dim in zip(op.operands, member.dims, strict=True)
                if dim is not None and edges.is_large(view.value, scale)
            ]
            overwritten = [(old, member.rows[new]) for old, new in op.writes]
            for other, own in (*member.rows.items(), *overwritten, *read):
                if own and other not in seen and edges.is_large(other, scale):
                    seen.add(other)
                    queue.append((other, own))
    hidden = frozenset(
        value
        for member in members.values()
        for value, own in member.rows.items()
        if edges.is_large(value, scale)
        and value not in edges.kept
        and all(op in members and members[op].can_stream(value, own) for op in edges.readers[value])
    )
    return Region(members, hidden, scale)
