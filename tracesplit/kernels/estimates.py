"""Costs from shapes alone, for ops that are too large to run, on the meta device, or failing."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tracesplit import _torch
from tracesplit.ir import Layout, Op, primitives
from tracesplit.ir.operators import family, is_pointwise
from tracesplit.ir.sizes import largest, surely_at_most
from tracesplit.kernels.devices import devices_of, is_accelerator, rounded
from tracesplit.kernels.facts import Cost


class _Speed(NamedTuple):
    """Orders of magnitude: plans depend only on the ratios between ops."""

    flops: float
    bytes: float
    draws: float


_HOST = _Speed(flops=1.5e11, bytes=1.5e10, draws=2e8)
_ACCELERATOR = _Speed(flops=1e14, bytes=1e12, draws=1e11)
_CALL_TIME = 3e-6
_SCALAR_BYTES = 64
"""Room for the tensors that a kernel makes of Python numbers."""
_CHANNEL_BLOCK = 16
_SMALL_SAMPLE = 20480
_TILE = 256, 512
"""Of attention's scores on the CPU. Each thread has up to two, in float32."""


def _matmul(position: int) -> Callable[[Op], float]:
    def flops(op: Op) -> float:
        result = op.defines[0].layout if op.defines else op.args[0].layout
        return 2 * result.numel * op.args[position].layout.shape[-1]

    return flops


def _convolution(op: Op) -> float:
    return 2 * op.defines[0].layout.numel * math.prod(op.args[1].layout.shape[1:])


def _convolution_backward(op: Op) -> float:
    return sum(op.args[-1][:2]) * _one_gradient(op, 2)


def _one_gradient(op: Op, weight: int) -> float:
    return 2 * op.args[0].layout.numel * math.prod(op.args[weight].layout.shape[1:])


def _attention(op: Op) -> float:
    is_backward = "backward" in op.name
    query, key = (view.layout for view in op.operands[is_backward : is_backward + 2])
    return (10 if is_backward else 4) * query.numel * key.shape[-2]


_FLOPS: dict[str, Callable[[Op], float]] = {
    **dict.fromkeys(("mm", "bmm", "_grouped_mm"), _matmul(0)),
    **dict.fromkeys(("addmm", "baddbmm", "addmm_", "baddbmm_"), _matmul(1)),
    **dict.fromkeys(("convolution", "in_tiles"), _convolution),
    "input_gradient_in_tiles": lambda op: _one_gradient(op, 1),
    "weight_gradient_in_tiles": lambda op: _one_gradient(op, 2),
    "convolution_backward": _convolution_backward,
}
BLAS_WORDS = ("mm", "mv", "dot", "linalg", "convolution", "attention")
_STEADY_WORDS = ("_norm", "softmax", "scaled_dot_product", "pool", "dropout", "masked_fill")
_WIDENING = frozenset({"sum", "mean", "prod", "cumsum"})
_NO_WORKSPACE = frozenset(
    {"sum", "mean", "cat", "clone", "copy_", "_to_copy", "embedding", "embedding_dense_backward"}
    | {"_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"}
    | {"nll_loss_forward", "nll_loss_backward", "slice_backward", "select_backward", "bernoulli_"}
    | {"stack", "gather", "scatter_add", "index", "index_put"}
    | {"native_layer_norm", "constant_pad_nd", "zeros", "ones", "full", "empty", "fill_", "zero_"}
)


def uses_blas(op: Op) -> bool:
    return any(word in op.name for word in BLAS_WORDS)


def widened_bytes(op: Op) -> int:
    """The copies in its result's dtype that a pointwise op or a sum makes of narrower operands."""
    if not op.defines or not (is_pointwise(op) or family(op) in _WIDENING):
        return 0
    dtype = max((value.layout.dtype for value in op.defines), key=lambda dtype: dtype.itemsize)
    return sum(v.layout.numel * dtype.itemsize for v in op.operands if v.layout.dtype != dtype)


def copy_time(nbytes: int, device: torch.device) -> float:
    return _CALL_TIME + 2 * nbytes / _speed(device).bytes


def _speed(device: torch.device) -> _Speed:
    return _ACCELERATOR if is_accelerator(device) else _HOST


def estimate(op: Op) -> Cost:
    target: Any = op.target
    device = devices_of([op])[0]
    is_kernel = isinstance(target, _torch.OpOverload)
    name = target.overloadpacket.__name__ if is_kernel else op.name
    read = sum(min(v.layout.span, v.layout.numel * v.layout.dtype.itemsize) for v in op.operands)
    made = sum(value.nbytes for value in op.defines)
    speed = _speed(device)
    flops = _attention if "scaled_dot_product" in name else _FLOPS.get(name)
    time = _CALL_TIME + (read + made) / speed.bytes + (flops(op) / speed.flops if flops else 0)
    if op.generator is not None and not flops:
        time += sum(value.layout.numel for value in op.defines) / speed.draws

    if target is primitives.filled:
        return Cost(time if op.args[2] is not None else _CALL_TIME, _SCALAR_BYTES, True)
    if not op.reads and not op.defines:
        return Cost(_CALL_TIME, 0, True)
    if target in (primitives.copy_storage, primitives.relaid, primitives.write_back):
        return Cost(time, 0, True)
    dense = [(view.layout.numel * view.layout.dtype.itemsize, view.layout) for view in op.operands]
    if is_pointwise(op):
        workspace = widened_bytes(op)
    elif name.endswith("in_tiles"):
        workspace = (read + made) // 2
    elif name in _NO_WORKSPACE or (flops and "convolution" not in name):
        workspace = widened_bytes(op) + sum(n for n, layout in dense if not layout.is_dense)
    elif is_kernel:  # Also a collective, which is never measured: gloo copies its input or result.
        workspace = sum(size for size, _ in dense) + made
    else:
        workspace = made // 4 + read // 4
    # Each temporary is a block of its own, and there may be one for each tensor.
    blocks = (rounded(1, device) - 1) * (len(op.operands) + len(op.defines)) if workspace else 0
    return Cost(time, workspace + blocks + _SCALAR_BYTES)


def generous_workspace(op: Op) -> int:
    """For an op that is about to run unmeasured inside a budget, where too little would pass it."""
    name, workspace = family(op), estimate(op).workspace
    layouts = [view.layout for view in op.operands]
    on_host = not is_accelerator(devices_of([op])[0])
    every = [*layouts, *(value.layout for value in op.defines)]
    if on_host and name in ("convolution", "convolution_backward"):
        return largest(workspace, sum(map(_blocked_bytes, every)) * 3 // 2) + _unfolded_bytes(op)
    if is_pointwise(op) and not name.startswith("gelu"):
        return workspace
    if on_host and name.endswith(("mm", "sum", "mean")):  # They add up 16 bits in float32.
        workspace += sum(4 * each.numel for each in every if each.dtype.itemsize == 2)
    if name in _FLOPS:
        return workspace
    if "upsample" in name:  # One side is resized at a time.
        workspace += 4 * math.prod(map(largest, every[0].shape, every[-1].shape))
    workspace += attention_tiles(op)
    for layout in layouts:  # Most kernels copy these, and some copy their result back.
        is_contiguous = layout.addresses_like(Layout.contiguous(layout.shape, *layout[2:4]))
        workspace += 0 if is_contiguous or not layout.is_dense else 2 * layout.span
    return workspace


def attention_tiles(op: Op) -> int:
    if "scaled_dot_product" not in op.name or is_accelerator(devices_of([op])[0]):
        return 0
    rows, columns = (view.layout.shape[-2] for view in op.operands["backward" in op.name :][:2])
    rows, columns = (-largest(-n, -most) for n, most in zip((rows, columns), _TILE, strict=True))
    return 8 * torch.get_num_threads() * rows * columns


def is_steady(op: Op) -> bool:
    """Whether its workspace grows no faster than its operands, and so can be scaled."""
    name, is_wide = family(op), all(view.layout.dtype.itemsize != 2 for view in op.operands)
    if name.endswith(("mm", "sum", "mean")):
        return is_wide and (name.endswith("mm") or not is_accelerator(devices_of([op])[0]))
    is_plain = is_pointwise(op) or name in _NO_WORKSPACE or f"{name}_" in _NO_WORKSPACE
    is_own = not isinstance(op.target, _torch.OpOverload) and not name.endswith("in_tiles")
    return is_plain or is_own or any(word in name for word in _STEADY_WORDS)


def _blocked_bytes(layout: Layout) -> int:
    """oneDNN pads the channels."""
    channels = layout.shape[1] if len(layout.shape) > 1 else 0
    padding = layout.numel // channels * (-channels % _CHANNEL_BLOCK) if channels else 0
    return (layout.numel + padding) * layout.dtype.itemsize


def _unfolded_bytes(op: Op) -> int:
    """Without oneDNN, which torch skips for one small sample, the input becomes columns."""
    is_backward = "backward" in op.name
    x, weight = (view.layout for view in op.operands[is_backward : is_backward + 2])
    is_small = x.shape[0] == 1 and not surely_at_most(_SMALL_SAMPLE + 1, math.prod(x.shape[:4]))
    if is_small or x.dtype == torch.float64 or not torch.backends.mkldnn.enabled:
        return x.numel * math.prod(weight.shape[2:]) * x.dtype.itemsize
    return 0
