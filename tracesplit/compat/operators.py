"""Operator overloads: their schemas, their kernels, and quick ways to call them."""

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from tracesplit.compat.binding import needed, needed_to_trace

if TYPE_CHECKING:
    OpOverload = torch._ops.OpOverload
else:
    OpOverload = needed("torch._ops.OpOverload")

needed("torch.ops.aten.neg.default._schema")
needed("torch.ops.aten.neg.default._op")
schema = operator.attrgetter("_schema")
assert_async = needed("torch._assert_async")
flash_attention = needed_to_trace("torch.ops.aten._scaled_dot_product_flash_attention")
math_attention = needed_to_trace("torch._scaled_dot_product_attention_math")
efficient_attention = needed_to_trace("torch._scaled_dot_product_efficient_attention")
PACKING = (
    needed_to_trace("torch._pack_padded_sequence"),
    needed_to_trace("torch._pad_packed_sequence"),
)
"""The functions that make and unpack a `PackedSequence`."""

_has_kernel_for_key = needed("torch._C._dispatch_has_kernel_for_dispatch_key")
_key_for_device = needed("torch._C._dispatch_key_for_device")

_REGISTRY = needed("torch._library.simple_registry.singleton")

_UNARY = "neg abs exp log sqrt rsqrt sin cos tanh sigmoid reciprocal erf"
_BINARY = "add sub mul div"
_OTHERS = (
    "relu.default mm.default bmm.default addmm.default cat.default mul.Scalar div.Scalar mean.dim "
    "sum.dim_IntList pow.Tensor_Scalar pow.Tensor_Scalar_out where.self where.self_out"
)
SAME_AS_BINDING = frozenset(
    {f"{name}.{overload}" for name in _BINARY.split() for overload in ("Tensor", "out")}
    | {f"{name}.{overload}" for name in _UNARY.split() for overload in ("default", "out")}
    | set(_OTHERS.split())
)
"""The ATen overloads whose arguments select the same kernel in torch's function of that name."""


def kernel(op: OpOverload) -> Callable[..., Any]:
    """Returns the quickest way to call the op. `torch.add` takes half the time of `torch.ops`."""
    has_binding = str(op).removeprefix("aten.") in SAME_AS_BINDING
    return getattr(torch, op.overloadpacket.__name__) if has_binding else op._op


@functools.cache
def is_composite(op: OpOverload) -> bool:
    """Returns whether the op is defined by other ops, on devices that have no kernel for it."""
    return _has_kernel_for_key(op.name(), "CompositeImplicitAutograd")


def has_kernel(op: OpOverload, device: torch.device) -> bool:
    """Returns whether the device has its own kernel. The meta device counts as the CPU."""
    key = _key_for_device("cpu" if device.type == "meta" else device.type)
    return _has_kernel_for_key(op.name(), key)


def has_autocast_rule(op: OpOverload, device_type: str) -> bool:
    return _has_kernel_for_key(op.name(), f"Autocast{_key_for_device(device_type)}")


def declares_effect(op: OpOverload) -> bool:
    """Returns whether `register_effect` was called for the op."""
    return _REGISTRY.find(op.name()).effect.effect is not None


def wait_for_collective(tensor: torch.Tensor) -> torch.Tensor:
    return torch.ops._c10d_functional.wait_tensor(tensor)
