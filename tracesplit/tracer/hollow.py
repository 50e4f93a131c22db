"""The fake tensors that traced code computes with: sizes, strides and a storage, but no data.

These hollow tensors are not torch's `FakeTensor`, because libraries look for that type and then
take other branches. For the same reason, a hollow tensor reports its class as `torch.Tensor`.
"""

import threading
from typing import TYPE_CHECKING, Any

import torch

from tracesplit import compat
from tracesplit.errors import TraceError
from tracesplit.ir import Layout
from tracesplit.tracer.symbols.integers import for_torch, from_torch

if TYPE_CHECKING:
    from tracesplit.tracer.recording.recorder import Recorder

ANY_SIZE = 2**60
"""The size given to a storage whose true size is a formula, since view kernels need a number."""


class _Active(threading.local):
    recorder: "Recorder | None" = None
    """The recorder of the trace that this thread is running."""


active = _Active()


class Hollow(torch.Tensor):
    __torch_function__ = compat.disabled_torch_function

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.Tensor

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

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TraceError("The program pickles a tensor, and a trace has no data. Do that outside.")

    def __copy__(self) -> torch.Tensor:
        return self.detach().requires_grad_(self.requires_grad)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else format(repr(self), spec)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"tensor(<traced {layout_of(self)}>)"


def layout_of(tensor: torch.Tensor) -> Layout:
    """Returns the layout, with a formula in place of each `SymInt`."""
    if not compat.has_symbols(tensor):
        return Layout.of(tensor)
    shape, stride = (tuple(map(from_torch, each)) for each in (tensor.shape, tensor.stride()))
    return Layout(shape, stride, tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg())


def hollow(layout: Layout, nbytes: int | None, offset: int = 0) -> torch.Tensor:
    """Returns a hollow tensor on a new storage. `offset` counts elements."""
    shape, stride = layout[:2]
    if active.recorder is not None and (symbols := active.recorder.symbols).is_open:
        shape, stride = ([for_torch(n, symbols) for n in each] for each in (shape, stride))  # type: ignore[assignment]
        offset = for_torch(offset, symbols)
    tensor = compat.make_wrapper(
        Hollow,
        shape,
        strides=stride,
        storage_offset=offset,
        dtype=layout.dtype,
        device=layout.device,
        storage_size=nbytes if type(nbytes) is int else ANY_SIZE,
    )
    if layout.conj or layout.neg:
        compat.set_conj(tensor, layout.conj)
        compat.set_neg(tensor, layout.neg)
    return tensor


def alias(base: torch.Tensor, layout: Layout, offset: int) -> torch.Tensor:
    """Returns a view of `base`. This avoids torch's view kernels, which take no symbols."""
    tensor = hollow(layout, None, offset)
    compat.share_storage(tensor, base)
    return tensor


def settled(tensor: torch.Tensor) -> torch.Tensor:
    """Returns an alias whose sizes are plain numbers. Call this inside `Symbols.settled_at`."""
    if not compat.has_symbols(tensor):
        return tensor
    return alias(tensor, layout_of(tensor), offset_of(tensor))


def offset_of(tensor: torch.Tensor) -> int:
    return from_torch(tensor.storage_offset())


def as_hollow(view: torch.Tensor) -> torch.Tensor:
    """Restores the type of a view that a view kernel has made of a hollow tensor."""
    return compat.make_subclass(Hollow, view)
