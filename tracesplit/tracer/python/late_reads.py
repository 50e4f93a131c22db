"""Checks that the Python state which a custom backward reads does not change after forward.

A trace has that state as it was at the call, whereas eager reads it when backward runs. So each
call notes the state when its forward ends, and its backward raises if the state has changed since.
"""

import types
from collections import defaultdict
from typing import Any, NamedTuple

from torch import Tensor

from tracesplit.errors import TraceSplitError
from tracesplit.tracer.python import objects
from tracesplit.tracer.python.code import is_user_code
from tracesplit.tracer.python.guards import Exports
from tracesplit.tracer.python.name_usage import usage_of
from tracesplit.tracer.python.nodes import Edge, Kind, StateNode, read
from tracesplit.tracer.python.snapshot import Snapshot
from tracesplit.tracer.symbols.floats import Real


class LateRead(NamedTuple):
    """A part of the state that backward reads, with its position in the `Bound`."""

    kind: Kind
    position: int
    paths: dict[Any, str]
    """The path of each key that is read."""


class Noted(NamedTuple):
    """One call's object for a `LateRead`, and what that object held when forward ended."""

    place: LateRead
    thing: Any
    contents: dict[Any, Any]

    def check(self) -> None:
        now, paths = read(self.place.kind, self.thing), self.place.paths
        keys = {**now, **self.contents} if self.place.kind is Kind.ITEMS else paths
        for key in keys:
            a, b = (each.get(key, objects.MISSING) for each in (now, self.contents))
            is_copy = objects.is_value(b) or objects.is_array(b)
            if a is not b and (not is_copy or objects.differs(a, b)):
                raise TraceSplitError(
                    f"{paths.get(key) or next(iter(paths.values()))} changed after forward, and a "
                    "custom backward reads it. The trace has its earlier value. Set it before the "
                    'call, or pass mode="live".'
                )


def noted(place: LateRead, bound: list[Any]) -> Noted:
    thing = bound[place.position]
    items = read(place.kind, thing).items()
    wanted = (pair for pair in items if place.kind is Kind.ITEMS or pair[0] in place.paths)
    return Noted(place, thing, {k: v.copy() if objects.is_array(v) else v for k, v in wanted})


class LateReadFinder:
    """Sees each frame of the traced backward, and finds the state that those frames can reach."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.names: set[str] = set()
        self.roots: list[Any] = []
        """The arguments and cells of the frames."""
        self.globals: dict[StateNode, set[str]] = defaultdict(set)
        self.codes: set[int] = set()
        self.tensors: list[Any] = []
        """The tensors that `places` has come across."""
        self.reads: list[Edge] = []
        """The entries of the state that `places` has found backward to read."""
        self.floats: list[Real] = []
        """The symbolic floats that `places` has come across, as on a `ctx`."""

    def note(self, frame: types.FrameType) -> None:
        code = frame.f_code
        if is_user_code(code):
            self.names |= usage_of(code).names
            self.codes.add(id(code))
            self.globals[self.snapshot.namespace(frame.f_globals)] |= usage_of(code).globals
            self.roots += frame.f_locals.values()

    def places(self, exports: Exports) -> tuple[LateRead, ...]:
        """Walks from the frames through items and named attributes, and returns the parts met."""
        if not self.codes:
            return ()
        snapshot, edges = self.snapshot, defaultdict(list)
        for edge in snapshot.edges:
            edges[edge.part].append(edge)
        reads = [e for part, names in self.globals.items() for e in edges[part] if e.key in names]
        for part in (part for part in snapshot.nodes if part.kind is Kind.CELLS):
            reads += edges[part] if id(part.thing.__code__) in self.codes else ()
        things, seen, containers = [*self.roots, *(edge.thing for edge in reads)], {}, []
        attribute_tables: list[StateNode] = []
        while things:
            if id(thing := things.pop()) in seen:
                continue
            seen[id(thing)] = thing
            parts = self._parts(thing)
            if not parts and not objects.is_constant(thing):
                things += _held_by(thing, self.names)  # Forward made it, as it does `ctx`.
            attribute_tables += [part for part in parts if part.kind is Kind.ATTRIBUTES]
            containers += [part for part in parts if part.kind is Kind.ITEMS]
            for edge in (edge for part in parts for edge in edges[part]):
                if edge.part.kind is Kind.ITEMS or edge.key in self.names:
                    reads.append(edge)
                    things.append(edge.thing)
        self.reads, self.floats = reads, [each for each in seen.values() if type(each) is Real]
        self.tensors = [thing for thing in seen.values() if isinstance(thing, Tensor)]
        paths: dict[StateNode, dict[Any, str]] = {part: {None: part.path} for part in containers}
        for edge in reads:
            paths.setdefault(edge.part, {})[edge.key] = edge.path
        for part in attribute_tables:  # Backward would also see an attribute that is added later.
            for name in self.names - part.before.keys() - snapshot.stored:
                paths.setdefault(part, {})[name] = f"{part.path}.{name}"
        return tuple(LateRead(part.kind, exports.of(part), keys) for part, keys in paths.items())

    def _parts(self, thing: Any) -> list[StateNode]:
        """Returns the snapshot's parts for `thing`, and for its classes or its module's globals."""
        tables: list[Any] = [vars(thing)] if isinstance(thing, types.ModuleType) else []
        tables += thing.__mro__ if isinstance(thing, type) else type(thing).__mro__[:-1]
        node = self.snapshot.find(thing)
        if node is None and not objects.is_opaque(thing):
            return []
        spaces = (self.snapshot.namespaces.get(id(table)) for table in tables)
        return [*filter(None, spaces), *(node.parts if node else ())]


def _held_by(thing: Any, names: set[str]) -> list[Any]:
    """Returns the cells, items or named attributes of an object that is not in the snapshot."""
    if isinstance(thing, types.FunctionType):
        return list(objects.cells(thing).values())
    is_container = objects.container_type(thing)
    return [item for key, item in objects.children(thing).items() if is_container or key in names]
