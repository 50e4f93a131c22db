"""Which value each hollow storage holds at this point of the trace."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tracesplit import _torch
from tracesplit.errors import Untraceable
from tracesplit.ir import Value, View
from tracesplit.ir.names import Names
from tracesplit.tracer.hollow import layout_of, offset_of


@dataclass
class Slot:
    """A hollow storage. `start` is the byte at which its value begins."""

    storage: Any
    value: Value
    start: int = 0
    input: Value | None = None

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
        self.slots[_torch.identity(storage)] = slot
        return value

    def slot(self, tensor: Tensor) -> Slot:
        slot = self.slots.get(_torch.identity(tensor.untyped_storage()))
        if slot is None:
            raise Untraceable(
                "A tensor's storage comes from outside this trace. Pass the tensor itself"
            )
        return slot

    def next_version(self, slot: Slot, hint: str) -> tuple[Value, Value]:
        old = slot.value
        slot.value = Value(self.names.fresh(hint), old.layout, old.nbytes)
        return old, slot.value
