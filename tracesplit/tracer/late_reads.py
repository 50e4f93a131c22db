"""The Python state that custom backwards read.

A trace has that state as it was at the call, and eager as it is in backward. So a call notes it,
and its backward raises if it has changed since.
"""

import types
from collections import defaultdict
from typing import Any, NamedTuple

from tracesplit.errors import TraceSplitError
from tracesplit.tracer.state import effects, objects
from tracesplit.tracer.state.code import Owner, owner_of, reach_of
from tracesplit.tracer.state.guards import Exports
from tracesplit.tracer.state.nodes import Edge, Kind, Node
from tracesplit.tracer.state.snapshot import Snapshot


class Place(NamedTuple):
    kind: Kind
    position: int
    paths: dict[Any, str]
    """Of the keys that are read."""


class Noted(NamedTuple):
    """One call's object at a place, and what it held when forward ended."""

    place: Place
    thing: Any
    contents: dict[Any, Any]

    def check(self) -> None:
        now, paths = effects.read(self.place.kind, self.thing), self.place.paths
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


def noted(place: Place, bound: list[Any]) -> Noted:
    thing = bound[place.position]
    items = effects.read(place.kind, thing).items()
    wanted = (pair for pair in items if place.kind is Kind.ITEMS or pair[0] in place.paths)
    return Noted(place, thing, {k: v.copy() if objects.is_array(v) else v for k, v in wanted})


class LateReads:
    """Hears of each frame of the recorded backward, and starts from what that frame can see."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.names: set[str] = set()
        self.roots: list[Any] = []
        self.globals: dict[Node, set[str]] = defaultdict(set)
        self.codes: set[int] = set()

    def note(self, frame: types.FrameType) -> None:
        code = frame.f_code
        if owner_of(code.co_filename) is Owner.USER:
            self.names |= reach_of(code).names
            self.codes.add(id(code))
            self.globals[self.snapshot.namespace(frame.f_globals)] |= reach_of(code).globals
            self.roots += frame.f_locals.values()

    def places(self, exports: Exports) -> tuple[Place, ...]:
        if not self.codes:
            return ()
        snapshot, edges = self.snapshot, defaultdict(list)
        for step in snapshot.steps:
            if isinstance(step, Edge):
                edges[step.part].append(step)
        read = [e for part, names in self.globals.items() for e in edges[part] if e.key in names]
        for part in (part for part in snapshot.nodes if part.kind is Kind.CELLS):
            read += edges[part] if id(part.thing.__code__) in self.codes else ()
        things, seen, whole = [*self.roots, *(edge.thing for edge in read)], {}, []
        absent: list[Node] = []
        while things:
            if id(thing := things.pop()) in seen:
                continue
            seen[id(thing)] = thing
            parts = self._parts(thing)
            if not parts and not objects.is_value(thing) and not objects.is_opaque(thing):
                things += _held_by(thing, self.names)  # Such as `ctx`, which forward has made.
            absent += [part for part in parts if part.kind is Kind.ATTRIBUTES]
            whole += [part for part in parts if part.kind is Kind.ITEMS]
            for edge in (edge for part in parts for edge in edges[part]):
                if edge.part.kind is Kind.ITEMS or edge.key in self.names:
                    read.append(edge)
                    things.append(edge.thing)
        paths: dict[Node, dict[Any, str]] = {part: {None: part.path} for part in whole}
        for edge in read:
            paths.setdefault(edge.part, {})[edge.key] = edge.path
        for part in absent:
            for name in self.names - part.before.keys() - snapshot.stored:
                paths.setdefault(part, {})[name] = f"{part.path}.{name}"
        return tuple(Place(part.kind, exports.of(part), keys) for part, keys in paths.items())

    def _parts(self, thing: Any) -> list[Node]:
        tables: list[Any] = [vars(thing)] if isinstance(thing, types.ModuleType) else []
        tables += thing.__mro__ if isinstance(thing, type) else type(thing).__mro__[:-1]
        node = self.snapshot.find(thing)
        if node is None and not objects.is_opaque(thing):
            return []
        spaces = (self.snapshot.namespaces.get(id(table)) for table in tables)
        return [*filter(None, spaces), *(node.parts if node else ())]


def _held_by(thing: Any, names: set[str]) -> list[Any]:
    is_container = objects.container_type(thing)
    return [item for key, item in objects.children(thing).items() if is_container or key in names]
