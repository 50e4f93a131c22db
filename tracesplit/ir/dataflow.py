"""Who makes each value, who reads it, and where it is last needed."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from tracesplit.ir.nodes import Op, Value


def producers(ops: Iterable[Op]) -> dict[Value, Op]:
    return {value: op for op in ops for value in op.defines}


def readers(ops: Iterable[Op]) -> defaultdict[Value, list[Op]]:
    """The ops that read each value, in order."""
    table = defaultdict(list)
    for op in ops:
        for value in op.reads:
            table[value].append(op)
    return table


def last_uses(ops: Iterable[Op]) -> dict[Value, int]:
    """The position of the last op that reads each value, or of its producer if none does."""
    return {value: i for i, op in enumerate(ops) for value in (*op.defines, *op.reads)}


def dead_after(ops: Sequence[Op], kept: Collection[Value] = ()) -> list[list[Value]]:
    """For each op, the values that can be freed once it has run. Those in `kept` never are."""
    last = last_uses(ops)
    return [
        [value for value in (*op.reads, *op.defines) if last[value] == i and value not in kept]
        for i, op in enumerate(ops)
    ]
