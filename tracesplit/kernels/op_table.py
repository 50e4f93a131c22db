"""What is known about particular ops. Everything else comes from schemas and tags."""

import functools
from typing import Any

import torch

from tracesplit import _torch
from tracesplit.ir import Op
from tracesplit.ir.operators import argument, family
from tracesplit.kernels.devices import is_accelerator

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

KEEPS_A_RESERVE = frozenset({"cudnn_batch_norm", "_batch_norm_with_update"})
"""On an accelerator they leave their backward a buffer whose size only the real kernel knows."""

HOST_RESULTS = {
    "_scaled_dot_product_efficient_attention": (2, 3),
    "_efficient_attention_forward": (2, 3),
}
"""The results that are on the CPU, where backward reads them, whatever the fake kernel says."""

LIBRARY_RNNS = frozenset(
    {"_cudnn_rnn", "_cudnn_rnn_flatten_weight", "_cudnn_init_dropout_state", "miopen_rnn"}
)
"""They draw from a dropout state that the library keeps, and read their weights by address."""

TAKES_ANY_INTEGERS = frozenset(
    {"_to_copy", "copy", "clone", "cat", "stack", "repeat", "flip", "roll", "constant_pad_nd"}
    | {"tril", "triu", "fill", "zero", "masked_fill", "where", "native_dropout_backward"}
    | {"sum", "mean", "cumsum", "any", "all", "max", "min", "amax", "amin", "argmax", "argmin"}
    | {"_local_scalar_dense", "equal", "is_nonzero", "bernoulli", "_int_mm", "mm", "bmm"}
    | {"eq", "ne", "lt", "le", "gt", "ge", "floor_divide", "bitwise_and", "bitwise_or"}
)
"""Besides pointwise ops: those for which integers and booleans are just data."""

_SEARCHES = frozenset(
    {"sort", "topk", "kthvalue", "median", "nanmedian", "mode", "searchsorted", "bucketize"}
    | {"histc", "multinomial", "_assert_async", "grid_sampler_2d", "grid_sampler_3d"}
    | {"grid_sampler_2d_backward", "grid_sampler_3d_backward", "cudnn_grid_sampler"}
)
_FACTORISATIONS = (
    "cholesky",
    "linalg_eig",
    "linalg_svd",
    "linalg_lu",
    "solve",
    "linalg_inv",
    "det",
)

PUTS = frozenset({"index_put", "_index_put_impl", "_unsafe_index_put", "put"})
_OVERWRITES = frozenset({"scatter", "index_copy"})
_RACES = frozenset({"max_unpool2d", "max_unpool3d", "median", "nanmedian", "kthvalue"})
_SUMS_IN_ANY_ORDER = frozenset(
    {"index_add", "scatter_add", "cumsum", "cumprod", "logcumsumexp", "histc", "bincount"}
)
_COPIES = ("copy", "_to_copy")
_MAY_VARY = frozenset(
    {*PUTS, *_OVERWRITES, *_RACES, *_SUMS_IN_ANY_ORDER}
    | {"convolution", "nll_loss2d_forward", "scatter_reduce", "index_reduce"}
)
_NUMBERS = (int, float, complex)
_INDICES = (torch.int32, torch.int64)

NONDETERMINISTIC = "its kernel is not deterministic, so a rerun could lead to other choices"

OFFSET_READERS = frozenset({"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter"})

COLLECTIVE_NAMESPACES = frozenset({"_c10d_functional", "_c10d_functional_autograd", "_dtensor"})
COLLECTIVE_ALIASES = frozenset({"wait_tensor", "_wrap_tensor_autograd"})

UNINITIALISED = frozenset({"empty", "empty_strided", "empty_permuted"}).union(
    name for name, fill in FILLS.items() if fill is None
)

OVERWRITES_ALL = frozenset(
    {"fill_", "zero_", "copy_", "bernoulli_", "uniform_", "normal_", "random_", "exponential_"}
    | {"cauchy_", "geometric_", "log_normal_"}
)
"""They read nothing of their first operand."""

METADATA_ONLY = frozenset({"set_", "record_stream", "is_same_size", "is_pinned"})

GROWS_ITS_STATE = frozenset({"_fused_moving_avg_obs_fq_helper"})
"""They resize empty operands, which their fake kernels do not."""
RESIZES = frozenset({"resize_", "resize_as_", "_resize_output_"})

ADDED_IN_PLACE = frozenset(
    {"add", "scatter", "scatter_add", "index_put", "index_add", "index_copy", "put"}
    | {"masked_scatter", "masked_fill"}
)
"""Eager's backward may run these in place, but does not while a dispatch mode is on."""

CONTROL_FLOW = frozenset({"cond", "while_loop", "map_impl", "scan"})
VALUE_READERS = frozenset({"_local_scalar_dense", "equal", "allclose", "is_nonzero"})


@functools.cache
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


def may_write(op: _torch.OpOverload) -> bool:
    return bool(_written_names(op))


def written(op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that this call changes in place."""
    names = _written_names(op)
    if not names:
        return []
    bound = bind(op, args, kwargs)
    if short_name(op) in BATCH_NORMS and not bound["training"]:
        return []
    return [bound.get(name) for name in names]


@functools.cache
def has_tag(op: _torch.OpOverload, name: str) -> bool:
    return getattr(torch.Tag, name) in op.tags


@functools.cache
def takes_device(op: _torch.OpOverload) -> bool:
    return {"device", "pin_memory"} <= {argument.name for argument in _torch.schema(op).arguments}


def is_effect(op: _torch.OpOverload) -> bool:
    """Whether it neither returns nor changes a tensor, as a check or a print."""
    return not _torch.schema(op).returns and not _written_names(op)


def is_random(op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not has_tag(op, "nondeterministic_seeded"):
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
    numbers = [
        args[i] for i in _tensor_positions(op) if i < len(args) and isinstance(args[i], _NUMBERS)
    ]
    return sum([16 if isinstance(number, complex) else 8 for number in numbers])


@functools.cache
def _tensor_positions(op: _torch.OpOverload) -> tuple[int, ...]:
    return tuple(i for i, a in enumerate(_torch.schema(op).arguments) if str(a.type) == "Tensor")


def may_be_pinned(op: _torch.OpOverload) -> bool:
    """Whether `why_pinned` has a reason for some call of this ATen op."""
    return family(Op(op, ())) in {*_COPIES, *_MAY_VARY}


def why_pinned(op: Op, is_forward: bool) -> str:
    target: Any = op.target
    if not isinstance(target, _torch.OpOverload):
        return ""
    if target.namespace in COLLECTIVE_NAMESPACES:
        return "a collective runs once, in the same order on every rank"
    if target.namespace not in ("aten", "prims"):
        return "a custom op may draw random numbers or have effects"
    if family(op) in _COPIES and argument(op, "non_blocking"):
        source, device = op.operands[-1].layout.device, op.defines[0].layout.device
        if device.type == "cpu" and source != device:
            return "a copy to the host is complete only after the synchronisation that follows it"
    return NONDETERMINISTIC if is_forward and is_nondeterministic(op) else ""


def depends_on_floats(name: str) -> bool:
    """Whether the op's work, or its success, depends on the values of its float operands."""
    return name in _SEARCHES or any(word in name for word in _FACTORISATIONS)


def is_nondeterministic(op: Op) -> bool:
    """Whether a second run on the same operands could give other bits. This follows the list in the
    documentation of `torch.use_deterministic_algorithms`."""
    name = family(op)
    if name not in _MAY_VARY or not op.defines or torch.are_deterministic_algorithms_enabled():
        return False
    layout = op.defines[0].layout
    if not is_accelerator(layout.device):
        is_sum = name in PUTS and argument(op, "accumulate")
        return bool(is_sum) and torch.get_num_threads() > 1
    if name in PUTS or name in _OVERWRITES:  # Repeated indices race, unless they bring one value.
        has_indices = any(view.layout.dtype in _INDICES for view in op.operands[1:])
        source = op.operands[-1].layout
        return (
            has_indices
            and source.dtype == layout.dtype
            and source.numel > 1
            and (len(op.operands) > 2)
        )
    if name == "convolution":
        return argument(op, "transposed") and not torch.backends.cudnn.deterministic
    if name == "nll_loss2d_forward":
        return argument(op, "reduction") != 0
    if name == "scatter_reduce" or name == "index_reduce":
        return layout.is_float and argument(op, "reduce") not in ("amax", "amin")
    return name in _RACES or (layout.is_float and name in _SUMS_IN_ANY_ORDER)
