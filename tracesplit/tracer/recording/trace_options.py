"""The part of the user's options that tracing needs."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch

from tracesplit.ir import Op, Value

Shrink = Callable[[Sequence[Op], Collection[Value], Op], Sequence[Op]]
"""Takes ops, the values wanted of them and their reader, and returns ops that need less memory."""


class TraceOptions(NamedTuple):
    outputs: Collection[str] | None = None
    """The fields of the result to return, or None for all."""
    may_go_live: bool = False
    """Whether a refused call can run live. The tracer then also refuses what is only doubtful."""
    shrink: Shrink | None = None
    """Fits the ops that compute a value for Python into the budget."""
    needs_trace: bool = False
    """Whether the options ask for what only a trace can do. A trace may then be longer."""
    splits_uses: bool = False
    """Whether backward returns a gradient for each use of an input, as `uses.py` explains."""
    only_loss: bool = False
    """Whether all results but the loss are detached."""
    has_gradients: bool = True
    """Otherwise the call is traced under `no_grad`, where some modules take other kernels."""
    device: torch.device | None = None
    """Tensors on the meta device count as being on this one."""
    is_like_cuda: bool = False
    """Whether attention and dropout take the kernels that CUDA would, whatever their device."""
