"""The block inside which all tracing, planning and lowering runs."""

import contextlib
from collections.abc import Iterator

from tracesplit import progress
from tracesplit.ir.loader import no_collections
from tracesplit.kernels.devices import release_host_memory
from tracesplit.tracer.interrupts import RestoredIfInterrupted


@contextlib.contextmanager
def planning(stage: str = progress.MEASURING, subject: str = "", cause: str = "") -> Iterator[None]:
    """Shows progress, pauses the garbage collector, and gives freed memory back afterwards."""
    try:
        with RestoredIfInterrupted(), no_collections(), progress.shown(stage, subject, cause):
            yield
    finally:
        release_host_memory()
