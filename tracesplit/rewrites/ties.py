"""Keeps comparisons with a maximum true when a rerun may round differently from the first run.

The backward of `amax` looks for the elements that equal its result, and divides by their number.
If the result was saved and the elements are recomputed in other chunks, it finds none.
"""

from collections.abc import Iterator

import torch

from tracesplit.ir import Joint, Op, Value
from tracesplit.ir.nodes import map_leaves

aten = torch.ops.aten

_COMPARISONS = {getattr(aten, name).Tensor for name in ("eq", "ne", "ge", "le", "gt", "lt")}
_PICKS_AN_ELEMENT = frozenset(
    {"amax", "amin", "aminmax", "max", "min", "median", "nanmedian", "linalg_vector_norm"}
    | {"topk", "kthvalue", "sort", "scatter_reduce", "index_reduce"}
)
_REASON = "it compares values with one of themselves, and a rerun could round them differently"


def with_stable_ties(joint: Joint) -> Joint:
    """Backward picks the element anew. A comparison in forward runs only once."""
    picker = {
        value: op
        for op in joint.forward
        if op.name.partition(".")[2].partition(".")[0] in _PICKS_AN_ELEMENT
        and not (op.writes or op.pinned)
        for value in op.defines
        if value.layout.dtype.is_floating_point
    }

    def picked(op: Op) -> list[Value]:
        return [value for value in op.reads if value in picker] if op.target in _COMPARISONS else []

    def backward() -> Iterator[Op]:
        for position, op in enumerate(joint.backward):
            for source in dict.fromkeys(picker[value] for value in picked(op)):
                fresh = {
                    v: Value(f"{v.name}__at_{position}", v.layout, v.nbytes) for v in source.defines
                }
                yield source.replace(results=map_leaves(fresh.__getitem__, source.results, Value))
                op = op.reading(fresh)
            yield op

    forward = (
        op.replace(pinned=op.pinned or _REASON) if picked(op) else op for op in joint.forward
    )
    return joint.replace(forward=tuple(forward), backward=tuple(backward()))
