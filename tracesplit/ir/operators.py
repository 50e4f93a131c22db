"""Reads an op through its ATen schema, and makes the op that allocates a value."""

from typing import Any

import torch

from tracesplit import compat
from tracesplit.ir import primitives
from tracesplit.ir.layouts import Layout
from tracesplit.ir.nodes import Op, Origin, Value


def family(op: Op) -> str:
    """Returns the op's name without its overload, and without an in-place op's underscore."""
    if isinstance(op.target, compat.OpOverload):
        return op.target.overloadpacket.__name__.removesuffix("_")
    return op.name


def is_pointwise(op: Op) -> bool:
    return torch.Tag.pointwise in getattr(op.target, "tags", ())


def new_value(name: str, layout: Layout) -> Value:
    """Returns a value whose storage is just large enough for its layout."""
    return Value(name, layout, layout.span)


def fill_op(value: Value, fill: Any, origin: Origin) -> Op:
    """Returns an op that allocates the value, and fills it unless `fill` is None."""
    shape, stride, dtype, device, *_ = value.layout
    return Op(primitives.filled, (shape, stride, fill, dtype, device), results=value, origin=origin)


def argument(op: Op, name: str) -> Any:
    """Returns the op's argument with this name, or else its default, or else None."""
    if not isinstance(op.target, compat.OpOverload):
        return op.kwargs.get(name)
    for position, each in enumerate(compat.schema(op.target).arguments):
        if each.name == name:
            default = each.default_value if each.has_default_value() else None
            return op.args[position] if position < len(op.args) else op.kwargs.get(name, default)
    return None
