"""Rewrites that shorten lifetimes without changing what any op computes."""

from collections.abc import Iterable, Sequence

from tracesplit.ir import Joint, Op, Value, primitives
from tracesplit.ir.dataflow import last_uses, producers
from tracesplit.ir.operators import fill_op, new_value
from tracesplit.kernels.traits import traits_of

SHAPE_ONLY_ON = ("cpu", "cuda", "meta")
"""The devices whose kernels are known not to read an operand that they take only for its layout.
On MPS, max pooling's backward does read it, to find each window's maximum again."""


def without_shape_reads(ops: Iterable[Op]) -> tuple[Op, ...]:
    """Replaces operands that are taken only for their layout, so that they need not be saved."""
    rewritten = []
    for op in ops:
        applies = traits_of(op.target).takes_input_for_layout and not op.writes
        if applies and op.args[1].layout.device.type in SHAPE_ONLY_ON:
            layout = op.args[1].layout._replace(conj=False, neg=False)
            blank = new_value(f"{op.defines[0].name}__like", layout)
            rewritten.append(fill_op(blank, None, op.origin))
            op = op.replace(args=(op.args[0], blank.whole, *op.args[2:]))
        rewritten.append(op)
    return tuple(rewritten)


def without_dead_ops(joint: Joint) -> Joint:
    needed = {*joint.outputs, *joint.gradient_values, *joint.reserve}

    def alive(ops: Sequence[Op]) -> tuple[Op, ...]:
        kept = []
        for op in reversed(ops):
            if op.has_effect or not needed.isdisjoint(op.defines):
                kept.append(op)
                needed.update(op.reads)
        return tuple(reversed(kept))

    backward = alive(joint.backward)
    return joint.replace(forward=alive(joint.forward), backward=backward)


def with_reserve(joint: Joint, other_backward: Sequence[Op], is_separate: bool) -> Joint:
    """Keeps the values from which a backward from other outputs can rebuild what it reads.

    What the planned backward reads is saved anyway. But with `is_separate` the other backward may
    run after the planned one has freed that, and so cannot count on it.
    """
    producer = producers(joint.forward)
    inputs = set(joint.inputs)
    planned = () if is_separate else without_dead_ops(joint).backward
    seen = {value for op in planned for value in op.reads}
    pending = [value for op in other_backward for value in op.reads]
    reserve = []
    while pending:
        value = pending.pop()
        if value not in seen and (value in inputs or value in producer):
            seen.add(value)
            if value in inputs or producer[value].pinned:
                reserve.append(value)
            else:
                pending += producer[value].reads
    return joint.replace(reserve=tuple(reserve))


def reordered(joint: Joint) -> Joint:
    """Moves each backward op that frees more than it allocates up to where it first can run."""
    ops = joint.backward
    last, local, kept = last_uses(ops), producers(ops), joint.boundary_values
    # A place is the position of the op to follow, and then the op's own position to break ties.
    place: dict[Op, tuple[int, int]] = {}
    defined: dict[Value, tuple[int, int]] = {}
    touched: dict[Value, tuple[int, int]] = {}
    barrier = -1, -1
    for index, op in enumerate(ops):
        place[op] = index, index
        if op.target is primitives.synchronize:
            barrier = place[op]
        freed = [v for v in op.reads if last[v] == index and v in local and v not in kept]
        gain = sum(value.nbytes for value in freed) - sum(value.nbytes for value in op.defines)
        # An op that reads a saved value stays: moving it could move a rerun with it.
        if gain > 0 and not op.has_effect and all(v in local or v in kept for v in op.reads):
            after = [barrier, *(defined[v] for v in op.reads if v in local)]
            after += [touched[v] for v in (*freed, *(old for old, _ in op.writes)) if v in touched]
            place[op] = max(after)[0], index
        defined.update(dict.fromkeys(op.defines, place[op]))
        for value in op.reads:
            touched[value] = max(place[op], touched.get(value, place[op]))
    return joint.replace(backward=tuple(sorted(ops, key=place.__getitem__)))
