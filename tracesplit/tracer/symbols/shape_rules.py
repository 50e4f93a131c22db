"""Rules for the result shapes of ops whose fake kernels would pin a size or refuse a symbol."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tracesplit import compat
from tracesplit.ir import Op, leaves
from tracesplit.ir.operators import argument
from tracesplit.kernels.traits import BATCH_NORMS, traits_of

Shape = tuple[int, ...]
_FUSED = "_scaled_dot_product_{}_attention"
_LOSSES = ("nll_loss", "nll_loss2d", "mse_loss", "huber_loss", "smooth_l1_loss")


class Padded(NamedTuple):
    """A result that is a slice of a larger tensor, which has the shape `whole`."""

    shape: Shape
    whole: Shape


def _rounded_up(shape: Shape, unit: int) -> Shape:
    return *shape[:-1], (shape[-1] + unit - 1) // unit * unit


def _attention(op: Op, query: Shape, key: Shape, value: Shape, *mask: Shape) -> Sequence[Any]:
    """CUDA's kernels return the output, each row's logsumexp, and then what backward needs."""
    output, rows = (*query[:3], value[3]), query[:3]
    if traits_of(op.target).takes_aligned_mask:
        is_wanted = argument(op, "compute_log_sumexp")
        return output, _rounded_up(rows, 32) if is_wanted else (*rows[:2], 0)
    return output, (*rows, 1) if "cudnn" in op.name else rows, None, None, query[2], key[2]


def _efficient_backward(op: Op, grad: Shape, *operands: Shape) -> Sequence[Any]:
    if (mask := argument(op, "attn_bias")) is None:
        return operands[:3]
    return *operands[:3], Padded(mask.layout.shape, _rounded_up(mask.layout.shape, 16))


def _per_channel(op: Op, x: Shape, *others: Shape) -> Sequence[Shape]:
    return x, x[1:2], x[1:2], ()


def _reduced(op: Op, x: Shape) -> Sequence[Shape]:
    dims = {dim % len(x) for dim in leaves(argument(op, "dim"), int)} or set(range(len(x)))
    shape = [1 if dim in dims else n for dim, n in enumerate(x)]
    kept = [n for dim, n in enumerate(shape) if argument(op, "keepdim") or dim not in dims]
    return [tuple(kept)] * 2


def _layer_norm(op: Op, x: Shape, *others: Shape) -> Sequence[Shape]:
    mixed = tuple(argument(op, "normalized_shape"))
    rest = mixed if traits_of(op.target).is_backward else (*x[: -len(mixed)], *[1] * len(mixed))
    return x, rest, rest


def _grouped_mm(op: Op, left: Shape, right: Shape, *offsets: Shape) -> Sequence[Shape]:
    groups = () if len(left) != len(right) else left[:1] if len(left) == 3 else offsets[0]
    return [(*groups, left[-2], right[-1])]


def _upsampled(op: Op, x: Shape) -> Sequence[Shape]:
    is_backward = traits_of(op.target).is_backward
    sides = argument(op, "input_size")[2:] if is_backward else argument(op, "output_size")
    return [(*x[:2], *sides)]


RULES: dict[str, Callable[..., Sequence[Any]]] = {
    **{_FUSED.format(kind): _attention for kind in ("flash", "cudnn", "efficient")},
    **{f"{_FUSED.format(kind)}_backward": lambda op, *x: x[1:4] for kind in ("flash", "cudnn")},
    f"{_FUSED.format('efficient')}_backward": _efficient_backward,
    **dict.fromkeys((*BATCH_NORMS, *(f"{name}_backward" for name in BATCH_NORMS)), _per_channel),
    **dict.fromkeys(("mean", "var", "std", "var_mean", "std_mean"), _reduced),
    **dict.fromkeys(("native_layer_norm", "native_layer_norm_backward"), _layer_norm),
    "native_group_norm": lambda op, x, *_: (x, *[(x[0], argument(op, "group"))] * 2),
    "native_group_norm_backward": _per_channel,
    "_grouped_mm": _grouped_mm,
    "full": lambda op: [tuple(argument(op, "size"))],
    **{name + part: _upsampled for _, name in compat.UPSAMPLERS for part in ("", "_backward")},
    "convolution_backward": lambda op, grad, x, weight: (x, weight, grad[1:2]),
    **{f"{name}_backward": lambda op, grad, x, *_: [x] for name in _LOSSES},
    "binary_cross_entropy_backward": lambda op, grad, x, *_: [x],
}
"""Each rule takes the op and its operands' shapes, and returns the shapes of its results.

An integer result has a formula in place of a shape. A result that the rule leaves out, or for which
it gives None, is the same at every size.
"""
