"""A compiled callable that shares a `Budget`, and the accounts of its calls."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tracesplit import compat
from tracesplit.budget.accounts import Account
from tracesplit.budget.hooks import BackwardHook
from tracesplit.budget.profiles import PlanCost, PlanOptions
from tracesplit.budget.records import CallRecord
from tracesplit.budget.shared import SharedBudget
from tracesplit.errors import BudgetError
from tracesplit.kernels.devices import CPU, is_accelerator
from tracesplit.limits import Limit, format_bytes
from tracesplit.options import Options
from tracesplit.planner import PlansAtSizes, SizedPlan
from tracesplit.planner.choice import remedy, within
from tracesplit.tracer import Call
from tracesplit.tracer.python import fields

_UNEXPECTED = (
    "tracesplit: This step has more calls than the last, or another order of backwards, and may "
    "exceed the shared Budget this once. Later steps plan for it."
)
_UNFIT = (
    "tracesplit: A backward may exceed the shared Budget by up to {}, in every step like this one. "
    "Raise the limit, run the backwards in the reverse order of their forwards, or do not retain "
    "the graph."
)
_UNLIMITED = 2**62


class Member:
    def __init__(self, options: Options) -> None:
        assert options.shared is not None
        self.options, self.budget = options, options.shared
        self.name = object()
        """This stands for the callable in step profiles, which must not keep it alive."""
        self.devices: Sequence[torch.device] = ()
        """The devices that its latest call used."""

    def admit(self, call: Call, module: nn.Module | None) -> "SharedAccount":
        with compat.no_torch_function():
            arguments = [tensor for _, tensor in fields.tensors_in((call.args, call.kwargs))]
            devices, by_device = self._devices_for(arguments, module), self.budget._by_device
            if devices[0] not in by_device:
                by_device[devices[0]] = SharedBudget(self.budget._limit, devices)
            shared = by_device[devices[0]]
            shared.devices = devices
            weights = (
                list(module.parameters()) if module is not None and _is_sharded(module) else []
            )
            return SharedAccount(self, shared.admit(self.name, arguments, weights))

    def _devices_for(self, arguments: list[Tensor], module: nn.Module | None) -> Sequence[Any]:
        """Guesses the call's devices before it has run. The first one's budget is charged."""
        weight = None if module is None else next(module.parameters(), None)
        named = [tensor.device for tensor in (*arguments, weight) if tensor is not None]
        if named := list(filter(is_accelerator, dict.fromkeys(named))):
            return self.devices if set(named) <= set(self.devices) else tuple(named)
        if weight is None and not self.devices and not arguments and compat.accelerators_in_use():
            return (compat.accelerators_in_use()[torch.accelerator.current_device_index()],)
        return self.devices if weight is None and self.devices else (CPU,)


def _is_sharded(module: nn.Module) -> bool:
    return any(kind.__name__ == "FSDPModule" for kind in type(module).__mro__)


class SharedAccount(Account):
    record: CallRecord

    def __init__(self, member: Member, record: CallRecord) -> None:
        super().__init__(member.options)
        self.member, self.record = member, record

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, BudgetError):
            self.record.budget.was_refused = True
            raise error.adding(self.record.explanation()) from None

    @property
    def planning_limit(self) -> int:  # type: ignore[override]
        return max(int(min(self.record.room - self.record.extra, _UNLIMITED)), 1)

    def options_for_search(self) -> Options:
        limit = Limit() if self.record.room == math.inf else Limit(self.planning_limit)
        return dataclasses.replace(super().options_for_search(), budget=limit)

    def choose(self, at_sizes: PlansAtSizes, insists: bool = False) -> SizedPlan | None:
        (eager, plans), record = at_sizes, self.record
        if limit := eager.search.options.limits(eager).get("saved"):
            plans = within(plans, lambda plan: plan.saved, limit)
        # A checkpoint around the call runs it twice, and both runs must save the same tensors.
        is_fixed = compat.saved_tensor_hooks() is not None or record.is_rerun
        unadded = None if is_fixed else record.unadded_gradients
        search = eager.search
        eager_seconds = search.choice.base_time * eager.peak / (search.eager_peak or 1)

        def cost(plan: SizedPlan) -> PlanCost:
            peak = (
                plan.peak if unadded is None else min(plan.peak, plan.accumulating_peak + unadded)
            )
            return PlanCost(
                plan.held, peak + record.extra, plan.general.relative_time * eager_seconds
            )

        by_cost = {cost(plan): plan for plan in plans}
        ends = eager.table[search.output_bytes], eager.table[search.cotangent_bytes]
        options = PlanOptions(tuple(by_cost), cost(eager), *ends)
        chosen = record.choose(options, is_fixed)
        if chosen is None and insists and record.reclaim():
            chosen = record.choose(options, is_fixed)
        self.spare = max(record.spare, 0)
        return chosen and by_cost[chosen]

    def would_fit(self, at_sizes: PlansAtSizes) -> bool:
        return False  # That depends on the other calls too.

    def commit(self, eager: SizedPlan) -> None:
        if lack := self.record.shortfall():
            message = (
                "No plan fits the shared budget: with this call's gradients and outputs, the "
                f"backward of an earlier call would pass it by {format_bytes(lack)} "
                f"({lack:,} bytes)."
            )
            needed = int(self.record.earlier[0].room) + lack
            raise BudgetError(message + remedy("budget"), needed, "", "")

    def note_devices(self, devices: Sequence[torch.device]) -> None:
        self.member.devices = devices

    def until_backward(self, result: Any) -> Any:
        record = self.record
        if record.is_live:
            self.note_devices((self.ran.device,))
        hook = BackwardHook(result, self.first_node, functools.partial(_begin, record), record.end)
        record.register(hook, hook.nodes)
        return result


def _begin(record: CallRecord) -> None:
    if lack := record.budget.backward_begins(record):
        message = _UNFIT.format(format_bytes(lack)) if record.was_expected else _UNEXPECTED
        warnings.warn(message, stacklevel=2)


def alone(options: Options, call: Call) -> Options:
    """Returns the options for a call that has its `Budget` to itself, as in `split`."""
    assert options.shared is not None
    if (limit := options.shared._limit) is None:
        module = call.function if isinstance(call.function, nn.Module) else None
        limit = Limit(max(int(Member(options).admit(call, module).record.target), 1))
    return dataclasses.replace(options, budget=dataclasses.replace(limit), shared=None)
