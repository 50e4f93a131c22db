"""What a rerun needs of its forward besides the saved tensors: draws, switches and old inputs.

An input can change before backward with no new version: through `.data` or NumPy, or as the
statistics of a BatchNorm do in a later call. So small inputs that reruns read are copied to the
host. Large ones that eager would not have saved get a checksum.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tracesplit import _torch
from tracesplit.errors import changed_input
from tracesplit.ir import Trace, Value
from tracesplit.ir.randomness import Draws
from tracesplit.kernels.checksums import SMALL, Witness
from tracesplit.reconstructor import Passes

_SWITCHED = (
    "tracesplit: Backward runs under other switches of torch.backends, or another number of "
    "threads, than forward did. Gradients are right, but its kernels may exceed the budget."
)


class Replay(Draws):
    __slots__ = ("settings", "witnesses")

    def __init__(self, generators: Sequence[torch.Generator], settings: tuple[Any, ...]) -> None:
        super().__init__(generators)
        self.settings = settings
        self.witnesses: dict[str, tuple[Witness, str, bool]] = {}
        """By the name of a value: with its label, and whether eager would have saved it."""

    def watch(self, saved: list[Tensor], watched: Sequence[tuple[int, str, str, bool]]) -> None:
        """Autograd must not check the version of what eager would not save, so it gets an alias."""
        for index, name, label, is_protected in watched:
            tensor = saved[index]
            if not is_protected:
                saved[index] = unversioned(tensor)
            if not is_protected or tensor.nbytes <= SMALL:
                self.witnesses[name] = Witness(tensor), label, is_protected

    def backward_of(self, passes: Passes, saved: list[Tensor]) -> Trace:
        """The trace to run on `saved`, which may get old copies of inputs."""
        old: dict[Value, Tensor] = {}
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
        is_switched = _torch.settings() != self.settings
        if not old and not is_switched:
            return passes.backward
        if is_switched and passes.reruns:
            warnings.warn(_SWITCHED, stacklevel=2)
        saved += old.values()
        settings = tuple(zip(_torch.SETTINGS, self.settings, strict=True)) if is_switched else ()
        return passes.careful_backward(tuple(old), settings)


_UNWATCHED = None, "", True


def unversioned(tensor: Tensor) -> Tensor:
    """An alias with a version of its own, even of a tensor from inference mode."""
    if not tensor.is_inference():
        return tensor.data
    place = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(*place)
