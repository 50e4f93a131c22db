"""Shims are Python functions that shadow built-ins in the globals of the running code.

The profile hook sees the arguments of Python functions only. So the built-ins whose arguments say
what a program reads, such as `getattr`, get shims that just call them. The shims for `type` and
`isinstance` answer as in eager, where no tensor is hollow and no number is a symbol. The shim for
`len` lets a tensor's length stay a symbol. All shims are removed when the trace ends.
"""

import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from tracesplit.tracer.hollow import Hollow
from tracesplit.tracer.symbols.floats import Real
from tracesplit.tracer.symbols.integers import Integer


class _LikeType(type):
    """The metaclass of the shim for `type`, which must work as a function and as a class."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not _Type:  # A metaclass that was defined while the shim was in place.
            return super().__call__(*args, **kwargs)
        if len(args) == 3:
            module = {"__module__": sys._getframe(1).f_globals.get("__name__")}
            return type(args[0], args[1], module | args[2], **kwargs)
        kind = type(*args, **kwargs)
        if kind is Hollow or kind is Integer or kind is Real:
            return args[0].__class__
        return _Type if kind is type else kind

    def __instancecheck__(cls, thing: Any) -> bool:
        return type.__instancecheck__(type if cls is _Type else cls, thing)

    def __subclasscheck__(cls, kind: type) -> bool:
        return type.__subclasscheck__(type if cls is _Type else cls, kind)

    def __eq__(cls, other: object) -> bool:
        return other is cls or (cls is _Type and other is type)

    def __hash__(cls) -> int:
        return hash(type)


_NAMES = {"__module__": "builtins", "__class_getitem__": classmethod(types.GenericAlias)}
_Type: Any = _LikeType("type", (type,), _NAMES)

_OBSERVING_SHIMS: dict[str, Callable[..., Any]] = {
    "getattr": lambda thing, name, /, *default: getattr(thing, name, *default),
    "hasattr": lambda thing, name, /: hasattr(thing, name),
    "setattr": lambda thing, name, value, /: setattr(thing, name, value),
    "delattr": lambda thing, name, /: delattr(thing, name),
    "vars": lambda *things: vars(*things) if things else sys._getframe(1).f_locals,
    "id": lambda thing, /: id(thing),
    "open": lambda *args, **kwargs: open(*args, **kwargs),  # noqa: SIM115
}
SHIM_NAMES = {id(shim.__code__): name for name, shim in _OBSERVING_SHIMS.items()}
"""The built-in that each observing shim stands for, by the id of the shim's code."""


def _isinstance(thing: Any, kind: Any, /) -> bool:
    is_symbol = type(thing) is Integer or type(thing) is Real
    return isinstance(thing.__class__() if is_symbol else thing, kind)


def _len(*args: Any, **kwargs: Any) -> int:
    """The built-in would turn what `__len__` returns into a plain `int`, and so pin it."""
    is_tensor = len(args) == 1 and not kwargs and type(args[0]) in _PLAIN_TENSORS
    return type(args[0]).__len__(args[0]) if is_tensor else len(*args, **kwargs)


_PLAIN_TENSORS = (Hollow, torch.Tensor, torch.nn.Parameter)

USER_SHIMS: dict[str, Callable[..., Any]] = {"type": _Type, "isinstance": _isinstance, "len": _len}
"""The shims that only the user's code gets. Torch and Python need the true types."""
SHIMS = _OBSERVING_SHIMS | USER_SHIMS
