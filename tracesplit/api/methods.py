"""Warns where another method than `forward` runs a compiled module, and so has no budget."""

import functools
import inspect
import types
from typing import Any

from torch import nn

from tracesplit import _torch
from tracesplit.api.cache import is_plain_call
from tracesplit.api.cached_trace import warn_once
from tracesplit.api.twins import has_used_weights, twin_of

_FEW_NODES = 2
"""A getter may make a view or a cast."""


def watched_methods(base: type[nn.Module]) -> dict[str, Any]:
    """For the public methods that the class has beyond those of any module."""
    names = (name for name in dir(base) if name[0] != "_" and not hasattr(nn.Module, name))
    found = {name: inspect.getattr_static(base, name, None) for name in names}
    return {n: _Watched(base, n) for n, each in found.items() if type(each) is types.FunctionType}


class _Watched:
    def __init__(self, base: type[nn.Module], name: str) -> None:
        self.base, self.name = base, name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        function = getattr(self.base, name := self.name)
        if instance is None:
            return function
        twin = None if _torch.is_tracing_with_dynamo() else twin_of(instance)
        if twin is None or not twin.cache.options.has_limit or is_plain_call():
            return types.MethodType(function, instance)

        @functools.wraps(function)
        def method(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            entries, first = twin.entries, _torch.sequence_number()
            result = function(module, *args, **kwargs)
            has_run = _torch.sequence_number() - first > _FEW_NODES and not is_plain_call()
            if has_run and twin.entries == entries and has_used_weights(result, first, module):
                message = (
                    f"{function.__qualname__} ran with gradients and with no budget, since only "
                    f"forward is compiled. Call tracesplit.compile(model.{name}, budget=...) once, "
                    "and use the result in its place."
                )
                warn_once(twin.cache.warned, ("method", name), message)
            return result

        return types.MethodType(method, instance)
