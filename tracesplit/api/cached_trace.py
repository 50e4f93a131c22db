"""One trace of a compiled callable, with a plan for each kind of backward that it has met."""

import abc
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

from tracesplit import pipeline
from tracesplit.api.fallback import LiveOutlook
from tracesplit.errors import (
    BudgetError,
    RecordingFailed,
)
from tracesplit.options import Options, format_bytes
from tracesplit.runtime.chain import Chain
from tracesplit.runtime.step import Step
from tracesplit.tracer import LOCK, Call, Cotangents, Program

Path = tuple[str, ...]
"""The tensor values that a call was seen to have, in the order in which Python reads them."""


class CachedTrace(abc.ABC):
    def __init__(
        self, program: Program, outlook: LiveOutlook, options: Options, warned: set[Any]
    ) -> None:
        self.uses, self.outlook, self.program, self.options = 0, outlook, program, options
        self.guard = program.convention.guard
        self.branches = program.convention.branches
        self.expected: Path = tuple(branch.expected for branch in self.branches)
        self.listener: Any = _Listener(weakref.ref(self), options, warned)
        self.wanted: Cotangents | None = None
        """The cotangents that the last backward brought, if they were not planned for."""
        self.has_unbounded_backward = False
        self.may_retry = not any(op.modes.awaited for op in program.forward.forward)
        """A second forward would make this rank's collectives differ from the others'."""

    @abc.abstractmethod
    def chain_for(self, bound: list[Any], granted: int) -> Chain:
        """`granted` is the largest limit that a share has come to."""

    @abc.abstractmethod
    def known_chains(self) -> Iterable[Chain]: ...

    def contradicts(self, paths: list[Path]) -> bool:
        expected = self.expected
        return any(
            expected[: len(seen) - 1] == seen[:-1] and expected[: len(seen)] != seen
            for seen in paths
        )


class PlainTrace(CachedTrace):
    """For one size."""

    def __init__(self, step: Step, call: Call, options: Options, warned: set[Any]) -> None:
        super().__init__(
            step.program, LiveOutlook(step.program, step.choice, call), options, warned
        )
        self.current = Chain(step, self.listener)
        self.chains = {step.cotangents: self.current}

    def known_chains(self) -> Iterable[Chain]:
        return self.chains.values()

    def chain_for(self, bound: list[Any], granted: int) -> Chain:
        if self.wanted is not None:
            with LOCK:
                self.switch(bound, granted)
        return self.current

    def switch(self, bound: list[Any], granted: int) -> None:
        wanted, self.wanted = self.wanted, None
        if wanted is None:
            return
        if wanted not in self.chains:
            try:
                step = pipeline.replan(self.program, wanted, bound, self.options, granted)
                self.chains[wanted] = Chain(step, self.listener)
            except BudgetError:
                if subset(wanted) != subset(self.current.step.cotangents):
                    raise
                self.chains[wanted] = self.current
            except RecordingFailed:
                self.chains[wanted] = self.current  # Its backward cannot be traced again.
        self.current = self.chains[wanted]


class _Listener:
    """Hears from backward. A graph holds it, so it must not hold the cache."""

    def __init__(self, trace: weakref.ref[CachedTrace], options: Options, warned: set[Any]) -> None:
        self.trace, self.options, self.warned = trace, options, warned
        self.room: float | None = None
        """Under a shared budget, that of the latest call."""

    def unplanned(self, step: Step, cotangents: Cotangents, peak: int) -> None:
        if (trace := self.trace()) is not None:
            trace.wanted = cotangents
        limit = step.choice.limit("peak") if self.room is None else self.room
        is_other = subset(cotangents) != subset(step.cotangents)
        if limit is not None and peak > limit:
            cause = "from other outputs" if is_other else "with other strides in its cotangents"
            warn_once(
                self.warned,
                subset(cotangents),
                f"Backward ran {cause} than planned, and may exceed the budget this once: about "
                f"{format_bytes(peak)} for {format_bytes(limit)}. Later calls plan for it.",
            )

    def unbounded(self, cause: str) -> None:
        if (trace := self.trace()) is not None:
            trace.has_unbounded_backward = True
        warn_unbounded(self.warned, cause)


def subset(cotangents: Cotangents) -> tuple[bool, ...]:
    return tuple(cotangent is not None for cotangent in cotangents)


def warn_once(warned: set[Any], key: Any, message: str) -> None:
    if key not in warned:
        warned.add(key)
        warnings.warn(f"tracesplit: {message}", stacklevel=5)


def warn_unbounded(warned: set[Any], cause: str) -> None:
    message = f"The budget does not apply under {cause}. The results are still right."
    if cause == "create_graph":
        message += " To bound it, move autograd.grad inside the compiled function."
    warn_once(warned, "unbounded", message)
