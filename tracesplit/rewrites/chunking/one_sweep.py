"""Makes a loss's gradients in the loop that makes the loss, so that no matmul is repeated.

The gradients are computed for a cotangent of one, and scaled when the real one arrives. That is
right only if every op on the way is linear in the cotangent, which a custom backward need not be.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tracesplit.ir import Joint, Op, Value, View, map_leaves, primitives
from tracesplit.ir.dataflow import needed_for
from tracesplit.ir.operators import argument, family, fill_op
from tracesplit.kernels.traits import traits_of
from tracesplit.rewrites.chunking.grouping import LoopGroup

_PRODUCTS = frozenset({"mul", "mm", "bmm"})
_ADDITIVE: dict[str, Sequence[int]] = {
    **dict.fromkeys(("add", "sub", "copy"), (0, 1)),
    **dict.fromkeys(("scatter", "scatter_add"), (0, 3)),
    "where": (1, 2),
}
"""The positions of each sum's terms. Every term must be linear in the cotangent, or zero."""


def scaled(gradient: Tensor, cotangent: Tensor) -> Tensor:
    return torch.mul(gradient, cotangent, out=torch.empty_like(gradient))


class Hoisted(NamedTuple):
    """The backward ops that a loop needs, rewritten to run in forward."""

    ops: list[Op]
    renamed: dict[Value, Value]
    linear: set[Value]
    """The values of `ops` and of the loop that are proportional to the cotangent."""


def hoisted(joint: Joint, before: Sequence[Op], group: LoopGroup) -> Hoisted | None:
    """Moves into forward what the loop needs of `before`, the backward ops that precede it.

    Returns None if an op has an effect, or is not linear in the cotangent.
    """
    (cotangent,) = joint.cotangents
    needed = needed_for(before, group.reads)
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
    ops = [fill_op(renamed[cotangent], 1, group.members[0].op.origin)]
    for op in needed:
        results = map_leaves(renamed.__getitem__, op.results, Value)
        writes = tuple((renamed.get(old, old), renamed[new]) for old, new in op.writes)
        ops.append(op.reading(renamed).replace(results=results, writes=writes))
    return Hoisted(ops, renamed, linear)


def _is_zero(op: Op) -> bool:
    if op.target is primitives.filled:
        return op.args[2] == 0
    return family(op) == "zeros" or (family(op) == "scalar_tensor" and op.args[0] == 0)


def _is_linear(op: Op, linear: Collection[Value], zeros: Collection[Value]) -> bool:
    traits = traits_of(op.target)
    name, flags = traits.family, [view.value in linear for view in op.operands]
    if any(old not in linear and old not in zeros for old, _ in op.writes):
        return False
    if name in _ADDITIVE:
        terms = [op.args[position] for position in _ADDITIVE[name]]
        return "reduce" not in traits.arguments and all(
            _is_term(term, linear, zeros) for term in terms
        )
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
    is_derivative = traits.is_aten and traits.is_backward
    return (traits.is_linear_in_first or is_derivative) and flags[0] and not any(flags[1:])


def _is_term(term: object, linear: Collection[Value], zeros: Collection[Value]) -> bool:
    return term.value in linear or term.value in zeros if isinstance(term, View) else term == 0
