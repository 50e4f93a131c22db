"""oneDNN's float32 matmul, which on some CPUs is twice as fast as the BLAS that ATen calls."""

import torch
from torch import Tensor

from tracesplit import compat
from tracesplit.ir import Layout, Op

aten = torch.ops.aten

_BUFFERS = 2**19
"""The bytes to allow for each thread, more than oneDNN was seen to take to pack its operands."""


def onednn_matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    return compat.onednn_linear(left, right.t(), bias)


def alternative(op: Op) -> Op | None:
    """Returns the op as a call of oneDNN, or None if it cannot be one."""
    if op.target not in (aten.mm.default, aten.addmm.default) or op.kwargs or op.has_modes:
        return None
    *bias, left, right = op.operands
    result = op.results.layout
    is_plain = (
        all(_is_plain(view.layout) for view in (*op.operands, op.results.whole))
        and all(view.layout.shape == result.shape[1:] for view in bias)
        and _is_contiguous(result)
    )
    if not is_plain or not _is_available():
        return None
    return op.replace(target=onednn_matmul, args=(left, right, *bias))


def most_workspace(op: Op) -> int:
    left = op.operands[0].layout
    return (0 if _is_contiguous(left) else left.span) + _BUFFERS * torch.get_num_threads()


def _is_plain(layout: Layout) -> bool:
    is_float = layout.dtype == torch.float32 and layout.device.type == "cpu"
    return is_float and layout.is_dense and min(layout.shape, default=0) > 1 and not layout.neg


def _is_contiguous(layout: Layout) -> bool:
    return layout.stride[-1] == 1


def _is_available() -> bool:
    """Whether oneDNN is on and the CPU is x86. Elsewhere oneDNN calls untested libraries."""
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return bool(is_x86 and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)
