"""The loop that offers a call to each executor in turn, and the live call that ends it."""

import os
from typing import Any

import torch

from tracesplit import budget, compat, live
from tracesplit.budget import Account
from tracesplit.dispatch.fallback import LiveReason, Miss
from tracesplit.dispatch.parts import Parts, PartsOfCall
from tracesplit.dispatch.trace_cache import TraceCache
from tracesplit.errors import BudgetError, TraceError, Warner
from tracesplit.options import Options
from tracesplit.runtime.step import Step
from tracesplit.tracer import Call, active, global_state


class Dispatcher(TraceCache):
    """Runs the calls of one compiled callable."""

    def __init__(self, options: Options) -> None:
        super().__init__(options, Warner())
        self.budget = budget.for_options(options, self.warn)
        self.runner = live.Runner(options, self.warn)
        self.parts = Parts(options, self.runner.history)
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
        self.fallback.note_budget_errors(self.runner.history.refusals)
        misses: list[Miss] = []
        with self.budget.admit(call, module) as account:
            for executor in self.candidates(call, state, account, misses):
                if isinstance(executor, LiveReason):
                    result = self.run_live(call, account, executor)
                elif type(result := executor.run(call, account)) is not Miss:
                    self.promote(executor)
                if type(result) is not Miss:
                    self.last = account.ran
                    return account.until_backward(result)
                misses.append(result)
        return call.run()  # No executor is offered while a kernel is being measured.

    def run_live(self, call: Call, account: Account, reason: LiveReason) -> Any:
        """Runs the user's Python, and so cannot miss."""
        parts = PartsOfCall(self.parts, reason)
        self.fallback.note_live_call(call, reason)
        try:
            with parts.patched():
                result, account.ran = self.runner.call(call, account.record)
        except BudgetError as error:
            if self.options.mode == "live":
                raise
            raise error.adding(f"The call runs live. {reason.text}") from None
        if not (reason.is_certain or reason.is_choice):
            self.fallback.refuse(call, reason)
        account.ran.cause = reason.text + parts.description(call)
        if self.options.mode != "live":
            self.warn("live", _live_warning(self.options, account.ran.cause))
        return result


def _live_warning(options: Options, cause: str) -> str:
    gains = ["skip all your Python", "refuse a budget before the step"]
    gains += [] if options.exact else ["chunk any large value"]
    return (
        f"This call runs live, with eager's results. {cause} A trace would "
        f"{', '.join(gains[:-1])} and {gains[-1]}. Filter this warning to silence it."
    )


def is_plain_call() -> bool:
    """Whether a compiled callable just runs. Inside another one, that one's limits apply."""
    if _is_switched_off() or active.recorder is not None or compat.why_no_live_calls():
        return True
    return bool(compat.dispatch_mode_count()) and live.is_watched()


def _is_switched_off() -> bool:
    return not torch.is_grad_enabled() or os.environ.get("TRACESPLIT_DISABLE", "0") not in ("", "0")
