"""What the options mean for tracing."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from tracesplit.ir import Op, Value

Shrink = Callable[[Sequence[Op], Collection[Value], Op], Sequence[Op]]
"""Takes ops, the values wanted of them and the op that will read those. Gives smaller ops."""


class Brief(NamedTuple):
    outputs: Collection[str] | None = None
    """The fields to return."""
    may_go_live: bool = False
    """If so, a very long trace is given up sooner."""
    shrink: Shrink | None = None
