"""Makes a loss's gradients in the loop that makes the loss, so that no matmul is repeated.

They are computed for a cotangent of one, and scaled when the real one arrives. That is right only
if every op on the way is linear in the cotangent, which a custom backward need not be.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tracesplit.ir import Joint, Op, Value, View, primitives
from tracesplit.ir.operators import argument, family
from tracesplit.ir.trees import map_leaves
from tracesplit.rewrites.chunking.grouping import LoopGroup

_PRODUCTS = frozenset({"mul", "mm", "bmm"})
_LINEAR_IN_FIRST = frozenset(
    {"div", "neg", "sum", "mean", "clone", "_to_copy", "gather", "cumsum", "masked_fill", "relaid"}
)
_ADDITIVE: dict[str, Sequence[int]] = {
    **dict.fromkeys(("add", "sub", "copy"), (0, 1)),
    **dict.fromkeys(("scatter", "scatter_add"), (0, 3)),
    "where": (1, 2),
}
"""The positions of the terms. Each must be linear in the cotangent, or zero."""


def scaled(gradient: Tensor, cotangent: Tensor) -> Tensor:
    return torch.mul(gradient, cotangent, out=torch.empty_like(gradient))


class Hoisted(NamedTuple):
    """The backward ops that a loop needs, rewritten to run in forward."""

    ops: list[Op]
    renamed: dict[Value, Value]
    linear: set[Value]
    """The values, there and in the loop, that are proportional to the cotangent."""


def hoisted(joint: Joint, before: Sequence[Op], group: LoopGroup) -> Hoisted | None:
    """`before` are the backward ops that come before the loop. None if they cannot be moved."""
    (cotangent,) = joint.cotangents
    wanted, needed = set(group.reads), []
    for op in reversed(before):
        if not wanted.isdisjoint(op.defines):
            needed.append(op)
            wanted.update(op.reads)
    needed.reverse()
    linear = {cotangent}
    zeros: set[Value] = set()
    for op in (*needed, *(member.op for member in group.members)):
        if op.has_effect or op.has_modes:
            return None
        if not linear.isdisjoint(op.reads):
            if not _is_linear(op, linear, zeros):
                return None
            linear.update(op.defines)
        elif _is_zero(op):
            zeros.update(op.defines)
    # float16 gradients underflow unless the loss is scaled first.
    dtypes = {value.layout.dtype for value in linear}
    if not dtypes <= {torch.float64, torch.float32, torch.bfloat16}:
        return None

    made = (cotangent, *(value for op in needed for value in op.defines))
    renamed = {v: Value(f"{v.name}__for_{group.largest.name}", v.layout, v.nbytes) for v in made}
    one = ((), (), 1, cotangent.layout.dtype, cotangent.layout.device)
    ops = [
        Op(primitives.filled, one, results=renamed[cotangent], origin=group.members[0].op.origin)
    ]
    for op in needed:
        results = map_leaves(renamed.__getitem__, op.results, Value)
        writes = tuple((renamed.get(old, old), renamed[new]) for old, new in op.writes)
        ops.append(op.reading(renamed).replace(results=results, writes=writes))
    return Hoisted(ops, renamed, linear)


def _is_zero(op: Op) -> bool:
    name = family(op)
    if op.target is primitives.filled or name == "scalar_tensor":
        return op.args[0 if name == "scalar_tensor" else 2] == 0
    return name == "zeros"


def _is_linear(op: Op, linear: Collection[Value], zeros: Collection[Value]) -> bool:
    name, flags = family(op), [view.value in linear for view in op.operands]
    if any(old not in linear and old not in zeros for old, _ in op.writes):
        return False
    if name in _ADDITIVE:
        terms = [op.args[position] for position in _ADDITIVE[name]]
        return "reduce" not in op.name and all(_is_term(term, linear, zeros) for term in terms)
    if name == "cat":
        return all(_is_term(term, linear, zeros) for term in op.operands)
    if name in _PRODUCTS:
        return sum(flags) == 1
    if name == "div" and argument(op, "rounding_mode"):
        return False
    if name == "masked_fill" and op.args[2] != 0:
        return False
    if name == "constant_pad_nd":
        return argument(op, "value") == 0
    is_derivative = op.name.startswith("aten.") and "_backward" in name
    return (name in _LINEAR_IN_FIRST or is_derivative) and flags[0] and not any(flags[1:])


def _is_term(term: object, linear: Collection[Value], zeros: Collection[Value]) -> bool:
    return term.value in linear or term.value in zeros if isinstance(term, View) else term == 0
