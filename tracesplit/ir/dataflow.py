"""Tables of which op defines each value, which ops read it, and where it is last needed."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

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


def hand_overs(joint: Joint) -> dict[int, int]:
    """Maps each gradient's number to the index of the backward op after which autograd gets it.

    A hook or an optimizer may then change the gradient and its input. So no later op reads either,
    or reads a value that a plan could rerun from that input. The index is -1 if no op comes first.
    """
    last = last_uses(joint.backward)
    for op in reversed(joint.forward):
        needed = -1 if op.pinned else max([last.get(value, -1) for value in op.defines], default=-1)
        for value in op.reads if needed >= 0 else ():
            last[value] = max(needed, last.get(value, -1))
    order = joint.stepping.order if joint.stepping else ()
    indices, index = {}, -1
    for slot in order or range(len(joint.gradients)):
        views, owned = joint.gradients[slot], joint.owners[slot]
        index = max([index, *(last.get(v, -1) for v in (*(each.value for each in views), *owned))])
        if views:
            indices[slot] = index
        if owned and not order:  # Several gradients of one input go out in their order.
            index = -1
    return indices


def freed_after(joint: Joint, slots: Collection[int]) -> dict[Value, int]:
    """Maps gradient values to the index after which they die, if these gradients are used at once.

    A value stays if it is also an output, or holds another gradient.
    """
    freed: dict[Value, int] = {}
    kept = {*joint.outputs, *joint.cotangents}
    for slot, index in hand_overs(joint).items():
        for value in (view.value for view in joint.gradients[slot]):
            if slot in slots:
                freed[value] = max(index, freed.get(value, 0))
            else:
                kept.add(value)
    return {value: index for value, index in freed.items() if value not in kept}
