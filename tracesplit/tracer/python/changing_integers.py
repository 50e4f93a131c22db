"""Replaces the integers that change between calls with symbols, in arguments and in state."""

from collections.abc import Collection
from typing import Any

from tracesplit.ir.sizes import Size
from tracesplit.tracer.python import effects
from tracesplit.tracer.python.nodes import Edge, Kind, StateNode, read
from tracesplit.tracer.python.snapshot import Snapshot
from tracesplit.tracer.symbols.integers import for_torch
from tracesplit.tracer.symbols.table import Symbols

_LONGEST_LIST = 8


class IntegerSymbols:
    """Writes symbols into the user's own objects. `effects.undo` takes them out again."""

    def __init__(self, snapshot: Snapshot, symbols: Symbols) -> None:
        self.snapshot, self.symbols, self.seen = snapshot, symbols, 0
        self.places: dict[tuple[StateNode, Any], Size] = {}
        """The size that stands at each (part, key) where a symbol was put."""
        self.paths: dict[tuple[StateNode, Any], str] = {}
        """The path of each integer that could take a symbol."""
        self.args, self.kwargs = list(snapshot.call.thing[0]), dict(snapshot.call.thing[1])

    def catch_up(self) -> None:
        """Handles the integers that are new in the snapshot, before any code has read them."""
        edges, self.seen = self.snapshot.edges[self.seen :], len(self.snapshot.edges)
        for edge in edges:
            if type(edge.thing) is int and self._can_write(edge.part):
                self.paths[edge.part, edge.key] = edge.path
                size = self.symbols.of(edge.path, edge.thing, is_size=False)
                if type(size) is Size:
                    self._write(edge, size)

    def forget(self, counters: Collection[tuple[StateNode, Any]]) -> None:
        """Keeps counters from becoming symbols in later traces. The guard takes any value there."""
        for place in self.paths.keys() & counters:
            self.symbols.numbers.pop(self.paths[place], None)

    def _can_write(self, part: StateNode) -> bool:
        thing = part.thing
        if part.kind is not Kind.ITEMS:
            return part.kind is not Kind.FIELDS and not isinstance(thing, type)
        is_short_list = type(thing) is list and len(thing) <= _LONGEST_LIST
        return is_short_list or isinstance(thing, dict) or thing is self.snapshot.call.thing[0]

    def _write(self, edge: Edge, size: Size) -> None:
        """Puts the symbol in place. If the program has replaced the integer, pins it instead."""
        part, integer = edge.part, for_torch(size, self.symbols)
        args, kwargs, _ = self.snapshot.call.thing
        self.places[part, edge.key] = size
        if part.thing is args or part.thing is kwargs:
            (self.args if part.thing is args else self.kwargs)[edge.key] = integer
        elif read(part.kind, part.thing).get(edge.key) is edge.thing:
            self.snapshot.stored.add(edge.key)
            effects.put(part, edge.key, integer)
        else:
            self.symbols.pin(size)
