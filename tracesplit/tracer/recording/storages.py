"""Tracks the value that each hollow storage holds. A write gives a storage a new value."""

import itertools
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tracesplit import compat
from tracesplit.errors import Untraceable
from tracesplit.ir import Op, Value, View
from tracesplit.ir.names import Names
from tracesplit.kernels.devices import CPU, devices_of, is_accelerator, rounded
from tracesplit.kernels.estimates import generous_workspace
from tracesplit.tracer.hollow import layout_of, offset_of


@dataclass
class Slot:
    """A hollow storage and its current value."""

    storage: Any
    value: Value
    start: int
    """The byte of the storage at which the value begins."""
    input: Value | None
    """The storage's first value, if it belongs to an input."""

    def view(self, tensor: Tensor) -> View:
        layout, offset = layout_of(tensor), offset_of(tensor) * tensor.element_size() - self.start
        return View(self.value, layout, 0 if 0 in layout.shape else offset)


class Storages:
    def __init__(self) -> None:
        self.names = Names()
        self.slots: dict[int, Slot] = {}

    def add(self, tensor: Tensor, hint: str, nbytes: int, is_input: bool = False) -> Value:
        """Names the contents of a hollow tensor's new storage."""
        value = Value(self.names.fresh(hint), layout_of(tensor), nbytes)
        storage = tensor.untyped_storage()
        start = offset_of(tensor) * tensor.element_size()
        slot = Slot(storage, value, start, value if is_input else None)
        self.slots[compat.identity(storage)] = slot
        return value

    def slot(self, tensor: Tensor) -> Slot:
        slot = self.slots.get(compat.identity(tensor.untyped_storage()))
        if slot is None:
            raise Untraceable(
                "A tensor's storage comes from outside this trace. Pass the tensor itself"
            )
        return slot

    def next_version(self, slot: Slot, hint: str) -> tuple[Value, Value]:
        """Gives the storage a new value, and returns the old one and the new one."""
        old = slot.value
        slot.value = Value(self.names.fresh(hint), old.layout, old.nbytes)
        return old, slot.value


class EagerMemory:
    """Follows eager's memory. Python frees a hollow tensor when it would free a real one."""

    def __init__(self, storages: Storages) -> None:
        self.slots, self.seen = storages.slots, 0
        self.live: list[Slot] = []
        self.peaks = Counter[torch.device]()

    @property
    def peak(self) -> int:
        """The peak of the fullest device. The CPU counts only if no other is used."""
        return max([n for d, n in self.peaks.items() if is_accelerator(d)] or [self.peaks[CPU]])

    def note(self, op: Op) -> None:
        """Counts an op whose results have just been made."""
        new = itertools.islice(reversed(self.slots.values()), len(self.slots) - self.seen)
        self.live = [each for each in self.live if compat.users_of(each.storage)]
        self.live += (each for each in new if each.input is None)
        self.seen, device = len(self.slots), devices_of([op])[0]
        values = (each.value for each in self.live if each.value.layout.device == device)
        nbytes = sum(rounded(value.nbytes, device) for value in values)
        workspace = generous_workspace(op) if op.defines else 0
        self.peaks[device] = max(self.peaks[device], nbytes + workspace)
