"""What a call did to Python state: found by comparison, undone, and replayed on each call."""

import dis
import sys
import types
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from tracesplit.errors import Irreversible, TraceError
from tracesplit.tracer.hollow import Hollow
from tracesplit.tracer.state import objects
from tracesplit.tracer.state.guards import Exports
from tracesplit.tracer.state.objects import MISSING
from tracesplit.tracer.state.snapshot import READERS, Edge, Kind, Node, Snapshot

Template = Callable[[list[Any], list[Any], dict[int, Any]], Any]
"""(the guard's objects, the output tensors, objects built so far) -> the object."""


class Change(NamedTuple):
    part: Node
    contents: dict[Any, Any]
    """All the items of a container; for other parts, the entries that changed."""


def changes(snapshot: Snapshot) -> list[Change]:
    changed_parts = []
    for part in snapshot.nodes:
        if part.kind in (Kind.OBJECT, Kind.REFERENT):
            continue
        before, now = part.before, READERS[part.kind](part.thing)
        if part.kind is Kind.ITEMS:
            if not _same_entries(before, now):
                changed_parts.append(Change(part, now))
            continue
        keys = {**before, **now}.keys()
        if part.kind is Kind.NAMESPACE:
            keys = dict.fromkeys(keys & snapshot.names).keys()
        changed = {
            k: now.get(k, MISSING)
            for k in keys
            if now.get(k, MISSING) is not before.get(k, MISSING)
        }
        if changed:
            changed_parts.append(Change(part, changed))
    return changed_parts


def _same_entries(a: dict[Any, Any], b: dict[Any, Any]) -> bool:
    pairs = zip(a.items(), b.items(), strict=False)
    return len(a) == len(b) and all((i is j or i == j) and x is y for (i, x), (j, y) in pairs)


def first_difference(earlier: list[Change], later: list[Change]) -> str | None:
    """The path of something that changed between two comparisons."""
    known = {change.part: change.contents for change in earlier}
    for part, contents in later:
        if part not in known or not _same_entries(known[part], contents):
            is_named = part.kind is not Kind.ITEMS
            return f"{part.path}.{next(iter(contents))}".lstrip(".") if is_named else part.path
    return None


def _write(kind: Kind, thing: Any, contents: list[tuple[Any, Any]]) -> None:
    if kind is Kind.ITEMS:
        objects.set_items(thing, contents)
        return
    for key, value in contents:
        if kind is Kind.FIELDS:
            objects.set_field(thing, key, value)
        elif kind is Kind.CELLS:
            objects.set_cell(thing, key, value)
        elif isinstance(thing, type):
            type.__delattr__(thing, key) if value is MISSING else type.__setattr__(
                thing, key, value
            )
        elif value is MISSING:
            thing.pop(key, None)
        else:
            thing[key] = value


def read(kind: Kind, thing: Any) -> dict[Any, Any]:
    return READERS[kind](thing)


def restore(kind: Kind, thing: Any, contents: dict[Any, Any]) -> None:
    """Puts back what `read` gave."""
    now = read(kind, thing)
    if kind is not Kind.ITEMS:
        wanted = dict.fromkeys(now, MISSING) | contents
        contents = {key: item for key, item in wanted.items() if now.get(key, MISSING) is not item}
    _write(kind, thing, list(contents.items()))


def undo(snapshot: Snapshot) -> None:
    for part, contents in changes(snapshot):
        keys = part.before if part.kind is Kind.ITEMS else contents
        _write(part.kind, part.thing, [(key, part.before.get(key, MISSING)) for key in keys])
    for node in snapshot.nodes:
        if hasattr(type(node.thing), "cache_clear") and objects.instances_in(node.thing, Hollow):
            node.thing.cache_clear()  # The trace has the ops that made the cached tensor.


def replay_of(
    change: Change,
    encode: Callable[[Any], Template],
    exports: Exports,
    counters: Collection[tuple[Node, str]],
) -> Template:
    part, contents = change
    kind, position = part.kind, exports.of(part)

    def value(key: Any, new: Any) -> Template:
        if (part, key) not in counters or type(new) is not int:
            return encode(new)
        old, step = exports.counter(part, key), new - part.before[key]
        return lambda bound, *_: bound[old] + step

    entries = [(encode(key), value(key, new)) for key, new in contents.items()]

    def replay(*context: Any) -> None:
        _write(kind, context[0][position], [(k(*context), v(*context)) for k, v in entries])

    return replay


class HiddenState:
    """State that a call can change but a trace cannot replay. Any change is undone and refused."""

    def __init__(self) -> None:
        self.numpy: Any = sys.modules.get("numpy.random")
        self.numpy_state = self.numpy.get_state() if self.numpy else None
        self.place = ""

    def note_return(self, code: types.CodeType) -> None:
        """From code that names `random`. No hook sees NumPy's own calls."""
        if not self.place and self.has_drawn():
            line = next(s.positions for s in dis.get_instructions(code) if s.argval == "random")
            self.place = f" (at {code.co_filename}:{line and line.lineno})"

    def has_drawn(self) -> bool:
        return bool(self.numpy) and objects.differs(self.numpy.get_state(), self.numpy_state)

    def check(self, snapshot: Snapshot) -> None:
        edges = (step for step in snapshot.steps if isinstance(step, Edge))
        errors = [error for edge in edges if (error := _undone(edge, self.place))]
        if self.has_drawn():
            self.numpy.set_state(self.numpy_state)
            errors.append(TraceError(_NUMPY + self.place))
        if not self.numpy and "numpy.random" in sys.modules and "random" in snapshot.names:
            errors.append(TraceError(_NUMPY))
        if errors:
            raise max(errors, key=lambda error: isinstance(error, Irreversible))


_NUMPY = (
    "The program draws from numpy.random, and a trace would repeat that draw for ever. "
    "Use torch's random functions, or pass the numbers in as a tensor."
)


def _undone(edge: Edge, place: str) -> TraceError | None:
    thing, node = edge.part.before[edge.key], edge.node
    if node is None:
        if objects.is_numpy(thing, "ndarray") and objects.differs(thing, edge.thing):
            thing[...] = edge.thing
            return TraceError(f"The program changes the array {edge.path}. Use a tensor instead.")
        return None
    if node.state is not None and objects.differs(objects.numpy_state(thing), node.state):
        objects.set_numpy_state(thing, node.state)
        return TraceError(_NUMPY + (place or f" (through {edge.path})"))
    is_seen_into = node.parts or hasattr(type(thing), "cache_clear")
    if objects.has_hidden_state(thing) and not is_seen_into and objects.instances_in(thing, Hollow):
        return Irreversible(
            f'The program stores a tensor in {edge.path}. Return the tensor, or pass mode="live".'
        )
    return None
