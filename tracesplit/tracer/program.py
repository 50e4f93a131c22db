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
    kept_by_live: frozenset[Value]
    """What a live call could not drop: it is made in a custom Function or under a checkpoint, or
    Python holds it in a list."""
