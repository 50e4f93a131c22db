"""The result of tracing: everything that a later call needs to stand in for the Python."""

from dataclasses import dataclass, replace

from tracesplit.ir import Joint, Value
from tracesplit.ir.resizing import Resizer
from tracesplit.tracer.convention import Convention
from tracesplit.tracer.gradients import Differentiator
from tracesplit.tracer.symbols.table import Symbols


@dataclass(frozen=True, eq=False)
class Program:
    forward: Joint
    """It has no backward yet."""
    convention: Convention
    autograd: Differentiator
    symbols: Symbols
    kept_by_live: frozenset[Value]
    """What a live call could not drop: it is made in a custom Function or under a checkpoint, or
    Python holds it in a list."""
    checkpoints: tuple[frozenset[Value], ...]
    """For each of the program's own checkpoints, the values that it makes."""

    def at(self, resizer: Resizer) -> "Program":
        return replace(resizer(self), autograd=self.autograd.at(resizer))
