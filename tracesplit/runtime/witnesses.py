"""What a rerun needs of its forward besides the saved tensors: draws, switches and old inputs.

An input can change before backward with no new version: through `.data` or NumPy, or as the
statistics of a BatchNorm do in a later call. So small inputs that reruns read are copied to the
host. Large ones that eager would not have saved get a checksum.
"""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tracesplit import _torch
from tracesplit.errors import TraceSplitError, changed_input
from tracesplit.ir import Layout, Trace, Value
from tracesplit.ir.randomness import Draws
from tracesplit.ir.sizes import Size
from tracesplit.kernels.checksums import SMALL, Witness
from tracesplit.reconstructor import Passes

_SWITCHED = (
    "tracesplit: Backward runs under other switches of torch.backends, or another number of "
    "threads, than forward did. Gradients are right, but its kernels may exceed the budget."
)


class Replay(Draws):
    __slots__ = ("eviction", "memory", "settings", "witnesses")

    def __init__(self, generators: Sequence[torch.Generator], settings: tuple[Any, ...]) -> None:
        super().__init__(generators)
        self.settings = settings
        self.witnesses: dict[str, tuple[Witness, str, bool]] = {}
        """By the name of a value: with its label, and whether eager would have saved it."""
        self.eviction: Any = None
        """Under a shared budget, until backward begins."""
        self.memory: dict[str, tuple[Any, ...]] = {}

    def watch(self, saved: list[Tensor], watched: Sequence[tuple[int, str, str, bool]]) -> None:
        """Autograd must not check the version of what eager would not save, so it gets an alias."""
        for index, name, label, is_protected in watched:
            tensor = saved[index]
            if not is_protected:
                saved[index] = unversioned(tensor)
            if not is_protected or tensor.nbytes <= SMALL:
                self.witnesses[name] = Witness(tensor), label, is_protected

    def note_memory(self, saved: list[Tensor], inputs: Sequence[tuple[Any, ...]]) -> None:
        for index, name, *facts in inputs:
            if (tensor := saved[index]).grad_fn is None:
                self.memory[name] = tensor.untyped_storage(), tensor.storage_offset(), *facts

    def undo_assignments(self, passes: Passes, saved: list[Tensor]) -> dict[Value, Tensor]:
        """After `x.data = y`, eager's backward reads y where it saved x, and the old memory where
        it saved a view. Gives that memory for the inputs of which only reruns must read it."""
        old = {}
        for index, value in enumerate(passes.saved):
            noted, tensor = self.memory.get(value.name), saved[index]
            if noted is None or tensor.untyped_storage() is noted[0]:
                continue
            storage, offset, label, is_viewed, is_operand = noted
            layout = Layout.of(tensor)
            is_alike = layout.dtype is value.layout.dtype and _strides_fit(layout, value.layout)
            if (is_viewed and is_operand) or not is_alike or storage.nbytes() < layout.span:
                raise TraceSplitError(
                    f"{label}.data was assigned between forward and backward, and a trace cannot "
                    'tell what eager would read. Assign it after backward, or pass mode="live".'
                )
            before = tensor.new_empty(0).set_(storage, offset, layout.shape, layout.stride)
            if is_viewed:
                saved[index] = before
            else:
                old[passes.backward.parameters["saved"][index]] = before
        if not _torch.keeps_graph():
            self.memory = {}
        return old

    def backward_of(self, passes: Passes, saved: list[Tensor]) -> Trace:
        """The trace to run on `saved`, which may get old copies of inputs."""
        old = self.undo_assignments(passes, saved) if self.memory else {}
        for index, value in enumerate(passes.saved if self.witnesses else ()):
            witness, label, is_protected = self.witnesses.get(value.name, _UNWATCHED)
            if witness is None or not witness.sees_change(saved[index]):
                continue
            if witness.copy is None:
                raise changed_input(label)
            if is_protected:  # Eager's own backward ops read what it has now.
                old[passes.backward.parameters["saved"][index]] = witness.restored(saved[index])
            else:
                saved[index] = witness.restored(saved[index])
        is_switched = passes.heeds_settings and _torch.settings() != self.settings
        if not old and not is_switched:
            return passes.backward
        if is_switched and passes.reruns:
            warnings.warn(_SWITCHED, stacklevel=2)
        saved += old.values()
        settings = tuple(zip(_torch.SETTINGS, self.settings, strict=True)) if is_switched else ()
        return passes.careful_backward(tuple(old), settings)


_UNWATCHED = None, "", True


def _strides_fit(real: Layout, traced: Layout) -> bool:
    """A formula is taken on trust."""
    pairs = itertools.zip_longest((*real.shape, *real.stride), (*traced.shape, *traced.stride))
    return all(isinstance(wanted, Size) or given == wanted for given, wanted in pairs)


def unversioned(tensor: Tensor) -> Tensor:
    """An alias with a version of its own, even of a tensor from inference mode."""
    if not tensor.is_inference():
        return tensor.data
    place = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(*place)
