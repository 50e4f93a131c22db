"""What a shared budget knows of one call, from its start to the end of its backward."""

import itertools
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from tracesplit import compat
from tracesplit.budget.profiles import CallProfile, PlanCost, PlanOptions, StepProfile
from tracesplit.kernels.storages import parts_of, size_of
from tracesplit.limits import format_bytes

if TYPE_CHECKING:
    from tracesplit.budget.shared import SharedBudget

_AFTER_FAILURE = 0.8
"""After a plan has run out of memory, the next may take this share of its peak."""
_PATIENCE = 1.0
"""The most seconds to wait for another thread's backward to end."""

CallKeys = tuple[Hashable, ...]


class CallRecord:
    """One call under a shared budget. Its forward calls `expect`, `choose` and then `register`."""

    options: PlanOptions
    plan: PlanCost

    def __init__(
        self,
        budget: "SharedBudget",
        caller: Hashable,
        arguments: Sequence[Tensor],
        sharded: Sequence[Tensor],
    ) -> None:
        self.budget, self.caller, self.key = budget, caller, (caller, False)
        self.is_rerun = compat.backward_id() != -1
        """A checkpoint is rerunning the call, inside a backward whose room has been set aside."""
        self.earlier = [] if self.is_rerun else list(budget.open)
        self.nodes = range(0)
        """The sequence numbers of its autograd nodes."""
        self.waiting = self.left = 0
        """`waiting` is the bytes of its cotangents, if they come before later calls' backwards.
        `left` is the bytes of later calls' gradients and outputs that are live in its backward."""
        self.sharded = sharded
        # FSDP2 holds a block's weights, the next block's as they arrive, and its gradients in a
        # buffer that may be of float32. A collective may copy each buffer.
        self.extra = sum(each.numel() * (3 * each.element_size() + 2 * 4) for each in sharded)
        """FSDP2 takes these bytes for its buffers while the call runs. Without FSDP2 it is 0."""
        self.sources: dict[int, int] = {}
        """The bytes of each gradient that its backward returns, by the id of the tensor."""
        self.new_gradients: dict[int, int] = {}
        """The part of `sources` that stays in the `.grad` of leaves."""
        self.unadded_gradients: int | None = None
        """If some gradients will be added into an existing `.grad`, the bytes of the others."""
        self.gradients_before: dict[int, int] = {}
        """This maps the `id` of each earlier `CallRecord` to the bytes of this call's gradients
        that are live during that earlier call's backward."""
        self.has_begun = self.is_running = self.is_retained = False
        self.is_done = self.has_failed = self.is_live = False
        self.is_overtaken = False
        """Whether the backward of a later call has begun."""
        self.graph: Callable[[], Any] = lambda: None
        """This returns None once the call's autograd graph is gone."""
        self.set_backward_room: Callable[[float], None] = lambda room: None
        self.give_up: Callable[[], int] = lambda: 0
        """This frees what the call has saved and can compute again, and returns the bytes."""
        self.given_up = 0
        self.ending: threading.Event | None = None
        self.profile: StepProfile | None = None
        """The profile by which its plan was chosen."""
        self.step_keys: CallKeys = ()
        """The calls of its step, once that step's backward has begun."""
        self.spare = 0.0
        """The bytes of the target that this plan and the step's other calls leave, if known."""

        makers = [compat.node_number(each.grad_fn) for each in arguments if each.grad_fn]
        for each in self.earlier if makers else ():
            if each.waiting and any(number in each.nodes for number in makers):
                each.waiting = 0  # Its cotangents will be this call's gradients.
        self.taken = sum(each.plan.held for each in self.earlier) + sum(budget.gradients.values())
        waiting = sum(each.waiting for each in self.earlier)
        self.room, self.target = budget.room_and_target(self.keys, self.taken, waiting)

    @property
    def is_open(self) -> bool:
        return not self.is_done and self.graph() is not None

    @property
    def keys(self) -> CallKeys:
        return *(each.key for each in self.earlier), self.key

    @property
    def gradients(self) -> int:
        return sum(self.new_gradients.values())

    @property
    def was_expected(self) -> bool:
        """Whether its plan was chosen for the calls and backwards that its step has had."""
        planned, now = self.profile, self.budget.profiles.get(self.step_keys)
        if planned is None or now is None:
            return False
        return len(now.calls) <= len(planned.calls) and now.order <= planned.order

    def as_profile(self) -> CallProfile:
        return CallProfile(self.options, self.waiting, self.left, self.gradients)

    def widen(self, freed: int) -> None:
        self.room, self.target = self.room + freed, self.target + freed
        self.taken -= freed

    def reclaim(self, wanted: float = math.inf) -> int:
        """Makes other calls free saved tensors until `wanted` bytes are free. Returns the bytes.

        A forward takes only from calls whose plans counted on a profile, which has turned out
        wrong. A backward cannot be refused in time, so it takes from any call that is not running.
        """
        is_backward, freed = self in self.budget.open, 0
        for each in self.budget.open if is_backward else self.earlier:
            may_give = each is not self and not each.is_running and (is_backward or each.profile)
            if may_give and freed < wanted:
                freed += self.budget.take_back(each)
        self.widen(0 if is_backward else freed)
        return freed

    def update_room(self) -> None:
        """Tells a live call the room for its backward, before that chooses how to run."""
        self.budget.settle(self)
        if self in self.budget.open:
            self.set_backward_room(self.budget.backward_room(self))

    def expect(self, sources: Sequence[Tensor]) -> None:
        """Notes the tensors that get gradients from this call."""
        by_position, added = [0] * (len(self.earlier) + 1), 0
        self.sources = {id(each): sum(map(size_of, parts_of([each]))) for each in sources}
        for source in sources:
            nbytes, first = self.sources[id(source)], self._earliest_to_see(source)
            is_shared = any(id(source) in each.sources for each in self.earlier)
            # "auto" reads the device's free memory, in which an existing `.grad` is counted.
            if self.budget.limit is None and source.is_leaf and source.grad is not None:
                added += 0 if is_shared else nbytes
                first = first if is_shared else len(self.earlier)
            elif source.is_leaf:
                self.new_gradients[id(source)] = nbytes
            by_position[first] += nbytes
        totals = itertools.accumulate(by_position)
        self.gradients_before = dict(zip(map(id, self.earlier), totals, strict=False))
        self.key = self.caller, bool(added)
        self.unadded_gradients = sum(self.sources.values()) - added if added else None

    def _earliest_to_see(self, source: Tensor) -> int:
        """Returns the earliest call in whose backward this gradient still takes extra memory.

        Backward runs the calls in reverse. The gradient stops being extra at a call that has the
        same source, and is used up by the call that made the source.
        """
        number = -1 if source.grad_fn is None else compat.node_number(source.grad_fn)
        for position in reversed(range(len(self.earlier))):
            if id(source) in self.earlier[position].sources:
                return position
            if self.earlier[position].nodes.start <= number:
                return position + 1
        return 0

    def choose(self, options: PlanOptions, is_fixed: bool = False) -> PlanCost | None:
        """Returns the plan to run, if any fits.

        With `is_fixed` it takes the smallest peak, so that both runs of a checkpointed call agree.
        """
        profile = self.budget.profile_for(self.keys)
        self.budget.follow_sizes(self, options, profile)
        self.profile = profile = None if self.budget.was_refused else profile
        if not (
            plans := [plan for plan in options.plans if self.is_live or plan.peak <= self.room]
        ):
            return None
        self.spare = 0
        if is_fixed:
            plan = min(plans, key=lambda plan: plan.peak)
        elif profile is None:
            plan = min(plans, key=lambda p: (p.peak > self.target > 0, p.peak_if_repeated))
        else:
            set_aside = (profile.held(e.as_profile(), e.plan) - e.plan.held for e in self.earlier)
            room, position = self.target - sum(set_aside), len(self.earlier)
            plan = profile.best(position, options, plans, room)
            self.spare = room - profile.least_room(position, options, plan)
        self.options, self.plan, self.waiting = options, plan, options.cotangents
        self.budget.is_tight = plan.seconds > min(each.seconds for each in options.plans)
        return plan

    def shortfall(self) -> int:
        """Returns the bytes that an earlier call's backward would lack because of this call.

        A call that counted on a profile is left to warn, since its backward may never come.
        """
        lacks = (
            e.plan.peak + e.left + self.gradients_before[id(e)] + self.options.outputs - e.room
            for e in self.earlier
            if not e.is_live and e.profile is None
        )
        lack = int(max([0, *lacks]))
        return self.shortfall() if lack and self.reclaim() else lack

    def ran_out_of_memory(self) -> bool:
        """Under "auto", trusts the device less. Returns whether there is a smaller plan to try."""
        if self.budget.limit is not None:
            return False
        lower = min(self.target, _AFTER_FAILURE * self.plan.peak)
        self.budget.lost += self.target - lower
        self.room, self.target = self.plan.peak - 1, lower
        return any(plan.peak <= self.room for plan in self.options.plans)

    def register(self, hook: Any, nodes: range) -> None:
        """Opens the call after its forward, until its backward ends or `hook` is freed."""
        for each in self.earlier:
            each.left += self.gradients_before[id(each)] + self.options.outputs
        self.graph, self.nodes, self.earlier = weakref.ref(hook), nodes, []
        if not self.is_rerun:
            self.budget.open.append(self)

    def count_gathered_weights(self) -> None:
        """Weights that FSDP2 has not freed after their forward are held until backward."""
        weights, self.sharded = self.sharded, ()
        if kept := sum(weight.untyped_storage().nbytes() for weight in weights):
            self.plan = self.plan._replace(held=self.plan.held + kept)
            plans = tuple(each._replace(held=each.held + kept) for each in self.options.plans)
            self.options = self.options._replace(plans=plans)

    def begin(self) -> None:
        self.has_begun, self.is_running, self.is_retained = True, True, compat.keeps_graph()
        self.ending = None if self.is_retained else threading.Event()

    def end(self, has_failed: bool) -> None:
        self.is_running = False
        if not self.is_retained:
            self.has_failed, self.is_done = has_failed, True
        if (ending := self.ending) is not None:
            ending.set()

    def await_end(self) -> None:
        """A device's thread lets go of a failed backward just after the caller gets the error."""
        if (ending := self.ending) is not None and compat.backward_id() == -1:
            ending.wait(_PATIENCE)
            self.ending = None

    def explanation(self) -> str:
        """Returns the sentences that a `BudgetError` gets about where its limit came from."""
        whole = "the device's free memory" if self.budget.limit is None else "a shared Budget"
        others = f", after {len(self.earlier)} earlier calls that hold {format_bytes(self.taken)}"
        extra = f", less {format_bytes(self.extra)} for gathered weights"
        cure = " If they need no backward, delete their results, or make them under no_grad."
        others, cure = (others, cure) if self.earlier else ("", "")
        return f"That limit is {whole}{others}{extra * bool(self.extra)}.{cure}"
