"""Replaces integers and floats that change between calls with symbols, in arguments and state."""

from collections.abc import Collection
from typing import Any

from tracesplit.ir import Scalar, Size
from tracesplit.tracer.python import effects
from tracesplit.tracer.python.nodes import Edge, Kind, StateNode, read
from tracesplit.tracer.python.snapshot import Snapshot
from tracesplit.tracer.symbols.floats import FloatNode, Real, pinned
from tracesplit.tracer.symbols.integers import for_torch
from tracesplit.tracer.symbols.table import Symbols

_LONGEST_LIST = 8


class NumberSymbols:
    """Writes symbols into the user's own objects. `effects.undo` takes them out again."""

    def __init__(self, snapshot: Snapshot, symbols: Symbols) -> None:
        self.snapshot, self.symbols, self.seen = snapshot, symbols, 0
        self.places: dict[tuple[StateNode, Any], Size | Scalar] = {}
        """The symbol at each (part, key) where one was put."""
        self.paths: dict[tuple[StateNode, Any], str] = {}
        """The path of each number that could take a symbol."""
        self.args, self.kwargs = list(snapshot.call.thing[0]), dict(snapshot.call.thing[1])

    def catch_up(self) -> None:
        """Handles the numbers that are new in the snapshot, before any code has read them."""
        edges, self.seen = self.snapshot.edges[self.seen :], len(self.snapshot.edges)
        for edge in edges:
            if type(edge.thing) in (int, float) and self._can_write(edge.part):
                self.paths[edge.part, edge.key] = edge.path
                symbol = self.symbols.of(edge.path, edge.thing, is_size=False)
                if type(symbol) is Size:
                    self._write(edge, symbol, for_torch(symbol, self.symbols))
                elif type(symbol) is Scalar:
                    self._write(edge, symbol, Real(FloatNode(self.symbols, symbol)))

    def pin(self, edges: Collection[Edge], floats: Collection[Real] = ()) -> None:
        """Pins the symbols that stand at these edges, and the floats."""
        for each in floats:
            pinned(each)
        for edge in edges:
            symbol = self.places.get((edge.part, edge.key))
            if type(symbol) is Size:
                self.symbols.pin(symbol)
            elif type(symbol) is Scalar:
                self.symbols.pin_float(symbol)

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

    def _write(self, edge: Edge, symbol: Size | Scalar, stand_in: Any) -> None:
        """Puts the symbol in place. If the program has replaced the number, pins it instead."""
        part, (args, kwargs, _) = edge.part, self.snapshot.call.thing
        self.places[part, edge.key] = symbol
        if part.thing is args or part.thing is kwargs:
            (self.args if part.thing is args else self.kwargs)[edge.key] = stand_in
        elif read(part.kind, part.thing).get(edge.key) is edge.thing:
            self.snapshot.stored.add(edge.key)
            effects.put(part, edge.key, stand_in)
        else:
            self.pin([edge])
