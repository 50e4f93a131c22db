"""Objects whose state only a function can read, such as weak references, loggers and buffers.

The snapshot gives each of them a REFERENT part, with the one value that the function returns. The
guard calls the same function on each call.
"""

import array
import contextvars
import ctypes
import gc
import logging
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tracesplit import compat
from tracesplit.tracer.python import objects

BUFFERS = (array.array, bytearray, memoryview, ctypes.c_int.__mro__[-2])

CHANGE_IN_PLACE = (*BUFFERS, compat.ScriptModule)


class Probe(NamedTuple):
    """Puts state that is in no object into a snapshot. `read` returns that state."""

    read: Callable[[], Any]


def _decimal_context() -> tuple[Any, ...]:
    context = sys.modules["decimal"].getcontext()
    traps = tuple(context.traps.values())
    return context.prec, context.rounding, context.Emin, context.Emax, context.clamp, traps


DECIMAL_CONTEXT = Probe(_decimal_context)

REFERENCES: dict[type, Callable[[Any], Any]] = {
    Probe: lambda probe: probe.read(),
    logging.Logger: lambda log: (log.getEffectiveLevel(), log.disabled, log.manager.disable),
    compat.ScriptModule: compat.script_attributes,
    weakref.ReferenceType: lambda reference: reference(),
    **dict.fromkeys(weakref.ProxyTypes, lambda proxy: proxy.__repr__.__self__),
    contextvars.ContextVar: lambda variable: variable.get(objects.MISSING),
    **dict.fromkeys(
        (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items())),
        lambda view: gc.get_referents(view)[0],
    ),
    **dict.fromkeys(BUFFERS, bytes),
}
"""The function that reads the referent, for each type that has one."""


def inside_array(array: Any) -> Probe | None:
    """Returns a probe for the objects that an array holds, which its bytes do not show."""
    if not array.dtype.hasobject and not getattr(array, "__dict__", None):
        return None
    return Probe(lambda: (array.dtype.hasobject and array.tolist(), objects.attributes(array)))


def referent_getter(thing: Any) -> Callable[[Any], Any] | None:
    """Returns the function that reads the object's referent, or None if it has none.

    A tensor under vmap refers to its unbatched tensor, and a dict to its keys if those are objects.
    """
    kind = type(thing)
    if issubclass(kind, torch.Tensor):
        return compat.unwrapped if compat.is_batched(thing) else None
    if issubclass(kind, dict):
        return None if all(map(objects.is_value, dict.keys(thing))) else keys_of
    return next((get for base, get in REFERENCES.items() if issubclass(kind, base)), None)


def keys_of(table: Any) -> tuple[Any, ...]:
    return tuple(objects.items(table))
