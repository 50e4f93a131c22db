"""Puts symbols in the place of the integers that keep changing, in arguments and in state."""

from collections.abc import Collection
from typing import Any

from tracesplit.ir.sizes import Size
from tracesplit.tracer.state import effects
from tracesplit.tracer.state.nodes import Edge, Kind, Node
from tracesplit.tracer.state.snapshot import Snapshot
from tracesplit.tracer.symbols.integers import for_torch
from tracesplit.tracer.symbols.table import Symbols

_LONGEST_LIST = 8


class Integers:
    """A symbol is written into the user's object. That is undone with the trace's effects."""

    def __init__(self, snapshot: Snapshot, symbols: Symbols) -> None:
        self.snapshot, self.symbols, self.seen = snapshot, symbols, 0
        self.places: dict[tuple[Node, Any], Size] = {}
        self.paths: dict[tuple[Node, Any], str] = {}
        self.args, self.kwargs = list(snapshot.call.thing[0]), dict(snapshot.call.thing[1])

    def catch_up(self) -> None:
        """The snapshot has grown, and no code has yet run that names what is new in it."""
        steps, self.seen = self.snapshot.steps[self.seen :], len(self.snapshot.steps)
        for edge in steps:
            if type(edge) is Edge and type(edge.thing) is int and self._can_write(edge.part):
                self.paths[edge.part, edge.key] = edge.path
                size = self.symbols.of(edge.path, edge.thing, is_size=False)
                if type(size) is Size:
                    self._write(edge, size)

    def forget(self, counters: Collection[tuple[Node, Any]]) -> None:
        """Counters cause no new trace, so they need no symbol."""
        for place in self.paths.keys() & counters:
            self.symbols.numbers.pop(self.paths[place], None)

    def _can_write(self, part: Node) -> bool:
        thing = part.thing
        if part.kind is not Kind.ITEMS:
            return part.kind is not Kind.FIELDS and not isinstance(thing, type)
        is_short_list = type(thing) is list and len(thing) <= _LONGEST_LIST
        return is_short_list or isinstance(thing, dict) or thing is self.snapshot.call.thing[0]

    def _write(self, edge: Edge, size: Size) -> None:
        part, integer = edge.part, for_torch(size, self.symbols)
        args, kwargs, _ = self.snapshot.call.thing
        self.places[part, edge.key] = size
        if part.thing is args or part.thing is kwargs:
            (self.args if part.thing is args else self.kwargs)[edge.key] = integer
        elif (contents := effects.read(part.kind, part.thing)).get(edge.key) is edge.thing:
            self.snapshot.stored.add(edge.key)
            effects.restore(part.kind, part.thing, contents | {edge.key: integer})
        else:
            self.symbols.pin(size)
