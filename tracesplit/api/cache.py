"""The traces of one compiled callable, and how a call finds its own or else runs live."""

import functools
import logging
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from tracesplit import _torch, kernels, live, pipeline
from tracesplit.api import fallback, sharing
from tracesplit.api.cached_trace import CachedTrace, Path, PlainTrace, warn_once, warn_unbounded
from tracesplit.api.fallback import kind_of
from tracesplit.api.shared_trace import SharedTrace, within
from tracesplit.api.sized_trace import SizedTrace, Unfit
from tracesplit.errors import (
    BudgetError,
    Irreversible,
    NotYet,
    Overlapping,
    RecordingFailed,
    TraceError,
    TraceSplitError,
    as_original_error,
    is_out_of_memory,
)
from tracesplit.ir.modes import Diverged
from tracesplit.options import Options
from tracesplit.planner import Ladder
from tracesplit.planner.shared import Visit
from tracesplit.runtime import bridge
from tracesplit.runtime.step import Step
from tracesplit.tracer import LOCK, Call, History, active, ambient
from tracesplit.tracer.origins import Origins

MAX_TRACES = 64
_RETRACES_BEFORE_WARNING = 16
_MOST_ATTEMPTS = 8

logger = logging.getLogger("tracesplit")


@dataclass
class _GoLive(Exception):
    cause: str
    by_choice: bool = False
    """A trace was possible."""
    is_certain: bool = True
    """Otherwise tracing raised an error that eager may raise too."""


class Cache:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.traces: tuple[CachedTrace, ...] = ()
        """The most recently used first. Replaced whole, so that threads need no lock to read it."""
        self.last: Step | live.Summary | None = None
        self.splits: dict[Step | live.Summary, Any] = {}
        self.warned: set[Any] = set()
        self.fallback = fallback.Fallback(options)
        self.runner = live.Runner(options, functools.partial(warn_once, self.warned))
        self.sharer = None if options.shared is None else sharing.Sharer(options.shared)
        self.history = History()
        self.granted = 0
        """The largest limit that a share has come to."""
        self.times_traced = 0
        self.calls = 0

    def call(
        self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], module: Any = None
    ) -> Any:
        if _torch.is_tracing_with_dynamo():
            return torch.compiler.disable(self.call)(function, args, kwargs, module)
        if is_plain_call():
            return function(*args, **kwargs)
        state = ambient()
        if state[3] is None or _torch.forward_ad_active():
            warn_unbounded(self.warned, "torch.func transforms other than vmap, or forward AD")
            return function(*args, **kwargs)
        self.calls += 1
        call = args, kwargs, function
        if self.sharer is not None:
            visit = self.sharer.visit(call, module)
            try:
                result = self.run(call, state, visit)
            except BudgetError as error:
                visit.ledger.forecasts.clear()  # The next attempt takes small plans.
                raise error.adding(visit.explanation()) from None
            if hasattr(visit, "offer"):
                self.sharer.stay(visit, result)
            return result
        if type(budget := self.options.budget) is not int or self.options.saved_budget is not None:
            return self.run(call, state)
        first, result = _torch.sequence_number(), self.run(call, state)
        if (last := self.last) is not None and _torch.saved_tensor_hooks() is None:
            key = budget, last.device
            sharing.warn_of_several(key, result, first, last.held, last.peak, self.warned)
        return result

    def run(self, call: Call, state: Any, visit: Visit | None = None) -> Any:
        if self.options.mode == "live":
            return self.run_live(call, visit, 'It was compiled with mode="live".')
        if refusals := self.runner.history.refusals:
            self.fallback.note_refusals(refusals)
        if self.fallback.erratic and (cause := self.fallback.erratic.get(kind_of(call))):
            return self.run_live(call, visit, cause, by_choice=True)
        try:
            return self.run_traced(call, state, visit)
        except _GoLive as signal:
            cause, by_choice, is_certain = signal.cause, signal.by_choice, signal.is_certain
        if is_certain:
            warn_once(self.warned, "live", fallback.warning(cause, self.options))
        result = self.run_live(call, visit, cause, by_choice)
        if not by_choice:
            self.fallback.refused[kind_of(call)] = cause
        warn_once(self.warned, "live", fallback.warning(cause, self.options))
        return result

    def run_live(self, call: Call, visit: Visit | None, cause: str, by_choice: bool = False) -> Any:
        args, kwargs, function = call
        self.fallback.latest_choice = fallback.size_of(call) if by_choice else math.inf
        result = self.runner.call(function, args, kwargs, cause, visit)
        self.last = self.runner.last
        if self.sharer is not None and self.last is not None:
            self.sharer.devices = (self.last.device,)
        self.granted = max(self.granted, self.runner.history.granted or 0)
        return result

    def run_traced(self, call: Call, state: Any, visit: Visit | None) -> Any:
        paths: list[Path] = []
        for _ in range(_MOST_ATTEMPTS):
            traces = self.traces
            for trace in traces:
                if trace.guard.ambient != state or (paths and trace.contradicts(paths)):
                    continue
                bound = trace.guard.check(call)
                if isinstance(bound, int):
                    continue
                try:
                    if visit is None:
                        chain = trace.chain_for(bound, self.granted)
                        results = chain.step.forward(bound)
                    else:
                        assert isinstance(trace, SharedTrace) and self.sharer is not None
                        self.sharer.devices = trace.devices
                        chain, results = trace.forward_within(bound, visit)
                except Unfit as reason:
                    logger.info("sizes are no longer symbolic: %s", reason)
                    self.history.takes_sizes = False
                    self.traces = tuple(each for each in self.traces if each is not trace)
                    continue
                except Diverged as fork:
                    paths.append((*trace.expected[: fork.index], fork.actual))
                    continue
                except Overlapping as error:
                    self.refuse(call, error)
                except (RuntimeError, IndexError) as error:
                    is_ours = isinstance(error, TraceSplitError) or is_out_of_memory(error)
                    if is_ours or self.options.mode != "auto" or not trace.may_retry:
                        raise
                    cause = f"A kernel raised {error!r:.200}, and the program went on."
                    raise _GoLive(cause, by_choice=True, is_certain=False) from None
                result = bridge.attached(chain, bound, results)
                if trace is not self.traces[0]:
                    self.put_first(trace)
                trace.uses += 1
                self.last = chain.step
                if chain.share > self.granted:
                    self.granted = chain.share
                return result
            if kernels.is_measuring():  # Called by a custom op, for a thread that holds the lock.
                return call[2](*call[0], **call[1])
            with LOCK:
                if traces is self.traces:
                    self.add(call, paths, visit)
                    paths = []
        message = (
            "The program branches on a value that differs each time it is computed from the same "
            "inputs. Remove the branch, or do not read uninitialised memory."
        )
        self.refuse(call, TraceError(message))

    def refuse(self, call: Call, error: Exception) -> NoReturn:
        """The call cannot be traced. Another error than ours may be one that eager raises too."""
        if self.options.mode == "traced" or isinstance(error, Irreversible):
            with as_original_error():
                raise RecordingFailed(error)
        if not isinstance(error, TraceError):
            cause = f"Tracing it raised {error!r:.200}.{Origins.of_error(error)}"
            raise _GoLive(cause, is_certain=False)
        if isinstance(error, NotYet):
            raise _GoLive(str(error), by_choice=True)
        self.fallback.refused[kind_of(call)] = str(error)
        raise _GoLive(str(error))

    def add(self, call: Call, paths: list[Path], visit: Visit | None) -> None:
        if refusal := self.fallback.refused.get(kind_of(call)):
            raise _GoLive(refusal)
        cause, is_auto = self.cause(call, paths), self.options.mode == "auto"
        if is_auto and self.fallback.prefers_live(
            call, self.traces, self.times_traced >= MAX_TRACES
        ):
            cause = f"Its traces keep going unused, most recently because {cause}."
            if paths:
                self.fallback.erratic[kind_of(call)] = cause
            raise _GoLive(cause, by_choice=True)
        logger.info("tracing %s: %s", getattr(call[2], "__qualname__", "a callable"), cause)
        options = self.options if visit is None else within(self.options, visit)
        try:
            planned = pipeline.prepare(call, options, None, self.history, self.granted)
        except (RecordingFailed, TraceError) as error:
            self.refuse(call, error.error if isinstance(error, RecordingFailed) else error)
        kind: Any = SizedTrace if isinstance(planned, Ladder) else PlainTrace
        kind = kind if visit is None else SharedTrace
        self.keep(kind(planned, call, self.options, self.warned), cause)

    def put_first(self, trace: CachedTrace) -> None:
        self.traces = (trace, *(each for each in self.traces if each is not trace))

    def keep(self, trace: CachedTrace, cause: str) -> None:
        self.traces = self.traces[: MAX_TRACES - 1]
        self.put_first(trace)
        self.history.add(trace.program)
        self.times_traced += 1
        is_frequent = self.times_traced > MAX_TRACES or 2 * self.times_traced > self.calls
        if self.times_traced > _RETRACES_BEFORE_WARNING and is_frequent:
            warn_once(
                self.warned,
                "retracing",
                f"Traced {self.times_traced} times in {self.calls} calls, most recently because "
                f"{cause}. Pass changing numbers as tensors, and keep .item() and changing state "
                "outside the compiled function. The log names any line that pins a size.",
            )

    def cause(self, call: Call, paths: list[Path]) -> str:
        for trace in self.traces if paths else ():
            if not trace.guard.explain(call) and trace.contradicts(paths[-1:]):
                where = trace.branches[len(paths[-1]) - 1].origin.source
                return f"the tensor value read at {where} is now {paths[-1][-1][:60]}"
        return self.traces[0].guard.explain(call) if self.traces else "it is the first call"


def is_plain_call() -> bool:
    """Whether a compiled callable just runs. Inside another one, that one's limits apply."""
    if not torch.is_grad_enabled() or active.recorder is not None:
        return True
    if _torch.dispatch_mode_count() and live.is_watched():
        return True
    return os.environ.get("TRACESPLIT_DISABLE", "0") not in ("", "0")
