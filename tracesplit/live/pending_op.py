"""An op that needs more than its arguments to be rerun: it writes, draws or fills.

Such an op is noted before its kernel runs, and finished with its results.
"""

import functools
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tracesplit import compat
from tracesplit.ir import Layout, Op, Value, leaves, primitives
from tracesplit.ir.modes import with_grad_mode
from tracesplit.ir.randomness import (
    GENERATOR_STATE,
    default_generator,
    draw,
    redraw,
    takes_generator,
)
from tracesplit.ir.trees import map_arguments
from tracesplit.kernels import arguments
from tracesplit.kernels.op_memory import OpMemory
from tracesplit.kernels.pinning import why_pinned
from tracesplit.kernels.storages import storages_of
from tracesplit.kernels.traits import OpTraits
from tracesplit.live.log import Entry, StorageVersion
from tracesplit.live.recorder import LiveRecorder
from tracesplit.live.reruns import SLOT, Rerun
from tracesplit.live.unseen_writes import MOST_COPIED

_RESIZED = "it resized its result"
_LITERAL = "it was made from Python data"
_LEAST_DROPPED = 1024
"""A smaller tensor that was made from Python data is not worth dropping."""


def with_slots(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return map_arguments(lambda tensor: SLOT, args, kwargs, Tensor)


class PendingOp:
    def __init__(
        self,
        recorder: LiveRecorder,
        traits: OpTraits,
        memory: OpMemory,
        call: Any,
        tensors: list[Tensor],
        written: list[Tensor],
    ) -> None:
        func, args, kwargs = call
        self.recorder, self.traits = recorder, traits
        self.run: Callable[[], Any] = functools.partial(func, *args, **kwargs)
        self.written = [(tensor, Layout.of(tensor)) for tensor in written]
        if traits.is_literal:
            self.rerun = Rerun(_from_bytes, (), {}, [], memory.settings)
            return
        if traits.is_fill and tensors:  # A rerun needs only the operand's shape.
            fill = arguments.fill_value(traits, args, kwargs)
            self.rerun = Rerun(primitives.filled, (fill,), {}, [], memory.settings)
            return
        target, workspace = func, 0
        if arguments.is_random(traits, args, kwargs):
            args, kwargs, generator = arguments.without_generator(traits, args, kwargs)
            slot = len(recorder.generators)
            recorder.generators.append(generator or default_generator(memory.device))
            self.run = functools.partial(draw, recorder.rng, str(slot), slot, func, *args, **kwargs)
            target = functools.partial(redraw, recorder.rng, str(slot), func)
            sets_state = memory.device.type == "cpu" and not takes_generator(func)
            workspace = GENERATOR_STATE * sets_state
        if traits.needs_grad_mode and torch.is_grad_enabled():
            target = functools.partial(with_grad_mode, target)
        whole = _covered(recorder, written[0]) if traits.overwrites else None
        operands = recorder.operands_of(tensors, memory.layouts, whole)
        self.rerun = Rerun(target, *with_slots(args, kwargs), operands, memory.settings)
        self.rerun.workspace = workspace
        for tensor in written:
            is_input = recorder.store.version_of(tensor.untyped_storage()) is None
            if is_input and (copy := recorder.copy_written_input(tensor)) is not None:
                self.rerun.writes = (*self.rerun.writes, (copy, None))

    def finish(self, entry: Entry, returned: Any) -> str:
        """Completes the rerun, and returns any reason that has come up against it."""
        rerun, traits = self.rerun, self.traits
        if rerun.target is _from_bytes:
            return self._keep_contents(returned)
        if rerun.target is primitives.filled:
            shape, stride, dtype, device, *_ = Layout.of(returned)
            rerun.args = shape, stride, rerun.args[0], dtype, device
            return ""
        if any(Layout.of(tensor) != layout for tensor, layout in self.written):
            return _RESIZED
        if not (traits.is_copy or traits.may_be_nondeterministic) or not entry.made:
            return ""
        op = entry.memory.op
        results = [Value("", Layout.of(tensor), 0) for tensor in leaves(returned, Tensor)]
        return why_pinned(Op(op.target, op.args, op.kwargs, results), is_forward=True)

    def _keep_contents(self, literal: Tensor) -> str:
        """Keeps the data of a literal on the host. Masks that each layer makes anew share that."""
        (storage,) = storages_of([literal])
        if not _LEAST_DROPPED <= storage.nbytes() <= MOST_COPIED or literal.is_meta:
            return _LITERAL
        with compat.no_dispatch():
            host = torch.empty(0, dtype=torch.uint8, device=literal.device).set_(storage).cpu()
        contents = zlib.compress(primitives.memory_at(compat.address(host), len(host)), 1)
        self.rerun.args = self.recorder.literals.setdefault(contents, contents), literal.device
        return ""


def _from_bytes(contents: bytes, device: torch.device) -> Tensor:
    host = torch.frombuffer(bytearray(zlib.decompress(contents)), dtype=torch.uint8)
    return host.to(device, copy=True)


def _covered(recorder: LiveRecorder, tensor: Tensor) -> StorageVersion | None:
    """Returns the tensor's version if the tensor covers every byte of its storage."""
    version, layout = recorder.store.version_of(tensor.untyped_storage()), Layout.of(tensor)
    return version if version and layout.is_dense and layout.span == version.nbytes else None
