"""A line on stderr while planning takes long, if a person is watching."""

import contextlib
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator

_QUIET_FOR = 2.0
_TICK = 0.5

TRACING = "tracing"
MEASURING = "measuring ops"
SEARCHING = "searching for plans"

_thread = threading.local()


class Progress:
    def __init__(self, stage: str, subject: str, cause: str) -> None:
        self.stage, self.subject, self.cause = stage, subject, cause
        self.how_far: Callable[[], str] = str
        """Says how much of the stage is done. The ticker's thread calls it."""
        self.started = time.monotonic()
        self.is_over = threading.Event()
        self.width = 0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def write(self, text: str, end: str = "") -> None:
        line = ": ".join(filter(None, ("tracesplit", self.subject, text)))
        line += self.cause and f" ({' '.join(self.cause.split())})"
        if not end and not _is_notebook():  # A line that wraps could not be overwritten.
            line = line[: shutil.get_terminal_size().columns - 1]
        print(f"\r{line:<{self.width}}", end=end, file=sys.stderr, flush=True)
        self.width = max(self.width, len(line))

    def tick(self) -> None:
        self.is_over.wait(max(_QUIET_FOR - _TICK, 0))
        while not self.is_over.wait(_TICK):
            # A notebook's stream is a Python object, and a trace would take a change to it for
            # an effect of the program.
            if self.stage != TRACING or not _is_notebook():
                parts = self.stage, self.how_far(), f"{self.seconds:.0f} s"
                self.write(", ".join(filter(None, parts)))


def _is_notebook() -> bool:
    return type(sys.stderr).__module__.startswith("ipykernel")


def set_stage(stage: str) -> None:
    """Changes the line that this thread began last."""
    if progress := getattr(_thread, "progress", None):
        progress.stage, progress.how_far = stage, str


def set_how_far(stage: str, how_far: Callable[[], str]) -> None:
    """Adds a figure to the line, if it is at this stage. A trace measures ops too, for example."""
    if (progress := getattr(_thread, "progress", None)) and progress.stage == stage:
        progress.how_far = how_far


@contextlib.contextmanager
def shown(stage: str, subject: str = "", cause: str = "") -> Iterator[None]:
    """`subject` names the work, such as "trace 2", and `cause` says why it is needed."""
    if not (_is_notebook() or getattr(sys.stderr, "isatty", bool)()):
        yield
        return
    outer, _thread.progress = getattr(_thread, "progress", None), Progress(stage, subject, cause)
    progress, outcome = _thread.progress, "stopped after"
    ticker = threading.Thread(target=progress.tick, name="tracesplit-progress", daemon=True)
    ticker.start()
    try:
        yield
        outcome = "planned in"
    finally:
        _thread.progress = outer
        progress.is_over.set()
        ticker.join()
        if progress.width or progress.seconds > _QUIET_FOR:
            progress.write(f"{outcome} {progress.seconds:.1f} s", end="\n")
