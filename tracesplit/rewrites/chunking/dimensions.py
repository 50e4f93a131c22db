"""How each op carries a dimension from its operands to its results, as einsum would write it.

Dimensions with the same label move together, and their rows are independent. A result that lacks a
label is a sum over it, and an operand that lacks it is read whole. None marks a dimension whose
rows mix. An op that is not in the table is chunked only if it is a custom op that works by rows.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

from tracesplit.ir import Modes, Op, View, leaves, primitives
from tracesplit.ir.operators import argument, family, is_pointwise
from tracesplit.kernels.custom_ops import operands_with_rows
from tracesplit.kernels.traits import traits_of
from tracesplit.rewrites.chunking.rows import with_length

Labels = Sequence[Hashable]

ELEMENTWISE_LOSSES = (
    *("mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy_with_logits"),
    *("mse_loss_backward", "smooth_l1_loss_backward", "huber_loss_backward"),
)


class Dimensions(NamedTuple):
    operands: Sequence[Labels]
    results: Sequence[Labels]


def result_views(op: Op) -> list[View]:
    """Returns the views that the op fills, in the order of `op.defines`."""
    if op.writes:
        return [View(op.writes[0][1], op.args[0].layout, op.args[0].offset)]
    return [value.whole for value in op.defines]


def dimensions_of(op: Op) -> Dimensions | None:
    """Returns the labels of the op's dimensions, or None if it cannot be chunked."""
    if op.has_effect or op.modes != Modes(autocast=op.modes.autocast) or "out" in op.kwargs:
        return None
    if op.writes and (len(op.defines) > 1 or op.writes[0][0] is not op.operands[0].value):
        return None
    views = (*op.operands, *result_views(op))
    if any(v.layout.conj or v.layout.neg or v.layout.dtype != v.value.layout.dtype for v in views):
        return None
    if len({view.layout.device for view in views if view.layout.shape}) != 1:
        return None
    if traits_of(op.target).is_custom:
        return _by_rows(op)
    rule = _RULES.get(family(op), _pointwise if is_pointwise(op) else None)
    return rule(op) if rule else None


def takes_any_strides(op: Op) -> bool:
    """Whether the op accepts operands with gaps. Some backward kernels assume there are none."""
    if (traits := traits_of(op.target)).is_custom:
        return False
    return traits.is_matmul or _RULES.get(family(op), _pointwise) is _pointwise


def _shapes(op: Op) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
    return [v.layout.shape for v in op.operands], [v.layout.shape for v in result_views(op)]


def _expands(shape: tuple[int, ...], full: tuple[int, ...]) -> bool:
    """Whether `shape` broadcasts to `full`. Formulas that only a guard makes equal do not count."""
    pairs = zip(reversed(shape), reversed(full), strict=False)
    return len(shape) <= len(full) and all(n in (1, m) for n, m in pairs)


def _broadcast(shape: tuple[int, ...], full: tuple[int, ...], labels: Labels) -> Labels:
    skipped = len(full) - len(shape)
    return [labels[d] if n == full[d] else None for d, n in enumerate(shape, skipped)]


def _pointwise(op: Op) -> Dimensions | None:
    operands, results = _shapes(op)
    full = results[0]
    if not all(_expands(shape, full) for shape in operands) or len(set(results)) > 1:
        return None
    labels = range(len(full))
    return Dimensions([_broadcast(s, full, labels) for s in operands], [labels] * len(results))


def _by_rows(op: Op) -> Dimensions | None:
    """Labels a custom op that was seen to treat its first operand's rows independently."""
    operands, results = _shapes(op)
    rows, has_rows = operands[0][:-1], operands_with_rows(op)
    flagged = [*zip(operands, has_rows, strict=False), *((shape, True) for shape in results)]
    if not has_rows or any(own and shape[: len(rows)] != rows for shape, own in flagged):
        return None
    labels = [
        [dim if own and dim < len(rows) else None for dim in range(len(shape))]
        for shape, own in flagged
    ]
    return Dimensions(labels[: len(operands)], labels[len(operands) :])


def _product(first: Labels, second: Labels, result: Labels) -> Callable[[Op], Dimensions | None]:
    def rule(op: Op) -> Dimensions | None:
        operands, (full,) = _shapes(op)
        if len(operands) == 2:
            return Dimensions([first, second], [result])
        if not _expands(operands[0], full):
            return None
        # A sum over chunks would add the bias once for each.
        factors = [[x if x in result else None for x in labels] for labels in (first, second)]
        return Dimensions([_broadcast(operands[0], full, result), *factors], [result])

    return rule


def _named_dims(op: Op, rank: int) -> Collection[int]:
    named = leaves(argument(op, "dim"), int)
    return {dim % rank for dim in named} if named else range(rank)


def _along(op: Op) -> Dimensions | None:
    """Labels an op that mixes or reduces the dimensions that `dim` names, and no others."""
    operands, results = _shapes(op)
    rank = len(operands[0])
    if not rank or any(len(shape) != rank for shape in operands):
        return None
    named = _named_dims(op, rank) if family(op) != "cat" else {(argument(op, "dim") or 0) % rank}
    labels = [
        d if d not in named and len({shape[d] for shape in operands}) == 1 else None
        for d in range(rank)
    ]
    kept = [label for d, label in enumerate(labels) if d not in named]
    return Dimensions(
        [labels] * len(operands), [labels if len(s) == rank else kept for s in results]
    )


def _extremum(op: Op) -> Dimensions | None:
    return _pointwise(op) if len(op.operands) == 2 else _along(op)


def _sum(op: Op) -> Dimensions | None:
    along = _along(op)
    return along and Dimensions([range(len(along.operands[0]))], along.results)


def _likelihood(op: Op) -> Dimensions | None:
    """Labels `nll_loss` without a reduction, and any backward of it. Dimension 1 has classes."""
    scores = [0, None, 2, 3][: len(argument(op, "self").layout.shape)]
    rows = [label for label in scores if label is not None]
    is_per_row = argument(op, "reduction") == 0
    operands: list[Labels] = [scores, rows, *[[None]] * (argument(op, "weight") is not None)]
    if len(scores) < 2:
        return None
    if traits_of(op.target).is_backward:
        return Dimensions([rows if is_per_row else [], *operands, []], [scores])
    return Dimensions(operands, [rows, []]) if is_per_row else None  # The second result is zero.


def _elementwise_loss(op: Op) -> Dimensions | None:
    """Labels a loss without a reduction, and any backward but the mean's, which counts elements."""
    is_apart = argument(op, "reduction") in ((0, 2) if traits_of(op.target).is_backward else (0,))
    return _pointwise(op) if is_apart else None


def _padding(op: Op) -> Dimensions | None:
    rank = len(op.args[0].layout.shape)
    labels = [d if d < rank - len(op.args[1]) // 2 else None for d in range(rank)]
    return Dimensions([labels], [labels])


def _layer_norm(op: Op) -> Dimensions | None:
    operands, results = _shapes(op)
    rank, mixed = len(operands[0]), len(argument(op, "normalized_shape"))
    labels = [*range(rank - mixed), *[None] * mixed]
    return Dimensions(*([labels[-len(s) :] for s in shapes] for shapes in (operands, results)))


def _convolution(op: Op) -> Dimensions | None:
    """Labels a convolution's samples. The gradients of the weight and the bias are sums."""
    is_backward, (operands, results) = traits_of(op.target).is_backward, _shapes(op)
    has_samples = [number <= is_backward for number in range(len(operands))]
    has_samples += [n == 0 and (not is_backward or op.args[-1][0]) for n in range(len(results))]
    labels = [
        ["n" if flag else None, *[None] * (len(s) - 1)]
        for flag, s in zip(has_samples, (*operands, *results), strict=True)
    ]
    return Dimensions(labels[: len(operands)], labels[len(operands) :])


def _by_sample(op: Op) -> Dimensions | None:
    """Labels the first dimension, which is independent even if the input has no batch."""

    def labels(shape: tuple[int, ...]) -> Labels:
        return ["n", *[None] * (len(shape) - 1)] if len(shape) > 1 else [None]

    return Dimensions(*([labels(shape) for shape in each] for each in _shapes(op)))


def _batch_norm(op: Op) -> Dimensions | None:
    """Labels batch norm's channels. Instance norm has its samples as further channels."""

    def labels(shape: tuple[int, ...]) -> Labels:
        return [None, "c", *[None] * (len(shape) - 2)] if len(shape) > 1 else ["c"]

    operands, results = _shapes(op)
    if any(len(shape) == 1 and shape[0] != operands[0][1] for shape in (*operands, *results)):
        return None
    return Dimensions(list(map(labels, operands)), list(map(labels, results)))


def with_chunk_sizes(op: Op) -> Op:
    """Corrects the arguments that repeat the number of samples, for an op on one chunk."""
    traits = traits_of(op.target)
    if traits.family in ("native_group_norm", "native_group_norm_backward"):
        place = 5 if traits.is_backward else 3
        return op.replace(args=with_length(op.args, place, op.args[0].layout.shape[0]))
    if traits.is_upsampling and traits.is_backward:
        return op.replace(args=(*op.args[:2], list(op.results.layout.shape), *op.args[3:]))
    return op


_SPATIAL = (
    *(f"{kind}{n}d" for kind in ("avg_pool", "_adaptive_avg_pool") for n in (2, 3)),
    *(f"max_pool{n}d_with_indices" for n in (2, 3)),
    *(f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")),
    *(f"{kind}{n}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)),
    *(f"{kind}_pad{n}d" for kind in ("reflection", "replication") for n in (1, 2, 3)),
)

_RULES: dict[str, Callable[[Op], Dimensions | None]] = {
    "mm": _product("ik", "kj", "ij"),
    "addmm": _product("ik", "kj", "ij"),
    "bmm": _product("bik", "bkj", "bij"),
    "baddbmm": _product("bik", "bkj", "bij"),
    "sum": _sum,
    "constant_pad_nd": _padding,
    **dict.fromkeys(ELEMENTWISE_LOSSES, _elementwise_loss),
    **dict.fromkeys(("max", "min"), _extremum),
    **dict.fromkeys(("_softmax", "_log_softmax", "_safe_softmax", "logsumexp", "cumsum"), _along),
    **dict.fromkeys(("_softmax_backward_data", "_log_softmax_backward_data"), _along),
    **dict.fromkeys(("amax", "amin", "argmax", "argmin", "any", "all", "topk"), _along),
    **dict.fromkeys(("mean", "var", "std", "linalg_vector_norm", "glu", "glu_backward"), _along),
    **dict.fromkeys(("gather", "scatter", "scatter_add", "cat", "at_extremum"), _along),
    **dict.fromkeys(("nll_loss_forward", "nll_loss_backward"), _likelihood),
    **dict.fromkeys(("nll_loss2d_forward", "nll_loss2d_backward"), _likelihood),
    **dict.fromkeys(("native_layer_norm", "native_layer_norm_backward"), _layer_norm),
    **dict.fromkeys(("convolution", "convolution_backward"), _convolution),
    **dict.fromkeys(("native_group_norm", "native_group_norm_backward"), _by_sample),
    **dict.fromkeys(("native_batch_norm", "native_batch_norm_backward"), _batch_norm),
    **{name + suffix: _by_sample for name in _SPATIAL for suffix in ("", "_backward")},
    # Pointwise ops that torch does not tag as such.
    **dict.fromkeys(("_to_copy", "copy", "fill", "zero", "masked_fill"), _pointwise),
    **dict.fromkeys(("elu", "hardswish", "hardsigmoid", "log_sigmoid_forward"), _pointwise),
    **{
        f"{name}_backward": _pointwise
        for name in ("elu", "softplus", "hardtanh", "hardswish", "leaky_relu", "mish")
    },
    primitives.filled.__name__: _pointwise,
}
