"""Finds what a call did to Python state, undoes it, and replays it on later calls.

An effect is a difference between a part of the snapshot and the real object after the call. Only
the outcome is known, and not the statements that led to it.
"""

import inspect
import operator
import threading
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from tracesplit.compat import is_patched
from tracesplit.tracer.hollow import Hollow
from tracesplit.tracer.python import objects, writing
from tracesplit.tracer.python.code import Owner, is_user_class, owner_of
from tracesplit.tracer.python.guards import Exports
from tracesplit.tracer.python.nodes import Kind, StateNode, read
from tracesplit.tracer.python.objects import MISSING
from tracesplit.tracer.python.snapshot import Snapshot
from tracesplit.tracer.symbols.floats import Real
from tracesplit.tracer.symbols.integers import Integer

Template = Callable[[list[Any], list[Any], dict[int, Any]], Any]
"""Builds an object for one call, from the guard's `Bound`, the output tensors and a table of the
objects that have been built so far.
"""


class StateChange(NamedTuple):
    part: StateNode
    contents: dict[Any, Any]
    """All the new items of a container. Other parts list only the entries that changed."""


def changes(snapshot: Snapshot) -> list[StateChange]:
    """Returns the parts whose contents differ from the snapshot's.

    While other threads run, a difference counts only if the program's code may have caused it.
    """
    changed_parts, has_other_threads = [], threading.active_count() > 1
    snapshot.add_filled_tables()
    for part in snapshot.nodes:
        if part.kind in (Kind.OBJECT, Kind.REFERENT):
            continue
        before, now = part.before, read(part.kind, part.thing)
        if part in snapshot.shims:
            now = {k: node.thing if (node := snapshot.find(v)) else v for k, v in now.items()}
        if _same_entries(before, now):
            continue
        if part.kind is Kind.ITEMS:
            if not has_other_threads or _may_have_changed(snapshot, part, now):
                changed_parts.append(StateChange(part, now))
            continue
        keys = {*before, *now}
        if part.kind is Kind.NAMESPACE:
            keys &= snapshot.names if _is_user_namespace(part) else part.followed | part.absent
        if has_other_threads and part.kind is not Kind.FIELDS and not part.follows_all:
            keys &= snapshot.stored  # Another thread may have changed the rest.
        # A module that an import has added is no effect, and nor is a patch of the tracer's.
        changed = {
            k: now.get(k, MISSING)
            for k in {**before, **now}
            if k in keys and now.get(k, MISSING) is not before.get(k, MISSING)
            if k in before or part.kind is not Kind.NAMESPACE or not inspect.ismodule(now[k])
            if part.kind is not Kind.NAMESPACE or not is_patched(part.thing, k)
        }
        if changed:
            changed_parts.append(StateChange(part, changed))
    return changed_parts


def _may_have_changed(snapshot: Snapshot, part: StateNode, now: dict[Any, Any]) -> bool:
    """Returns whether the program may have changed this container, and not just another thread."""
    if part.name in snapshot.stored or objects.instances_in(now, Hollow | Integer | Real):
        return True
    things = (node.thing for node in part.enclosing_containers())
    return any(id(t) in snapshot.maybe_mutated and objects.container_type(t) for t in things)


def _is_user_namespace(part: StateNode) -> bool:
    if isinstance(part.thing, type):
        return is_user_class(part.thing)
    return owner_of(part.thing.get("__file__") or "") is Owner.USER


def _same_entries(a: dict[Any, Any], b: dict[Any, Any]) -> bool:
    are_identical = len(a) == len(b) and all(map(operator.is_, a.values(), b.values()))
    return are_identical and not objects.differs(tuple(a), tuple(b))


def first_difference(earlier: list[StateChange], later: list[StateChange]) -> str | None:
    """Returns the path of something that changed between two calls of `changes`, if any did."""
    known = {change.part: change.contents for change in earlier}
    for part, contents in later:
        if part not in known or not _same_entries(known[part], contents):
            is_named = part.kind is not Kind.ITEMS
            return f"{part.path}.{next(iter(contents))}".lstrip(".") if is_named else part.path
    return None


def _write(kind: Kind, thing: Any, contents: list[tuple[Any, Any]]) -> None:
    """Replaces all items of a container, or sets entries of another part. MISSING deletes one."""
    if kind is Kind.ITEMS:
        writing.set_items(thing, contents)
        return
    for key, value in contents:
        if kind is Kind.FIELDS:
            writing.set_field(thing, key, value)
        elif kind is Kind.CELLS:
            writing.set_cell(thing, key, value)
        elif isinstance(thing, type) and value is MISSING:
            type.__delattr__(thing, key)
        elif isinstance(thing, type):
            type.__setattr__(thing, key, value)
        elif value is MISSING:
            thing.pop(key, None)
        else:
            thing[key] = value


def restore(kind: Kind, thing: Any, contents: dict[Any, Any]) -> None:
    """Puts back the contents that an earlier `read` returned."""
    now = read(kind, thing)
    if kind is not Kind.ITEMS:
        wanted = dict.fromkeys(now, MISSING) | contents
        contents = {key: item for key, item in wanted.items() if now.get(key, MISSING) is not item}
    _write(kind, thing, list(contents.items()))


def put(part: StateNode, key: Any, thing: Any) -> None:
    """Replaces one entry, and leaves the others alone."""
    if part.kind is Kind.ITEMS:
        objects.container_type(part.thing).__setitem__(part.thing, key, thing)
    else:
        _write(part.kind, part.thing, [(key, thing)])


def undo(snapshot: Snapshot) -> None:
    for part, contents in changes(snapshot):
        keys = part.before if part.kind is Kind.ITEMS else contents
        _write(part.kind, part.thing, [(key, part.before.get(key, MISSING)) for key in keys])


def replay_of(
    change: StateChange,
    encode: Callable[[Any], Template],
    exports: Exports,
    counters: Collection[tuple[StateNode, str]],
) -> Template:
    """Returns a function that repeats the change on the objects of a later call.

    A counter is advanced by the same amount. Any other entry gets the value that `encode` builds.
    """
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
