"""Changes, creates and copies Python objects, without running the user's methods."""

import types
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from tracesplit.tracer.python import objects


def add_item(container: Any, key: Any, item: Any) -> None:
    base = objects.container_type(container)
    if issubclass(base, dict):
        base.__setitem__(container, key, item)
    else:
        (base.add if base is set else base.append)(container, item)


def set_items(container: Any, contents: Iterable[tuple[Any, Any]]) -> None:
    objects.container_type(container).clear(container)
    for key, item in contents:
        add_item(container, key, item)


def set_field(thing: Any, name: str, value: Any) -> None:
    if value is objects.MISSING:
        object.__delattr__(thing, name)
    else:
        object.__setattr__(thing, name, value)


def set_cell(function: types.FunctionType, name: str, value: Any) -> None:
    target = (function.__closure__ or ())[function.__code__.co_freevars.index(name)]
    if value is objects.MISSING:
        del target.cell_contents
    else:
        target.cell_contents = value


def blank(thing: Any) -> Callable[[], Any]:
    """Returns a function that makes empty objects of the same type as `thing`."""
    kind = type(thing)
    if isinstance(thing, types.FunctionType):
        code, space, count = thing.__code__, thing.__globals__, len(thing.__closure__ or ())
        return lambda: kind(code, space, closure=tuple(types.CellType() for _ in range(count)))
    if isinstance(thing, deque):
        maxlen = thing.maxlen
        return lambda: kind(maxlen=maxlen)
    new = objects.native_base(kind).__new__
    return lambda: new(kind)


def shallow_copy(thing: Any) -> Any:
    made = blank(thing)()
    if objects.container_type(thing):
        set_items(made, objects.items(thing).items())
    for name in objects.field_names(type(thing)):
        if (value := objects.field(thing, name)) is not objects.MISSING:
            set_field(made, name, value)
    if own := objects.attributes(thing):
        objects.field(made, "__dict__").update(own)
    return made
