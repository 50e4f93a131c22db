"""A guard checks that a later call finds the Python state that the traced call found.

The guard also collects the objects that a run needs from that call, such as its parameters.
guard_writer.py generates the guard's code.
"""

import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tracesplit.tracer.python.calls import Bound, Call
from tracesplit.tracer.python.global_state import GlobalState, first_change, global_state
from tracesplit.tracer.python.nodes import Kind, StateNode


@dataclass(frozen=True)
class Guard:
    state: GlobalState
    check: Callable[[Call], Bound | int]
    """Returns the objects that a run needs, or the number of the check that failed."""
    packed_reasons: bytes
    """A message for each check, compressed. Messages are seldom read, and larger than the code."""

    @staticmethod
    def of(check: Callable[[Call], Bound | int], reasons: list[str]) -> "Guard":
        return Guard(global_state(), check, zlib.compress(json.dumps(reasons).encode(), 1))

    def reason(self, check: int) -> str:
        return json.loads(zlib.decompress(self.packed_reasons))[check]

    def explain(self, call: Call) -> str:
        """Returns what differs in a call that this guard rejects, or "" if it accepts the call."""
        if name := first_change(self.state, global_state()):
            return f"{name} changed"
        result = self.check(call)
        return self.reason(result) if isinstance(result, int) else ""


class Exports:
    """Assigns positions in the `Bound` to the objects that the guard hands to the runtime."""

    def __init__(self) -> None:
        self.positions: dict[str, int] = {}
        """The position of each exported variable of the guard's code."""

    def of(self, node: StateNode) -> int:
        """Exports the node's object, and returns its position."""
        return self.positions.setdefault(f"n{node.index}", len(self.positions))

    def has(self, node: StateNode) -> bool:
        return f"n{node.index}" in self.positions

    def has_counter(self, part: StateNode, key: Any) -> bool:
        return part.kind is not Kind.ITEMS and counter_name(part, key) in self.positions

    def counter(self, part: StateNode, key: str) -> int:
        """Exports the value that a counter has before the call, and returns its position."""
        return self.positions.setdefault(counter_name(part, key), len(self.positions))


class Question(NamedTuple):
    """A property of some objects that the program has read. The guard requires the same answer."""

    ask: Callable[..., Any]
    nodes: tuple[StateNode, ...]
    subject: str


class GuardCheck(NamedTuple):
    """A test that runs last in the guard, and takes the `Bound`."""

    passes: Callable[[list[Any]], bool]
    reason: str


def counter_name(part: StateNode, key: str) -> str:
    """Returns the variable that holds a counter's value in the guard's code."""
    return f"count{part.index}_{list(part.before).index(key)}"
