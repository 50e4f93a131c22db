"""One trace of a compiled callable, with its plans, and how a call selects one of them."""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from tracesplit import compat, pipeline
from tracesplit.budget import Account
from tracesplit.dispatch.fallback import LiveOutlook, LiveReason, Miss
from tracesplit.errors import (
    BudgetError,
    Overlapping,
    RecordingFailed,
    TraceSplitError,
    Warner,
    as_original_error,
    is_out_of_memory,
)
from tracesplit.ir import Layout
from tracesplit.ir.layouts import strides_like
from tracesplit.ir.modes import Diverged
from tracesplit.kernels.devices import devices_of
from tracesplit.limits import Limit, format_bytes
from tracesplit.planner import GeneralPlan, PlanSet, SearchResult, SizedPlan, TracedCall, planning
from tracesplit.planner.plan_set import MOST_SIZES
from tracesplit.runtime import bridge
from tracesplit.runtime.chain import Chain
from tracesplit.runtime.eviction import evictable_forward
from tracesplit.runtime.step import Step
from tracesplit.tracer import LOCK, Bound, Call, Cotangents

_REJECTED = Miss()
_OTHER_SIZES = "the call's sizes or its room are far from those of the known plans"
_OTHER_KIND = "backward was not of the kind that was planned"


class _NeedsFixedSizes(Exception):
    """The trace's backward would have to be planned anew at each size."""


class CachedTrace:
    """A trace has one set of plans for each kind of backward that it has met.

    A kind of backward is given by its cotangents: which outputs get one, and with what strides. A
    call is planned for the kind that came last, since a training loop repeats itself. If the budget
    has been passed since kinds alternate, or since the graph is retained, forward saves the least
    from then on, which leaves room for any backward.
    """

    def __init__(self, search: SearchResult, call: Call, warn: Warner) -> None:
        self.program, self.guard = search.program, search.program.convention.guard
        self.uses, self.outlook = 0, LiveOutlook(search, call)
        self.devices = devices_of(self.program.forward.forward)
        self.has_modules = any(op.origin.module for op in self.program.forward.forward)
        self.may_retry = not any(op.modes.awaited for op in self.program.forward.forward)
        """A second forward would make this rank's collectives differ from the other ranks'."""
        self.expected = tuple(branch.expected for branch in self.program.convention.branches)
        self.usual = self.current = PlanSet(search)
        self.plan_sets = {(search.cotangents, False): self.usual}
        self.listener = _Listener(warn)
        self.code: weakref.WeakKeyDictionary[GeneralPlan, Callable[[SizedPlan, int], Chain]]
        self.code = weakref.WeakKeyDictionary()
        self.chains: dict[SizedPlan, Chain] = {}
        self.selected: dict[tuple[int, ...], Chain] = {}
        """Under a budget that is not shared, equal sizes select the same plan."""

    def is_ruled_out(self, misses: Sequence[Miss]) -> bool:
        """Whether other traces have shown that the call takes another branch than this one."""
        return any(
            self.expected[: len(seen) - 1] == seen[:-1] and self.expected[: len(seen)] != seen
            for seen in (miss.branches for miss in misses if miss.branches)
        )

    def run(self, call: Call, account: Account) -> Any:
        """Returns the call's result, or a `Miss`."""
        bound = self.guard.check(call)
        if isinstance(bound, int):
            return _REJECTED
        with self.program.convention.plainly():
            return self.run_bound(bound, account)

    def run_bound(self, bound: Bound, account: Account) -> Any:
        part: Any = account if account.options.is_part else None
        if part is not None and (miss := part.why_not(self.program, bound)):
            return miss
        try:
            if part is not None:
                results = part.forward(chain := self.chain_for(bound, account), bound)
            elif account.record is not None:
                chain, results = self.shared_forward(bound, account)
            else:
                may_differ = self.listener.has_news or account.options.offload
                known = None if may_differ else self.selected.get(bound.sizes)
                chain = known or self.chain_for(bound, account)
                results = chain.step.forward(bound)
        except _NeedsFixedSizes as reason:
            return Miss(needs_fixed_sizes=str(reason))
        except Diverged as fork:
            return Miss(branches=(*self.expected[: fork.index], fork.actual))
        except Overlapping as error:
            return Miss(refusal=error.with_traceback(None))
        except (RuntimeError, IndexError) as error:
            is_ours = isinstance(error, TraceSplitError) or is_out_of_memory(error)
            if is_ours or account.options.mode != "auto" or not self.may_retry:
                raise
            # The user's code may catch this error, which only a live call lets it do.
            text = f"A kernel raised {error!r:.200}, and the program went on."
            return Miss(live_reason=LiveReason(text, is_choice=True, is_certain=False))
        self.uses, account.ran = self.uses + 1, chain.step
        return (part or bridge).attached(chain, bound, results)

    def shared_forward(self, bound: Bound, account: Account) -> tuple[Chain, Any]:
        """Under "auto", a forward that runs out of memory is undone, and takes a smaller plan."""
        record = account.record
        assert record is not None
        sources = self.program.convention.arguments.differentiable
        with compat.no_torch_function():
            record.expect([bound[each.position] for each in sources])
        account.note_devices(self.devices)
        while True:
            chain, self.listener.room = self.chain_for(bound, account), account.planning_limit
            try:
                results, record.give_up = evictable_forward(chain.step, bound)
                return chain, results
            except RuntimeError as error:
                if not (is_out_of_memory(error) and self.may_retry and record.ran_out_of_memory()):
                    raise

    def chain_for(self, bound: Bound, account: Account) -> Chain:
        with LOCK, as_original_error():
            if self.listener.has_news:
                self.follow_backward(bound, account)
            plan, eager_peak = self.select(bound, account)
            if (chain := self.chains.pop(plan, None)) is None:
                if plan.general not in self.code:
                    with planning("generating code"):
                        self.code[plan.general] = pipeline.lower(plan, bound)
                chain = self.code[plan.general](plan, eager_peak)
                chain.listener = self.listener
            self.chains = _latest(self.chains, plan, chain)
            self.selected = _latest(self.selected, bound.sizes, chain)
            return chain

    def select(self, bound: Bound, account: Account) -> tuple[SizedPlan, int]:
        """Returns the call's plan, and eager's peak. Raises `BudgetError`."""
        wanted = self.current if self.current.is_valid_at(bound.sizes) else self.usual
        # Other strides can need more memory than there is. The usual plan then warns in backward.
        is_alike = _subset(wanted.cotangents) == _subset(self.usual.cotangents)
        for plan_set in dict.fromkeys((wanted, self.usual if is_alike else wanted)):
            if plan := self.best_in(plan_set, bound, account):
                eager = plan_set.at(bound.sizes).eager
                account.commit(eager)
                return plan, eager.peak
        self.current, self.selected = self.usual, {}  # The next backward may be the usual one.
        raise plan_set.refusal(
            bound.sizes, account.planning_limit, account.host_room, account.would_fit
        )

    def best_in(self, plan_set: PlanSet, bound: Bound, account: Account) -> SizedPlan | None:
        """Tries the formulas first, then measures what they estimate, and only then searches."""
        host = account.host_room
        plan = account.choose(plan_set.at(bound.sizes).within_host(host))
        misses_target = plan is None or account.spare < 0
        may_be_underestimated = (
            plan is not None and plan.margin > 0 and plan.margin >= account.spare
        )
        if account.planning_limit and (misses_target or may_be_underestimated):
            account.before_measuring()
            plan_set.measure(bound, account.planning_limit)
            plan = account.choose(plan_set.at(bound.sizes).within_host(host), insists=True)
        if plan_set.needs_search(bound.sizes, plan, account.planning_limit, host):
            plan_set.add(self.search(plan_set.cotangents, bound, account, _OTHER_SIZES))
            plan = account.choose(plan_set.at(bound.sizes).within_host(host), insists=True)
        return plan

    def search(
        self, cotangents: Cotangents, bound: Bound, account: Account, cause: str
    ) -> SearchResult:
        with planning(subject="more plans", cause=cause):
            traced = TracedCall.at_sizes(self.program, cotangents, bound)
            options = account.options_for_search()
            if self.listener.saves_least:  # A limit with no bytes and no share stands for "min".
                options = dataclasses.replace(options, saved_budget=Limit())
            return pipeline.plan(traced, options)

    def follow_backward(self, bound: Bound, account: Account) -> None:
        """Takes the plans for the cotangents that the latest backward has brought."""
        if self.listener.was_unbounded and bound.sizes:
            raise _NeedsFixedSizes("backward has create_graph or batched cotangents")
        if (cotangents := self.listener.take_cotangents()) is None:
            return
        if bound.sizes:
            cotangents = tuple(map(_with_formulas, cotangents, self.program.autograd.natural))
        has_returned = (cotangents, False) in self.plan_sets
        self.listener.saves_least |= has_returned and bool(self.listener.overruns)
        if (key := (cotangents, self.listener.saves_least)) not in self.plan_sets:
            try:
                self.plan_sets[key] = PlanSet(self.search(cotangents, bound, account, _OTHER_KIND))
            except RecordingFailed as failure:
                if bound.sizes:
                    raise _NeedsFixedSizes(f"backward raised {failure.error!r:.200}") from None
            except BudgetError:
                if _subset(cotangents) != _subset(self.current.cotangents):
                    raise
        self.current, self.selected = self.plan_sets.setdefault(key, self.current), {}


class _Listener:
    """Hears from backwards that ran outside their plan. Graphs hold it, so it holds no trace."""

    def __init__(self, warn: Warner) -> None:
        self.warn = warn
        self.has_news = self.was_unbounded = self.saves_least = False
        self.overruns: set[object] = set()
        """The kinds of backward that may have passed the budget."""
        self.cotangents: Cotangents | None = None
        self.room: int | None = None
        """Under a shared budget, the bytes that the latest call was allowed."""

    def take_cotangents(self) -> Cotangents | None:
        cotangents, self.cotangents, self.has_news = self.cotangents, None, False
        return cotangents

    def unplanned(self, step: Step, cotangents: Cotangents, peak: int, is_second: bool) -> None:
        """A forward is planned for its first backward only. A second one reruns what it needs."""
        if not is_second:
            self.cotangents, self.has_news = cotangents, True
        limit = step.choice.limit("peak") if self.room is None else self.room
        if limit is not None and peak > limit:
            is_other = _subset(cotangents) != _subset(step.cotangents)
            cause = "from other outputs" if is_other else "with other strides in its cotangents"
            self.overrun(_subset(cotangents), f"{cause} than planned", peak, limit, is_second)

    def retained(self, step: Step) -> None:
        """With `retain_graph` nothing that was saved is freed. A shared budget plans for that."""
        options = step.choice.options
        if options.shared or options.budget is None or options.budget.is_min:
            return
        if (peak := step.peak + step.held) > (limit := options.budget.at(step.eager_peak).most):
            self.cotangents, self.has_news = step.cotangents, not self.saves_least
            self.overrun("retained", "with retain_graph", peak, limit, self.saves_least)

    def overrun(self, kind: object, cause: str, peak: int, limit: float, recurs: bool) -> None:
        figures = f"about {format_bytes(peak)} for {format_bytes(limit)}"
        if recurs or kind in self.overruns:
            key, outlook = (kind, 0), f"in every step like this one: {figures}."
        else:  # Each trace learns for itself, so each may warn once.
            key, outlook = (kind, id(self)), f"this once: {figures}. Later calls plan for it."
        self.overruns.add(kind)
        self.warn(key, f"Backward ran {cause}, and may exceed the budget {outlook}")

    @property
    def expects_hooks(self) -> bool:
        """Whether any trace of the callable has found hooks in backward that forward had not."""
        return "hooks" in self.warn.given

    def late_hooks(self) -> None:
        self.warn(
            "hooks",
            "Gradient hooks that were registered after forward fire in another order than in eager "
            "this once. If their order matters, register them before the call.",
        )

    def unbounded(self, cause: str) -> None:
        self.was_unbounded = self.has_news = True
        self.warn.unbounded(cause)


def _latest(table: dict[Any, Chain], key: Any, chain: Chain) -> dict[Any, Chain]:
    """Returns a new table, since other threads read the old one without the lock."""
    return dict([*list(table.items())[1 - MOST_SIZES :], (key, chain)])


def _subset(cotangents: Cotangents) -> tuple[bool, ...]:
    return tuple(cotangent is not None for cotangent in cotangents)


def _with_formulas(real: Any, natural: Any) -> Any:
    """Returns the layout of a cotangent that has come, with its output's formulas for its sizes."""

    def unexplained(dim: int) -> int:
        raise _NeedsFixedSizes("a cotangent has gaps, or is a subclass")

    if real is None:
        return None
    if not isinstance(real, Layout) or not isinstance(natural, Layout):
        unexplained(0)
    return real._replace(shape=natural.shape, stride=strides_like(real, natural.shape, unexplained))
