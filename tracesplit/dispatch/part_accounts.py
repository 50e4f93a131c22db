"""The account of a traced part, whose room is what the live call around it can spare."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor, nn

from tracesplit import compat, live
from tracesplit.budget import Account
from tracesplit.dispatch.fallback import LiveReason, Miss
from tracesplit.errors import BudgetError
from tracesplit.kernels.storages import parts_of, size_of
from tracesplit.limits import Limit
from tracesplit.options import Options
from tracesplit.planner import PlansAtSizes, SizedPlan
from tracesplit.runtime import bridge
from tracesplit.runtime.chain import Chain, has_fixed_order, has_hooks
from tracesplit.tracer import Bound, Program
from tracesplit.tracer.uses import cached_cast

_WATCHED = "The program asks for the gradient of a tensor that a trace would hide."
_HOOKED = "The hooks of its weights, which it casts or uses twice, would fire in another order."
_IRREGULAR = "It changes an argument in place, or has one that is not a plain tensor."


class PartAccount(Account):
    def __init__(self, options: Options, history: live.LiveHistory, key: Hashable) -> None:
        """`key` stands for this call of the part in every step."""
        super().__init__(options)
        self.history, self.key = history, key
        self.host = live.PartHost.current() if options.has_limit else None
        """The live call, unless that has no limit and so nothing to count."""
        self.has_begun = False
        self.sources: list[Tensor] = []
        self.inputs: list[Tensor] = []
        self.eager_held = 0
        """The bytes that eager holds between this call's passes, once a trace has told them."""
        self.chosen: tuple[live.PartPlan, live.PartPlan, bool] | None = None
        """The cost of the chosen plan, that of eager, and whether the plan must stay in memory."""

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        with compat.no_saved_tensor_hooks(), live.watcher_lifted() as self.watcher:
            yield

    def options_for_search(self) -> Options:
        if self.host is None:
            return self.options
        self.before_measuring()
        limit = Limit(self.planning_limit) if self.planning_limit else Limit()
        return dataclasses.replace(super().options_for_search(), budget=limit)

    def before_measuring(self) -> None:
        if self.host is not None:
            free = self.host.free_for_planning()
            self.planning_limit = 0 if free == math.inf else max(int(free), 1)

    def why_not(self, program: Program, bound: Bound) -> Miss | None:
        """Notes the call's tensors, and returns a miss if it has to run live after all."""
        convention = program.convention
        if convention.lineage.feeds and self.history.watches_gradients:
            return Miss(live_reason=LiveReason(_WATCHED, modules=()))
        self.sources = [bound[each.position] for each in convention.arguments.differentiable]
        self.are_cast = [each.is_cast for each in convention.arguments.differentiable]
        if has_fixed_order(convention) and has_hooks(t for t in self.sources if t.is_leaf):
            return Miss(live_reason=LiveReason(_HOOKED, modules=()))
        if self.host is None:
            return None
        self.inputs = [bound[each.position] for each in convention.arguments.plain]
        is_regular = not convention.arguments.subclasses or all(
            isinstance(bound[each.position], nn.Parameter)
            for each in convention.arguments.subclasses
        )
        if not (is_regular and self.host.can_run(convention, bound)):
            return Miss(live_reason=LiveReason(_IRREGULAR, modules=()))
        return None

    def choose(self, at_sizes: PlansAtSizes, insists: bool = False) -> SizedPlan | None:
        if self.host is None:
            return super().choose(at_sizes)
        eager, plans = at_sizes
        if not plans:
            return None
        eager_seconds = eager.search.choice.base_time * eager.peak / (eager.search.eager_peak or 1)
        (lasting, extra), casts, search = self.gradient_bytes(), self.cast_bytes(), eager.search
        outputs, cotangents = eager.table[search.output_bytes], eager.table[search.cotangent_bytes]
        counted = 0 if eager.general.candidate.priced.problem.pools else outputs + cotangents

        def cost(plan: SizedPlan) -> live.PartPlan:
            backward = min(plan.peak, plan.accumulating_peak + lasting) - counted
            seconds = plan.general.relative_time * eager_seconds
            return live.PartPlan(plan.held, plan.forward_peak, backward, cotangents, seconds)

        by_cost, in_eager = {cost(plan): plan for plan in plans}, cost(eager)
        extra += eager.table[search.saved_output_bytes]
        room = self.host.room(max(each.forward for each in by_cost), self.inputs, casts, extra)
        plan, is_precious = live.best_plan([*by_cost], in_eager, self.host.around(self.key), room)
        self.planning_limit = 0 if room.now == math.inf else max(int(room.now), 1)
        self.eager_held = in_eager.held
        if plan is None and self.options.exact:  # Only chunks could make another search worthwhile.
            raise BudgetError("No plan of the part fits.", min(each.peak for each in plans), "", "")
        if plan is None:
            return None
        self.chosen = plan, in_eager, is_precious
        self.spare = max(room.now - by_cost[plan].peak, 0)
        return by_cost[plan]

    def cast_bytes(self) -> int:
        """Returns the bytes of autocast's casts of the weights, which are made just before."""
        with compat.no_torch_function():
            cast = {id(each): each for each in itertools.compress(self.sources, self.are_cast)}
            return sum(map(size_of, cast.values())) // 2

    def is_misfit(self) -> bool:
        """Returns whether a refusal rests on a measured step, and not on a guess from a smaller."""
        known = self.host.around(self.key) if self.host else None
        return not self.eager_held or (known is not None and known.eager_held >= self.eager_held)

    def note_live_run(self) -> None:
        if self.host is not None and self.eager_held:
            self.host.note_live_run(self.key, self.eager_held)

    def gradient_bytes(self) -> tuple[int, int]:
        """Returns the bytes of the gradients that outlast their hand-over, and those of one sum."""
        with compat.no_torch_function():
            sizes, largest_sum = {}, 0
            for source, is_cast in zip(self.sources, self.are_cast, strict=True):
                is_summed = id(source) in sizes or not source.is_leaf
                if is_summed or is_cast or source.grad is None:
                    sizes[id(source)] = nbytes = sum(map(size_of, parts_of([source])))
                    largest_sum = max(largest_sum, nbytes * is_summed)
                else:
                    sizes[id(source)] = 0
        return sum(sizes.values()), largest_sum

    def would_fit(self, at_sizes: PlansAtSizes) -> bool:
        return False

    def commit(self, eager: SizedPlan) -> None:
        pass

    def forward(self, chain: Chain, bound: Bound) -> Any:
        self.has_begun = True
        if any(self.are_cast):
            with compat.dispatch_mode(self.watcher) if self.watcher else contextlib.nullcontext():
                pairs = zip(self.sources, self.are_cast, strict=True)
                self.sources = [cached_cast(t) if is_cast else t for t, is_cast in pairs]
        if self.host is None:
            return chain.step.forward(bound)
        assert self.chosen is not None
        self.run = live.PartRun(self.host.proxies, chain, *self.chosen[:2], self.key)
        return self.run.forward(bound, self.chosen[2])

    def attached(self, chain: Chain, bound: Bound, results: Any) -> Any:
        first = compat.sequence_number()
        result = bridge.attached(chain, bound, results, self.sources)
        if self.watcher is not None:
            self.watcher.note_part(range(first, compat.sequence_number()), self.inputs, results[0])
        return result
