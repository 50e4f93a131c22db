"""How a live call treats each op, worked out once from its schema and from the op table."""

import functools
from typing import Any, NamedTuple

from tracesplit import _torch
from tracesplit.kernels import op_table
from tracesplit.kernels.estimates import BLAS_WORDS

CUSTOM = "a custom op may draw random numbers or have effects"
COLLECTIVE = "a collective runs once, in the same order on every rank"


class Habits(NamedTuple):
    is_view: bool = False
    """It neither allocates nor changes data."""
    is_literal: bool = False
    """It announces a tensor that was made from Python data."""
    is_custom: bool = False
    is_control_flow: bool = False
    is_collective: bool = False
    writes_all: bool = False
    """It may write to any operand, whatever its schema says."""
    overwrites: bool = False
    is_blank: bool = False
    fills: bool = False
    is_pointwise: bool = False
    uses_blas: bool = False
    is_added_in_place: bool = False
    saves_scalars: bool = False
    """Autograd may keep a Python number among its operands as a tensor on the host."""
    reads_value: bool = False
    """Python may branch on its result."""
    writes: bool = False
    may_draw: bool = False
    may_be_pinned: bool = False
    """Whether it can be rerun depends on its operands."""
    needs_grad_mode: bool = False
    pinned: str = ""


@functools.cache
def habits_of(target: Any) -> Habits:
    if not isinstance(target, _torch.OpOverload):
        is_control_flow = target.__name__ in op_table.CONTROL_FLOW
        return Habits(is_control_flow=is_control_flow, pinned="a higher-order op may have effects")
    name, space = op_table.short_name(target), target.namespace
    if space in ("profiler", "prim") or name in op_table.METADATA_ONLY:
        return Habits(is_view=True)
    if "c10d" in space or space in op_table.COLLECTIVE_NAMESPACES:
        return Habits(
            is_collective=True, writes=True, writes_all=space == "c10d", pinned=COLLECTIVE
        )
    if space not in ("aten", "prims"):
        is_vague = name.endswith("_") or not _torch.schema(target).returns
        writes_all = is_vague and not _torch.schema(target).is_mutable
        return Habits(is_custom=True, writes=True, writes_all=writes_all, pinned=CUSTOM)
    if name == "lift_fresh":
        return Habits(is_literal=True, pinned="it was made from Python data")
    is_view = target.is_view or op_table.has_tag(target, "inplace_view")
    is_view = (is_view and not _torch.is_composite(target)) or name in op_table.UNDECLARED_VIEWS
    pinned = ""
    if name in op_table.LIBRARY_RNNS:
        pinned = "the library keeps a state of its own for an RNN"
    elif name in op_table.RESIZES or name in op_table.OFFSET_READERS:
        pinned = "it depends on the storage beyond its operand"
    return Habits(
        is_view=is_view and name not in op_table.RESIZES,
        overwrites=name in op_table.OVERWRITES_ALL,
        is_blank=name in op_table.UNINITIALISED,
        fills=name in op_table.FILLS and name != "_efficientzerotensor",
        is_pointwise=op_table.has_tag(target, "pointwise"),
        uses_blas=any(word in name for word in BLAS_WORDS),
        is_added_in_place=name in op_table.ADDED_IN_PLACE,
        saves_scalars=op_table.has_tag(target, "pointwise") and name not in ("add", "add_", "sub"),
        reads_value=name in op_table.VALUE_READERS,
        writes=op_table.may_write(target),
        may_draw=op_table.has_tag(target, "nondeterministic_seeded"),
        may_be_pinned=op_table.may_be_pinned(target),
        needs_grad_mode=name in op_table.NEEDS_GRAD_MODE,
        pinned=pinned,
    )
