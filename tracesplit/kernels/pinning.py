"""Decides which ops are pinned, which means that they run exactly once and are never rerun."""

import torch

from tracesplit.ir import Op
from tracesplit.ir.operators import argument
from tracesplit.kernels.devices import is_accelerator
from tracesplit.kernels.traits import traits_of

_NONDETERMINISTIC = "its kernel is not deterministic, so a rerun could lead to other choices"


def why_pinned(op: Op, is_forward: bool) -> str:
    """Returns the reason why the op must not be rerun, or an empty string."""
    traits = traits_of(op.target)
    if traits.is_copy and argument(op, "non_blocking"):
        source, device = op.operands[-1].layout.device, op.defines[0].layout.device
        if device.type == "cpu" and source != device:
            return "a copy to the host is complete only after the synchronisation that follows it"
    return _NONDETERMINISTIC if is_forward and _is_nondeterministic(op) else traits.why_pinned


def _is_nondeterministic(op: Op) -> bool:
    """Whether a second run on the same operands could give other bits."""
    traits = traits_of(op.target)
    if not traits.may_be_nondeterministic or not op.defines:
        return False
    if torch.are_deterministic_algorithms_enabled():
        return False
    name, layout = traits.family, op.defines[0].layout
    if not is_accelerator(layout.device):
        return traits.is_put and bool(argument(op, "accumulate")) and torch.get_num_threads() > 1
    if traits.is_put or name in ("scatter", "index_copy"):
        # Writes to a repeated index race with each other, unless they all bring the same value.
        has_indices = any(v.layout.dtype in (torch.int32, torch.int64) for v in op.operands[1:])
        source = op.operands[-1].layout
        has_values = len(op.operands) > 2 and source.dtype == layout.dtype and source.numel > 1
        return has_indices and has_values
    if name == "convolution":
        return argument(op, "transposed") and not torch.backends.cudnn.deterministic
    if name == "nll_loss2d_forward":
        return argument(op, "reduction") != 0
    if name in ("scatter_reduce", "index_reduce"):
        return layout.is_float and argument(op, "reduce") not in ("amax", "amin")
    # The rest add in any order, which changes only floats, or race between equal elements.
    return layout.is_float or traits.picks_an_element or name in ("max_unpool2d", "max_unpool3d")
