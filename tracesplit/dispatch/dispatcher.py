"""The loop that offers a call to each executor in turn, and the cache of traces."""

import logging
import os
from collections.abc import Iterator
from typing import Any

import torch

from tracesplit import budget, compat, kernels, live, pipeline
from tracesplit.budget import Account
from tracesplit.dispatch.cached_trace import CachedTrace
from tracesplit.dispatch.fallback import Fallback, LiveCall, LiveReason, Miss
from tracesplit.errors import RecordingFailed, TraceError, Warner
from tracesplit.options import Options
from tracesplit.planner import planning
from tracesplit.runtime.step import Step
from tracesplit.tracer import LOCK, Call, GlobalState, SizeHistory, active, global_state

MAX_TRACES = 64
_RETRACES_BEFORE_WARNING = 16
_MOST_ATTEMPTS = 8
_UNSTEADY = (
    "The program branches on a value that differs each time it is computed from the same inputs. "
    "Remove the branch, or do not read uninitialised memory."
)

logger = logging.getLogger("tracesplit")


class Dispatcher:
    """Runs the calls of one compiled callable."""

    def __init__(self, options: Options) -> None:
        self.options, self.warn = options, Warner()
        self.budget = budget.for_options(options, self.warn)
        self.fallback = Fallback(options, self.warn)
        self.traces: tuple[CachedTrace, ...] = ()
        """The cache, with the latest used trace first. Threads read it without the lock."""
        self.history = SizeHistory()
        self.calls = self.times_traced = 0
        self.last: Step | live.Summary | None = None
        """What ran the latest call."""

    def call(self, call: Call, module: torch.nn.Module | None = None) -> Any:
        if compat.is_tracing_with_dynamo():
            return torch.compiler.disable(self.call)(call, module)
        if is_plain_call():
            if (problem := compat.why_no_live_calls()) and not _is_switched_off():
                if self.options.mode == "traced":
                    raise TraceError(problem)
                self.warn("missing", f"The budget does not apply to this call. {problem}")
            return call.run()
        state = global_state()
        if state.vmap is None or compat.forward_ad_active():
            self.warn.unbounded("torch.func transforms other than vmap, or forward AD")
            return call.run()
        self.calls += 1
        misses: list[Miss] = []
        with self.budget.admit(call, module) as account:
            for executor in self.candidates(call, state, account, misses):
                result = executor.run(call, account)
                if type(result) is not Miss:
                    self.note_use(executor, account)
                    return account.until_backward(result)
                misses.append(result)
        return call.run()  # No executor is offered while a kernel is being measured.

    def candidates(
        self, call: Call, state: GlobalState, account: Account, misses: list[Miss]
    ) -> Iterator[CachedTrace | LiveCall]:
        """Yields the cached traces, then a new trace, and last a live call, which cannot miss.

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
        yield LiveCall(self.fallback, reason)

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
        outlooks = [(trace.uses, trace.outlook) for trace in self.traces]
        if reason := self.fallback.reason_not_to_trace(
            call, account, outlooks, is_full, cause, misses
        ):
            return reason
        logger.info("tracing %s: %s", getattr(call.function, "__qualname__", "a callable"), cause)
        options = account.options_for_search()
        try:
            with planning():
                search = pipeline.plan(pipeline.trace(call, options, self.history), options)
        except RecordingFailed as failure:
            return self.fallback.after_refusal(call, failure.error)
        except TraceError as error:
            return self.fallback.after_refusal(call, error)
        self.traces = (CachedTrace(search, call, self.warn), *self.traces[: MAX_TRACES - 1])
        self.history.add(search.program)
        self.count_trace(cause)
        return None

    def note_use(self, executor: CachedTrace | LiveCall, account: Account) -> None:
        self.last = account.ran
        if type(executor) is CachedTrace and executor is not self.traces[0]:
            self.traces = (executor, *(each for each in self.traces if each is not executor))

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

    def cause_of_miss(self, call: Call, misses: list[Miss]) -> str:
        for miss in [each for each in misses if each.branches][-1:]:
            for trace in self.traces:
                if not trace.guard.explain(call) and trace.is_ruled_out([miss]):
                    where = trace.program.convention.branches[len(miss.branches) - 1].origin.source
                    return f"the tensor value read at {where} is now {miss.branches[-1][:60]}"
        return self.traces[0].guard.explain(call) if self.traces else "it is the first call"


def is_plain_call() -> bool:
    """Whether a compiled callable just runs. Inside another one, that one's limits apply."""
    if _is_switched_off() or active.recorder is not None or compat.why_no_live_calls():
        return True
    return bool(compat.dispatch_mode_count()) and live.is_watched()


def _is_switched_off() -> bool:
    return not torch.is_grad_enabled() or os.environ.get("TRACESPLIT_DISABLE", "0") not in ("", "0")
