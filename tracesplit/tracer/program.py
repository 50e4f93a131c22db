"""The result of tracing: everything that a later call needs to stand in for the Python."""

from dataclasses import dataclass

from tracesplit.ir import Joint, Value
from tracesplit.tracer.convention import Convention
from tracesplit.tracer.gradients import Differentiator


@dataclass(frozen=True, eq=False)
class Program:
    forward: Joint
    """It has no backward yet."""
    convention: Convention
    autograd: Differentiator
    in_functions: frozenset[Value]
    """What the forwards of custom Functions make, which a live call could not rebuild."""
