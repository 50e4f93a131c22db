"""A guard checks that a later call finds the Python state that the traced call found.

The guard also collects the objects that a run needs from that call, such as its parameters.
guard_writer.py generates the guard's code.
"""

import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tracesplit import compat
from tracesplit.tracer.python.calls import Bound, Call
from tracesplit.tracer.python.global_state import GlobalState, first_change, global_state
from tracesplit.tracer.python.nodes import Kind, StateNode

_MOST_LINES = 20_000
"""The most lines that are compiled at once. Python's compiler takes some kilobytes for each."""


@dataclass(frozen=True)
class Guard:
    state: GlobalState
    check: Callable[[Call], Bound | int]
    """Returns the objects that a run needs, or the number of the check that failed."""
    packed_reasons: bytes
    """A message for each check, compressed. Messages are seldom read, and larger than the code."""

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


def compile_guard(lines: list[str], reasons: list[str], constants: dict[str, Any]) -> Guard:
    """Returns a guard that runs the lines, which take the call as `n0` and assign `bound`."""
    check = (_in_pieces if len(lines) > _MOST_LINES else _as_function)(lines, constants)
    return Guard(global_state(), check, zlib.compress(json.dumps(reasons).encode(), 1))


def _as_function(lines: list[str], constants: dict[str, Any]) -> Callable[..., Any]:
    body = "".join(f"        {line}\n" for line in lines)
    text = (
        f"def check(n0):\n    try:\n      with plainly():\n{body}    except Exception as error:\n"
        f"        return error.__traceback__.tb_lineno - 4\n    return bound\n"
    )
    constants["plainly"] = compat.no_subclass_functions
    exec(compile(text, "<tracesplit guard>", "exec"), constants)
    return constants.pop("check")


def _in_pieces(lines: list[str], constants: dict[str, Any]) -> Callable[..., Any]:
    """Compiles the lines piece by piece. Leading blank lines keep each line's number."""
    starts = range(0, len(lines), _MOST_LINES)
    texts = ("\n" * at + "\n".join(lines[at : at + _MOST_LINES]) for at in starts)
    pieces = [compile(text, "<tracesplit guard>", "exec") for text in texts]

    def check(call: tuple[Any, ...]) -> Any:
        names = {"n0": call}
        try:
            with compat.no_subclass_functions():
                for piece in pieces:
                    exec(piece, constants, names)
        except Exception as error:
            return error.__traceback__.tb_next.tb_lineno - 1  # type: ignore[union-attr]
        return names["bound"]

    return check
