"""The errors that tracesplit raises itself. An error that eager raises too keeps eager's type."""

import contextlib
import traceback
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

import torch


class TraceSplitError(RuntimeError):
    """Base class of tracesplit's errors."""


class TraceError(TraceSplitError):
    """The program does something that a trace cannot reproduce."""


class Irreversible(TraceError):
    """Tracing has changed state that cannot be put back, so no live call may follow."""


class NotYet(TraceError):
    """This call cannot be traced, but the next may be."""


class ColdCache(NotYet):
    """A live call must first make something that the program keeps, such as an entry in a cache."""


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


class NoLoss(TypeError):
    """A `train_step`'s target has returned nothing that backward could start from."""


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


def changed_input(name: str, is_saved: bool = False) -> TraceSplitError:
    """`is_saved` says whether eager's backward reads it too."""
    but = "This" if is_saved else "Eager would not have saved it, but this"
    return TraceSplitError(
        f"{name} was modified between forward and backward, by an inplace operation or through "
        f".data or NumPy. {but} backward recomputes from it. Pass a clone, change it after "
        "backward, or raise the budget."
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
    """Turns a `RecordingFailed` back into the error that it wraps, which users should see."""
    try:
        yield
    except RecordingFailed as failure:
        error = failure.error
    else:
        return
    raise_original(error)


def raise_original(error: Exception) -> NoReturn:
    """Raises an error that was caught earlier, with the context that it had then."""
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context  # Raising it here has put the wrapper in its place.


def release_frames(error: BaseException) -> None:
    """Clears the finished frames that a handled error leads to, which hold the call's objects.

    From Python 3.12, those of a generator's `with` block form a cycle with the error.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        with contextlib.suppress(RuntimeError):  # The frame is still running.
            for each, _ in list(traceback.walk_stack(frame)):
                each.clear()


class Warner:
    """Gives each warning once for one compiled callable."""

    def __init__(self) -> None:
        self.given: set[object] = set()

    def __call__(self, key: object, message: str) -> None:
        if key not in self.given:
            self.given.add(key)
            warnings.warn(f"tracesplit: {message}", stacklevel=5)

    def unbounded(self, cause: str) -> None:
        message = f"The budget does not apply under {cause}. The results are still right."
        if cause == "create_graph":
            message += " To bound it, move autograd.grad inside the compiled function."
        self("unbounded", message)
