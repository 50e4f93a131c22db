"""How Python objects are taken apart, compared and changed, without running their own methods."""

import array
import contextvars
import copy
import ctypes
import enum
import functools
import gc
import logging
import pathlib
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from operator import is_not
from typing import Any, NamedTuple

import torch

from tracesplit import _torch
from tracesplit.tracer.state.code import Owner, owner_of

MISSING = type("Missing", (), {"__repr__": lambda self: "<missing>"})()

CONTAINERS = (OrderedDict, dict, list, tuple, deque, set, frozenset)

_HEAP_TYPE = 1 << 9

_VALUES = (
    *(type(None), bool, int, float, complex, str, bytes, range, type(...)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, pathlib.PurePath),
)
_OPAQUE = (type, types.ModuleType, types.CodeType, _torch.OpOverload, type(torch.ops.aten.add))
BUFFERS = (array.array, bytearray, memoryview, ctypes.c_int.__mro__[-2])
CHANGE_IN_PLACE = (*BUFFERS, _torch.ScriptModule)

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
"""What built-in types hold outside `__dict__`."""


class Probe(NamedTuple):
    """Stands for state that only a call can read."""

    read: Callable[[], Any]


REFERENCES: dict[type, Callable[[Any], Any]] = {
    Probe: lambda probe: probe.read(),
    logging.Logger: lambda log: (log.getEffectiveLevel(), log.disabled, log.manager.disable),
    _torch.ScriptModule: _torch.script_attributes,
    weakref.ReferenceType: lambda reference: reference(),
    **dict.fromkeys(weakref.ProxyTypes, lambda proxy: proxy.__repr__.__self__),
    contextvars.ContextVar: lambda variable: variable.get(MISSING),
    **dict.fromkeys(
        (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items())),
        lambda view: gc.get_referents(view)[0],
    ),
    **dict.fromkeys(BUFFERS, bytes),
}
"""Objects that stand for one other object."""

_SEEN_INTO: tuple[Any, ...] = (
    *(*CONTAINERS, *_FIELDS, torch.Tensor, torch.Generator, types.SimpleNamespace),
    *(weakref.ReferenceType, *weakref.ProxyTypes),
)


def is_numpy(thing: Any, name: str) -> bool:
    return "numpy" in sys.modules and isinstance(thing, getattr(sys.modules["numpy"], name))


def is_value(thing: Any) -> bool:
    """Whether the object is immutable, and as good as any equal one."""
    if type(thing) in _VALUES or type(thing) in weakref.ProxyTypes:
        return type(thing) in _VALUES
    if isinstance(thing, enum.Enum):
        return is_value(thing.value) and all(name[0] == "_" for name in vars(thing))
    if isinstance(thing, str | int | float):
        return not getattr(thing, "__dict__", None)
    is_scalar = is_numpy(thing, "generic") and not is_array(thing)
    return isinstance(thing, _VALUES) or is_scalar or is_numpy(thing, "dtype")


def is_array(thing: Any) -> bool:
    """A row of a structured array counts, since it is a view."""
    return is_numpy(thing, "ndarray") or is_numpy(thing, "void")


def inside_array(array: Any) -> Probe | None:
    """Reads the objects that an array holds, which its bytes do not show."""
    if not array.dtype.hasobject and not getattr(array, "__dict__", None):
        return None
    return Probe(lambda: (array.dtype.hasobject and array.tolist(), attributes(array)))


def is_opaque(thing: Any) -> bool:
    """Whether the object is known by identity alone."""
    if isinstance(thing, types.FunctionType):
        return not thing.__closure__ and owner_of(thing.__code__.co_filename) is not Owner.USER
    if isinstance(thing, types.BuiltinMethodType):
        owner = thing.__self__  # For a plain function, pybind11 puts a record of its own here.
        is_record = str(type(owner).__module__).startswith("pybind11")
        return is_record or isinstance(owner, types.ModuleType | type | None) or is_value(owner)
    return isinstance(thing, _OPAQUE) or thing is sys.modules


def has_hidden_state(thing: Any) -> bool:
    """Whether the object may hold more than its items, fields and attributes."""
    if isinstance(thing, enum.Enum | logging.Logger):  # There is only one of each.
        return True
    if issubclass(type(thing), _SEEN_INTO):
        return False
    bases = type(thing).__mro__[:-1]
    return not bases or any(is_native(base) for base in bases)


def is_native(kind: type) -> bool:
    """Whether the class is written in C."""
    is_static = not kind.__flags__ & _HEAP_TYPE
    return is_static or isinstance(vars(kind).get("__new__"), types.BuiltinMethodType)


def differs(a: Any, b: Any) -> bool:
    """Whether two constants can be told apart: 1, 1.0, True, 0.0 and -0.0 all can."""
    if a is b:
        return False
    if type(a) is not type(b):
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
    return next((base for base in CONTAINERS if issubclass(type(thing), base)), None)


def items(container: Any) -> dict[Any, Any]:
    base = container_type(container)
    if issubclass(base, dict):
        return dict(base.items(container))
    return dict(enumerate(base.__iter__(container)))


def add_item(container: Any, key: Any, item: Any) -> None:
    base = container_type(container)
    if issubclass(base, dict):
        base.__setitem__(container, key, item)
    else:
        (base.add if base is set else base.append)(container, item)


def set_items(container: Any, contents: Iterable[tuple[Any, Any]]) -> None:
    container_type(container).clear(container)
    for key, item in contents:
        add_item(container, key, item)


def field_names(kind: type) -> tuple[str, ...]:
    """The attributes that instances keep outside `__dict__`."""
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
    return sys.intern(value) if name == "__name__" else value  # Built-ins make theirs anew.


def set_field(thing: Any, name: str, value: Any) -> None:
    if value is MISSING:
        object.__delattr__(thing, name)
    else:
        object.__setattr__(thing, name, value)


def attributes(thing: Any) -> dict[str, Any] | None:
    table = thing.__dict__ if isinstance(thing, threading.local) else field(thing, "__dict__")
    return table if isinstance(table, dict) else None


def blank(thing: Any) -> Callable[[], Any]:
    """A maker of empty objects of the same type."""
    kind = type(thing)
    if isinstance(thing, types.FunctionType):
        code, space, count = thing.__code__, thing.__globals__, len(thing.__closure__ or ())
        return lambda: kind(code, space, closure=tuple(types.CellType() for _ in range(count)))
    if isinstance(thing, deque):
        maxlen = thing.maxlen
        return lambda: kind(maxlen=maxlen)
    new: Any = next(filter(is_native, kind.__mro__)).__new__
    return lambda: new(kind)


def shallow_copy(thing: Any) -> Any:
    made = blank(thing)()
    if container_type(thing):
        set_items(made, items(thing).items())
    for name in field_names(type(thing)):
        if (value := field(thing, name)) is not MISSING:
            set_field(made, name, value)
    if own := attributes(thing):
        field(made, "__dict__").update(own)
    return made


def children(thing: Any) -> dict[Any, Any]:
    """A container's items, or any other object's attributes."""
    if container_type(thing):
        return items(thing)
    fields = {name: field(thing, name) for name in field_names(type(thing))}
    return fields | (attributes(thing) or {})


def cached_results(cache: Any) -> list[Any]:
    """Those of an `lru_cache`. The collector lists them among its keys and its own parts."""
    inside = [each for each in gc.get_referents(cache) if each is not vars(cache)]
    table = next(each for each in reversed(inside) if type(each) is dict)
    others = {id(table), id(cache.__wrapped__), *map(id, table)}
    results = (each for each in (*inside, *table.values()) if id(each) not in others)
    return [each for each in results if not has_hidden_state(each)]


def cell(function: types.FunctionType, index: int) -> Any:
    try:
        return (function.__closure__ or ())[index].cell_contents
    except ValueError:
        return MISSING


def cells(function: types.FunctionType) -> dict[str, Any]:
    return {name: cell(function, i) for i, name in enumerate(function.__code__.co_freevars)}


def set_cell(function: types.FunctionType, name: str, value: Any) -> None:
    target = (function.__closure__ or ())[function.__code__.co_freevars.index(name)]
    if value is MISSING:
        del target.cell_contents
    else:
        target.cell_contents = value


def numpy_state(thing: Any) -> Any:
    """The state of a NumPy random generator. None for any other object."""
    if not type(thing).__module__.startswith("numpy.random"):
        return None
    if hasattr(thing, "get_state"):
        return thing.get_state(legacy=False)
    return getattr(getattr(thing, "bit_generator", thing), "state", None)


def set_numpy_state(thing: Any, state: Any) -> None:
    if hasattr(thing, "set_state"):
        thing.set_state(state)
    else:
        getattr(thing, "bit_generator", thing).state = state


CACHE = type(functools.cache(len))


def context_of(tensor: Any) -> Any:
    """A subclass's attribute names and static context, copied so that later changes show."""
    names, context = tensor.__tensor_flatten__()
    return list(names), copy.copy(context) if isinstance(context, dict | list) else context


def integers_in(thing: Any, depth: int = 4) -> list[int]:
    if depth and type(thing) in (tuple, list, dict, set):
        inside = (*thing, *thing.values()) if type(thing) is dict else thing
        return [number for item in inside for number in integers_in(item, depth - 1)]
    return [thing] if type(thing) is int else []


def instances_in(thing: Any, kind: type, depth: int = 4) -> list[Any]:
    """The instances of `kind` inside an object that cannot be taken apart."""
    if isinstance(thing, kind):
        return [thing]
    if depth == 0 or is_opaque(thing) or isinstance(thing, types.FunctionType):
        return []
    inside = gc.get_referents(thing)
    return [each for child in inside for each in instances_in(child, kind, depth - 1)]
