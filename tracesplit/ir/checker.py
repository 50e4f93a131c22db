"""The invariants of a trace. A failure here is a bug in tracesplit, caught before anything runs."""

from tracesplit.errors import TraceSplitError
from tracesplit.ir.nodes import Trace, Value


def check(trace: Trace) -> Trace:
    """Each value is defined once, under its own name, and not read after it is overwritten."""
    live: set[Value] = set()
    names: set[str] = set()

    def fail(value: Value, problem: str) -> None:
        raise TraceSplitError(f"Invalid {trace.name} trace: {value.name} {problem}.")

    def define(value: Value) -> None:
        if value.name in names:
            fail(value, "is defined twice")
        names.add(value.name)
        live.add(value)

    def read(value: Value) -> None:
        if value not in live:
            fail(value, "is read where it is not available")

    parameters = {value for values in trace.parameters.values() for value in values}
    for value in parameters:
        define(value)
    for op in trace.ops:
        for value in op.reads:
            read(value)
        for old, _ in op.writes:
            if old in parameters:
                fail(old, "belongs to the caller, and is overwritten")
            live.discard(old)
        for value in op.defines:
            define(value)
    for values in trace.returns:
        for value in values:
            read(value)
    return trace
