"""Sorts a region's ops into as few loops as their dependencies allow.

A hidden value is one that exists only chunk by chunk, and a root is an op of the region with a
result that is not hidden. A loop consists of some roots and the ops that make the hidden values
which they read. A hidden value that two loops need is therefore computed in both. A loop ends where
a root needs one of the loop's results whole.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tracesplit.ir import Op, Value, primitives
from tracesplit.rewrites.chunking.regions import Edges, Region, RegionOp
from tracesplit.rewrites.chunking.rows import Rows


@dataclass(frozen=True, eq=False)
class LoopGroup:
    """A loop before its chunk size is chosen."""

    members: tuple[RegionOp, ...]
    own: tuple[Value, ...]
    """The values that no other loop makes, and that this one must give out if they are read."""
    largest: Value
    """The largest of the values that exist only chunk by chunk."""

    @cached_property
    def rows(self) -> dict[Value, Rows]:
        return {value: rows for member in self.members for value, rows in member.rows.items()}

    def is_streamed(self, member: RegionOp, value: Value) -> bool:
        """Whether the op reads the value chunk by chunk, as this loop makes it."""
        return value in self.rows and member.can_stream(value, self.rows[value])

    @cached_property
    def reads(self) -> tuple[Value, ...]:
        whole = (v for m in self.members for v in m.op.reads if not self.is_streamed(m, v))
        return tuple(dict.fromkeys(whole))


def grouped(
    ops: Sequence[Op], region: Region, edges: Edges, again: Collection[Value] = ()
) -> list[Op | LoopGroup]:
    """Returns the ops, with those of the region gathered into loops.

    A loop recomputes the hidden values that it reads, and also the values in `again`.
    """
    places = [position for position, op in enumerate(ops) if op in region.members]
    if not places:
        return list(ops)
    scan = _Scan(region, edges, region.hidden.union(again))
    for op in ops[places[0] : places[-1] + 1]:
        scan.visit(op)
    scan.close()
    return [*ops[: places[0]], *scan.done, *ops[places[-1] + 1 :]]


class _Scan:
    """Visits ops in order. It adds roots to an open loop until one needs that loop to end."""

    def __init__(self, region: Region, edges: Edges, rebuilt: frozenset[Value]) -> None:
        self.region, self.edges, self.rebuilt = region, edges, rebuilt
        self.done: list[Any] = []
        self.open()

    def open(self) -> None:
        self.roots: list[Op] = []
        self.passed: list[Op] = []
        """The ops seen since the open loop's first root, except producers of hidden values."""
        self.small_ops: dict[Op, RegionOp] = {}
        """The ops outside the region that can run inside the loop, if a root needs them."""
        self.streamed: dict[Value, Rows] = {}
        self.late: set[Value] = set()
        """The values that exist only once the loop has ended."""

    def visit(self, op: Op) -> None:
        member = self.region.members.get(op)
        if member is None:
            self.visit_outsider(op)
        elif self.region.hidden.issuperset(op.defines):
            if self.is_blocked(member):
                self.late.update(op.defines)
        else:
            if self.is_blocked(member):
                self.close()
            self.roots.append(op)
            self.enter(member)

    def visit_outsider(self, op: Op) -> None:
        if op.target is primitives.synchronize:  # No op may move across it.
            self.close()
        streamed = [value for value in op.reads if value in self.streamed]
        if streamed and not any(map(self.region.scale.is_large, op.defines)):
            small_op = self.edges.member(op, streamed[0], self.streamed[streamed[0]])
            if small_op and not self.is_blocked(small_op):
                self.small_ops[op] = small_op
                return self.enter(small_op)
        (self.passed if self.roots else self.done).append(op)
        if streamed or not self.late.isdisjoint(op.reads):
            self.late.update(op.defines)
            if op.has_effect:  # Effects must stay in order.
                self.close()

    def is_blocked(self, member: RegionOp) -> bool:
        return any(
            value in self.late
            or (value in self.streamed and not member.can_stream(value, self.streamed[value]))
            for value in member.op.reads
        )

    def enter(self, member: RegionOp) -> None:
        self.passed.append(member.op)
        self.streamed.update(member.rows)
        self.late.update(value for value in member.op.defines if value not in member.rows)

    def close(self) -> None:
        if self.roots:
            members = self.needed()
            inside = {member.op for member in members}
            hidden = [v for m in members for v in m.op.defines if v in self.region.hidden]
            if hidden:
                own = [v for op in self.passed if op in inside for v in op.defines]
                largest = max(hidden, key=lambda value: value.nbytes)
                self.place(LoopGroup(tuple(members), tuple(own), largest), inside)
            else:
                self.done += self.passed
        self.open()

    def needed(self) -> list[RegionOp]:
        """Returns the roots and the ops that they are computed from, in the trace's order."""
        members = self.region.members | self.small_ops
        included = {root: members[root] for root in self.roots}
        pending = list(included.values())
        while pending:
            member = pending.pop()
            for value in member.op.reads:
                source = self.edges.producer.get(value)
                if source is None or source in included or source not in members:
                    continue
                rows = members[source].rows.get(value)
                is_inside = value in self.rebuilt or source in self.small_ops
                if is_inside and rows and member.can_stream(value, rows):
                    included[source] = members[source]
                    pending.append(members[source])
        return sorted(included.values(), key=lambda member: self.edges.position[member.op])

    def place(self, group: LoopGroup, inside: set[Op]) -> None:
        """Puts the loop where its last root stood, and moves the ops that need it after it."""
        end = self.passed.index(self.roots[-1])
        others = [op for op in self.passed[:end] if op not in inside]
        waiting = {
            op for op in others if op in self.small_ops or self.late.intersection(op.defines)
        }
        self.done += [op for op in others if op not in waiting]
        self.done += [group, *(op for op in others if op in waiting), *self.passed[end + 1 :]]
