"""Keeps comparisons with a maximum true when a rerun may round differently from the first run.

The backward of `amax` looks for the elements that equal its result, and divides by their number.
If the result was saved and the elements are recomputed in other chunks, it finds none.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tracesplit.ir import Joint, Op, Value
from tracesplit.ir.nodes import map_leaves
from tracesplit.ir.operators import argument, family

aten = torch.ops.aten

_COMPARISONS = {getattr(aten, name).Tensor for name in ("eq", "ne", "ge", "le", "gt", "lt")}
_PICKS_AN_ELEMENT = frozenset(
    {"amax", "amin", "aminmax", "max", "min", "median", "nanmedian", "linalg_vector_norm"}
    | {"topk", "kthvalue", "sort", "scatter_reduce", "index_reduce"}
)
_REASON = "it compares values with one of themselves, and a rerun could round them differently"


def at_extremum(tensor: Tensor, dim: list[int], is_max: bool) -> Tensor:
    """The reduction and the comparison as one op, which no loop or kernel can take apart."""
    return tensor == (torch.amax if is_max else torch.amin)(tensor, dim, keepdim=True)


def _is_own_extremum(comparison: Op, source: Op) -> bool:
    if comparison.target is not aten.eq.Tensor or family(source) not in ("amax", "amin"):
        return False
    (whole,), rank = source.operands, len(source.args[0].layout.shape)
    reduced = {dim % rank for dim in argument(source, "dim")} if rank else set()
    kept = tuple(1 if d in reduced or not reduced else n for d, n in enumerate(whole.layout.shape))
    others = [view.layout.shape for view in comparison.operands if view != whole]
    return others == [kept]


def with_stable_ties(joint: Joint) -> Joint:
    """Backward picks the element anew. A comparison in forward runs only once."""
    picker = {
        value: op
        for op in joint.forward
        if family(op) in _PICKS_AN_ELEMENT and not (op.writes or op.pinned)
        for value in op.defines
        if value.layout.dtype.is_floating_point
    }

    def picked(op: Op) -> list[Value]:
        return [value for value in op.reads if value in picker] if op.target in _COMPARISONS else []

    def backward() -> Iterator[Op]:
        for position, op in enumerate(joint.backward):
            for source in dict.fromkeys(picker[value] for value in picked(op)):
                if _is_own_extremum(op, source):
                    kwargs = {"dim": argument(source, "dim"), "is_max": family(source) == "amax"}
                    op = op.replace(target=at_extremum, args=source.args[:1], kwargs=kwargs)
                    continue
                fresh = {
                    v: Value(f"{v.name}__at_{position}", v.layout, v.nbytes) for v in source.defines
                }
                results = map_leaves(fresh.__getitem__, source.results, Value)
                yield source.replace(results=results, pinned=_REASON)
                op = op.reading(fresh).replace(pinned=_REASON)
            yield op

    forward = (
        op.replace(pinned=op.pinned or _REASON) if picked(op) else op for op in joint.forward
    )
    return joint.replace(forward=tuple(forward), backward=tuple(backward()))
