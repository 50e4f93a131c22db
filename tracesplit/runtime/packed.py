"""A tensor that the user's saved-tensor hook has packed, until backward first reads it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tracesplit.ir import Value
from tracesplit.reconstructor import restored


class Packed:
    __slots__ = ("data", "hook", "value")

    def __init__(self, hook: Callable[[Any], Tensor] | None, data: Any, value: Value) -> None:
        """Without a `hook`, `data` is the tensor itself."""
        self.hook, self.data, self.value = hook, data, value

    def unpack(self) -> None:
        if self.hook is not None:
            self.data, self.hook = restored(self.hook(self.data), self.value, self.value.name), None

    def take(self) -> Tensor:
        """Returns the tensor, and keeps nothing, so that backward can free it."""
        self.unpack()
        tensor, self.data = self.data, None
        return tensor
