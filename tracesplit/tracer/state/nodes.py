"""What a snapshot consists of, and how each kind of part is read from a live object."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from tracesplit import _torch
from tracesplit.tracer.state import objects
from tracesplit.tracer.state.spies import SPIES

LONGEST_SPELLED_OUT = 8


class Kind(enum.Enum):
    """An OBJECT node is a whole object. The others are its parts, which hold further objects."""

    OBJECT = enum.auto()
    ITEMS = enum.auto()
    ATTRIBUTES = enum.auto()
    FIELDS = enum.auto()
    CELLS = enum.auto()
    REFERENT = enum.auto()
    NAMESPACE = enum.auto()
    """The globals of a module, or the attributes of a class."""


@dataclass(eq=False, slots=True)
class Node:
    index: int
    kind: Kind
    thing: Any
    path: str
    parent: "Node | None"
    depth: int = 0
    """How many containers deep in the arguments it is; 0 outside them."""
    before: dict[Any, Any] = field(default_factory=dict)
    positions: dict[Any, int] = field(default_factory=dict)
    followed: set[Any] = field(default_factory=set)
    parts: list["Node"] = field(default_factory=list)
    is_open: bool = False
    """Of attributes or globals: code may read and write them by names that nobody has seen."""
    absent: frozenset[str] = frozenset()
    """Of a namespace: the names that the code looked for in vain, or might have."""
    name: str = ""
    """The attribute, global or cell that leads to it, or to the container that it is in."""
    state: Any = None
    """For a NumPy generator."""

    @property
    def is_bulk(self) -> bool:
        """Whether it is a long container of constants, which are compared all at once."""
        is_long = self.kind is Kind.ITEMS and len(self.before) > LONGEST_SPELLED_OUT
        return is_long and all(map(objects.is_value, self.before.values()))


class Edge(NamedTuple):
    """`thing` was found at `key` of a part. `node` is None for a constant."""

    part: Node
    key: Any
    thing: Any
    node: Node | None
    path: str
    is_first: bool = False
    """Whether this is how `node` was found."""

    @property
    def position(self) -> int:
        return self.part.positions[self.key]


def referent_getter(thing: Any) -> Callable[[Any], Any] | None:
    kind = type(thing)
    if issubclass(kind, torch.Tensor):
        return _torch.unwrapped if _torch.is_batched(thing) else None
    if issubclass(kind, dict):
        return None if all(map(objects.is_value, dict.keys(thing))) else _keys
    return next((get for base, get in objects.REFERENCES.items() if issubclass(kind, base)), None)


def _keys(table: Any) -> tuple[Any, ...]:
    return tuple(objects.items(table))


def _names(thing: Any) -> dict[str, Any]:
    names = dict(vars(thing) if isinstance(thing, type) else thing)
    for name in [name for name, spy in SPIES.items() if names.get(name) is spy]:
        del names[name]
    return names


def _fields(thing: Any) -> dict[str, Any]:
    names = objects.field_names(type(thing))
    if _torch.is_wrapper_subclass(thing):
        names += tuple(thing.__tensor_flatten__()[0])
    return {name: objects.field(thing, name) for name in names}


READERS: dict[Kind, Callable[[Any], dict[Any, Any]]] = {
    Kind.ITEMS: objects.items,
    Kind.ATTRIBUTES: dict,
    Kind.FIELDS: _fields,
    Kind.CELLS: objects.cells,
    Kind.REFERENT: lambda thing: {None: (referent_getter(thing) or _keys)(thing)},
    Kind.NAMESPACE: _names,
}
