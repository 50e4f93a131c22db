"""The invariants of a trace. A failure here is a bug in tracesplit, caught before anything runs."""

from collections.abc import Iterable

from tracesplit.errors import TraceSplitError
from tracesplit.ir.nodes import Op, Value
from tracesplit.ir.trace import Trace


def check(trace: Trace) -> Trace:
    """Checks that each value is defined once, and is not read after it has been overwritten."""
    scope = Scope(trace.name)
    scope.receive({value for values in trace.parameters.values() for value in values})
    for op in trace.ops:
        scope.run(op)
        scope.live.difference_update(old for old, _ in op.writes)
    scope.read(value for values in trace.returns for value in values)
    return trace


class Scope:
    """The values that exist at one point of a trace."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.live: set[Value] = set()
        self.arguments: set[Value] = set()
        self.names: set[str] = set()

    def fail(self, value: Value, problem: str) -> None:
        raise TraceSplitError(f"Invalid {self.name} trace: {value.name} {problem}.")

    def receive(self, values: Iterable[Value]) -> None:
        for value in values:
            self.define(value)
            self.arguments.add(value)

    def define(self, value: Value) -> None:
        if value.name in self.names:
            self.fail(value, "is defined twice")
        self.names.add(value.name)
        self.live.add(value)

    def read(self, values: Iterable[Value]) -> None:
        for value in values:
            if value not in self.live:
                self.fail(value, "is read where it is not available")

    def run(self, op: Op) -> None:
        self.read(op.reads)
        for old, _ in op.writes:
            if old in self.arguments:
                self.fail(old, "belongs to the caller, and is overwritten")
        for value in op.defines:
            self.define(value)
