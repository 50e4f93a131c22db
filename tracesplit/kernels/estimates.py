"""Estimates costs from shapes alone, for ops that have not been measured or cannot be."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from tracesplit.ir import Layout, Op, Value, View, primitives, surely_at_most
from tracesplit.ir.sizes import largest
from tracesplit.kernels import offloading
from tracesplit.kernels.devices import devices_of, is_accelerator, rounded
from tracesplit.kernels.facts import Cost
from tracesplit.kernels.traits import traits_of


class _Speed(NamedTuple):
    """Rates for each second. Orders of magnitude suffice, since plans depend only on ratios."""

    flops: float
    bytes: float
    draws: float


_HOST = _Speed(flops=1.5e11, bytes=1.5e10, draws=2e8)
_ACCELERATOR = _Speed(flops=1e14, bytes=1e12, draws=1e11)
_LINK = 2e10
"""The bytes for each second between an accelerator and the host, as over PCIe 4."""
_CALL_TIME = 3e-6
_SCALAR_BYTES = 64
"""An allowance for the tensors that a kernel makes of Python numbers."""
_CHANNEL_BLOCK = 16
"""oneDNN pads a convolution's channels to a multiple of this."""
_SMALL_SAMPLE = 20480
"""torch convolves a single sample of at most this many elements without oneDNN."""
_TILE = 256, 512
"""The most rows and columns of attention's scores that a CPU thread works on at once."""


def _matmul(op: Op, left: View) -> float:
    result = op.defines[0] if op.defines else op.args[0]
    return 2 * result.layout.numel * left.layout.shape[-1]


def _convolution(output: Value | View, weight: View) -> float:
    """Returns the flops of a convolution, which are also those of each of its gradients."""
    return 2 * output.layout.numel * math.prod(weight.layout.shape[1:])


def _forward_operands(op: Op) -> list[Layout]:
    """Returns the operands' layouts, without the gradient that a backward op takes first."""
    return [view.layout for view in op.operands[traits_of(op.target).is_backward :]]


def _attention(op: Op) -> float:
    query, key, *_ = _forward_operands(op)
    return (10 if traits_of(op.target).is_backward else 4) * query.numel * key.shape[-2]


_FLOPS: dict[str, Callable[[Op], float]] = {
    **dict.fromkeys(("mm", "bmm", "_grouped_mm"), lambda op: _matmul(op, op.args[0])),
    **dict.fromkeys(("addmm", "baddbmm"), lambda op: _matmul(op, op.args[1])),
    "convolution": lambda op: _convolution(op.defines[0], op.args[1]),
    "in_tiles": lambda op: _convolution(op.defines[0], op.args[1]),
    "input_gradient_in_tiles": lambda op: _convolution(op.args[0], op.args[1]),
    "weight_gradient_in_tiles": lambda op: _convolution(op.args[0], op.args[2]),
    "convolution_backward": lambda op: sum(op.args[-1][:2]) * _convolution(op.args[0], op.args[2]),
}


def widened_bytes(op: Op) -> int:
    """Returns the bytes of the operands that a pointwise op or a sum converts to a wider dtype."""
    traits = traits_of(op.target)
    if not op.defines or not (traits.is_pointwise or traits.widens_operands):
        return 0
    dtype = max((value.layout.dtype for value in op.defines), key=lambda dtype: dtype.itemsize)
    return sum(v.layout.numel * dtype.itemsize for v in op.operands if v.layout.dtype != dtype)


def copy_time(nbytes: int, device: torch.device) -> float:
    return _CALL_TIME + 2 * nbytes / _speed(device).bytes


def _speed(device: torch.device) -> _Speed:
    return _ACCELERATOR if is_accelerator(device) else _HOST


def estimate(op: Op) -> Cost:
    """Returns a time from the bytes that the op moves and its flops, and a likely workspace."""
    target, traits, device = op.target, traits_of(op.target), devices_of([op])[0]
    read = sum(min(v.layout.span, v.layout.numel * v.layout.dtype.itemsize) for v in op.operands)
    made = sum(value.nbytes for value in op.defines)
    speed = _speed(device)
    flops = _attention if traits.is_attention else _FLOPS.get(traits.family)
    time = _CALL_TIME + (read + made) / speed.bytes + (flops(op) / speed.flops if flops else 0)
    if op.generator is not None and not flops:
        time += sum(value.layout.numel for value in op.defines) / speed.draws

    if target is primitives.filled:
        return Cost(time if op.args[2] is not None else _CALL_TIME, _SCALAR_BYTES, True)
    if target in (offloading.to_host, offloading.from_host):
        return Cost(_CALL_TIME + made / _LINK, 0, True)
    if not op.reads and not op.defines:
        return Cost(_CALL_TIME, 0, True)
    if target in (primitives.copy_storage, primitives.relaid, primitives.write_back):
        return Cost(time, 0, True)
    dense = [(view.layout.numel * view.layout.dtype.itemsize, view.layout) for view in op.operands]
    if traits.is_pointwise:
        workspace = widened_bytes(op)
    elif traits.is_attention and traits.is_backward and is_accelerator(device):
        # The query's gradient is summed in float32. Grouped keys and values get one for each head.
        query, key, *_ = _forward_operands(op)
        heads = 2 * key.numel // key.shape[1] * query.shape[1] * (key.shape[1] != query.shape[1])
        workspace = 4 * query.numel + heads * key.dtype.itemsize
    elif traits.is_tiled:
        workspace = (read + made) // 2
    elif traits.has_no_workspace or (flops and not traits.is_convolution):
        workspace = widened_bytes(op) + sum(n for n, layout in dense if not layout.is_dense)
    elif traits.overload:  # This covers collectives too: gloo copies their input or result.
        workspace = sum(size for size, _ in dense) + made
    else:
        workspace = made // 4 + read // 4
    # Each temporary is a block of its own, and there may be one for each tensor.
    blocks = (rounded(1, device) - 1) * (len(op.operands) + len(op.defines)) if workspace else 0
    return Cost(time, workspace + blocks + _SCALAR_BYTES)


def _is_contiguous(layout: Layout) -> bool:
    return layout.addresses_like(Layout.contiguous(layout.shape, *layout[2:4]))


def _copied(op: Op) -> int:
    """Returns the bytes of the operands that are not contiguous."""
    layouts = (view.layout for view in op.operands)
    return sum(each.numel * each.dtype.itemsize for each in layouts if not _is_contiguous(each))


_KNOWN_WORKSPACE: dict[str, Callable[[Op], int]] = {
    "_safe_softmax": lambda op: op.defines[0].layout.numel + _copied(op),  # It has a mask.
    "native_layer_norm_backward": _copied,
    "embedding_dense_backward": _copied,
    "max_pool2d_with_indices_backward": _copied,
    "add_wide": lambda op: 4 * op.operands[1].layout.numel,  # A kernel may widen it.
    **dict.fromkeys(("cat", "slice_backward", "where", "threshold_backward"), lambda op: 0),
}


def closer_estimate(op: Op) -> Cost:
    """Returns a cost with the likeliest workspace, which may be less than the op takes."""
    traits, cost = traits_of(op.target), estimate(op)
    if known := _KNOWN_WORKSPACE.get(traits.name):
        return cost._replace(workspace=known(op) + _SCALAR_BYTES)
    workspace = cost.workspace + attention_buffers(op)
    if traits.is_matmul and not is_accelerator(devices_of([op])[0]):  # It adds in float32.
        workspace += sum(4 * v.layout.numel for v in op.defines if v.layout.dtype.itemsize == 2)
    return cost._replace(workspace=workspace)


def generous_workspace(op: Op) -> int:
    """Returns a high estimate, for an op that is about to run unmeasured inside a budget."""
    traits, workspace = traits_of(op.target), estimate(op).workspace
    layouts = [view.layout for view in op.operands]
    on_host = not is_accelerator(devices_of([op])[0])
    every = [*layouts, *(value.layout for value in op.defines)]
    if on_host and traits.name in ("convolution", "convolution_backward"):
        return largest(workspace, sum(map(_blocked_bytes, every)) * 3 // 2) + _unfolded_bytes(op)
    if traits.is_pointwise and not traits.copies_strided_operands:
        return workspace
    if on_host and (traits.is_matmul or traits.is_sum):  # 16-bit values are added in float32.
        workspace += sum(4 * each.numel for each in every if each.dtype.itemsize == 2)
    if traits.family in _FLOPS:
        return workspace
    if traits.is_upsampling:  # One side is resized at a time.
        workspace += 4 * math.prod(map(largest, every[0].shape, every[-1].shape))
    workspace += attention_buffers(op)
    if traits.is_pointwise:  # A broadcast operand is copied whole.
        workspace += sum(each.numel * each.dtype.itemsize for each in layouts if not each.is_dense)
    # Most kernels make operands contiguous, and some copy their result back.
    for layout in layouts:
        workspace += 0 if _is_contiguous(layout) or not layout.is_dense else 2 * layout.span
    return workspace


def attention_buffers(op: Op) -> int:
    """Returns the workspace of attention on the CPU: up to two tiles of scores for each thread.

    With 16-bit operands the kernel also keeps each tile in float32, and may repack keys and values.
    """
    if not traits_of(op.target).is_attention or is_accelerator(devices_of([op])[0]):
        return 0
    query, key, value, *_ = _forward_operands(op)
    sides = zip((query.shape[-2], key.shape[-2]), _TILE, strict=True)
    scores = 2 * torch.get_num_threads() * math.prod(-largest(-n, -most) for n, most in sides)
    if (itemsize := query.dtype.itemsize) > 2:
        return scores * itemsize
    return scores * (itemsize + 4) + (key.numel + value.numel) * itemsize


def only_copies(op: Op) -> bool:
    """Whether the op's workspace is known to be copies of its operands or results, at any size."""
    traits = traits_of(op.target)
    if traits.is_matmul or traits.is_sum:
        is_wide = all(view.layout.dtype.itemsize != 2 for view in op.operands)
        return is_wide and (traits.is_matmul or not is_accelerator(devices_of([op])[0]))
    return traits.only_copies


def _blocked_bytes(layout: Layout) -> int:
    """Returns the bytes of a tensor in oneDNN's layout, which pads the channels."""
    channels = layout.shape[1] if len(layout.shape) > 1 else 0
    padding = layout.numel // channels * (-channels % _CHANNEL_BLOCK) if channels else 0
    return (layout.numel + padding) * layout.dtype.itemsize


def _unfolded_bytes(op: Op) -> int:
    """Returns the bytes of the input as columns. torch uses those where it does not use oneDNN."""
    x, weight, *_ = _forward_operands(op)
    is_small = x.shape[0] == 1 and not surely_at_most(_SMALL_SAMPLE + 1, math.prod(x.shape[:4]))
    if is_small or x.dtype == torch.float64 or not torch.backends.mkldnn.enabled:
        return x.numel * math.prod(weight.shape[2:]) * x.dtype.itemsize
    return 0
