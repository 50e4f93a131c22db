"""What `compile` returns: a function that can also be a method, or a compiled module.

A compiled module is an instance of a generated subclass of the original's class. It has the very
same `__dict__`, so it shares parameters, buffers, hooks and mode with the original, and keeps what
is its own in two slots. With `inplace=True`, the original itself takes such a class.
"""

import copy
import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from tracesplit.api.methods import watched_methods
from tracesplit.api.modules import (
    CompiledState,
    ForwardDescriptor,
    is_in_place,
    plain_forward,
    state_of,
)
from tracesplit.dispatch import Dispatcher
from tracesplit.options import Options
from tracesplit.tracer import Call


class CompiledFunction:
    # An outer trace runs the plain function, and so should look at nothing else.
    _traced_fields = ("__wrapped__",)
    _hides_attributes = True

    def __init__(
        self, function: Callable[..., Any], options: Options, given: dict[str, Any]
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__ = function
        self._dispatcher = Dispatcher(options)
        self._given = given

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._dispatcher.call(Call(args, kwargs, self.__wrapped__))

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        is_method = instance is not None and isinstance(self.__wrapped__, types.FunctionType)
        return types.MethodType(self, instance) if is_method else self

    def __reduce__(self) -> str | tuple[Any, ...]:
        named: Any = sys.modules.get(self.__module__)
        name = getattr(self, "__qualname__", "")
        for part in name.split("."):
            named = getattr(named, part, None)
        return name if named is self else (_load_compiled, (self.__wrapped__, self._given))

    def __repr__(self) -> str:
        return f"tracesplit.compile({self.__wrapped__!r})"


_compiled_classes: weakref.WeakValueDictionary[type, type] = weakref.WeakValueDictionary()


def _compiled_class(base: type[nn.Module], own: dict[str, Any]) -> type:
    """`own` has the slots or attributes `_compiled_state` and `_original`."""

    def reduce(self: Any, protocol: int) -> Any:
        if (compiled := state_of(self)) is None:
            return object.__new__, (base,), self.__getstate__()
        return _load_compiled, (self._original, compiled.given)

    def deepcopy(self: Any, memo: dict[int, Any]) -> Any:
        if (compiled := state_of(self)) is None:
            return copy.deepcopy(_alias(self, base), memo)
        if is_in_place(self):
            memo[id(self)] = plain = object.__new__(base)
            state = vars(self) if parametrize.is_parametrized(self) else self.__getstate__()
            plain.__setstate__(copy.deepcopy(state, memo))
        else:
            plain = copy.deepcopy(self._original, memo)
        memo[id(self)] = copied = compile_target(plain, compiled.given)
        if (assigned := compiled.forward) is not None:
            is_method = isinstance(assigned, types.MethodType)
            copied.forward = copy.deepcopy(
                assigned if is_method else vars(assigned)["assigned"], memo
            )
        return copied

    def replicate(self: Any) -> Any:
        """`nn.DataParallel` makes new replicas for each call. They share the traces and limits."""
        if compiled := state_of(self):
            replica = self._original._replicate_for_data_parallel()
            return _compiled_alias(replica, CompiledState(compiled.dispatcher, compiled.given))
        return base._replicate_for_data_parallel(self)

    namespace = {
        **watched_methods(base),
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__reduce_ex__": reduce,
        "__deepcopy__": deepcopy,
        "_replicate_for_data_parallel": replicate,
        "forward": ForwardDescriptor(base),
    }
    metaclass: Any = type(base)
    return metaclass(base.__name__, (base,), namespace | own)


def compile_target(target: Any, given: dict[str, Any]) -> Any:
    options = Options.parse(given)
    if not options.inplace:
        target = uncompiled(target)
    if not isinstance(target, nn.Module):
        if options.inplace:
            raise TypeError(f"inplace=True needs a module, not {target!r}.")
        return CompiledFunction(target, options, given)
    own = CompiledState(Dispatcher(options), given)
    return _in_place(target, own) if options.inplace else _compiled_alias(target, own)


def _compiled_alias(module: nn.Module, own: CompiledState) -> Any:
    if (kind := _compiled_classes.get(base := type(module))) is None:
        slots = {"__slots__": ("_compiled_state", "_original"), "_traced_fields": ("_original",)}
        kind = _compiled_classes[base] = _compiled_class(base, slots)
    compiled: Any = _alias(module, kind)
    object.__setattr__(compiled, "_original", module)
    object.__setattr__(compiled, "_compiled_state", own)
    return compiled


def _in_place(module: nn.Module, own: CompiledState) -> nn.Module:
    """The module gets a class of its own, whose attributes take the place of the slots."""
    if compiled := state_of(module):
        compiled.dispatcher, compiled.given = own.dispatcher, own.given
        return module
    if isinstance(module, LazyModuleMixin) and module.has_uninitialized_params():
        raise TypeError("A lazy module changes its class when it first runs. Call it once first.")
    base = type(module)
    attributes = {"__slots__": (), "_compiled_state": own, "_original": _alias(module, base)}
    module.__class__ = _compiled_class(base, attributes | {"_traced_fields": ()})
    return module


def _alias(module: nn.Module, kind: type) -> Any:
    alias: Any = object.__new__(kind)
    object.__setattr__(alias, "__dict__", vars(module))
    return alias


def _load_compiled(target: Any, given: dict[str, Any]) -> Any:
    """A pickle of a compiled callable calls this, so its name and arguments must never change."""
    return compile_target(target, given)


def uncompiled(target: Any) -> Any:
    if isinstance(target, CompiledFunction):
        return target.__wrapped__
    if isinstance(target, types.MethodType) and isinstance(target.__func__, CompiledFunction):
        return types.MethodType(target.__func__.__wrapped__, target.__self__)
    return target._original if isinstance(target, nn.Module) and state_of(target) else target


def parts_of(compiled: Any) -> tuple[Dispatcher, Callable[..., Any], dict[str, Any]]:
    """Returns a compiled callable's dispatcher, the function that it traces, and its options."""
    if isinstance(compiled, nn.Module):
        if own := state_of(compiled):
            return own.dispatcher, plain_forward(compiled), own.given
        compiled = compiled.forward
    if isinstance(compiled, types.MethodType):
        if state_of(compiled.__self__) and not isinstance(compiled.__func__, CompiledFunction):
            return parts_of(compiled.__self__)
        compiled = compiled.__func__
    if not isinstance(compiled, CompiledFunction):
        raise TypeError(f"Expected something that tracesplit.compile returned, not {compiled!r}.")
    return compiled._dispatcher, compiled.__wrapped__, compiled._given
