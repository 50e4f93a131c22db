"""The ops that can write their result over an operand, and their in-place overloads."""

import functools
from typing import Any

import torch

from tracesplit.ir.nodes import Op, Value, View

aten = torch.ops.aten

_SMALLEST = 1024
"""The fewest bytes for which a result is written over an operand."""

_POINTWISE = {
    aten.add.Tensor: "out",
    aten.sub.Tensor: "out",
    aten.mul.Tensor: "out",
    aten.div.Tensor: "out",
    aten.pow.Tensor_Scalar: "Tensor_Scalar_out",
    aten.where.self: "self_out",
    **{
        getattr(aten, name).default: "out"
        for name in ("neg", "exp", "log", "sqrt", "rsqrt", "sin", "cos", "tanh", "sigmoid")
    },
    **{getattr(aten, name).default: "out" for name in ("silu", "leaky_relu", "clamp", "erf")},
    **{
        getattr(aten, f"{name}_backward").default: "grad_input"
        for name in ("threshold", "silu", "tanh", "sigmoid", "leaky_relu")
    },
}
"""The name of each op's overload that runs the same kernel into a given tensor."""

_ROW_WISE: dict[Any, int] = {
    aten._softmax.default: 1,
    aten._log_softmax.default: 1,
    aten._softmax_backward_data.default: 2,
    aten._log_softmax_backward_data.default: 2,
}
"""Ops whose CPU kernels read a whole row before they write it, with the position of their `dim`."""

_FIRST_OPERAND = {
    aten.mul.Scalar: aten.mul_.Scalar,
    aten.div.Scalar: aten.div_.Scalar,
    aten.add.Scalar: aten.add_.Scalar,
    aten.relu.default: aten.relu_.default,
    aten.masked_fill.Scalar: aten.masked_fill_.Scalar,
}
"""Ops whose `out=` overload allocates a temporary, with their in-place overloads."""


def candidates(op: Op) -> list[View]:
    """Returns the operands that the op's result could overwrite."""
    result = op.results
    if not isinstance(result, Value) or result.nbytes < _SMALLEST or op.has_modes:
        return []
    if op.target in _POINTWISE:
        operands = op.operands
    elif op.target in _FIRST_OPERAND or (op.target in _ROW_WISE and _is_along_rows(op, result)):
        operands = op.operands[:1]
    else:
        return []
    return [
        view
        for view in operands
        if view.layout == result.layout
        and view.value.nbytes == result.nbytes
        and view.covers_storage
        and all(other == view for other in op.operands if other.value is view.value)
    ]


def _is_along_rows(op: Op, result: Value) -> bool:
    layout = result.layout
    is_last = op.args[_ROW_WISE[op.target]] in (-1, len(layout.shape) - 1)
    return is_last and layout.device.type == "cpu" and layout.stride[-1] == 1


def in_place(op: Op) -> Op:
    """Returns the op's in-place version, which overwrites `op.reuse`."""
    assert op.reuse is not None
    changes = {"results": None, "writes": ((op.reuse.value, op.results),), "reuse": None}
    if op.target in _FIRST_OPERAND:
        return op.replace(target=_FIRST_OPERAND[op.target], **changes)
    overload, keyword = _writing_overload(op.target)
    return op.replace(target=overload, kwargs={**op.kwargs, keyword: op.reuse}, **changes)


@functools.cache
def _writing_overload(target: Any) -> tuple[Any, str]:
    """Returns the overload that writes into a given tensor, and the keyword for that tensor."""
    packet = target.overloadpacket
    is_gradient = hasattr(packet, "grad_input") or target is aten._softmax_backward_data.default
    return getattr(packet, _POINTWISE.get(target, "out")), "grad_input" if is_gradient else "out"
