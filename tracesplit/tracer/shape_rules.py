"""The shapes of results from those of operands, where a fake kernel would pin a size or refuse."""

from collections.abc import Callable, Sequence

from tracesplit import _torch
from tracesplit.ir import Op
from tracesplit.ir.operators import argument
from tracesplit.ir.trees import leaves
from tracesplit.kernels.op_table import BATCH_NORMS

Shape = tuple[int, ...]


def _per_channel(op: Op, x: Shape, *others: Shape) -> Sequence[Shape]:
    return x, x[1:2], x[1:2], ()


def _reduced(op: Op, x: Shape) -> Sequence[Shape]:
    dims = {dim % len(x) for dim in leaves(argument(op, "dim"), int)} or set(range(len(x)))
    shape = [1 if dim in dims else n for dim, n in enumerate(x)]
    kept = [n for dim, n in enumerate(shape) if argument(op, "keepdim") or dim not in dims]
    return [tuple(kept)] * 2


def _layer_norm(op: Op, x: Shape, *others: Shape) -> Sequence[Shape]:
    mixed = tuple(argument(op, "normalized_shape"))
    rest = mixed if "backward" in op.name else (*x[: -len(mixed)], *[1] * len(mixed))
    return x, rest, rest


def _grouped_mm(op: Op, left: Shape, right: Shape, *offsets: Shape) -> Sequence[Shape]:
    groups = () if len(left) != len(right) else left[:1] if len(left) == 3 else offsets[0]
    return [(*groups, left[-2], right[-1])]


def _upsampled(op: Op, x: Shape) -> Sequence[Shape]:
    sides = argument(op, "input_size")[2:] if "backward" in op.name else argument(op, "output_size")
    return [(*x[:2], *sides)]


RULES: dict[str, Callable[..., Sequence[Shape]]] = {
    **dict.fromkeys((*BATCH_NORMS, *(f"{name}_backward" for name in BATCH_NORMS)), _per_channel),
    **dict.fromkeys(("mean", "var", "std", "var_mean", "std_mean"), _reduced),
    **dict.fromkeys(("native_layer_norm", "native_layer_norm_backward"), _layer_norm),
    "native_group_norm": lambda op, x, *_: (x, *[(x[0], argument(op, "group"))] * 2),
    "native_group_norm_backward": _per_channel,
    "_grouped_mm": _grouped_mm,
    "full": lambda op: [tuple(argument(op, "size"))],
    **{name + part: _upsampled for _, name in _torch.UPSAMPLERS for part in ("", "_backward")},
    "convolution_backward": lambda op, grad, x, weight: (x, weight, grad[1:2]),
    **{
        f"{name}_loss_backward": lambda op, grad, x, *_: [x]
        for name in ("nll", "mse", "huber", "smooth_l1")
    },
    **dict.fromkeys(
        ("nll_loss2d_backward", "binary_cross_entropy_backward"), lambda op, grad, x, *_: [x]
    ),
}
