"""Walks over the nodes of the hollow autograd graph."""

import contextlib
import copy
import types
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import Tensor

from tracesplit import _torch
from tracesplit.errors import TraceSplitError
from tracesplit.tracer.hollow import Hollow, settled

_SPENT = "_tracesplit_spent"


def ancestors(roots: Iterable[Any], ends: Collection[Any] = ()) -> set[Any]:
    reached = set(roots)
    pending = list(reached)
    while pending:
        current = pending.pop()
        if current not in ends:
            for parent, _ in current.next_functions:
                if parent is not None and parent not in reached:
                    reached.add(parent)
                    pending.append(parent)
    return reached


def settle_saved_tensors(roots: Iterable[Any]) -> None:
    """From now on they come back with plain sizes whenever the symbols are settled."""
    for node in ancestors(roots):
        for tensor, handle in _torch.saved_by(node):
            if type(tensor) is Hollow and _torch.has_symbols(tensor) and not handle.unpack_hook:
                handle.register_hooks(lambda saved: [saved.detach()], lambda box: settled(box[0]))


@contextlib.contextmanager
def contexts_restored(roots: Iterable[Any]) -> Iterator[None]:
    """A custom backward may change its `ctx`, and each recording must find it as forward left it.

    A container that has changed is replaced, not mended, since the program may hold it too. After
    a change further down, which cannot be undone in that way, the node is not recorded again.
    """
    nodes = [node for node in ancestors(roots) if getattr(node, "__dict__", None)]
    for node in nodes:
        if _SPENT in vars(node):
            raise TraceSplitError(
                f"{type(node).__name__} changes an object on its ctx, so it cannot be traced for "
                "another backward. Keep what it changes in plain attributes of ctx."
            )
    states = [vars(node) for node in nodes]
    before = [[(name, item, _copied(item)) for name, item in state.items()] for state in states]
    contents = [_contents(backup for _, _, backup in entries) for entries in before]
    try:
        yield
    finally:
        for state, entries, old in zip(states, before, contents, strict=True):
            state.clear()
            for name, item, backup in entries:
                state[name] = item if _same(_members(item), _members(backup)) else backup
            if not _same(old, _contents(backup for _, _, backup in entries)):
                state[_SPENT] = True


def _copied(item: Any) -> Any:
    return copy.copy(item) if type(item) in (list, dict, set) else item


def _members(item: Any) -> list[Any]:
    """Private attributes are left out, because they tend to be caches."""
    if isinstance(item, dict):
        return [*item, *item.values()]
    if isinstance(item, list | tuple | set | deque):
        return [*item]
    if callable(item) or isinstance(item, Tensor | types.ModuleType):
        return []
    return [value for name, value in getattr(item, "__dict__", {}).items() if name[:1] != "_"]


def _contents(items: Iterable[Any]) -> list[Any]:
    reached, seen = list(items), set()
    for item in reached:
        if id(item) not in seen:
            seen.add(id(item))
            reached += _members(item)
    return reached


def _same(first: list[Any], second: list[Any]) -> bool:
    return [*map(id, first)] == [*map(id, second)]
