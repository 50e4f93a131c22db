"""What `compile` returns: a function that can also be a method, or a twin of a module."""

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

from tracesplit.api.cache import Cache
from tracesplit.api.methods import watched_methods
from tracesplit.api.twins import Forward, Twin, is_in_place, plain_forward, twin_of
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


_twin_classes: weakref.WeakValueDictionary[type, type] = weakref.WeakValueDictionary()


def _twin_class(base: type[nn.Module], own: dict[str, Any]) -> type:
    """`own` gives each instance its `_twin` and its `_original`."""

    def reduce(self: Any, protocol: int) -> Any:
        if (twin := twin_of(self)) is None:
            return object.__new__, (base,), self.__getstate__()
        return _load_compiled, (self._original, twin.given)

    def deepcopy(self: Any, memo: dict[int, Any]) -> Any:
        if (twin := twin_of(self)) is None:
            return copy.deepcopy(_alias(self, base), memo)
        if is_in_place(self):
            memo[id(self)] = plain = object.__new__(base)
            state = vars(self) if parametrize.is_parametrized(self) else self.__getstate__()
            plain.__setstate__(copy.deepcopy(state, memo))
        else:
            plain = copy.deepcopy(self._original, memo)
        memo[id(self)] = copied = compile_target(plain, twin.given)
        if (assigned := twin.forward) is not None:
            is_method = isinstance(assigned, types.MethodType)
            copied.forward = copy.deepcopy(
                assigned if is_method else vars(assigned)["assigned"], memo
            )
        return copied

    def replicate(self: Any) -> Any:
        """`nn.DataParallel` makes new replicas for each call. They share the traces and limits."""
        if twin := twin_of(self):
            replica = self._original._replicate_for_data_parallel()
            return _twin_for(replica, Twin(twin.cache, twin.given))
        return base._replicate_for_data_parallel(self)

    namespace = {
        **watched_methods(base),
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__reduce_ex__": reduce,
        "__deepcopy__": deepcopy,
        "_replicate_for_data_parallel": replicate,
        "forward": Forward(base),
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
    own = Twin(Cache(options), given)
    return _in_place(target, own) if options.inplace else _twin_for(target, own)


def _twin_for(module: nn.Module, own: Twin) -> Any:
    if (kind := _twin_classes.get(base := type(module))) is None:
        slots = {"__slots__": ("_twin", "_original"), "_traced_fields": ("_original",)}
        kind = _twin_classes[base] = _twin_class(base, slots)
    twin: Any = _alias(module, kind)
    object.__setattr__(twin, "_original", module)
    object.__setattr__(twin, "_twin", own)
    return twin


def _in_place(module: nn.Module, own: Twin) -> nn.Module:
    """The module gets a class of its own, which holds what a twin has in its slots."""
    if twin := twin_of(module):
        twin.cache, twin.given = own.cache, own.given
        return module
    if isinstance(module, LazyModuleMixin) and module.has_uninitialized_params():
        raise TypeError("A lazy module changes its class when it first runs. Call it once first.")
    base = type(module)
    attributes = {"__slots__": (), "_twin": own, "_original": _alias(module, base)}
    module.__class__ = _twin_class(base, attributes | {"_traced_fields": ()})
    return module


def _alias(module: nn.Module, kind: type) -> Any:
    alias: Any = object.__new__(kind)
    object.__setattr__(alias, "__dict__", vars(module))
    return alias


def _load_compiled(target: Any, given: dict[str, Any]) -> Any:
    """What a pickle calls. It is named as an attribute of the package, where it can stay."""
    return compile_target(target, given)


_load_compiled.__module__ = "tracesplit"


def uncompiled(target: Any) -> Any:
    if isinstance(target, CompiledFunction):
        return target.__wrapped__
    if isinstance(target, types.MethodType) and isinstance(target.__func__, CompiledFunction):
        return types.MethodType(target.__func__.__wrapped__, target.__self__)
    return target._original if isinstance(target, nn.Module) and twin_of(target) else target


def parts_of(compiled: Any) -> tuple[Cache, Callable[..., Any], dict[str, Any]]:
    """The cache of something that `compile` returned, the function that it traces, its options."""
    if isinstance(compiled, nn.Module):
        if twin := twin_of(compiled):
            return twin.cache, plain_forward(compiled), twin.given
        compiled = compiled.forward
    if isinstance(compiled, types.MethodType):
        if twin_of(compiled.__self__) and not isinstance(compiled.__func__, CompiledFunction):
            return parts_of(compiled.__self__)
        compiled = compiled.__func__
    if not isinstance(compiled, CompiledFunction):
        raise TypeError(f"Expected something that tracesplit.compile returned, not {compiled!r}.")
    return compiled._cache, compiled.__wrapped__, compiled._given
