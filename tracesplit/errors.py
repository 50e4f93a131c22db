"""The errors that tracesplit raises itself. An error that eager raises too keeps eager's type."""

from typing import Any

GRAPH_BREAK = 'torch.compile(model, backend="tracesplit") can also break the graph there'
"""Advice for code that Dynamo runs eagerly, between two graphs."""


class TraceSplitError(RuntimeError):
    """Base class of tracesplit's errors."""


class TraceError(TraceSplitError):
    """The program does something that a trace cannot reproduce."""


class BudgetError(TraceSplitError):
    """No plan meets the limits. `op` and `source` are where the smallest peak occurs."""

    def __init__(self, message: str, min_peak_bytes: int, op: str, source: str) -> None:
        super().__init__(message)
        self.min_peak_bytes = min_peak_bytes
        self.op = op
        self.source = source

    def adding(self, advice: str) -> "BudgetError":
        return BudgetError(f"{self} {advice}".rstrip(), self.min_peak_bytes, self.op, self.source)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.min_peak_bytes, self.op, self.source)
