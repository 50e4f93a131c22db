"""The errors that tracesplit raises itself. An error that eager raises too keeps eager's type."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


class TraceSplitError(RuntimeError):
    """Base class of tracesplit's errors."""


class TraceError(TraceSplitError):
    """The program does something that a trace cannot reproduce."""


class Irreversible(TraceError):
    """Tracing has changed state that cannot be put back, so no live call may follow."""


class NotYet(TraceError):
    """This call cannot be traced, but the next may be."""


class Overlapping(TraceError):
    """The inputs of a call share memory in a way that its trace does not know. Nothing has run."""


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


class Untraceable(Exception):
    """Something cannot be recorded. The recorder makes it a `TraceError`, with the user's line."""


class RecordingFailed(Exception):
    """Recording a backward, or correcting it, raised `error`. Users see that error, never this.

    The user's own op or backward can raise anything. This type lets a caller with a way around
    catch just that, and neither a lack of memory nor a failure of a later stage.
    """

    def __init__(self, error: Exception) -> None:
        super().__init__(repr(error))
        self.error = error


def changed_input(name: str) -> TraceSplitError:
    return TraceSplitError(
        f"{name} was modified between forward and backward, by an inplace operation or through "
        ".data or NumPy. Eager would not have saved it, but this backward recomputes from it. Pass "
        "a clone, change it after backward, or raise the budget."
    )


def is_out_of_memory(error: BaseException) -> bool:
    """The allocators of the CPU and of MPS raise a plain RuntimeError."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    signs = ("DefaultCPUAllocator:", "backend out of memory", "std::bad_alloc")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


@contextlib.contextmanager
def as_recording_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise RecordingFailed(error) from error


@contextlib.contextmanager
def as_original_error() -> Iterator[None]:
    """For where there is no way around a `RecordingFailed`."""
    try:
        yield
    except RecordingFailed as failure:
        error = failure.error
    else:
        return
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context  # Raising it here has put the wrapper in its place.
