"""What reruns need of a forward besides saved tensors: random states, floats, flags, old inputs.

An input can change before backward without a new version: through `.data` or NumPy, or as a
BatchNorm's statistics do in a later call. So each input that reruns read gets a `Checksum`. A small
one that has changed is restored from its copy, and a large one raises an error.
"""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tracesplit import compat
from tracesplit.errors import TraceSplitError
from tracesplit.ir import Layout, Size, Trace, Value
from tracesplit.ir.randomness import Draws
from tracesplit.kernels.checksums import Checksum, differing, unversioned
from tracesplit.reconstructor import Passes
from tracesplit.runtime.packed import Packed

_SWITCHED = (
    "tracesplit: Backward runs under other switches of torch.backends, or another number of "
    "threads, than forward did. Gradients are right, but its kernels may exceed the budget."
)


OUTPUT = "An output"
"""The label of a saved output, which is checked as an input is."""


class SavedInput(NamedTuple):
    """An input of the call that backward reads."""

    slot: int
    """The index among the saved tensors."""
    name: str
    label: str
    is_protected: bool
    """Whether eager saves the input too, so that autograd checks its version."""
    is_viewed: bool
    """Whether forward takes a view of the input."""
    is_operand: bool
    """Whether forward hands the input itself to a kernel."""

    @property
    def is_ambiguous(self) -> bool:
        """Whether eager may have saved the input itself, a view of it, or both."""
        return self.is_viewed and self.is_operand

    def reassigned(self) -> TraceSplitError:
        return TraceSplitError(
            f"{self.label}.data was assigned between forward and backward, and a trace cannot "
            'tell what eager would read. Assign it after backward, or pass mode="live".'
        )


class Replay(Draws):
    __slots__ = (
        "checksums",
        "eviction",
        "floats",
        "is_lazy",
        "memory",
        "originals",
        "part",
        "settings",
    )

    def __init__(
        self,
        generators: Sequence[torch.Generator],
        settings: tuple[Any, ...],
        floats: Sequence[float],
    ) -> None:
        super().__init__(generators)
        self.settings, self.floats = settings, floats
        """The generated code of both passes reads this call's symbolic floats from `floats`."""
        self.checksums: dict[str, tuple[Checksum, SavedInput]] = {}
        self.memory: dict[str, tuple[torch.UntypedStorage, Any, SavedInput]] = {}
        """The storage and offset that each saved input had in forward, by its value's name."""
        self.is_lazy = False
        """Whether the user's hooks have packed the saved tensors, and unpack them one by one."""
        self.originals: dict[str, Tensor] = {}
        """If so, the weights and data that have a checksum, to check them without unpacking."""
        self.eviction: Any = None
        """The call's `Eviction` under a shared budget, until backward begins."""
        self.part: Any = None
        """For a part of a live call, the `PartRun` that has taken some of the saved tensors."""

    def take_checksums(self, saved: list[Tensor], inputs: Sequence[SavedInput]) -> None:
        """An input that eager would not save is aliased, to hide its version from autograd."""
        for each in inputs:
            if (tensor := saved[each.slot]) is None:
                continue
            if self.is_lazy and tensor.is_leaf and each.label != OUTPUT:
                self.originals[each.name] = tensor
            if not each.is_protected:
                saved[each.slot] = unversioned(tensor)
            self.checksums[each.name] = Checksum(tensor, is_saved=each.is_protected), each

    def to_be_checked(self) -> set[str]:
        """Returns the names of the saved tensors that may have changed, and must be unpacked."""
        names = [name for name in self.originals if not self.is_reassigned(name)]
        pairs = [(self.checksums[name][0], self.originals[name]) for name in names]
        changed = itertools.compress(names, differing(pairs) if pairs else ())
        return (self.checksums.keys() - names).union(changed)

    def is_reassigned(self, name: str) -> bool:
        """Returns whether `.data` was assigned. Then a hook may return the old or the new data."""
        return name in self.originals and not self.checksums[name][0].is_of(self.originals[name])

    def prepare_for_hooks(self, saved: list[Tensor], inputs: Sequence[SavedInput]) -> None:
        """Where eager's hook would get a view, ours gets one, which keeps the old `.data`."""
        unchecked = (e for e in inputs if e.is_ambiguous and e.name not in self.checksums)
        self.take_checksums(saved, [e for e in unchecked if _is_leaf(saved[e.slot])])
        for each in inputs:
            if each.is_viewed and not each.is_operand and _is_leaf(saved[each.slot]):
                saved[each.slot] = saved[each.slot].detach()

    def note_memory(self, saved: list[Tensor], inputs: Sequence[SavedInput]) -> None:
        for each in inputs:
            if _is_leaf(tensor := saved[each.slot]):
                self.memory[each.name] = tensor.untyped_storage(), tensor.storage_offset(), each

    def undo_assignments(self, passes: Passes, saved: list[Tensor]) -> dict[Value, Tensor]:
        """Returns the old memory of reassigned inputs, where only reruns must read it.

        After `x.data = y`, eager's backward reads y where it saved x itself, and the old memory
        where it saved a view of x. In the second case the tensor is replaced in `saved`.
        """
        old = {}
        for index, value in enumerate(passes.saved):
            noted, tensor = self.memory.get(value.name), saved[index]
            if noted is None or tensor.untyped_storage() is noted[0]:
                continue
            storage, offset, known = noted
            layout = Layout.of(tensor)
            is_alike = layout.dtype is value.layout.dtype and _strides_fit(layout, value.layout)
            if known.is_ambiguous or not is_alike or storage.nbytes() < layout.span:
                raise known.reassigned()
            before = tensor.new_empty(0).set_(storage, offset, layout.shape, layout.stride)
            if known.is_viewed:
                saved[index] = before
            else:
                old[passes.backward.parameters["saved"][index]] = before
        if not compat.keeps_graph():
            self.memory = {}
        return old

    def overwritten(
        self, passes: Passes, saved: list[Any]
    ) -> Iterator[tuple[int, Checksum, SavedInput]]:
        """Yields the saved inputs whose contents have changed, each with its index in `saved`."""
        noted = (self.checksums.get(value.name) for value in passes.saved)
        unpacked = ((i, each) for i, each in enumerate(noted) if type(saved[i]) is not Packed)
        found = [
            (i, *each)
            for i, each in unpacked
            if each and (each[0].is_of(saved[i]) or self.is_reassigned(each[1].name))
        ]
        return itertools.compress(found, differing([(old, saved[i]) for i, old, _ in found]))

    def backward_of(self, passes: Passes, saved: list[Tensor]) -> Trace:
        """Returns the trace to run on `saved`, and adds to that list any old inputs it needs."""
        old = self.undo_assignments(passes, saved) if self.memory else {}
        for index, checksum, known in self.overwritten(passes, saved) if self.checksums else ():
            if known.is_ambiguous and self.is_reassigned(known.name):
                raise known.reassigned()
            before = checksum.restored(saved[index], known.label, known.is_protected)
            if known.is_protected:  # Eager's own backward ops read the new contents.
                old[passes.backward.parameters["saved"][index]] = before
            else:
                saved[index] = before
        is_switched = passes.heeds_settings and compat.settings() != self.settings
        if not old and not is_switched:
            return passes.backward
        if is_switched and passes.reruns:
            warnings.warn(_SWITCHED, stacklevel=2)
        saved += old.values()
        settings = tuple(zip(compat.SETTINGS, self.settings, strict=True)) if is_switched else ()
        return passes.careful_backward(tuple(old), settings)


def _is_leaf(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.is_leaf


def _strides_fit(real: Layout, traced: Layout) -> bool:
    """Compares shapes and strides. A traced size that is a formula matches any number."""
    pairs = itertools.zip_longest((*real.shape, *real.stride), (*traced.shape, *traced.stride))
    return all(isinstance(wanted, Size) or given == wanted for given, wanted in pairs)
