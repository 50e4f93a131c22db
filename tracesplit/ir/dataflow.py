"""Tables of which op defines each value, which ops read it, and where it is last needed."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from tracesplit.ir.nodes import Joint, Op, Value


def producers(ops: Iterable[Op]) -> dict[Value, Op]:
    return {value: op for op in ops for value in op.defines}


def readers(ops: Iterable[Op]) -> defaultdict[Value, list[Op]]:
    """Maps each value to the ops that read it, in order."""
    table = defaultdict(list)
    for op in ops:
        for value in op.reads:
            table[value].append(op)
    return table


def last_uses(ops: Iterable[Op]) -> dict[Value, int]:
    """Maps each value to the position of its last reader, or of its producer if it has none."""
    return {value: i for i, op in enumerate(ops) for value in (*op.defines, *op.reads)}


def dead_after(ops: Sequence[Op], kept: Collection[Value] = ()) -> list[list[Value]]:
    """Lists the values that can be freed after each op. Values in `kept` are never listed."""
    last = last_uses(ops)
    return [
        [value for value in (*op.reads, *op.defines) if last[value] == i and value not in kept]
        for i, op in enumerate(ops)
    ]


def needed_for(ops: Sequence[Op], wanted: Iterable[Value]) -> list[Op]:
    """Returns the ops that `wanted` depends on, in order."""
    needed, kept = set(wanted), []
    for op in reversed(ops):
        if not needed.isdisjoint(op.defines):
            kept.append(op)
            needed.update(op.reads)
    return kept[::-1]


def hand_over_positions(
    joint: Joint, last_use: Callable[[Value], int]
) -> Iterator[tuple[int, int]]:
    """Yields each gradient's number, and the position after which autograd may have it.

    A gradient goes out once no later op reads it or its input, since a hook may change both.
    Several gradients of one input go out in their order.
    """
    position = -1
    for slot, (views, owned) in enumerate(zip(joint.gradients, joint.owners, strict=True)):
        position = max([position, *map(last_use, (*(view.value for view in views), *owned))])
        yield slot, position
        position = -1 if owned else position
