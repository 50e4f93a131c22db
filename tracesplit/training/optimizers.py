"""Steps some of an optimizer's parameters without the others, where that gives the same bits."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from tracesplit import compat
from tracesplit.errors import TraceSplitError

_ADAMS = ("Adam", "AdamW")
_SEPARABLE = {
    "torch": {
        *_ADAMS,
        *("Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "Muon", "NAdam", "RAdam"),
        *("RMSprop", "Rprop", "SGD"),
    },
    "bitsandbytes": {
        f"{paged}{name}{bits}"
        for name in _ADAMS
        for paged in ("", "Paged")
        for bits in ("", "8bit", "32bit")
    },
    "torchao": {f"{name}{bits}" for name in _ADAMS for bits in ("8bit", "4bit", "Fp8")},
}
"""The optimizers that treat each parameter alone, by package. A subclass may do anything."""


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def is_separable(optimizer: Optimizer) -> bool:
    kind = type(optimizer)
    is_listed = kind.__name__ in _SEPARABLE.get(kind.__module__.partition(".")[0], ())
    is_differentiable = optimizer.defaults.get("differentiable", False)
    return is_listed and compat.has_own_step(optimizer) and not is_differentiable


@contextlib.contextmanager
def without_gradients(tensors: Iterable[Tensor]) -> Iterator[dict[Tensor, Tensor]]:
    """Takes the gradients from these tensors, yields them, and puts them back afterwards."""
    taken = {each: grad for each in tensors if (grad := each.grad) is not None}
    try:
        for each in taken:
            each.grad = None
        yield taken
    finally:
        for each, grad in taken.items():
            each.grad = grad


def step_only(optimizer: Optimizer, batch: Sequence[Tensor]) -> None:
    """Steps these parameters, with no hook. An optimizer skips those that have no gradient."""
    own = set(map(id, batch))
    with without_gradients(each for each in parameters_of(optimizer) if id(each) not in own):
        compat.step_without_hooks(optimizer)


def step_without_gradients(optimizer: Optimizer, work: Callable[[], None]) -> None:
    """Runs `work` as the optimizer's step, although its step hooks will find no gradients."""
    if not compat.has_step_hooks(optimizer):
        return compat.as_one_step(optimizer, work)
    parameters = parameters_of(optimizer)
    versions = [*map(compat.version, parameters)]

    def unwatched() -> None:
        if versions != [*map(compat.version, parameters)]:
            raise _hook_error("changes a parameter before backward has read it")
        watch.__exit__(None, None, None)
        try:
            work()
        finally:
            watch.__enter__()

    with _NoGradients() as watch:
        compat.as_one_step(optimizer, unwatched)


class _NoGradients(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is Tensor.grad:
            raise _hook_error("reads the gradients")
        return func(*args, **(kwargs or {}))


def _hook_error(problem: str) -> TraceSplitError:
    return TraceSplitError(
        f"A step hook of the optimizer {problem}. Under this budget the optimizer runs in "
        "backward, and frees each gradient at once. Remove the hook, or raise the budget until all "
        "gradients fit. To clip them, pass max_grad_norm."
    )
