"""The callable that `train_step` returns."""

import contextlib
import dataclasses
import inspect
import numbers
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tracesplit import compat, live
from tracesplit.dispatch import Dispatcher
from tracesplit.errors import BudgetError, TraceSplitError, Warner
from tracesplit.kernels.availability import Reserve, available_bytes
from tracesplit.limits import Limit, format_bytes
from tracesplit.options import Options
from tracesplit.runtime.step import Step
from tracesplit.tracer import Call
from tracesplit.tracer.python import fields
from tracesplit.training import inventory, optimizers
from tracesplit.training.forwards import Forward, PlainForward, TracedForward
from tracesplit.training.inventory import Inventory
from tracesplit.training.sizes import OptimizerSizes
from tracesplit.training.updates import Update

_DISTRIBUTED = ("DistributedDataParallel", "FSDPModule", "FullyShardedDataParallel")
_WORTH_REPLANNING = 0.98
"""The step is planned again if its parameters and state shrink below this share."""


class TrainStep:
    """Runs forward, backward, clipping and the optimizer, and clears the gradients."""

    _inventory: Inventory
    """The first call sets this."""

    def __init__(
        self,
        target: Callable[..., Any],
        optimizer: Optimizer,
        max_grad_norm: float | None,
        options: Options,
    ) -> None:
        check_arguments(optimizer, max_grad_norm)
        self.target, self.optimizer = target, optimizer
        self.grad_norm: Tensor | None = None
        """The norm of the latest step's gradients before clipping, if they were clipped."""
        self._max_norm = None if max_grad_norm is None else float(max_grad_norm)
        self._options, self._warn = options, Warner()
        self._sizes = OptimizerSizes(optimizer, clips=max_grad_norm is not None)
        self._weights: dict[int, weakref.ref[Any]] | None = None
        """The outermost modules and the loose parameters that the calls have reached."""
        self._signature: Any = None
        self._dispatcher = Dispatcher(options, self._warn)
        self._must_free_gradients = False
        """Whether a trace has been refused that kept all gradients for the sake of step hooks."""

    def __repr__(self) -> str:
        name = getattr(self.target, "__qualname__", type(self.target).__name__)
        return f"tracesplit.train_step({name}, {type(self.optimizer).__name__})"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(args, kwargs, self.target)
        self._check_state()
        result, ran = self._forward(call)
        loss, counted, optimizer = fields.loss_of(result), self._inventory, self.optimizer
        try:
            forward = self._stepping(ran, loss, call)
        except BudgetError as error:
            raise error.adding(self._explanation()) from None
        update = Update(optimizer, counted.parameters, self._max_norm, forward)
        had_state = len(optimizer.state)
        with self._failures_explained(update), _outside_autocast():
            update.run(loss, counted.can_split)
        optimizer.zero_grad()
        self.grad_norm = update.norm
        if len(optimizer.state) > had_state and counted.can_split:
            for each in optimizers.parameters_of(optimizer):  # One call makes it in this order.
                if each in optimizer.state:
                    optimizer.state[each] = optimizer.state.pop(each)
        return fields.detached(result)

    def _check_state(self) -> None:
        if not torch.is_grad_enabled():
            raise TraceSplitError(
                "train_step was called with gradients off. Call the model itself."
            )
        if any(each.grad is not None for each in optimizers.parameters_of(self.optimizer)):
            raise TraceSplitError(
                "A parameter already has a gradient, and train_step does not accumulate. Call "
                "optimizer.zero_grad() first, or use tracesplit.compile and a loop of your own."
            )

    def _forward(self, call: Call) -> tuple[Any, Step | live.Summary | None]:
        """Returns the result, and what ran the call. That is None if it ran as plain PyTorch."""
        dispatcher = self._dispatcher_for(call)
        calls, live_refusals = dispatcher.calls, dispatcher.runner.history.refusals
        try:
            result = dispatcher.call(call)
        except BudgetError as error:
            is_live = dispatcher.runner.history.refusals > live_refusals
            if self._keeps_gradients_for_hooks() and not is_live:
                self._must_free_gradients = True
                return self._forward(call)
            raise error.adding(self._explanation()) from None
        if dispatcher.calls == calls:
            return fields.selected(result, self._options.outputs), None
        return result, dispatcher.last

    def _keeps_gradients_for_hooks(self) -> bool:
        return compat.has_step_hooks(self.optimizer) and not self._must_free_gradients

    def _dispatcher_for(self, call: Call) -> Dispatcher:
        """Returns a new dispatcher if the plans that have been made so far no longer hold."""
        if self._weights is None:
            found = inventory.weights_of(call)
            refuse_distributed(m for e in found if isinstance(e, nn.Module) for m in e.modules())
            self._weights = {id(each): weakref.ref(each) for each in found}
        given = fields.leaves_in((*call.args, *call.kwargs.values()))
        self._weights |= {id(e): weakref.ref(e) for e in given if isinstance(e, nn.Module)}
        self._weights = {key: each for key, each in self._weights.items() if each() is not None}
        weights = [each() for each in self._weights.values()]
        if (signature := inventory.signature(self.optimizer, weights)) != self._signature:
            self._inventory = inventory.take(weights, self._sizes)
            self._signature = signature
        training, options = self._inventory.training, self._options
        training = dataclasses.replace(
            training, is_early_last_resort=self._keeps_gradients_for_hooks()
        )
        if options.budget is None and options.shared is None:
            training = dataclasses.replace(training, early_way=None)
        wanted = dataclasses.replace(options, shared=None, training=training)
        if not _covers(self._dispatcher.options, wanted) or self._has_lost_memory():
            self._warn_of_state(wanted)
            limit = self._limit()
            budget = limit and limit.beside(wanted.resident)
            self._dispatcher = Dispatcher(dataclasses.replace(wanted, budget=budget), self._warn)
        return self._dispatcher

    def _limit(self) -> Limit | None:
        """Returns the limit of the whole step. The step has a `Budget` to itself."""
        if (shared := self._options.shared) is None or shared._limit is not None:
            return self._options.budget if shared is None else shared._limit
        devices, allocated = self._inventory.devices, self._inventory.allocated
        coming = self._inventory.training.resident - allocated
        free = min(map(available_bytes, devices)) - coming
        return Limit(allocated + coming + int(free * (1 - Reserve().share(devices[0], True))))

    def _has_lost_memory(self) -> bool:
        """Under "auto", something else may have taken the memory that the plans count on."""
        shared, budget = self._options.shared, self._dispatcher.options.budget
        if shared is None or shared._limit is not None or budget is None:
            return False
        return min(map(available_bytes, self._inventory.devices)) < (budget.nbytes or 0)

    def _warn_of_state(self, wanted: Options) -> None:
        old, last = self._dispatcher.options, self._dispatcher.last
        if old.training and wanted.training and last and old.budget and old.budget.nbytes:
            excess = last.peak + wanted.training.state - old.training.state - old.budget.nbytes
            if excess > 0 and old.training.workspaces == wanted.training.workspaces:
                self._warn(
                    "state",
                    "The optimizer's state is larger than estimated, so the last step may have "
                    f"passed the budget by {format_bytes(excess)}. Later steps allow for it.",
                )

    def _explanation(self) -> str:
        training, why_late = self._inventory.training, self._inventory.why_late
        text = (
            f"The budget counts {format_bytes(training.parameters)} of parameters and "
            f"{format_bytes(training.state)} of optimizer state."
        )
        late = f" All gradients are kept, and the optimizer runs after backward, since {why_late}."
        return text + late * bool(why_late)

    def _stepping(self, ran: Step | live.Summary | None, loss: Tensor, call: Call) -> Forward:
        training = self._dispatcher.options.training
        assert training is not None
        if isinstance(ran, Step):
            return TracedForward(ran, training, self._dispatcher.options.budget, call)
        backward = None if ran is None else ran.backward()
        if backward is None or self._dispatcher.options.budget is None:
            return PlainForward(training)
        return live.LiveStepping(backward, loss, training)

    @contextlib.contextmanager
    def _failures_explained(self, update: Update) -> Iterator[None]:
        """Clears the gradients of a step that fails, and says whether it has changed any weight."""
        try:
            yield
        except BaseException as error:
            self.optimizer.zero_grad()
            if not update.stepped and isinstance(error, BudgetError):
                raise error.adding(self._explanation()) from None
            if not update.stepped:
                raise
            problem = (
                f"The step failed after up to {update.stepped} of {len(update.parameters)} "
                "parameters were stepped, so the model and the optimizer may be partly updated. "
                "Restore them from a checkpoint."
            )
            if isinstance(error, Exception):
                raise TraceSplitError(f"{problem} The cause was: {error}") from error
            error.add_note(problem)
            raise


@contextlib.contextmanager
def _outside_autocast() -> Iterator[None]:
    """By hand, only forward runs under autocast, and its casts of the weights end with it."""
    kinds = [kind for kind in compat.autocast_device_types() if torch.is_autocast_enabled(kind)]
    try:
        for kind in kinds:
            torch.set_autocast_enabled(kind, False)
        torch.clear_autocast_cache()
        yield
    finally:
        torch.clear_autocast_cache()
        for kind in kinds:
            torch.set_autocast_enabled(kind, True)


def _covers(old: Options, new: Options) -> bool:
    """Returns whether the plans that were made for the old options serve the new ones."""
    before, now = old.training, new.training
    return (
        before is not None
        and now is not None
        and (before.early_way, before.workspaces) == (now.early_way, now.workspaces)
        and before.least_workspace == now.least_workspace
        and before.is_early_last_resort == now.is_early_last_resort
        and _WORTH_REPLANNING * old.resident <= new.resident <= old.resident
    )


def refuse_distributed(modules: Iterable[nn.Module]) -> None:
    for kind in (kind for module in modules for kind in type(module).__mro__):
        if kind.__module__.startswith("torch.") and kind.__name__ in _DISTRIBUTED:
            raise TypeError(
                f"train_step does not support {kind.__name__}. Wrap tracesplit.compile(model) in "
                "that, and write the loop by hand."
            )


def check_arguments(optimizer: object, max_grad_norm: float | None) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"Expected a torch.optim.Optimizer, not {optimizer!r}.")
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise TypeError(f"{type(optimizer).__name__} needs a closure, which train_step lacks.")
    if max_grad_norm is None:
        return
    if isinstance(max_grad_norm, bool) or not isinstance(max_grad_norm, numbers.Real):
        raise TypeError(f"max_grad_norm must be a number or None, not {max_grad_norm!r}.")
    if not max_grad_norm > 0:
        raise ValueError(f"max_grad_norm={max_grad_norm!r} must be positive. None turns it off.")
