"""The fake tensors that traced code computes with: sizes, strides and a storage, but no data.

They are not torch's `FakeTensor`, because libraries look for that type and take other branches.
"""

import threading
from typing import Any, Protocol

import torch

from tracesplit import _torch
from tracesplit.errors import TraceError
from tracesplit.ir import Layout


class Dispatcher(Protocol):
    def dispatch(self, op: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any: ...


class _Active(threading.local):
    recorder: Dispatcher | None = None
    """That of the trace which this thread is in."""


active = _Active()


class Hollow(torch.Tensor):
    __torch_function__ = _torch.disabled_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if active.recorder is None:
            raise TraceError(
                "A tensor from a tracesplit trace was used outside it, where it has no data. "
                "Return tensors from the compiled function, and do not hand them to other threads."
            )
        return active.recorder.dispatch(op, types, args, kwargs or {})

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else format(repr(self), spec)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"tensor(<traced {Layout.of(self)}>)"


def hollow(layout: Layout, nbytes: int, offset: int = 0) -> torch.Tensor:
    """A tensor on a new storage. `offset` is in elements."""
    tensor = _torch.make_wrapper(
        Hollow,
        layout.shape,
        strides=layout.stride,
        storage_offset=offset,
        dtype=layout.dtype,
        device=layout.device,
        storage_size=nbytes,
    )
    if layout.conj or layout.neg:
        _torch.set_conj(tensor, layout.conj)
        _torch.set_neg(tensor, layout.neg)
    return tensor


def as_hollow(view: torch.Tensor) -> torch.Tensor:
    """Gives its type back to what a view kernel made of a hollow tensor."""
    return _torch.make_subclass(Hollow, view)
