"""What a call did to Python state: found by comparison, undone, and replayed on each call."""

import inspect
import threading
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from tracesplit.tracer.hollow import Hollow
from tracesplit.tracer.patches import is_patched
from tracesplit.tracer.state import objects
from tracesplit.tracer.state.code import Owner, owner_of
from tracesplit.tracer.state.guards import Exports
from tracesplit.tracer.state.nodes import READERS, Kind, Node
from tracesplit.tracer.state.objects import MISSING
from tracesplit.tracer.state.snapshot import Snapshot, is_users

Template = Callable[[list[Any], list[Any], dict[int, Any]], Any]
"""(the guard's objects, the output tensors, objects built so far) -> the object."""


class Change(NamedTuple):
    part: Node
    contents: dict[Any, Any]
    """All the items of a container; for other parts, the entries that changed."""


def changes(snapshot: Snapshot) -> list[Change]:
    changed_parts, has_company = [], threading.active_count() > 1
    for part in snapshot.nodes:
        if part.kind in (Kind.OBJECT, Kind.REFERENT):
            continue
        before, now = part.before, READERS[part.kind](part.thing)
        if part.kind is Kind.ITEMS:
            if not _same_entries(before, now):
                changed_parts.append(Change(part, now))
            continue
        keys = {*before, *now}
        if part.kind is Kind.NAMESPACE:
            keys &= snapshot.names if _is_users(part) else part.followed | part.absent
        if has_company and part.kind is not Kind.FIELDS and not part.is_open:
            keys &= snapshot.stored  # Another thread may have changed the rest.
        changed = {
            k: now.get(k, MISSING)
            for k in {**before, **now}
            if k in keys and now.get(k, MISSING) is not before.get(k, MISSING)
            if k in before or part.kind is not Kind.NAMESPACE or not inspect.ismodule(now[k])
            if part.kind is not Kind.NAMESPACE or not is_patched(part.thing, k)
        }
        if changed:
            changed_parts.append(Change(part, changed))
    return changed_parts


def _is_users(part: Node) -> bool:
    if isinstance(part.thing, type):
        return is_users(part.thing)
    return owner_of(part.thing.get("__file__") or "") is Owner.USER


def _same_entries(a: dict[Any, Any], b: dict[Any, Any]) -> bool:
    pairs = zip(a.items(), b.items(), strict=False)
    return len(a) == len(b) and all(
        x is y and not objects.differs(i, j) for (i, x), (j, y) in pairs
    )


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
        if type(node.thing) is objects.CACHE and objects.instances_in(node.thing, Hollow):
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
