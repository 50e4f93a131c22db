"""One trace of a compiled callable, with a plan for each kind of backward that it has met."""

import warnings
import weakref
from typing import Any

from tracesplit import pipeline
from tracesplit.api import fallback
from tracesplit.errors import (
    BudgetError,
    RecordingFailed,
)
from tracesplit.options import Options, format_bytes
from tracesplit.runtime.chain import Chain
from tracesplit.runtime.step import Step
from tracesplit.tracer import LOCK, Call, Cotangents

Path = tuple[str, ...]
"""The tensor values that a call was seen to have, in the order in which Python reads them."""


class CachedTrace:
    def __init__(self, step: Step, call: Call, options: Options, warned: set[Any]) -> None:
        self.uses, self.outlook = 0, fallback.LiveOutlook(step, call)
        self.program = step.program
        self.guard = step.convention.guard
        self.branches = step.convention.branches
        self.expected: Path = tuple(branch.expected for branch in self.branches)
        self.options = options
        self.listener: Any = _Listener(weakref.ref(self), options, warned)
        self.chains = {step.cotangents: Chain(step, self.listener)}
        self.current = self.chains[step.cotangents]
        self.wanted: Cotangents | None = None

    def switch(self, bound: list[Any]) -> None:
        """Takes up the plan for the cotangents that the last backward brought."""
        with LOCK:
            wanted, self.wanted = self.wanted, None
            if wanted is None:
                return
            if wanted not in self.chains:
                try:
                    step = pipeline.replan(self.program, wanted, bound, self.options)
                    self.chains[wanted] = Chain(step, self.listener)
                except BudgetError:
                    if _subset(wanted) != _subset(self.current.step.cotangents):
                        raise
                    self.chains[wanted] = self.current
                except RecordingFailed:
                    self.chains[wanted] = self.current  # Its backward cannot be traced again.
            self.current = self.chains[wanted]

    def contradicts(self, paths: list[Path]) -> bool:
        expected = self.expected
        return any(
            expected[: len(seen) - 1] == seen[:-1] and expected[: len(seen)] != seen
            for seen in paths
        )


class _Listener:
    """Hears from backward. A graph holds it, so it must not hold the cache."""

    def __init__(self, trace: weakref.ref[CachedTrace], options: Options, warned: set[Any]) -> None:
        self.trace, self.options, self.warned = trace, options, warned

    def unplanned(self, step: Step, cotangents: Cotangents, peak: int) -> None:
        if (trace := self.trace()) is not None:
            trace.wanted = cotangents
        limit = step.choice.limit("peak")
        is_other = _subset(cotangents) != _subset(step.cotangents)
        if limit is not None and (is_other or peak > limit):
            cause = "from other outputs" if is_other else "with other strides in its cotangents"
            warn_once(
                self.warned,
                _subset(cotangents),
                f"Backward ran {cause} than planned, and may exceed the budget this once: about "
                f"{format_bytes(peak)} for {format_bytes(limit)}. Later calls plan for it.",
            )

    def unbounded(self, cause: str) -> None:
        warn_unbounded(self.warned, cause)


def _subset(cotangents: Cotangents) -> tuple[bool, ...]:
    return tuple(cotangent is not None for cotangent in cotangents)


def warn_once(warned: set[Any], key: Any, message: str) -> None:
    if key not in warned:
        warned.add(key)
        warnings.warn(f"tracesplit: {message}", stacklevel=5)


def warn_unbounded(warned: set[Any], cause: str) -> None:
    message = f"The budget does not apply under {cause}. The results are still right."
    warn_once(warned, "unbounded", message)
