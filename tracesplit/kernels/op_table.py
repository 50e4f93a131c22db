"""What the recorder knows about particular ops. Everything else comes from schemas and tags."""

import functools
from typing import Any

import torch

from tracesplit import _torch

UNDECLARED_VIEWS = frozenset(
    {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk", "_reshape_alias"}
)

BATCH_NORMS = frozenset({"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"})
"""They update their running statistics in training, and their schemas do not say so."""

UNDECLARED_WRITES = {
    **dict.fromkeys(BATCH_NORMS, ("running_mean", "running_var")),
    "batch_norm_update_stats": ("running_mean", "running_var"),
    "batch_norm_gather_stats_with_counts": ("running_mean", "running_var"),
}

FILLS: dict[str, Any] = {
    **dict.fromkeys(("empty_like", "new_empty", "new_empty_strided"), None),
    **dict.fromkeys(("zeros_like", "new_zeros", "_efficientzerotensor"), 0),
    **dict.fromkeys(("ones_like", "new_ones"), 1),
    **dict.fromkeys(("full_like", "new_full"), "fill_value"),
}
"""Ops that read a tensor only for its metadata, with what they fill their result with."""

NEEDS_GRAD_MODE = frozenset({"mkldnn_rnn_layer"})
"""They return their workspace only in grad mode."""

FAKES_UNSAFE = frozenset({"mkldnn_rnn_layer", "mkldnn_rnn_layer_backward"})
"""Their fake kernels claim an empty workspace, on which the real ones crash. Their results are laid
out in one way, whatever the strides of their operands."""

OFFSET_READERS = frozenset({"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter"})

COLLECTIVE_NAMESPACES = frozenset({"_c10d_functional", "_c10d_functional_autograd", "_dtensor"})
COLLECTIVE_ALIASES = frozenset({"wait_tensor", "_wrap_tensor_autograd"})

VALUE_READERS = frozenset({"_local_scalar_dense", "equal", "allclose", "is_nonzero"})


def short_name(op: _torch.OpOverload) -> str:
    return op.overloadpacket.__name__


def bind(op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = (argument.name for argument in _torch.schema(op).arguments)
    return dict(zip(names, args, strict=False)) | kwargs


@functools.cache
def _written_names(op: _torch.OpOverload) -> tuple[str, ...]:
    arguments = _torch.schema(op).arguments
    declared = (a.name for a in arguments if a.alias_info is not None and a.alias_info.is_write)
    return (*declared, *UNDECLARED_WRITES.get(short_name(op), ()))


def written(op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that this call changes in place."""
    names = _written_names(op)
    if not names:
        return []
    bound = bind(op, args, kwargs)
    if short_name(op) in BATCH_NORMS and not bound["training"]:
        return []
    return [bound.get(name) for name in names]


def is_random(op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    takes_dropout = any(a.name == "dropout_p" for a in _torch.schema(op).arguments)
    return not takes_dropout or bind(op, args, kwargs).get("dropout_p", 0.0) != 0.0


def reads_offset(op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the call names a place in its operand's storage."""
    if short_name(op) not in OFFSET_READERS:
        return False
    return bind(op, args, kwargs).get("storage_offset") is not None


def scalar_bytes(op: _torch.OpOverload, args: tuple[Any, ...]) -> int:
    """The size of the Python numbers that this call takes in the place of tensors."""
    pairs = zip(_torch.schema(op).arguments, args, strict=False)
    numbers = [
        arg
        for a, arg in pairs
        if isinstance(arg, int | float | complex) and str(a.type) == "Tensor"
    ]
    return sum(16 if isinstance(number, complex) else 8 for number in numbers)


def why_pinned(op: _torch.OpOverload) -> str:
    if op.namespace in COLLECTIVE_NAMESPACES:
        return "a collective runs once, in the same order on every rank"
    if op.namespace not in ("aten", "prims"):
        return "a custom op may draw random numbers or have effects"
    return ""
