"""The public functions."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, overload

import torch
from torch import nn

from tracesplit import compat, pipeline
from tracesplit.api.callables import compile_target, parts_of, uncompiled
from tracesplit.api.results import Split
from tracesplit.budget import alone
from tracesplit.dispatch import warn_of_idle_offload
from tracesplit.errors import TraceError, Warner, as_original_error, is_out_of_memory
from tracesplit.options import Options
from tracesplit.planner import planning
from tracesplit.tracer import Call
from tracesplit.training import TrainStep, refuse_distributed

Target = TypeVar("Target", bound=Callable[..., Any])

_splits: weakref.WeakValueDictionary[int, Split] = weakref.WeakValueDictionary()
"""The splits that users still hold, by the id of the step or live call that each describes."""
_NO_TARGET: Any = object()
_GO_OUTSIDE = {
    "DistributedDataParallel": "DistributedDataParallel(tracesplit.compile(model))",
    "FSDPModule": "fully_shard(tracesplit.compile(block)) for each block",
}


@overload
def compile(target: Target, /, **options: Any) -> Target: ...


@overload
def compile(**options: Any) -> Callable[[Target], Target]: ...


def compile(target: Any = _NO_TARGET, /, **options: Any) -> Any:
    """Makes a function, method or module run its forward and backward inside a memory budget.

    Use it as `compile(model, budget="1GiB")`, as `@compile` or as `@compile(budget="40%")`.
    A module comes back as an instance of its own class that shares all state with the original.

    Options:
        budget: Limit on the step's peak: bytes, `"1.5GiB"`, `"40%"` of eager's, or `"min"`.
            `"auto"` takes what the device has free, and a `Budget` is shared with other calls.
            The default is the least peak within 2% of eager's time.
        saved_budget: This limits the bytes saved between the passes. It takes bytes, a size, a
            share of what eager saves, or `"min"`, but neither `"auto"` nor a `Budget`.
        save: Module patterns or ATen ops that are never rerun.
        recompute: Module patterns or ATen ops whose results are never held for backward.
        exact: If False, large intermediates may be computed in chunks, which changes rounding.
        outputs: The fields of the result to return, such as `["loss"]`. The others are None.
        executor: `"torch"`, or `"inductor"` to fuse ops, which needs `exact=False`.
        mode: `"traced"`, `"live"` to run the Python on every call, or `"auto"`, which traces
            where it can.
        offload: The host memory, such as `"32GiB"`, in which saved tensors may wait for backward.
        inplace: If True, the module itself is changed and returned.
    """
    if target is _NO_TARGET:
        Options.parse(options)
        return functools.partial(compile, **options)
    if isinstance(target, staticmethod | classmethod):
        return type(target)(compile(target.__func__, **options))
    _check_target(target)
    return compile_target(target, options)


def split(
    target: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    device: torch.device | str | None = None,
    **options: Any,
) -> Split:
    """Traces and plans `target(*args, **kwargs)` without running it.

    It takes the options of `compile`. With `device`, tensors on the meta device are planned as if
    they were there, with estimated costs.
    """
    call = plain_call(target, args, kwargs)
    parsed = _options_for(target, options)
    if parsed.shared is not None:
        parsed = alone(parsed, call)
    if options.get("mode") == "live":
        raise TraceError('split needs a trace. With mode="live", run a step and ask last_split.')
    if isinstance(plain := call.function, nn.Module) and not compat.has_hooks(plain):
        call = call._replace(function=plain.forward)
    with torch.inference_mode(False), as_original_error(), planning():
        traced = pipeline.trace(call, parsed, device=_resolved(device))
        eager, (plan,) = pipeline.plan(traced, parsed).at(())
        step = pipeline.lower(plan, traced.bound)(plan, eager.peak).step
    warn_of_idle_offload(parsed, step.device, Warner())
    return Split(step, call.function)


def train_step(
    target: Callable[..., Any],
    optimizer: torch.optim.Optimizer,
    *,
    max_grad_norm: float | None = None,
    **options: Any,
) -> TrainStep:
    """Returns a callable that runs one whole training step inside a memory budget.

    A call runs `target`, backward from its loss, `clip_grad_norm_` if `max_grad_norm` is given,
    `optimizer.step()` and `optimizer.zero_grad()`. It returns the target's result, detached. The
    loss is that result, or its field `loss`.

    It takes the options of `compile`, but its `budget` counts parameters and optimizer state too.
    """
    refuse_distributed(target.modules() if isinstance(target, nn.Module) else ())
    _check_target(target)
    plain = uncompiled(target)
    if options.get("inplace"):
        raise TypeError("train_step leaves the model as it is, so it has no option inplace.")
    return TrainStep(plain, optimizer, max_grad_norm, _options_for(target, options))


def last_split(compiled: Callable[..., Any]) -> Split | None:
    """Returns the split of the latest call that had one, or None if there has been no such call."""
    if isinstance(compiled, TrainStep):
        dispatcher, function = compiled._dispatcher, compiled.target
    else:
        dispatcher, function, _ = parts_of(compiled)
    if (last := dispatcher.last) is None:
        return None
    if (split := _splits.get(id(last))) is None:
        _splits[id(last)] = split = Split(last, function)
    return split


def plain_call(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Call:
    _check_target(target)
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, such as (x,), not {type(args).__name__}.")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}.")
    return Call(tuple(args), dict(kwargs or {}), uncompiled(target))


def _options_for(target: Any, given: dict[str, Any]) -> Options:
    """A target that is compiled already keeps its own options, unless others are given."""
    return Options.parse(given if uncompiled(target) is target else parts_of(target)[2] | given)


def _check_target(target: Any) -> None:
    if isinstance(target, type) or not callable(target):
        raise TypeError(
            f"Expected a function or a module instance, not {target!r}. "
            'Options go by name, as in compile(model, budget="1GiB").'
        )
    if isinstance(target, torch.jit.ScriptModule):
        raise TypeError("A TorchScript module cannot be compiled. Pass the module it was made of.")
    for module in target.modules() if isinstance(target, nn.Module) else ():
        for kind in type(module).__mro__:
            if kind.__module__.startswith("torch.") and kind.__name__ in _GO_OUTSIDE:
                raise TypeError(
                    f"Compile first, and wrap afterwards: {_GO_OUTSIDE[kind.__name__]}."
                )


def _resolved(device: torch.device | str | None) -> torch.device | None:
    if device is None:
        return None
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        if is_out_of_memory(error):
            raise
        raise ValueError(
            f"device={device!r} is not available here ({error}). torch picks kernels by asking the "
            "device, so plan on a machine that has it, or ask tracesplit.estimate."
        ) from None
