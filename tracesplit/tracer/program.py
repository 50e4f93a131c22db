"""The result of tracing: everything that a later call needs to stand in for the Python."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from tracesplit.ir import Joint, Resizer, Value
from tracesplit.tracer.convention import Convention
from tracesplit.tracer.gradients import Differentiator
from tracesplit.tracer.recording.recorder import Recorder
from tracesplit.tracer.symbols.table import Symbols


@dataclass(frozen=True, eq=False)
class Program:
    forward: Joint
    """The forward ops, in a `Joint` whose backward is still empty."""
    convention: Convention
    autograd: Differentiator
    """Records a backward for given cotangents."""
    symbols: Symbols
    kept_by_live: frozenset[Value]
    """The values that a live call may be unable to drop: those made in a custom Function, and those
    that Python holds in a list.
    """
    checkpoints: tuple[frozenset[Value], ...]
    """The values that each of the program's own checkpoints makes."""
    modules_at: Callable[[str], Iterable[Any] | None]
    """Returns the modules that were running at a line which read a size or a tensor's value."""

    def at(self, resizer: Resizer) -> "Program":
        """Returns a copy of the program at other sizes."""
        return replace(resizer(self), autograd=self.autograd.at(resizer))


def forward_trace(recorder: Recorder, convention: Convention) -> Joint:
    given = dict.fromkeys(argument.values[0] for argument in convention.arguments.plain)
    returned = (view.value for output in convention.returns.outputs for view in output.views)
    literals = [each.values[0] for each in recorder.inputs.by_real.values() if each.is_literal]
    sources = convention.arguments.differentiable
    return Joint(
        inputs=tuple(given),
        forward=tuple(recorder.ops),
        outputs=tuple(dict.fromkeys(value for value in returned if value not in given)),
        cotangents=(),
        backward=(),
        gradients=(),
        owners=tuple(() if each.has_later_use else each.values for each in sources),
        protected=frozenset(literals),
        literals=tuple(literals),
        scalar_bytes=recorder.scalar_bytes,
    )
