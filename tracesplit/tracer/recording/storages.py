"""Tracks the value that each hollow storage holds. A write gives a storage a new value."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tracesplit import compat
from tracesplit.errors import Untraceable
from tracesplit.ir import Value, View
from tracesplit.ir.names import Names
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
