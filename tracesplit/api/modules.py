"""The `forward` of a compiled module, and of whatever is assigned to it."""

import contextlib
import functools
import inspect
import threading
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from tracesplit import compat, tracer
from tracesplit.dispatch import Dispatcher, is_plain_call, kind_of
from tracesplit.tracer.python import fields
from tracesplit.tracer.recording.autograd_nodes import parents_of

_BYPASSED = (
    "The forward that was assigned to the compiled module did not call the compiled one, so this "
    "call had no budget. Later calls compile it."
)


@dataclass
class CompiledState:
    """What a compiled module does not share with its original."""

    dispatcher: Dispatcher
    given: dict[str, Any]
    """The options as the user spelled them, for copies and pickles."""
    forward: Callable[..., Any] | None = None
    """The wrapper of a function that has been assigned to `forward`."""
    entries: int = 0
    """The number of calls that have reached the dispatcher."""

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any, module: Any) -> Any:
        self.entries += 1
        return self.dispatcher.call(tracer.Call(args, kwargs, function), module)


def state_of(module: Any) -> CompiledState | None:
    """Returns None for a copy or a new instance, which has a compiled module's class only."""
    try:
        compiled, original = (
            object.__getattribute__(module, name) for name in ("_compiled_state", "_original")
        )
    except AttributeError:
        return None
    return compiled if vars(original) is vars(module) else None


def is_in_place(module: Any) -> bool:
    return isinstance(type(module)._compiled_state, CompiledState)


class _DryRun(threading.local):
    compiled: CompiledState | None = None


_dry_run = _DryRun()
_WRAPPERS: weakref.WeakSet[Any] = weakref.WeakSet()


class _Reached(BaseException):
    """Ends a dry run at the point where it calls the compiled forward."""


class ForwardDescriptor:
    """Keeps an assignment to `forward` out of the `__dict__` that the original shares."""

    def __init__(self, base: type[nn.Module]) -> None:
        @functools.wraps(base.forward)
        def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if compat.is_tracing_with_dynamo():  # Dynamo would misjudge the test below.
                return torch.compiler.disable(forward)(self, *args, **kwargs)
            if (compiled := state_of(self)) is None:
                return base.forward(self, *args, **kwargs)
            if _dry_run.compiled is compiled:
                raise _Reached
            return compiled.call(plain_forward(self), args, kwargs, self)

        self.function, self.base = forward, base

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self.function
        compiled = state_of(instance)
        assigned = compiled.forward if compiled else vars(instance).get("forward")
        return assigned or types.MethodType(self.function, instance)

    def __set__(self, instance: Any, forward: Callable[..., Any] | None) -> None:
        if (compiled := state_of(instance)) is None:
            vars(instance)["forward"] = forward
            return
        # Accelerate removes its wrappers by following `__wrapped__`, which leads past ours.
        functions = self.base.forward, inspect.unwrap(self.function)
        plain: list[Any] = [types.MethodType(function, instance) for function in functions]
        if forward in plain and is_in_place(instance):
            vars(instance).pop("forward", None)
        if forward is None or forward in [*plain, types.MethodType(self.function, instance)]:
            compiled.forward = None
        elif any(getattr(forward, "__func__", forward) is wrapper for wrapper in _WRAPPERS):
            compiled.forward = forward
        else:
            compiled.forward = _wrap_assigned(forward, instance)

    def __delete__(self, instance: Any) -> None:
        self.__set__(instance, None)


def plain_forward(module: Any) -> Callable[..., Any]:
    """Returns the function to trace. A parametrization changes the class of only one object."""
    is_changed = "forward" not in vars(type(module)) and parametrize.is_parametrized(module)
    if not is_changed and not is_in_place(module):
        return module._original.forward
    return vars(module).get("forward") or types.MethodType(type(module._original).forward, module)


def _wrap_assigned(assigned: Callable[..., Any], module: nn.Module) -> Callable[..., Any]:
    """Wraps a function that some library has assigned to a compiled module's `forward`.

    If the function calls the compiled forward, as Accelerate's does, it runs as plain Python. If it
    uses the weights itself, as TRL's does, it is compiled. One function may do both, so a dry run
    finds that out for each kind of call.
    """
    bypasses: dict[Any, bool] = {}

    def run(function: Any, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        compiled = state_of(module)
        if compiled is not None and _dry_run.compiled is compiled:
            raise _Reached
        if compiled is None:
            return function(*args, **kwargs)
        if is_plain_call():  # The dispatcher warns if that leaves a training step unbounded.
            return compiled.call(function, args, kwargs, module)
        call = tracer.Call(args, kwargs, function)
        if (kind := kind_of(call)) not in bypasses:
            bypasses[kind] = _uses_weights_itself(call, module, compiled)
        if bypasses[kind]:
            return compiled.call(function, args, kwargs, module)
        entries, first = compiled.entries, compat.sequence_number()
        result = function(*args, **kwargs)
        if compiled.entries == entries and has_used_weights(result, first, module):
            bypasses[kind] = True
            compiled.dispatcher.warn("bypassed", _BYPASSED)
        return result

    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return run(types.MethodType(plain, self), self, args, kwargs)

    def function(*args: Any, **kwargs: Any) -> Any:
        return run(assigned, module, args, kwargs)

    is_method = isinstance(assigned, types.MethodType) and assigned.__self__ is module
    plain = getattr(assigned, "__func__") if is_method else assigned  # noqa: B009
    wrapper = torch.compiler.disable(functools.wraps(plain)(method if is_method else function))
    vars(wrapper)["assigned"] = plain
    _WRAPPERS.add(wrapper)
    return types.MethodType(wrapper, module) if is_method else wrapper


def has_used_weights(result: Any, first: int, module: nn.Module) -> bool:
    """Whether an autograd node from number `first` on leads straight to one of its parameters."""
    weights, pending = (
        set(map(id, module.parameters())),
        [t.grad_fn for _, t in fields.tensors_in(result)],
    )
    seen: set[Any] = set()
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        if compat.is_leaf_node(node):
            if id(getattr(node, "variable", None)) in weights:
                return True
        elif compat.node_number(node) >= first:
            pending += parents_of(node)
    return False


def _uses_weights_itself(call: tracer.Call, module: nn.Module, compiled: CompiledState) -> bool:
    """Traces the call as far as the compiled forward, and looks for ops that read a weight."""
    found = tracer.DryRun()
    _dry_run.compiled = compiled
    try:
        with contextlib.suppress(_Reached):
            tracer.dry_run(call, found)
    finally:
        _dry_run.compiled = None
    return any(id(weight) in found.used for weight in module.parameters())
