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
from tracesplit.kernels.traits import traits_of

aten = torch.ops.aten

_PICKS_IF = {
    **dict.fromkeys(("scatter_reduce", "index_reduce"), ("reduce", ("amax", "amin"))),
    "segment_reduce": ("reduce", ("max", "min", "amax", "amin")),
    "linalg_vector_norm": ("ord", (math.inf, -math.inf)),
    **dict.fromkeys(("_cdist_forward", "_pdist_forward", "dist"), ("p", (math.inf, -math.inf))),
}
"""The ops that pick an element only when the named argument has one of the listed values."""
_REASON = "it is compared with one of its own elements, and a rerun could round differently"
_CHOICE = "it picks indices, and a rerun that rounds differently could pick others"


def with_stable_ties(
    joint: Joint, other_backward: Sequence[Op] = (), kept: Collection[Value] | None = None
) -> Joint:
    """Pins the forward ops whose rerun could break a tie in either backward.

    If forward has already run, `kept` is what it has left, and only ops that made those are pinned.
    """
    producer = producers(joint.forward)
    backward = tuple(_in_one_op(op, producer) for op in joint.backward)
    other = [_in_one_op(op, producer) for op in other_backward]
    pickers = _compared(joint.forward, (*backward, *other))
    held = {op for picker in pickers for op in _rounding_before(picker, producer)}
    if kept is not None:
        held = {op for op in held if any(value in kept for value in op.defines)}
    return _pinning(joint.replace(backward=backward), held, _REASON)


def _pinning(joint: Joint, ops: Collection[Op], reason: str) -> Joint:
    forward = (op.replace(pinned=op.pinned or reason) if op in ops else op for op in joint.forward)
    return joint.replace(forward=tuple(forward))


def at_extremum(tensor: Tensor, dim: list[int], is_max: bool) -> Tensor:
    """Compares with the maximum or minimum in one op, which no loop or kernel can take apart."""
    return tensor == (torch.amax if is_max else torch.amin)(tensor, dim, keepdim=True)


def _in_one_op(op: Op, producer: dict[Value, Op]) -> Op:
    """Replaces `x == x.amax(...)` with `at_extremum`. Returns any other op as it is."""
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
    return traits_of(op.target).picks_an_element


def _keeps_a_tie(op: Op) -> bool:
    """Whether a tie can be seen in the result, as where `y - max` is 0 or `y / max` is 1."""
    return traits_of(op.target).never_rounds or family(op) in ("sub", "div", "mul")


def _compared(forward: Sequence[Op], backward: Sequence[Op]) -> set[Op]:
    """Returns the ops of forward whose picked elements reach a comparison."""
    carries: dict[Value, set[Op]] = {}
    compared: set[Op] = set()
    for position, op in enumerate((*forward, *backward)):
        pickers = {picker for value in op.reads for picker in carries.get(value, ())}
        if traits_of(op.target).compares:
            # A picked element beside a constant is no tie.
            compared |= {p for p in pickers if len(op.reads) > 1 or op.reads[0] not in p.defines}
        is_picker = position < len(forward) and _picks(op)
        if is_picker or (pickers and _keeps_a_tie(op)):
            floats = (value for value in op.defines if value.layout.dtype.is_floating_point)
            carries.update(dict.fromkeys(floats, pickers | {op} if is_picker else pickers))
    return compared


def _rounding_before(picker: Op, producer: dict[Value, Op]) -> set[Op]:
    """Returns the last ops that round the elements from which `picker` picks."""
    values, seen, rounding = list(picker.reads), set(picker.reads), set()
    for value in values:
        if value in producer and value.layout.dtype.is_floating_point:
            op = producer[value]
            if traits_of(op.target).never_rounds or _picks(op):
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
        is_picker = traits_of(op.target).picks_an_element or family(op) in ("argmax", "argmin")
        return is_picker and any(v.layout.dtype == torch.int64 and v in read for v in op.defines)

    return _pinning(joint, set(filter(chooses, joint.forward)), _CHOICE)
