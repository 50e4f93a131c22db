"""The nodes and edges of a snapshot.

Objects and their parts alternate. An object such as a module has parts: its attributes, its items,
its slots. Each part maps keys to values, and each key that is followed has an edge, which leads to
a constant or to another object.
"""

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tracesplit import compat
from tracesplit.tracer.python import objects
from tracesplit.tracer.python.references import keys_of, referent_getter
from tracesplit.tracer.python.shims import SHIMS

MAX_ITEMS_CHECKED_SINGLY = 8


class Kind(enum.Enum):
    """An OBJECT node is a whole object. The other kinds are parts, which hold further objects."""

    OBJECT = enum.auto()
    ITEMS = enum.auto()
    ATTRIBUTES = enum.auto()
    """An instance's `__dict__`."""
    FIELDS = enum.auto()
    """Slots, and what a built-in type holds outside `__dict__`."""
    CELLS = enum.auto()
    REFERENT = enum.auto()
    """The single value that `referent_getter` reads, such as the target of a weak reference."""
    NAMESPACE = enum.auto()
    """The globals of a module, or the attributes of a class."""


@dataclass(eq=False, slots=True)
class StateNode:
    index: int
    kind: Kind
    thing: Any
    """The real object. A part has its owner here, except that ATTRIBUTES has the `__dict__`."""
    path: str
    parent: "StateNode | None"
    argument_depth: int = 0
    """How many containers deep in the arguments the node is, or 0 outside the arguments."""
    before: dict[Any, Any] = field(default_factory=dict)
    """A part's contents when the snapshot found it."""
    positions: dict[Any, int] = field(default_factory=dict)
    followed: set[Any] = field(default_factory=set)
    """The keys of `before` that the guard checks."""
    empty_tables: tuple[str, ...] = ()
    """The followed keys whose values are a module's empty tables, which need no edge."""
    parts: list["StateNode"] = field(default_factory=list)
    follows_all: bool = False
    """Whether code may read and write these attributes or globals by names that were never seen."""
    absent: frozenset[str] = frozenset()
    """The names that a namespace lacks, and that the code may have looked for."""
    name: str = ""
    """The attribute, global or cell that leads to the node, or to the container that it is in."""
    state: Any = None
    """The state of a NumPy or Python random generator. None for any other object."""

    @property
    def is_bulk(self) -> bool:
        """Whether this is a long container of constants, which are compared all at once."""
        is_long = self.kind is Kind.ITEMS and len(self.before) > MAX_ITEMS_CHECKED_SINGLY
        return is_long and all(map(objects.is_bare_value, self.before.values()))

    @property
    def holder(self) -> "StateNode | None":
        """The next node up of the same sort: an object for an object, and a part for a part."""
        return self.parent.parent if self.parent else None

    def enclosing_containers(self) -> Iterator["StateNode"]:
        """Yields this node and its ancestors, as long as only items lead from one to the next."""
        node: StateNode | None = self
        while node is not None and node.kind in (Kind.ITEMS, Kind.OBJECT):
            yield node
            node = node.parent


class Edge(NamedTuple):
    """Records that `thing` was found at `key` of a part. `node` is None for a constant.

    A NumPy array counts as a constant, and `thing` is then a copy of it.
    """

    part: StateNode
    key: Any
    thing: Any
    node: StateNode | None
    path: str
    is_first: bool = False
    """Whether `node` was first found through this edge."""


def _names(thing: Any) -> dict[str, Any]:
    names = dict(vars(thing) if isinstance(thing, type) else thing)
    for name in [name for name, shim in SHIMS.items() if names.get(name) is shim]:
        del names[name]
    return names


def _fields(thing: Any) -> dict[str, Any]:
    names = objects.field_names(type(thing))
    if compat.is_wrapper_subclass(thing):
        names += tuple(thing.__tensor_flatten__()[0])
    return {name: objects.field(thing, name) for name in names}


_READERS: dict[Kind, Callable[[Any], dict[Any, Any]]] = {
    Kind.ITEMS: objects.items,
    Kind.ATTRIBUTES: dict,
    Kind.FIELDS: _fields,
    Kind.CELLS: objects.cells,
    Kind.REFERENT: lambda thing: {None: (referent_getter(thing) or keys_of)(thing)},
    Kind.NAMESPACE: _names,
}


def read(kind: Kind, thing: Any) -> dict[Any, Any]:
    """Returns a copy of what one part of a real object holds at this moment."""
    return _READERS[kind](thing)
