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
    """A function: lists of values come in by name, and lists of values go out."""

    name: str
    parameters: Mapping[str, tuple[Value, ...]]
    variables: tuple[Variable, ...]
    ops: tuple[Op, ...]
    returns: tuple[tuple[Value, ...], ...] = ()
    symbols: tuple[str, ...] = ()
    """What each stands for. If there are any, their values are the first argument."""

    def listing(self) -> Listing:
        return print_function(
            self.name, self.parameters, self.variables, self.ops, self.returns, self.symbols
        )

    @cached_property
    def function(self) -> Callable[..., Any]:
        with no_collections():
            return load(self.listing(), self.name)

    def __str__(self) -> str:
        return self.listing().text
