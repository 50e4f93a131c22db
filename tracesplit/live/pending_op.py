"""An op on its way into the IR: noted before its kernel runs, and finished with its results."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tracesplit.ir import Layout, Op, Value, primitives
from tracesplit.ir.nodes import Draw
from tracesplit.ir.randomness import default_generator, draw
from tracesplit.kernels import arguments
from tracesplit.kernels.op_memory import OpMemory
from tracesplit.kernels.pinning import why_pinned
from tracesplit.kernels.traits import OpTraits
from tracesplit.live.log import StorageVersion
from tracesplit.live.recorder import LiveRecorder

_RESIZED = "it resized its result"


class PendingOp:
    def __init__(
        self,
        recorder: LiveRecorder,
        traits: OpTraits,
        memory: OpMemory,
        call: Any,
        written: list[Tensor],
    ) -> None:
        func, args, kwargs = call
        self.traits = traits
        self.run: Callable[[], Any] = functools.partial(func, *args, **kwargs)
        self.reads: dict[Value, StorageVersion] = {}
        self.written = [(tensor, Layout.of(tensor)) for tensor in written]
        if traits.is_fill and memory.op.operands:  # A rerun needs only the operand's shape.
            fill = arguments.fill_value(traits, args, kwargs)
            self.op = Op(primitives.filled, (fill,), origin=recorder.origin)
            return
        generator = None
        if is_random := arguments.is_random(traits, args, kwargs):
            args, kwargs, generator = arguments.without_generator(traits, args, kwargs)
        whole = _covered(recorder, written[0]) if traits.overwrites else None
        self.op, self.reads = recorder.to_op(func, args, kwargs, memory.op.operands, whole)
        if traits.needs_grad_mode:
            self.op = self.op.with_modes(grad_enabled=torch.is_grad_enabled())
        if is_random:
            slot = len(recorder.generators)
            recorder.generators.append(generator or default_generator(memory.device))
            self.op = self.op.replace(generator=slot).with_modes(draw=Draw(str(slot), True))
            self.run = functools.partial(draw, recorder.rng, str(slot), slot, func, *args, **kwargs)

    def finish(self, results: Any, writes: list[tuple[Value, Value]]) -> str:
        """Completes the op, and returns the reason why it must not be rerun, if one has come up."""
        op = self.op
        op.results, op.writes = results, tuple(writes)
        if op.target is primitives.filled:
            shape, stride, dtype, device, *_ = results.layout
            op.args = shape, stride, op.args[0], dtype, device
            return ""
        if self.written and any(Layout.of(tensor) != layout for tensor, layout in self.written):
            return _RESIZED
        may_be_pinned = self.traits.is_copy or self.traits.may_be_nondeterministic
        return why_pinned(op, is_forward=True) if may_be_pinned and op.defines else ""


def _covered(recorder: LiveRecorder, tensor: Tensor) -> StorageVersion | None:
    """Returns the tensor's version if the tensor covers every byte of its storage."""
    version, layout = recorder.store.version_of(tensor.untyped_storage()), Layout.of(tensor)
    return version if version and layout.is_dense and layout.span == version.value.nbytes else None
