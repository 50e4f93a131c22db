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

from tracesplit import _torch, tracer
from tracesplit.api.cache import Cache, is_plain_call
from tracesplit.api.cached_trace import warn_once
from tracesplit.api.fallback import kind_of
from tracesplit.tracer import fields

_BYPASSED = (
    "The forward that was assigned to the compiled module did not call the compiled one, so this "
    "call had no budget. Later calls compile it."
)


@dataclass
class Twin:
    """What a compiled module does not share with its original."""

    cache: Cache
    given: dict[str, Any]
    forward: Callable[..., Any] | None = None
    entries: int = 0
    """How often a call has come to the cache."""

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any, module: Any) -> Any:
        self.entries += 1
        return self.cache.call(function, args, kwargs, module)


def twin_of(module: Any) -> Twin | None:
    """None for a copy or a new instance, which has a twin's class and nothing else of it."""
    try:
        twin, original = (object.__getattribute__(module, name) for name in ("_twin", "_original"))
    except AttributeError:
        return None
    return twin if vars(original) is vars(module) else None


def is_in_place(module: Any) -> bool:
    return isinstance(type(module)._twin, Twin)


class _Rehearsal(threading.local):
    twin: Twin | None = None


_rehearsal = _Rehearsal()
_GATES: weakref.WeakSet[Any] = weakref.WeakSet()


class _Reached(BaseException):
    """Ends a rehearsal."""


class Forward:
    """An assignment to it must not reach the `__dict__` that the original shares."""

    def __init__(self, base: type[nn.Module]) -> None:
        @functools.wraps(base.forward)
        def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if _torch.is_tracing_with_dynamo():  # It would misjudge the test below.
                return torch.compiler.disable(forward)(self, *args, **kwargs)
            if (twin := twin_of(self)) is None:
                return base.forward(self, *args, **kwargs)
            if _rehearsal.twin is twin:
                raise _Reached
            return twin.call(plain_forward(self), args, kwargs, self)

        self.function, self.base = forward, base

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self.function
        twin = twin_of(instance)
        assigned = twin.forward if twin else vars(instance).get("forward")
        return assigned or types.MethodType(self.function, instance)

    def __set__(self, instance: Any, forward: Callable[..., Any] | None) -> None:
        if (twin := twin_of(instance)) is None:
            vars(instance)["forward"] = forward
            return
        # Accelerate removes its wrappers by following `__wrapped__`, which leads past ours.
        functions = self.base.forward, inspect.unwrap(self.function)
        plain: list[Any] = [types.MethodType(function, instance) for function in functions]
        if forward in plain and is_in_place(instance):
            vars(instance).pop("forward", None)
        if forward is None or forward in [*plain, types.MethodType(self.function, instance)]:
            twin.forward = None
        elif any(getattr(forward, "__func__", forward) is gate for gate in _GATES):
            twin.forward = forward
        else:
            twin.forward = _gate(forward, instance)

    def __delete__(self, instance: Any) -> None:
        self.__set__(instance, None)


def plain_forward(module: Any) -> Callable[..., Any]:
    """What a compiled module traces. A parametrization changes the class of only one object."""
    is_changed = "forward" not in vars(type(module)) and parametrize.is_parametrized(module)
    if not is_changed and not is_in_place(module):
        return module._original.forward
    return vars(module).get("forward") or types.MethodType(type(module._original).forward, module)


def _gate(assigned: Callable[..., Any], module: nn.Module) -> Callable[..., Any]:
    """A forward that leads to the compiled one stays outside, and any other is compiled.

    One function may do both, so that is found out for each kind of call.
    """
    bypasses: dict[Any, bool] = {}

    def run(function: Any, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        twin = twin_of(module)
        if twin is not None and _rehearsal.twin is twin:
            raise _Reached
        if twin is None or is_plain_call():
            return function(*args, **kwargs)
        call = args, kwargs, function
        if (kind := kind_of(call)) not in bypasses:
            bypasses[kind] = _uses_weights_itself(call, module, twin)
        if bypasses[kind]:
            return twin.call(function, args, kwargs, module)
        entries, first = twin.entries, _torch.sequence_number()
        result = function(*args, **kwargs)
        if twin.entries == entries and has_used_weights(result, first, module):
            bypasses[kind] = True
            warn_once(twin.cache.warned, "bypassed", _BYPASSED)
        return result

    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return run(types.MethodType(plain, self), self, args, kwargs)

    def function(*args: Any, **kwargs: Any) -> Any:
        return run(assigned, module, args, kwargs)

    is_method = isinstance(assigned, types.MethodType) and assigned.__self__ is module
    plain = getattr(assigned, "__func__") if is_method else assigned  # noqa: B009
    gate = torch.compiler.disable(functools.wraps(plain)(method if is_method else function))
    vars(gate)["assigned"] = plain
    _GATES.add(gate)
    return types.MethodType(gate, module) if is_method else gate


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
        if _torch.is_leaf_node(node):
            if id(getattr(node, "variable", None)) in weights:
                return True
        elif _torch.node_number(node) >= first:
            pending += [parent for parent, _ in node.next_functions]
    return False


def _uses_weights_itself(call: tracer.Call, module: nn.Module, twin: Twin) -> bool:
    """Traces the call, as far as the compiled forward."""
    used: set[int] = set()
    _rehearsal.twin = twin
    try:
        with contextlib.suppress(_Reached):
            tracer.rehearse(call, used)
    finally:
        _rehearsal.twin = None
    return any(id(weight) in used for weight in module.parameters())
