"""Warns where another method than `forward` runs a compiled module, and so has no budget."""

import functools
import inspect
import types
from typing import Any

from torch import nn

from tracesplit import compat
from tracesplit.api.modules import has_used_weights, state_of
from tracesplit.dispatch import is_plain_call

_FEW_NODES = 2
"""A method with this few autograd nodes is a getter, which may make a view or a cast."""


def watched_methods(base: type[nn.Module]) -> dict[str, Any]:
    """Returns a descriptor for each public method that the class adds to those of `nn.Module`."""
    names = (name for name in dir(base) if name[0] != "_" and not hasattr(nn.Module, name))
    found = {name: inspect.getattr_static(base, name, None) for name in names}
    return {
        n: _WatchedMethod(base, n) for n, each in found.items() if type(each) is types.FunctionType
    }


class _WatchedMethod:
    def __init__(self, base: type[nn.Module], name: str) -> None:
        self.base, self.name = base, name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        function = getattr(self.base, name := self.name)
        if instance is None:
            return function
        compiled = None if compat.is_tracing_with_dynamo() else state_of(instance)
        if compiled is None or not compiled.dispatcher.options.has_limit or is_plain_call():
            return types.MethodType(function, instance)

        @functools.wraps(function)
        def method(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            entries, first = compiled.entries, compat.sequence_number()
            result = function(module, *args, **kwargs)
            has_run = compat.sequence_number() - first > _FEW_NODES and not is_plain_call()
            if has_run and compiled.entries == entries and has_used_weights(result, first, module):
                message = (
                    f"{function.__qualname__} ran with gradients and with no budget, since only "
                    f"forward is compiled. Call tracesplit.compile(model.{name}, budget=...) once, "
                    "and use the result in its place."
                )
                compiled.dispatcher.warn(("method", name), message)
            return result

        return types.MethodType(method, instance)
