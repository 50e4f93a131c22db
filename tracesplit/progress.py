"""A line on stderr while planning takes long, if a person is watching."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

_QUIET_FOR = 2.0
_TICK = 0.5

TRACING = "tracing"
MEASURING = "measuring ops"
SEARCHING = "searching for plans"

_thread = threading.local()


class Progress:
    def __init__(self, stage: str) -> None:
        self.stage = stage
        self.started = time.monotonic()
        self.is_over = threading.Event()
        self.width = 0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def write(self, text: str, end: str = "") -> None:
        line = f"tracesplit: {text}"
        print(f"\r{line:<{self.width}}", end=end, file=sys.stderr, flush=True)
        self.width = max(self.width, len(line))

    def tick(self) -> None:
        self.is_over.wait(max(_QUIET_FOR - _TICK, 0))
        while not self.is_over.wait(_TICK):
            # A notebook's stream is a Python object, and a trace would take a change to it for
            # an effect of the program.
            if self.stage != TRACING or not _is_notebook():
                self.write(f"{self.stage}, {self.seconds:.0f} s")


def _is_notebook() -> bool:
    return type(sys.stderr).__module__.startswith("ipykernel")


def set_stage(stage: str) -> None:
    """Changes the line that this thread began last."""
    if progress := getattr(_thread, "progress", None):
        progress.stage = stage


@contextlib.contextmanager
def shown(stage: str) -> Iterator[None]:
    _thread.progress = progress = Progress(stage)
    if not (_is_notebook() or getattr(sys.stderr, "isatty", bool)()):
        yield
        return
    ticker = threading.Thread(target=progress.tick, name="tracesplit-progress", daemon=True)
    ticker.start()
    outcome = "stopped after"
    try:
        yield
        outcome = "planned in"
    finally:
        progress.is_over.set()
        ticker.join()
        if progress.width or progress.seconds > _QUIET_FOR:
            progress.write(f"{outcome} {progress.seconds:.1f} s", end="\n")
