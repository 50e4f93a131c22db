"""Writes a group of ops out as a loop over chunks of a given size."""

from typing import Any

import torch
from torch import Tensor

from tracesplit.ir import Layout, Op, Value, View, map_leaves, primitives
from tracesplit.ir.dataflow import dead_after, producers
from tracesplit.ir.inplace import candidates
from tracesplit.ir.layouts import dense_like
from tracesplit.ir.loops import Loop, Sweep
from tracesplit.ir.operators import family, fill_op, new_value
from tracesplit.rewrites.chunking.dimensions import takes_any_strides, with_chunk_sizes
from tracesplit.rewrites.chunking.grouping import LoopGroup
from tracesplit.rewrites.chunking.regions import RegionOp
from tracesplit.rewrites.chunking.rows import (
    Chunk,
    Rows,
    Span,
    carried,
    clipped,
    in_chunk,
    sliced,
    stored,
    with_length,
)
from tracesplit.rewrites.chunking.sweeps import sweeps_of
from tracesplit.rewrites.forms import cast

aten = torch.ops.aten

_ADDS_IN_PLACE: dict[Any, Any] = {
    aten.mm.default: aten.addmm_.default,
    aten.bmm.default: aten.baddbmm_.default,
}
_PIECES = 8


def add_wide(total: Tensor, part: Tensor) -> None:
    """Adds 16-bit values to a float32 sum. In one piece, the CPU would first widen all of them."""
    pairs = (total.chunk(_PIECES), part.chunk(_PIECES)) if total.dim() else ([total], [part])
    for piece, addend in zip(*pairs, strict=True):
        piece.add_(addend)


def loop_of(group: LoopGroup, results: tuple[Value, ...], nbytes: int) -> Loop:
    """Returns a loop that takes `group.reads`, and makes `results` in chunks of about `nbytes`."""
    totals = {value: value if value in group.rows else _running_sum(value) for value in results}
    origin = group.members[0].op.origin
    setup, finish = [], []
    for value, total in totals.items():
        setup.append(fill_op(total, None if value in group.rows else 0, origin))
        if total is not value:
            finish.append(Op(cast, (total.whole, value.layout.dtype), {}, value, origin=origin))

    runs = sweeps_of(group, nbytes)
    sweeps = tuple(Sweep(count, _Body(group, totals, chunk).written()) for count, chunk in runs)
    return Loop(group.reads, tuple(setup), sweeps, tuple(finish), results)


def _running_sum(value: Value) -> Value:
    if value.layout.dtype not in (torch.float16, torch.bfloat16):
        return value
    return new_value(f"{value.name}__sum", value.layout._replace(dtype=torch.float32))


class _Body:
    """Writes a loop's ops for one chunk. `totals` maps each result to where it is collected."""

    def __init__(self, group: LoopGroup, totals: dict[Value, Value], chunk: Chunk) -> None:
        self.group, self.totals, self.chunk = group, totals, chunk
        self.ops: list[Op] = []
        self.parts: dict[Value, Value] = {}
        self.gathered: dict[tuple[View, int, Span], View] = {}

    def written(self) -> tuple[Op, ...]:
        for member in self.group.members:
            self.origin = member.op.origin
            self.member(member)
        made = producers(self.ops)

        def reusing(op: Op, dead: list[Value]) -> Op:
            views = (view for view in candidates(op) if view.value in made and view.value in dead)
            return op.replace(reuse=next(views, None))

        return tuple(map(reusing, self.ops, dead_after(self.ops)))

    def emit(self, target: Any, *args: Any, results: Value | None = None) -> None:
        self.ops.append(Op(target, args, results=results, origin=self.origin))

    def member(self, member: RegionOp) -> None:
        op, writes = member.op, []
        for old, new in op.writes:
            writes.append((self.writable(member, old, member.rows[new]), self.part(new)))
        operands = iter([self.operand(member, i) for i in range(len(op.operands))])
        op = op.map_operands(lambda _: next(operands))
        sums = [value for value in member.op.defines if value not in member.rows]
        if sums and op.target in _ADDS_IN_PLACE and self.totals.get(sums[0]) is sums[0]:
            return self.emit(_ADDS_IN_PLACE[op.target], sums[0].whole, *op.args)
        op = op.replace(results=map_leaves(self.part, op.results, Value), writes=tuple(writes))
        op = with_chunk_sizes(op)
        if op.target is primitives.filled:
            op = op.replace(args=(*op.results.layout[:2], *op.args[2:]))
        if sums and family(op) == "sum" and sums[0] in self.totals:
            wide = self.parts[sums[0]] = new_value(op.results.name, self.totals[sums[0]].layout)
            op = op.replace(kwargs={**op.kwargs, "dtype": wide.layout.dtype}, results=wide)
        self.ops.append(op)
        for value in member.op.defines:
            if value in self.totals:
                self.give_out(value)

    def part(self, value: Value) -> Value:
        """Returns a new value for this chunk's part of `value`: some rows, or one term of a sum."""
        layout = value.layout
        if rows := self.group.rows.get(value):
            size = clipped(rows, self.chunk).size
            if carrier := carried(value.whole, rows):
                shape = with_length(layout.shape, carrier[0], carrier[1].resized(size))
                layout = dense_like(layout, shape)
            else:
                shape = (layout.numel // rows.size * size,)
                layout = Layout.contiguous(shape, layout.dtype, layout.device)
        self.parts[value] = new_value(f"{value.name}__part", layout)
        return self.parts[value]

    def writable(self, member: RegionOp, old: Value, rows: Rows) -> Value:
        """Returns the part that an in-place op changes, copied if the value comes from outside."""
        if not self.group.is_streamed(member, old):
            source = sliced(*stored(old, rows), self.chunk)
            self.parts[old] = self.copy(source, dense_like(source.layout, source.layout.shape))
        return self.parts[old]

    def copy(self, view: View, layout: Layout) -> Value:
        value = new_value(f"{view.value.name}__rows_{len(self.ops)}", layout)
        self.emit(primitives.relaid, view, layout.stride, results=value)
        return value

    def operand(self, member: RegionOp, position: int) -> View:
        """Returns this chunk's rows of an operand, or all of it if it has no rows."""
        view, dim, span = member.op.operands[position], member.dims[position], member.span
        if dim is None:
            return view
        is_streamed = self.group.is_streamed(member, view.value)
        if is_streamed or (member.op.writes and position == 0):
            rows = self.group.rows[view.value if is_streamed else member.op.writes[0][1]]
            return in_chunk(view, dim, span, rows, self.parts[view.value], self.chunk)
        part = sliced(view, dim, span, self.chunk)
        if span.outer == 1 and (part.layout.is_dense or takes_any_strides(member.op)):
            return part
        key = view, dim, span
        if key not in self.gathered:  # Two factors can be merged again only in a copy.
            length = span.resized(clipped(span, self.chunk).size)
            merged = dense_like(view.layout, with_length(view.layout.shape, dim, length))
            step = merged.stride[dim]
            steps = (length // span.outer * step, step) if span.outer > 1 else (step,)
            stride = with_length(merged.stride, dim, *steps)
            self.gathered[key] = View(self.copy(part, part.layout._replace(stride=stride)), merged)
        return self.gathered[key]

    def give_out(self, value: Value) -> None:
        """Copies this chunk's rows into the loop's result, or adds its term to the sum."""
        total, part = self.totals[value], self.parts[value]
        if rows := self.group.rows.get(value):
            place = sliced(*stored(value, rows), self.chunk)
            layout = dense_like(place.layout, place.layout.shape)
            self.emit(aten.copy_.default, place, View(part, layout))
        else:
            is_same = total.layout.dtype == part.layout.dtype
            self.emit(aten.add_.Tensor if is_same else add_wide, total.whole, part.whole)
