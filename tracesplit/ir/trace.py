"""One finished pass, as a function that can be read and run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tracesplit.ir.loader import load, no_collections
from tracesplit.ir.nodes import Op, Value, Variable
from tracesplit.ir.printer import Listing, print_function


@dataclass(frozen=True, eq=False)
class Trace:
    """A function that takes named lists of values, and returns lists of values."""

    name: str
    parameters: Mapping[str, tuple[Value, ...]]
    variables: tuple[Variable, ...]
    ops: tuple[Op, ...]
    returns: tuple[tuple[Value, ...], ...] = ()
    symbols: tuple[str, ...] = ()
    """A description of each symbol. If there are any, their values are the first argument."""

    def listing(self) -> Listing:
        return print_function(self)

    @cached_property
    def function(self) -> Callable[..., Any]:
        with no_collections():
            return load(self.listing(), self.name)

    def __str__(self) -> str:
        return self.listing().text
