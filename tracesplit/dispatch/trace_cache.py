"""The traces of one callable, and the order in which a call is offered to them."""

import logging
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from tracesplit import kernels, pipeline, progress
from tracesplit.budget import Account
from tracesplit.dispatch.cached_trace import CachedTrace
from tracesplit.dispatch.fallback import MOST_UNUSED, Fallback, LiveReason, Miss, kind_of
from tracesplit.errors import RecordingFailed, TraceError, Warner
from tracesplit.options import Options
from tracesplit.planner import TracedCall, planning
from tracesplit.tracer import LOCK, Call, GlobalState, SizeHistory, global_state

MAX_TRACES = 64
_RETRACES_BEFORE_WARNING = 16
_MOST_ATTEMPTS = 8
_UNSTEADY = (
    "The program branches on a value that differs each time it is computed from the same inputs. "
    "Remove the branch, or do not read uninitialised memory."
)

logger = logging.getLogger("tracesplit")


class _Cause(NamedTuple):
    """Why no trace fits a call."""

    text: str
    site: str = ""
    """Equal for two changes of the same thing. Empty for a size, which can become a symbol."""
    modules: Iterable[torch.nn.Module] = ()
    """The modules that read the thing, if they are known."""
    is_continuous: bool = False
    """Whether the thing is a tensor's float, which is unlikely ever to have the same value."""


class TraceCache:
    def __init__(self, options: Options, warn: Warner) -> None:
        self.options, self.warn, self.fallback = options, warn, Fallback(options)
        self.traces: tuple[CachedTrace, ...] = ()
        """The cache, with the latest used trace first. Threads read it without the lock."""
        self.history = SizeHistory()
        self.calls = self.times_traced = 0
        self.latest_cause = ""
        """The site of the change that made the latest trace necessary."""
        self.has_settled = False
        """Whether the callable has given up further traces for good, in favour of its parts."""

    def candidates(
        self, call: Call, state: GlobalState, account: Account, misses: list[Miss]
    ) -> Iterator[CachedTrace | LiveReason]:
        """Yields the cached traces, then a new trace, and last the reason to run live.

        The caller appends each miss to `misses`, and that decides what comes next.
        """
        reason, attempts = self.fallback.reason_to_skip_traces(call), 0
        while reason is None:
            traces = self.traces
            for trace in traces:
                if trace.guard.state == state and not (misses and trace.is_ruled_out(misses)):
                    yield trace
                    if reason := self.after_miss(trace, misses[-1], call):
                        break
            else:
                if kernels.is_measuring():
                    return  # A custom op has made this call, for a thread that holds the lock.
                if (attempts := attempts + 1) > _MOST_ATTEMPTS:
                    reason = self.fallback.after_refusal(call, TraceError(_UNSTEADY))
                    break
                with LOCK:
                    if traces is self.traces:  # Otherwise another thread has just added a trace.
                        reason = self.add_trace(call, account, misses)
                        misses.clear()
                state = global_state()  # A process's first attention may have changed it.
        if not kernels.is_measuring():
            yield reason

    def after_miss(self, trace: CachedTrace, miss: Miss, call: Call) -> LiveReason | None:
        if miss.needs_fixed_sizes:
            logger.info("sizes are no longer symbolic: %s", miss.needs_fixed_sizes)
            self.history.takes_sizes = False
            self.traces = tuple(each for each in self.traces if each is not trace)
        if miss.refusal is not None:
            return self.fallback.after_refusal(call, miss.refusal)
        return miss.live_reason

    def add_trace(self, call: Call, account: Account, misses: list[Miss]) -> LiveReason | None:
        """Traces and plans the call, or returns the reason why it should run live."""
        if reason := self.fallback.known_refusal(call):
            return reason
        cause, is_full = self.cause_of_miss(call, misses), self.times_traced >= MAX_TRACES
        if self.is_futile(call, account, cause, is_full):
            modules = [*self.history.pinned_by, *cause.modules]
            pin = f" A size is pinned at {self.history.pinned_at}." * bool(self.history.pinned_at)
            text = f"Its traces keep going unused, most recently because {cause.text}.{pin}"
            reason = LiveReason(text, is_choice=True, modules=modules, is_lasting=True)
            if any(miss.branches for miss in misses):
                self.fallback.unsteady[kind_of(call)] = reason
            return reason
        logger.info("tracing %s: %s", self.name_of(call), cause.text)
        options = account.options_for_search()
        subject = f"trace {self.times_traced + 1} of {self.name_of(call).rpartition('>.')[2]}"
        try:
            with planning(progress.TRACING, subject, cause.text):
                search = pipeline.plan(self.traced(call, options), options)
        except RecordingFailed as failure:
            return self.fallback.after_refusal(call, failure.error)
        except TraceError as error:
            return self.fallback.after_refusal(call, error)
        self.traces = (CachedTrace(search, call, self.warn), *self.traces[: MAX_TRACES - 1])
        self.history.add(search.program)
        self.latest_cause = cause.site
        self.count_trace(cause.text)
        return None

    def is_futile(self, call: Call, account: Account, cause: _Cause, is_full: bool) -> bool:
        """Returns whether to stop tracing, since traces go unused and a live call would fit.

        A call that has modules stops sooner if its traces are tied to something that keeps
        changing, as it loses little by running those modules as parts.
        """
        unused = sum(trace.uses <= 1 for trace in self.traces)
        if self.options.mode != "auto" or not self.traces:
            return False
        will_recur = cause.is_continuous or cause.site == self.latest_cause != ""
        is_tied = will_recur or self.history.pinned_at is not None
        if is_tied and unused >= 2 and (self.options.is_part or self.traces[0].has_modules):
            self.has_settled = True
        if not (self.has_settled or is_full or unused >= MOST_UNUSED):
            return False
        outlooks = [trace.outlook for trace in reversed(self.traces)]
        return self.options.is_part or self.fallback.would_fit(call, account, outlooks)

    def name_of(self, call: Call) -> str:
        return getattr(call.function, "__qualname__", type(call.function).__name__)

    def traced(self, call: Call, options: Options) -> TracedCall:
        return pipeline.trace(call, options, self.history)

    def promote(self, used: CachedTrace) -> None:
        if used is not self.traces[0]:
            self.traces = (used, *(each for each in self.traces if each is not used))

    def count_trace(self, cause: str) -> None:
        self.times_traced += 1
        is_frequent = self.times_traced > MAX_TRACES or 2 * self.times_traced > self.calls
        if self.times_traced > _RETRACES_BEFORE_WARNING and is_frequent:
            self.warn(
                "retracing",
                f"Traced {self.times_traced} times in {self.calls} calls, most recently because "
                f"{cause}. Pass changing numbers as tensors, and keep .item() and changing state "
                "outside the compiled function. The log names any line that pins a size.",
            )

    def cause_of_miss(self, call: Call, misses: list[Miss]) -> _Cause:
        for miss in [each for each in misses if each.branches][-1:]:
            for trace in self.traces:
                if not trace.guard.explain(call) and trace.is_ruled_out([miss]):
                    where = trace.program.convention.branches[len(miss.branches) - 1].origin.source
                    text = f"the tensor value read at {where} is now {miss.branches[-1][:60]}"
                    modules = trace.program.modules_at(where) or ()
                    return _Cause(text, where, modules, "." in miss.branches[-1])
        if not self.traces:
            return _Cause("it is the first call")
        text = self.traces[0].guard.explain(call)
        return _Cause(text, "" if "shape" in text or "stride" in text else text)
