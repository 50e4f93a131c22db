"""The account of a call whose limits are its own."""

import dataclasses
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self

import torch

from tracesplit import compat
from tracesplit.budget.hooks import BackwardHook
from tracesplit.budget.records import CallRecord
from tracesplit.errors import Warner
from tracesplit.kernels import offloading
from tracesplit.kernels.host_memory import begin_step
from tracesplit.limits import format_bytes
from tracesplit.options import Options
from tracesplit.planner import PlansAtSizes, SizedPlan
from tracesplit.planner.choice import within
from tracesplit.tracer import Call


class Figures(Protocol):
    """What an account reads of a finished forward, be it traced or live."""

    @property
    def device(self) -> torch.device: ...
    @property
    def peak(self) -> int: ...
    @property
    def held(self) -> int: ...


class Account:
    """One call's use of its budget, from its start to the end of its forward."""

    record: CallRecord | None = None
    """Under a shared budget, the call's entry there."""
    planning_limit = 0
    """Ops are measured and plans searched within these bytes. It is 0 for "min" or no budget."""
    spare = math.inf
    """This is the target less the chosen plan's peak, and is negative if the plan misses it. A
    shared account also sets aside room for the other calls, and never reports less than 0."""
    ran: Any = None
    """The executor sets this to the `Figures` of the forward that it has run."""

    def __init__(self, options: Options, warn: Warner | None = None) -> None:
        """With `warn`, it warns if several calls together take more than each is allowed."""
        self.options, self.warn, self.first_node = options, warn, compat.sequence_number()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        pass

    @property
    def host_room(self) -> int:
        """The host memory in which the call may park saved values."""
        return self.options.offload and offloading.room(self.options.offload)

    def options_for_search(self) -> Options:
        return dataclasses.replace(self.options, offload=self.host_room)

    def before_measuring(self) -> None:
        """Ops are about to be run for their measurements, within `planning_limit`."""

    def choose(self, at_sizes: PlansAtSizes, insists: bool = False) -> SizedPlan | None:
        """Returns the plan to run, if any is allowed.

        With `insists`, a shared budget in which no plan fits makes earlier calls free their saved
        tensors, and chooses again. A budget that is not shared ignores `insists`.
        """
        eager, plans = at_sizes
        if not self.options.has_limit:
            # Each search has already chosen one plan. The call takes that of the nearest search.
            return min(plans, key=lambda plan: plan.search is not eager.search, default=None)
        limits = self.options.limits(eager)
        self.planning_limit = limits["peak"].target if "peak" in limits else 0
        if (plan := self._first_on_target(at_sizes)) is None:
            for name, limit in limits.items():
                plans = within(plans, lambda plan, name=name: getattr(plan, name), limit)  # type: ignore[misc]
            plan = next(iter(plans), None)
        self.spare = self.planning_limit - plan.peak if plan and self.planning_limit else math.inf
        return plan

    def would_fit(self, at_sizes: PlansAtSizes) -> bool:
        """Whether a call with other sizes would have met its targets. An error names such sizes."""
        return self._first_on_target(at_sizes) is not None

    def _first_on_target(self, at_sizes: PlansAtSizes) -> SizedPlan | None:
        limits = self.options.limits(at_sizes.eager).items()
        fitting = (p for p in at_sizes.plans if all(getattr(p, k) <= n.target for k, n in limits))
        return next(fitting, None)

    def commit(self, eager: SizedPlan) -> None:
        """The plan that was chosen last is about to run. This may still raise `BudgetError`."""
        if self.options.budget is not None:
            self.options.budget.admit(eager.peak)

    def note_devices(self, devices: Sequence[torch.device]) -> None:
        """The call uses these devices."""

    def until_backward(self, result: Any) -> Any:
        """Returns the result, and keeps track of the call while it awaits its backward."""
        if self.warn and compat.saved_tensor_hooks() is None and torch.is_grad_enabled():
            nbytes = self.options.budget.nbytes  # type: ignore[union-attr]
            _warn_of_several(nbytes, self.ran, BackwardHook(result, self.first_node), self.warn)
        return result


class OwnBudget:
    def __init__(self, options: Options, warn: Warner) -> None:
        has_bytes = options.budget is not None and options.budget.nbytes is not None
        self.options = options
        may_be_several = has_bytes and options.saved_budget is None and options.training is None
        self.warn = warn if may_be_several else None

    def admit(self, call: Call, module: torch.nn.Module | None) -> Account:
        begin_step(self.options.budget)
        return Account(self.options, self.warn)


class _Waiting(NamedTuple):
    hook: weakref.ref[BackwardHook]
    held: int
    warn: Warner


_waiting: dict[tuple[Any, torch.device], list[_Waiting]] = {}
"""The calls that await their backward, by their limit in bytes and their device."""


def _warn_of_several(nbytes: Any, ran: Figures, hook: BackwardHook, warn: Warner) -> None:
    """Users who give each block the same number of bytes may expect it to bound all of them."""
    for key in [key for key, calls in list(_waiting.items()) if not any(c.hook() for c in calls)]:
        _waiting.pop(key, None)
    key = nbytes, ran.device
    calls = [each for each in _waiting.get(key, ()) if (h := each.hook()) and h.backward_id == -1]
    total = ran.peak + sum(each.held for each in calls)
    if calls and total > nbytes:
        if any("several" in each.warn.given for each in calls):
            warn.given.add("several")
        warn(
            "several",
            f"{len(calls) + 1} calls are waiting for one backward. Each keeps "
            f"budget={format_bytes(nbytes)}, but together they take about {format_bytes(total)}. "
            "To bound them all, give them one tracesplit.Budget(limit) as their budget.",
        )
    _waiting[key] = [*calls, _Waiting(weakref.ref(hook), ran.held, warn)]
