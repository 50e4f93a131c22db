"""Reads an op through its ATen schema."""

from typing import Any

import torch

from tracesplit import _torch
from tracesplit.ir.nodes import Op


def family(op: Op) -> str:
    """The op's name, without its overload, and the same for its in-place twin."""
    if isinstance(op.target, _torch.OpOverload):
        return op.target.overloadpacket.__name__.removesuffix("_")
    return op.name


def is_pointwise(op: Op) -> bool:
    return torch.Tag.pointwise in getattr(op.target, "tags", ())


def argument(op: Op, name: str) -> Any:
    if not isinstance(op.target, _torch.OpOverload):
        return op.kwargs.get(name)
    for position, each in enumerate(_torch.schema(op.target).arguments):
        if each.name == name:
            default = each.default_value if each.has_default_value() else None
            return op.args[position] if position < len(op.args) else op.kwargs.get(name, default)
    return None
