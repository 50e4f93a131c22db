"""Remembers which calls run live and why, and predicts whether a live call would fit."""

import math
import traceback
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from tracesplit import compat, costs, partitioner
from tracesplit.budget import Account
from tracesplit.errors import (
    ColdCache,
    Irreversible,
    NoLoss,
    NotYet,
    TraceError,
    raise_original,
    release_frames,
)
from tracesplit.options import Options
from tracesplit.planner import SearchResult
from tracesplit.tracer import Call
from tracesplit.tracer.python import fields
from tracesplit.tracer.python.origins import Origins, modules_in

MOST_UNUSED = 4
"""After this many traces that went unused, or that a cold cache stopped, tracing is given up."""
_MARGIN = 1.2
"""A live call needs this much more than a plan, as it cannot reuse buffers or look ahead."""


class LiveReason(NamedTuple):
    text: str
    is_choice: bool = False
    """Whether a trace was possible, so that a later call of the same kind may get one."""
    is_certain: bool = True
    """Otherwise tracing raised an error, which the live call will raise too if eager does."""
    modules: Sequence[Any] | None = None
    """The modules that share the cause. None if the cause will pass, so that no parts are tried."""
    is_lasting: bool = False
    """Whether a choice will stand for later calls too."""


class Miss(NamedTuple):
    """Why a cached trace did not run a call. With no field set, the guard rejected the call."""

    branches: tuple[str, ...] = ()
    """The tensor values that Python would read, up to the first that the trace did not expect."""
    needs_fixed_sizes: str = ""
    """Why the trace cannot serve with symbols for its sizes."""
    refusal: TraceError | None = None
    live_reason: LiveReason | None = None


def kind_of(call: Call) -> tuple[Any, ...]:
    """Calls of one kind are taken to meet the same refusal."""
    given = frozenset(name for name, item in call.kwargs.items() if item is not None)
    owner = getattr(call.function, "__self__", call.function)
    return len(call.args), given, getattr(owner, "training", None)


def _elements_in(call: Call) -> int:
    with compat.no_torch_function():
        return max(sum(t.numel() for t in fields.arguments_in(call.args, call.kwargs)), 1)


class LiveOutlook:
    """Predicts from a trace whether a call like the traced one would fit its limits live."""

    def __init__(self, search: SearchResult, call: Call) -> None:
        self.kept, self.choice, self.size = search.kept_by_live, search.choice, _elements_in(call)

    @cached_property
    def floor(self) -> int:
        """The smallest peak without a trace's rewrites, and with all that a live call keeps."""
        priced = costs.with_overrides(self.choice.eager.priced, self.choice.options.save, ())
        opaque = {priced.number[value] for value in self.kept if value in priced.number}
        problem = priced.problem.pinning(lambda task: not opaque.isdisjoint(task.writes))
        return (partitioner.best_plan(problem, 0) or self.choice.eager.plan).peak

    def fits(self, options: Options, size: int) -> bool:
        """Under "auto", `options.budget` is the device's free memory."""
        choice, budget = self.choice, options.budget
        is_shared = options.shared is not None and options.shared._limit is not None
        if (options.saved_budget is not None or is_shared) and self.kept:
            return False
        if is_shared or budget is None:
            return not is_shared or options.exact
        if budget.is_min:
            return choice.chosen.priced is choice.versions[0]
        growth = max(size / self.size, 1) ** 2  # Attention grows with the square of a length.
        eager = choice.eager.plan.peak
        target = budget.at(eager * growth).target / (growth * _MARGIN)
        return (budget.share or 0) >= 1 or eager <= target or self.floor <= target


class Fallback:
    """Remembers why calls have run live, by their kind."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.refused: dict[tuple[Any, ...], LiveReason] = {}
        """The kinds of call that cannot be traced."""
        self.unsteady: dict[tuple[Any, ...], LiveReason] = {}
        """The kinds whose branches keep changing. Trying a trace would waste part of a forward."""
        self.latest_choice: float = math.inf
        """The size of the latest live call, if it ran live by choice."""
        self.too_large: float = math.inf
        """The least size at which a call that ran live by choice did not fit."""
        self.budget_errors = self.cold_caches = 0

    def note_budget_errors(self, count: int) -> None:
        """`count` is how many the live calls have raised, in forward or in backward."""
        if count > self.budget_errors:
            self.budget_errors, self.too_large = count, min(self.too_large, self.latest_choice)
            self.unsteady.clear()

    def note_live_call(self, call: Call, reason: LiveReason) -> None:
        self.latest_choice = _elements_in(call) if reason.is_choice else math.inf

    def reason_to_skip_traces(self, call: Call) -> LiveReason | None:
        if self.options.mode == "live":
            return _ASKED_FOR
        if compat.missing_for_traces:
            return self.after_refusal(call, TraceError(compat.why_no_traces()))
        if not compat.has_subclass_functions():
            return self.after_refusal(call, NotYet("It was made with torch functions off."))
        return self.unsteady.get(kind_of(call)) if self.unsteady else None

    def known_refusal(self, call: Call) -> LiveReason | None:
        return self.refused.get(kind_of(call))

    def would_fit(self, call: Call, account: Account, outlooks: Sequence[LiveOutlook]) -> bool:
        """Returns whether the call would keep its limits if it ran live."""
        size, largest = _elements_in(call), max(outlooks, key=lambda each: each.size)
        return size < self.too_large and largest.fits(account.options_for_search(), size)

    def refuse(self, call: Call, reason: LiveReason) -> None:
        """Makes later calls of this kind run live. The reason must not keep modules alive."""
        self.refused[kind_of(call)] = LiveReason(reason.text, modules=())

    def after_refusal(self, call: Call, error: Exception) -> LiveReason:
        """Returns the reason for a call whose tracing raised `error`, or raises if none may run."""
        if self.options.mode == "traced" or isinstance(error, Irreversible | NoLoss):
            raise_original(error)
        modules = modules_in(traceback.walk_tb(error.__traceback__))
        if not isinstance(error, TraceError):
            text = f"Tracing it raised {error!r:.200}.{Origins.of_error(error)}"
            release_frames(error)
            return LiveReason(text, is_certain=False, modules=modules)
        release_frames(error)
        self.cold_caches += isinstance(error, ColdCache)
        if isinstance(error, NotYet) and self.cold_caches <= MOST_UNUSED:
            return LiveReason(str(error), is_choice=True)
        self.refuse(call, reason := LiveReason(str(error), modules=modules))
        return reason


_ASKED_FOR = LiveReason('It was compiled with mode="live".')
