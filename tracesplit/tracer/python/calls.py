"""A call as the user made it, and the objects that a trace's guard takes from it."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    function: Callable[..., Any]

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)


class Bound(list[Any]):
    """The tensors and other objects that a trace needs from one call, as its guard returns them.

    Each `position` in a calling convention is an index into this list.
    """

    __slots__ = ()

    @property
    def sizes(self) -> tuple[int, ...]:
        """The values of the trace's symbolic sizes and integers in this call."""
        return self[-1]

    @property
    def floats(self) -> tuple[float, ...]:
        """The values of the trace's symbolic floats, on which no plan depends."""
        return self[-2]
