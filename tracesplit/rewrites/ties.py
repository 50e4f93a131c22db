"""Keeps comparisons with a maximum true when a rerun may round differently from the first run.

The backward of `amax` looks for the elements that equal its result, and divides by their number.
If the result was saved and the elements are recomputed in other chunks or by another kernel, it
finds none. So either the maximum is found anew within the comparison, or the elements are held.
"""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from tracesplit.ir import Joint, Op, Value
from tracesplit.ir.dataflow import producers, readers
from tracesplit.ir.operators import argument, family

aten = torch.ops.aten

_PICKS_AN_ELEMENT = frozenset(
    {"amax", "amin", "aminmax", "max", "min", "median", "nanmedian", "mode", "cummax", "cummin"}
    | {"topk", "kthvalue", "sort"}
)
_PICKS_IF = {
    **dict.fromkeys(("scatter_reduce", "index_reduce"), ("reduce", ("amax", "amin"))),
    "segment_reduce": ("reduce", ("max", "min", "amax", "amin")),
    "linalg_vector_norm": ("ord", (math.inf, -math.inf)),
    **dict.fromkeys(("_cdist_forward", "_pdist_forward", "dist"), ("p", (math.inf, -math.inf))),
}
"""Ops that pick an element when this argument has one of these values."""
_NEVER_ROUNDS = frozenset(
    {"clone", "copy", "copy_storage", "_to_copy", "cat", "stack", "repeat", "flip", "roll"}
    | {"gather", "index", "index_select", "where", "masked_fill", "constant_pad_nd"}
    | {"abs", "neg", "relu", "clamp", "clamp_min", "clamp_max", "maximum", "minimum"}
)
_KEEPS_A_TIE = _NEVER_ROUNDS | {"sub", "div", "mul"}
"""`y - max` is 0 at a tie, and `y / max` is 1."""
_COMPARES = frozenset(
    {"eq", "ne", "ge", "le", "gt", "lt", "sign", "sgn", "threshold_backward", "hardtanh_backward"}
    | {"_segment_reduce_backward", "_cdist_backward", "_pdist_backward"}
)
_REASON = "it is compared with one of its own elements, and a rerun could round differently"
_CHOICE = "it picks indices, and a rerun that rounds differently could pick others"


def with_stable_ties(
    joint: Joint, other_backward: Sequence[Op] = (), kept: Collection[Value] | None = None
) -> Joint:
    """`other_backward` may run too. If forward has run, `kept` is what it has left."""
    producer = producers(joint.forward)
    backward = tuple(_in_one_op(op, producer) for op in joint.backward)
    pickers = _compared(
        joint.forward, (*backward, *(_in_one_op(op, producer) for op in other_backward))
    )
    held = {op for picker in pickers for op in _rounding_before(picker, producer)}
    if kept is not None:
        held = {op for op in held if any(value in kept for value in op.defines)}
    forward = (
        op.replace(pinned=op.pinned or _REASON) if op in held else op for op in joint.forward
    )
    return joint.replace(forward=tuple(forward), backward=backward)


def at_extremum(tensor: Tensor, dim: list[int], is_max: bool) -> Tensor:
    """The reduction and the comparison as one op, which no loop or kernel can take apart."""
    return tensor == (torch.amax if is_max else torch.amin)(tensor, dim, keepdim=True)


def _in_one_op(op: Op, producer: dict[Value, Op]) -> Op:
    for value in op.reads if op.target is aten.eq.Tensor else ():
        source = producer.get(value)
        if source and family(source) in ("amax", "amin") and _is_own_extremum(op, source):
            kwargs = {"dim": argument(source, "dim"), "is_max": family(source) == "amax"}
            return op.replace(target=at_extremum, args=source.args[:1], kwargs=kwargs)
    return op


def _is_own_extremum(comparison: Op, source: Op) -> bool:
    whole, rank = source.args[0], len(source.args[0].layout.shape)
    reduced = {dim % rank for dim in argument(source, "dim")} if rank else set()
    kept = tuple(1 if d in reduced or not reduced else n for d, n in enumerate(whole.layout.shape))
    others = [view.layout.shape for view in comparison.operands if view != whole]
    return others == [kept] and not (source.writes or source.pinned)


def _picks(op: Op) -> bool:
    if family(op) in _PICKS_IF:
        name, values = _PICKS_IF[family(op)]
        return argument(op, name) in values
    return family(op) in _PICKS_AN_ELEMENT


def _compared(forward: Sequence[Op], backward: Sequence[Op]) -> set[Op]:
    """The ops whose picked elements reach a comparison."""
    carries: dict[Value, set[Op]] = {}
    compared: set[Op] = set()
    for position, op in enumerate((*forward, *backward)):
        pickers = {picker for value in op.reads for picker in carries.get(value, ())}
        if family(op) in _COMPARES:
            # A picked element beside a constant is no tie.
            compared |= {p for p in pickers if len(op.reads) > 1 or op.reads[0] not in p.defines}
        is_picker = position < len(forward) and _picks(op)
        if is_picker or (pickers and family(op) in _KEEPS_A_TIE):
            floats = (value for value in op.defines if value.layout.dtype.is_floating_point)
            carries.update(dict.fromkeys(floats, pickers | {op} if is_picker else pickers))
    return compared


def _rounding_before(picker: Op, producer: dict[Value, Op]) -> set[Op]:
    """The last ops that round the elements from which it picks."""
    values, seen, rounding = list(picker.reads), set(picker.reads), set()
    for value in values:
        if value in producer and value.layout.dtype.is_floating_point:
            op = producer[value]
            if family(op) in _NEVER_ROUNDS or _picks(op):
                values += [each for each in op.reads if each not in seen]
                seen.update(op.reads)
            else:
                rounding.add(op)
    return rounding


def with_held_choices(joint: Joint) -> Joint:
    """Keeps the indices that forward picked and then acted on, as a router does with its top k.

    A fused rerun may round differently, and pick others than those that later values came from.
    """
    read = readers(joint.forward)

    def chooses(op: Op) -> bool:
        is_picker = family(op) in _PICKS_AN_ELEMENT or family(op) in ("argmax", "argmin")
        return is_picker and any(v.layout.dtype == torch.int64 and v in read for v in op.defines)

    forward = (
        op.replace(pinned=op.pinned or _CHOICE) if chooses(op) else op for op in joint.forward
    )
    return joint.replace(forward=tuple(forward))
