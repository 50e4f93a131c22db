"""Restores the thread's state after Ctrl-C.

`KeyboardInterrupt` can be raised between any two lines, also while a `with` block is half entered
or half exited. So no arrangement of `with` blocks is safe from it. Tracing, planning and live calls
note the thread's state before they begin, and set all of it again if they are interrupted.
"""

import contextlib
import gc
import sys
import traceback
from types import TracebackType

from tracesplit import compat
from tracesplit.errors import TraceError
from tracesplit.tracer.hollow import active
from tracesplit.tracer.python.code import Owner, owner_of


class RestoredIfInterrupted:
    def __enter__(self) -> None:
        if problem := compat.why_no_live_calls():  # `split` gets here before any other check.
            raise TraceError(problem)
        self.restore_torch = compat.saved_thread_state()
        self.patches, self.recorder = compat.patches_in_force(), active.recorder
        self.hook, self.is_collecting = sys.getprofile(), gc.isenabled()
        self.handled = sys.exception()

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if (interrupt := self._interrupt_behind(error)) is None:
            return
        _finish_open_blocks(error)
        if sys.getprofile() is not self.hook:
            sys.setprofile(self.hook if callable(self.hook) else None)
        self.restore_torch()
        compat.set_patches(self.patches)
        active.recorder = self.recorder
        if self.is_collecting:
            gc.enable()
        if isinstance(error, RuntimeError | IndexError | AssertionError):
            raise interrupt from None

    def _interrupt_behind(self, error: BaseException | None) -> BaseException | None:
        """Finds the interrupt, which the error of an outer, half-exited block can hide."""
        while error is not None and error is not self.handled:
            if not isinstance(error, Exception | GeneratorExit):
                return error
            error = error.__context__
        return None


def _finish_open_blocks(error: BaseException | None) -> None:
    """Frees the half-exited blocks in the traceback, which would otherwise exit much later."""
    report, sys.unraisablehook = sys.unraisablehook, lambda _: None
    try:
        while error is not None:
            for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
                if owner_of(frame.f_code.co_filename) is not Owner.USER:
                    with contextlib.suppress(RuntimeError):  # The frame is still running.
                        frame.clear()
            error = error.__context__
        gc.collect(1)  # What the call has made is young, and a full collection is slow.
    finally:
        sys.unraisablehook = report
