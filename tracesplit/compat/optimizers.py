"""The wrappers that torch puts around an optimizer's `step`, for hooks and for schedulers."""

import sys
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer


def has_own_step(optimizer: Optimizer) -> bool:
    """Returns whether `step` is the class's, with at most a scheduler's wrapper around it."""
    assigned = vars(optimizer).get("step")
    is_plain = assigned is None or hasattr(assigned, "_wrapped_by_lr_sched")
    return is_plain and getattr(type(optimizer).step, "hooked", False)


def has_step_hooks(optimizer: Optimizer) -> bool:
    names = (f"_{scope}_{when}_hooks" for scope in _HOOK_SCOPES for when in ("pre", "post"))
    tables = vars(optimizer) | vars(sys.modules[Optimizer.__module__])
    return any(tables.get(name) for name in names)


_HOOK_SCOPES = ("optimizer_step", "global_optimizer")


def step_without_hooks(optimizer: Optimizer) -> None:
    type(optimizer).step.__wrapped__(optimizer)  # type: ignore[attr-defined]


def as_one_step(optimizer: Optimizer, work: Callable[[], Any]) -> None:
    """Runs `work` between the step hooks, and tells schedulers that the optimizer has stepped."""
    if "step" in vars(optimizer):
        vars(optimizer)["_opt_called"] = True
    Optimizer.profile_hook_step(lambda *args, **kwargs: work())(optimizer)
