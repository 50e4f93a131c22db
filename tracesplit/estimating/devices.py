"""The device that an estimate is for, which this machine need not have."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tracesplit.ir import Joint, Op, Resizer
from tracesplit.kernels.availability import SPLITTING
from tracesplit.kernels.devices import CPU
from tracesplit.kernels.pinning import why_pinned
from tracesplit.kernels.traits import traits_of

CONTEXT = 768 * 2**20
"""What CUDA takes beside tensors: the driver's share, the context and the workspaces of cuBLAS."""


class Target(NamedTuple):
    device: torch.device
    memory: int

    @staticmethod
    def of(device: Any, memory: int) -> "Target":
        kind = str(device).partition(":")[0]
        if kind not in ("cpu", "cuda"):
            raise ValueError(f'device must be "cuda" or "cpu", not {device!r}.')
        return Target(CPU if kind == "cpu" else torch.device("cuda", 0), memory)

    @property
    def is_cuda(self) -> bool:
        return self.device != CPU

    def room(self, resident: int) -> int:
        """Returns what a step may take beside the tensors that stay, which do not fragment."""
        if not self.is_cuda:
            return self.memory - resident
        left = self.memory - CONTEXT - resident
        return int(left * (1 - SPLITTING)) if left > 0 else left

    def placed(self, joint: Joint, other: Sequence[Op]) -> tuple[Joint, Sequence[Op]]:
        """Returns a trace and another backward of it with all their tensors on the device."""
        joint, other = _Mover(self.device)((joint, other))
        forward = (op.replace(pinned=op.pinned or _why_pinned_there(op)) for op in joint.forward)
        return joint.replace(forward=tuple(forward)), other


def _why_pinned_there(op: Op) -> str:
    """A custom op is taken for pure, as a trace takes it until it has been tried."""
    reason = why_pinned(op, is_forward=True)
    return "" if reason == traits_of(op.target).why_pinned else reason


class _Mover(Resizer):
    """Copies objects as a `Resizer` does, but changes their devices in place of their sizes."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(())
        self.device, self.changes_anything = device, True

    def _copy(self, thing: Any) -> Any:
        if type(thing) is torch.device:
            return thing if thing == self.device else self.device
        return thing if isinstance(thing, int | float) else super()._copy(thing)
