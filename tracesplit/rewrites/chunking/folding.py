"""Replaces a region's ops in a joint trace with one op for each of its loops."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from tracesplit.ir import Joint, Op, Value
from tracesplit.rewrites.chunking.grouping import LoopGroup, grouped
from tracesplit.rewrites.chunking.one_sweep import hoisted, scaled
from tracesplit.rewrites.chunking.regions import Edges, Region
from tracesplit.rewrites.chunking.sweeps import can_be_swept

_MOST_WORK = 3
"""A region is left alone if its loops would run its ops more than this many times over."""
_FARTHEST = 256
"""The most ops that may lie between a region's forward and its backward, if one loop runs both."""


@dataclass(frozen=True, eq=False)
class PendingLoop:
    """The target of a loop's op, until its chunk size is chosen."""

    group: LoopGroup
    results: tuple[Value, ...]

    __name__ = "loop"

    def __call__(self, *args: Any) -> Any:
        raise NotImplementedError


def in_each_pass(joint: Joint, region: Region, edges: Edges) -> Joint | None:
    """Folds the region into separate loops for forward and backward. Returns None if it cannot.

    Backward's loops recompute the hidden values, and the outputs that the caller may change.
    """
    forward = grouped(joint.forward, region, edges)
    backward = grouped(joint.backward, region, edges, set(joint.outputs) - joint.protected)
    groups = [item for item in (*forward, *backward) if isinstance(item, LoopGroup)]
    if not 0 < sum(len(group.members) for group in groups) <= _MOST_WORK * len(region.members):
        return None
    if not all(map(can_be_swept, groups)):
        return None
    read = _read_by((*forward, *backward), edges)
    forward_ops, backward_ops = (
        tuple(_op(item, read) if isinstance(item, LoopGroup) else item for item in items)
        for items in (forward, backward)
    )
    return joint.replace(forward=forward_ops, backward=backward_ops)


def in_one_sweep(joint: Joint, region: Region, edges: Edges) -> Joint | None:
    """Folds the region into one loop in forward that also makes the gradients, or returns None.

    The step must start its backward from a scalar. `one_sweep.py` gives the other conditions.
    """
    if [value.layout.shape for value in joint.cotangents] != [()]:
        return None
    boundary = len(joint.forward)
    places = [edges.position[op] for op in region.members]
    early, late = [p for p in places if p < boundary], [p for p in places if p >= boundary]
    if not early or not late or min(late) - max(early) > _FARTHEST:
        return None
    items = grouped(joint.ops, region, edges)
    loops = [(i, item) for i, item in enumerate(items) if isinstance(item, LoopGroup)]
    if len(loops) != 1 or not can_be_swept(loops[0][1]):
        return None
    ((place, group),) = loops

    def of_pass(part: Sequence[Any], is_forward: bool) -> list[Op]:
        return [op for op in part if (edges.position[op] < boundary) == is_forward]

    before, after = items[:place], items[place + 1 :]
    if (moved := hoisted(joint, of_pass(before, False), group)) is None:
        return None
    loop = _op(group, _read_by(items, edges)).reading(moved.renamed)
    units = {
        value: Value(f"{value.name}__unscaled", value.layout, value.nbytes)
        for value in loop.defines
        if value in moved.linear
    }
    scalings = [
        Op(scaled, (unit.whole, joint.cotangents[0].whole), results=value, origin=loop.origin)
        for value, unit in units.items()
    ]
    loop = loop.replace(results=tuple(units.get(value, value) for value in loop.defines))
    return joint.replace(
        forward=(*of_pass(before, True), *moved.ops, loop, *of_pass(after, True)),
        backward=(*of_pass(before, False), *scalings, *of_pass(after, False)),
    )


def _read_by(items: Sequence[Op | LoopGroup], edges: Edges) -> set[Value]:
    return edges.kept.union(*(item.reads for item in items))


def _op(group: LoopGroup, read: Collection[Value]) -> Op:
    results = tuple(value for value in group.own if value in read)
    maker = next(member.op for member in group.members if group.largest in member.rows)
    args = tuple(value.whole for value in group.reads)
    return Op(PendingLoop(group, results), args, results=results, origin=maker.origin)
