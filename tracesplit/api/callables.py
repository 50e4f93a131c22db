"""What `compile` returns: a function that can also be a method, or a twin of a module."""

import copy
import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tracesplit import _torch
from tracesplit.api.cache import Cache
from tracesplit.options import Options


class CompiledFunction:
    # An outer trace runs the plain function, and so should look at nothing else.
    _traced_fields = ("__wrapped__",)
    _hides_attributes = True

    def __init__(
        self, function: Callable[..., Any], options: Options, given: dict[str, Any]
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__ = function
        self._cache = Cache(options)
        self._given = given

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._cache.call(self.__wrapped__, args, kwargs)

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


@dataclass
class _Twin:
    """What a compiled module does not share with its original."""

    cache: Cache
    given: dict[str, Any]
    forward: Callable[..., Any] | None = None


class _Forward:
    """`forward` of a compiled module. An assignment to it must not reach the shared `__dict__`."""

    def __init__(self, base: type[nn.Module]) -> None:
        @functools.wraps(base.forward)
        def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if _torch.is_tracing_with_dynamo():  # It would misjudge the test below.
                return torch.compiler.disable(forward)(self, *args, **kwargs)
            twin = _twin_of(self)
            if twin is None or vars(self._original) is not vars(self):  # A copy, or a new instance.
                return base.forward(self, *args, **kwargs)
            return twin.cache.call(self._original.forward, args, kwargs)

        self.function = forward

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self.function
        twin = _twin_of(instance)
        assigned = twin.forward if twin else vars(instance).get("forward")
        return assigned or types.MethodType(self.function, instance)

    def __set__(self, instance: Any, forward: Callable[..., Any] | None) -> None:
        if twin := _twin_of(instance):
            # Accelerate removes its wrappers by following `__wrapped__`, which leads past ours.
            plain = types.MethodType(inspect.unwrap(self.function), instance)
            twin.forward = None if forward == plain else forward
        else:
            vars(instance)["forward"] = forward

    def __delete__(self, instance: Any) -> None:
        self.__set__(instance, None)


def _twin_of(module: Any) -> _Twin | None:
    try:
        return object.__getattribute__(module, "_twin")
    except AttributeError:
        return None


_twin_classes: weakref.WeakValueDictionary[type, type] = weakref.WeakValueDictionary()


def _twin_class(base: type[nn.Module]) -> type:
    def reduce(self: Any, protocol: int) -> Any:
        if twin := _twin_of(self):
            return _load_compiled, (self._original, twin.given)
        return object.__new__, (base,), self.__getstate__()

    def deepcopy(self: Any, memo: dict[int, Any]) -> Any:
        if twin := _twin_of(self):
            return compile_target(copy.deepcopy(self._original, memo), twin.given)
        plain = object.__new__(base)
        vars(plain).update(vars(self))
        return copy.deepcopy(plain, memo)

    def replicate(self: Any) -> Any:
        """`nn.DataParallel` makes new replicas for each call. They share the traces and limits."""
        if twin := _twin_of(self):
            replica = self._original._replicate_for_data_parallel()
            return _twin_for(replica, _Twin(twin.cache, twin.given))
        return base._replicate_for_data_parallel(self)

    if (known := _twin_classes.get(base)) is None:
        namespace = {
            "__slots__": ("_twin", "_original"),
            "__module__": base.__module__,
            "__qualname__": base.__qualname__,
            "__doc__": base.__doc__,
            "__reduce_ex__": reduce,
            "__deepcopy__": deepcopy,
            "_replicate_for_data_parallel": replicate,
            "_traced_fields": ("_original",),
            "forward": _Forward(base),
        }
        metaclass: Any = type(base)
        known = _twin_classes[base] = metaclass(base.__name__, (base,), namespace)
    return known


def compile_target(target: Any, given: dict[str, Any]) -> Any:
    options, target = Options.parse(given), uncompiled(target)
    if not isinstance(target, nn.Module):
        return CompiledFunction(target, options, given)
    return _twin_for(target, _Twin(Cache(options), given))


def _twin_for(module: nn.Module, own: _Twin) -> Any:
    twin: Any = object.__new__(_twin_class(type(module)))
    object.__setattr__(twin, "__dict__", vars(module))
    object.__setattr__(twin, "_original", module)
    object.__setattr__(twin, "_twin", own)
    return twin


def _load_compiled(target: Any, given: dict[str, Any]) -> Any:
    """What a pickle calls. It is named as an attribute of the package, where it can stay."""
    return compile_target(target, given)


_load_compiled.__module__ = "tracesplit"


def uncompiled(target: Any) -> Any:
    if isinstance(target, CompiledFunction):
        return target.__wrapped__
    if isinstance(target, types.MethodType) and isinstance(target.__func__, CompiledFunction):
        return types.MethodType(target.__func__.__wrapped__, target.__self__)
    return target._original if isinstance(target, nn.Module) and _twin_of(target) else target


def parts_of(compiled: Any) -> tuple[Cache, Callable[..., Any], dict[str, Any]]:
    """The cache of something that `compile` returned, the function that it traces, its options."""
    if isinstance(compiled, nn.Module):
        if twin := _twin_of(compiled):
            return twin.cache, uncompiled(compiled).forward, twin.given
        compiled = compiled.forward
    if isinstance(compiled, types.MethodType):
        if _twin_of(compiled.__self__) and not isinstance(compiled.__func__, CompiledFunction):
            return parts_of(compiled.__self__)
        compiled = compiled.__func__
    if not isinstance(compiled, CompiledFunction):
        raise TypeError(f"Expected something that tracesplit.compile returned, not {compiled!r}.")
    return compiled._cache, compiled.__wrapped__, compiled._given
