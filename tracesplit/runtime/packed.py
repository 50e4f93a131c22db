"""A tensor that the user's saved-tensor hook has packed, until backward first reads it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tracesplit.ir import Value
from tracesplit.reconstructor import restored


class Packed:
    __slots__ = ("data", "hook", "value")

    def __init__(self, hook: Callable[[Any], Tensor] | None, data: Any, value: Value) -> None:
        self.hook, self.data, self.value = hook, data, value

    @classmethod
    def of(cls, tensor: Tensor) -> "Packed":
        """Wraps a tensor that has been unpacked already."""
        packed = object.__new__(cls)
        packed.hook, packed.data = None, tensor
        return packed

    def unpack(self) -> None:
        if self.hook is not None:
            self.data, self.hook = restored(self.hook(self.data), self.value, self.value.name), None

    def take(self) -> Tensor:
        """Returns the tensor, and keeps nothing, so that backward can free it."""
        self.unpack()
        tensor, self.data = self.data, None
        return tensor
