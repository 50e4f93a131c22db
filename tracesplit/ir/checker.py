"""The invariants of a trace. A failure here is a bug in tracesplit, caught before anything runs."""

from collections.abc import Iterable

from tracesplit.errors import TraceSplitError
from tracesplit.ir.nodes import Joint, Op, Value
from tracesplit.ir.trace import Trace


def check(trace: Trace) -> Trace:
    """Each value is defined once, under its own name, and not read after it is overwritten."""
    scope = _Scope(trace.name)
    scope.receive({value for values in trace.parameters.values() for value in values})
    for op in trace.ops:
        scope.run(op)
        scope.live.difference_update(old for old, _ in op.writes)
    scope.read(value for values in trace.returns for value in values)
    return trace


def check_joint(joint: Joint) -> Joint:
    """As `check`, but an overwritten version stays readable: lowering copies or rebuilds it."""
    scope = _Scope("joint")
    scope.receive(joint.inputs)
    for op in joint.forward:
        scope.run(op)
    scope.read((*joint.outputs, *joint.reserve))
    for form in joint.forms:
        scope.run(form.pack)
        scope.read(form.unpack.reads)
    scope.receive(joint.cotangents)
    for op in joint.backward:
        scope.run(op)
    scope.read(joint.gradient_values)
    return joint


class _Scope:
    def __init__(self, name: str) -> None:
        self.name = name
        self.live: set[Value] = set()
        self.callers: set[Value] = set()
        self.names: set[str] = set()

    def fail(self, value: Value, problem: str) -> None:
        raise TraceSplitError(f"Invalid {self.name} trace: {value.name} {problem}.")

    def receive(self, values: Iterable[Value]) -> None:
        for value in values:
            self.define(value)
            self.callers.add(value)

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
            if old in self.callers:
                self.fail(old, "belongs to the caller, and is overwritten")
        for value in op.defines:
            self.define(value)
