"""Classifies, reads and compares Python objects, without running the user's methods.

A value, such as a number or a string, is compared by equality. An opaque object, such as a class or
a module, is compared by identity. Both are constants to a trace. Every other object is taken apart
into items, attributes, fields and cells.
"""

import copy
import enum
import functools
import gc
import logging
import pathlib
import random
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from operator import is_not
from typing import Any

import torch

from tracesplit import compat
from tracesplit.tracer.python.code import Owner, owner_of

MISSING = type("Missing", (), {"__repr__": lambda self: "<missing>"})()
"""Stands for an entry, field or cell that has no value."""

CONTAINERS = (OrderedDict, dict, list, tuple, deque, set, frozenset)

LRU_CACHE = type(functools.cache(len))

_HEAP_TYPE = 1 << 9

_VALUES = (
    *(type(None), bool, int, float, complex, str, bytes, range, type(...)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, pathlib.PurePath),
)
_OPAQUE = (type, types.ModuleType, types.CodeType, compat.OpOverload, type(torch.ops.aten.add))

_FIELDS: dict[type, tuple[str, ...]] = {
    types.FunctionType: ("__code__", "__defaults__", "__kwdefaults__"),
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    types.BuiltinMethodType: ("__self__", "__name__"),
    types.MethodWrapperType: ("__self__", "__name__"),
    slice: ("start", "stop", "step"),
    defaultdict: ("default_factory",),
    deque: ("maxlen",),
}
"""The attributes that built-in types keep outside `__dict__`."""


_TRANSPARENT: tuple[Any, ...] = (
    *(*CONTAINERS, *_FIELDS, torch.Tensor, torch.Generator, types.SimpleNamespace),
    *(weakref.ReferenceType, *weakref.ProxyTypes),
)
"""The types written in C whose state the tracer can see in full."""


def is_numpy(thing: Any, name: str) -> bool:
    """Returns whether `thing` is an instance of `numpy.<name>`, without importing NumPy."""
    return "numpy" in sys.modules and isinstance(thing, getattr(sys.modules["numpy"], name))


def is_value(thing: Any) -> bool:
    """Returns whether the object is immutable, and as good as any equal one."""
    if type(thing) in _VALUES or type(thing) in weakref.ProxyTypes:
        return type(thing) in _VALUES
    if isinstance(thing, enum.Enum):
        return is_value(thing.value) and all(name[0] == "_" for name in vars(thing))
    if isinstance(thing, str | int | float):
        return not getattr(thing, "__dict__", None)
    is_scalar = is_numpy(thing, "generic") and not is_array(thing)
    return isinstance(thing, _VALUES) or is_scalar or is_numpy(thing, "dtype")


def attributes_of_value(thing: Any) -> dict[str, Any] | None:
    """Returns the `__dict__` of an enum member, or of a subclass of a number or of `str`."""
    return attributes(thing) if isinstance(thing, enum.Enum | str | int | float) else None


def is_bare_value(thing: Any) -> bool:
    return type(thing) in _VALUES or (is_value(thing) and attributes_of_value(thing) is None)


def is_array(thing: Any) -> bool:
    """Returns whether this is a NumPy array, or a row of a structured one, which is a view."""
    return is_numpy(thing, "ndarray") or is_numpy(thing, "void")


def is_opaque(thing: Any) -> bool:
    """Returns whether the object is known by its identity alone."""
    if isinstance(thing, types.FunctionType):
        return not thing.__closure__ and owner_of(thing.__code__.co_filename) is not Owner.USER
    if isinstance(thing, types.BuiltinMethodType):
        owner = thing.__self__  # For a plain function, pybind11 puts a record of its own here.
        is_record = str(type(owner).__module__).startswith("pybind11")
        return is_record or isinstance(owner, types.ModuleType | type | None) or is_value(owner)
    return isinstance(thing, _OPAQUE) or thing is sys.modules


def is_constant(thing: Any) -> bool:
    return is_value(thing) or is_opaque(thing)


def has_hidden_state(thing: Any) -> bool:
    """Returns whether the object may hold more than its items, fields and attributes."""
    if isinstance(thing, enum.Enum | logging.Logger):  # These are singletons.
        return True
    if issubclass(type(thing), _TRANSPARENT):
        return False
    bases = type(thing).__mro__[:-1]
    return not bases or any(is_native(base) for base in bases)


def has_finalizer(kind: type) -> bool:
    return any(type(vars(base).get("__del__")) is types.FunctionType for base in kind.__mro__)


def is_native(kind: type) -> bool:
    """Returns whether the class is written in C."""
    is_static = not kind.__flags__ & _HEAP_TYPE
    return is_static or isinstance(vars(kind).get("__new__"), types.BuiltinMethodType)


def native_base(kind: type) -> Any:
    return next(filter(is_native, kind.__mro__))


def differs(a: Any, b: Any) -> bool:
    """Returns whether two constants can be told apart, as 1, 1.0 and True, or 0.0 and -0.0 can."""
    if a is b:
        return False
    if type(a) is not type(b):
        return True
    if type(a) not in _VALUES and differs(attributes_of_value(a), attributes_of_value(b)):
        return True
    if isinstance(a, float | complex):
        return repr(a) != repr(b)
    if isinstance(a, tuple | list):
        return len(a) != len(b) or (any(map(is_not, a, b)) and any(map(differs, a, b)))
    if isinstance(a, dict):
        return differs(list(a.items()), list(b.items()))
    if is_numpy(a, "ndarray") or is_numpy(a, "generic"):
        return (a.dtype, a.shape, a.tobytes()) != (b.dtype, b.shape, b.tobytes())
    return isinstance(a, torch.Tensor) or bool(a != b)


def container_type(thing: Any) -> Any:
    """Returns the built-in container class that `thing` is an instance of, or None."""
    return next((base for base in CONTAINERS if issubclass(type(thing), base)), None)


def items(container: Any) -> dict[Any, Any]:
    base = container_type(container)
    if issubclass(base, dict):
        return dict(base.items(container))
    return dict(enumerate(base.__iter__(container)))


def field_names(kind: type) -> tuple[str, ...]:
    """Returns the attributes that instances keep outside `__dict__`."""
    if (declared := vars(kind).get("_traced_fields")) is not None:
        return declared
    names: list[str] = []
    for base in kind.__mro__:
        names += _FIELDS.get(base, ())
        if "__slots__" in vars(base) and "_traced_fields" not in vars(base):
            names += [n for n, d in vars(base).items() if isinstance(d, types.MemberDescriptorType)]
    return tuple(names)


def field(thing: Any, name: str) -> Any:
    try:
        value = object.__getattribute__(thing, name)
    except AttributeError:
        return MISSING
    return sys.intern(value) if name == "__name__" else value  # Built-ins make a new string.


def attributes(thing: Any) -> dict[str, Any] | None:
    table = thing.__dict__ if isinstance(thing, threading.local) else field(thing, "__dict__")
    return table if isinstance(table, dict) else None


def children(thing: Any) -> dict[Any, Any]:
    """Returns a container's items, or any other object's fields and attributes."""
    if container_type(thing):
        return items(thing)
    fields = {name: field(thing, name) for name in field_names(type(thing))}
    return fields | (attributes(thing) or {})


def cell(function: types.FunctionType, index: int) -> Any:
    try:
        return (function.__closure__ or ())[index].cell_contents
    except ValueError:
        return MISSING


def cells(function: types.FunctionType) -> dict[str, Any]:
    return {name: cell(function, i) for i, name in enumerate(function.__code__.co_freevars)}


def random_state(thing: Any) -> Any:
    """Returns the state of a NumPy or Python random generator, or None for any other object."""
    if issubclass(type(thing), random.Random):
        return random.Random.getstate(thing)
    if not type(thing).__module__.startswith("numpy.random"):
        return None
    if hasattr(thing, "get_state"):
        return thing.get_state(legacy=False)
    return getattr(getattr(thing, "bit_generator", thing), "state", None)


def set_random_state(thing: Any, state: Any) -> None:
    if isinstance(thing, random.Random):
        random.Random.setstate(thing, state)
    elif hasattr(thing, "set_state"):
        thing.set_state(state)
    else:
        getattr(thing, "bit_generator", thing).state = state


def context_of(tensor: Any) -> Any:
    """Returns the names of a tensor subclass's inner tensors, and a copy of its static context."""
    names, context = tensor.__tensor_flatten__()
    return list(names), copy.copy(context) if isinstance(context, dict | list) else context


def integers_in(thing: Any, depth: int = 4) -> list[int]:
    if depth and type(thing) in (tuple, list, dict, set):
        inside = (*thing, *thing.values()) if type(thing) is dict else thing
        return [number for item in inside for number in integers_in(item, depth - 1)]
    return [thing] if type(thing) is int else []


def instances_in(thing: Any, kind: Any, depth: int = 4) -> list[Any]:
    """Returns the instances of `kind` in an object, even one that cannot be taken apart."""
    if isinstance(thing, kind):
        return [thing]
    if depth == 0 or is_opaque(thing) or isinstance(thing, types.FunctionType):
        return []
    inside = thing if type(thing) is torch.Size else gc.get_referents(thing)
    return [each for child in inside for each in instances_in(child, kind, depth - 1)]
