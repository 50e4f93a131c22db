"""The loop that offers a call to each executor in turn, and the live call that ends it."""

import functools
import os
from typing import Any

import torch

from tracesplit import budget, compat, kernels, live
from tracesplit.budget import Account
from tracesplit.dispatch.evaluation import Outline, PlainPeaks
from tracesplit.dispatch.fallback import LiveReason, Miss
from tracesplit.dispatch.parts import Parts, PartsOfCall
from tracesplit.dispatch.trace_cache import TraceCache
from tracesplit.errors import BudgetError, TraceError, Warner
from tracesplit.kernels import offloading
from tracesplit.limits import Limit, format_bytes
from tracesplit.options import Options
from tracesplit.runtime.step import Step
from tracesplit.tracer import Call, active, global_state

_UNKNOWN_PEAK = LiveReason("It cannot be traced.", is_choice=True, modules=())


class Dispatcher(TraceCache):
    """Runs the calls of one compiled callable."""

    def __init__(self, options: Options, warn: Warner | None = None) -> None:
        super().__init__(options, warn or Warner())
        self.budget = budget.for_options(options, self.warn)
        self.runner = live.Runner(options, self.warn)
        self.parts = Parts(options, self.runner.history)
        self.host_pool = offloading.HostPool(options.offload) if options.offload else None
        self.last: Step | live.Summary | None = None
        """What ran the latest call."""

    @functools.cached_property
    def evaluator(self) -> "Evaluator | None":
        """Runs the calls with gradients off, if the budget is in bytes."""
        options = self.options
        limit = options.budget if options.shared is None else options.shared._limit
        if limit is None or limit.nbytes is None:
            return None
        mode = "live" if options.mode == "live" else "auto"
        own = Options(Limit(limit.nbytes, is_soft=True), exact=options.exact, mode=mode)
        return Evaluator(own, self.warn)

    def call(self, call: Call, module: torch.nn.Module | None = None) -> Any:
        if compat.is_tracing_with_dynamo():
            return torch.compiler.disable(self.call)(call, module)
        if not torch.is_grad_enabled() and (evaluator := self.evaluator) and _is_evaluation():
            result, ran = evaluator.evaluate(call)
            self.last = ran or self.last
            return result
        if is_plain_call():
            if (problem := compat.why_no_live_calls()) and not _is_switched_off():
                if self.options.mode == "traced":
                    raise TraceError(problem)
                self.warn("missing", f"The budget does not apply to this call. {problem}")
            return call.run()
        if self.host_pool is None:
            return self.run(call, module)
        with offloading.using(self.host_pool):
            result = self.run(call, module)
        if self.last is not None:
            warn_of_idle_offload(self.options, self.last.device, self.warn)
        return result

    def run(self, call: Call, module: torch.nn.Module | None) -> Any:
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
        if self.options.mode != "live" and torch.is_grad_enabled():
            self.warn("live", _live_warning(self.options, account.ran.cause))
        return result


class Evaluator(Dispatcher):
    """Runs calls with gradients off. They are planned only if they would pass the budget."""

    def __init__(self, options: Options, warn: Warner) -> None:
        super().__init__(options, warn)
        self.peaks = PlainPeaks(options)
        self.parts.are_possible &= not options.exact

    def evaluate(self, call: Call) -> tuple[Any, Step | live.Summary | None]:
        """Returns the result, and what ran the call if that has brought it within the budget."""
        outline, limit = Outline.of(call), self.peaks.limit
        if fits := self.peaks.fits(call, outline):
            return call.run(), None
        if fits is None:
            account = self.budget.admit(call, None)
            result, ran = self.run_live(call, account, _UNKNOWN_PEAK), account.ran
            self.peaks.note(outline, ran.eager_peak)
        else:
            result, ran = self.run(call, None), self.last
        if ran.peak > limit:
            cure = "Return less, such as only the loss" + ", pass exact=False" * self.options.exact
            self.warn(
                "evaluation",
                f"A call with gradients off has passed budget={format_bytes(limit)}, since no plan "
                f"takes less than {format_bytes(ran.peak)}. {cure}, or use a smaller batch.",
            )
        return result, ran if ran.peak <= limit < ran.eager_peak else None


def _live_warning(options: Options, cause: str) -> str:
    gains = ["skip all your Python", "refuse a budget before the step"]
    gains += [] if options.exact else ["chunk any large value"]
    return (
        f"This call runs live, with eager's results. {cause} A trace would "
        f"{', '.join(gains[:-1])} and {gains[-1]}. Filter this warning to silence it."
    )


def warn_of_idle_offload(options: Options, device: torch.device, warn: Warner) -> None:
    if options.offload and not offloading.has_own_memory(device):
        warn("offload", f"offload does nothing on {device}, whose memory is the host's own.")


def is_plain_call() -> bool:
    """Whether a compiled callable just runs. Inside another one, that one's limits apply."""
    return _is_switched_off() or _cannot_be_planned()


def _is_evaluation() -> bool:
    """A call that a custom Function or a backward makes with gradients off is part of training."""
    if _is_disabled() or _cannot_be_planned():
        return False
    if compat.in_custom_forward() or compat.backward_id() != -1:
        return False
    is_observed = compat.dispatch_mode_count() or torch.jit.is_tracing()
    is_transformed = compat.transforms_active() or compat.forward_ad_active()
    return not (is_observed or is_transformed or kernels.is_measuring())


def _cannot_be_planned() -> bool:
    if active.recorder is not None or compat.why_no_live_calls():
        return True
    return bool(compat.dispatch_mode_count()) and live.is_watched()


def _is_switched_off() -> bool:
    return not torch.is_grad_enabled() or _is_disabled()


def _is_disabled() -> bool:
    return os.environ.get("TRACESPLIT_DISABLE", "0") not in ("", "0")
