"""Walks over an autograd graph, and prepares a hollow one for another backward."""

import contextlib
import copy
import logging
import threading
import types
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import Tensor

from tracesplit import compat
from tracesplit.errors import TraceSplitError
from tracesplit.tracer.hollow import Hollow, settled
from tracesplit.tracer.python import objects

_SPENT = "_tracesplit_spent"
_LONGEST_RUN = 64


class _Freeing(threading.local):
    queue: list[Any] | None = None


_freeing = _Freeing()


class _FreedInTurn(list[Any]):
    """Holds nodes until their child is gone, and then frees them in a loop, not by recursion."""

    def __del__(self, state: _Freeing = _freeing) -> None:
        if state.queue is not None:
            state.queue += self
            return
        try:
            state.queue = self
            while self:
                self.pop()
        finally:
            state.queue = None


def parents_of(node: Any) -> list[Any]:
    """Returns the nodes to which this one passes gradients, with None for an input without one.

    Once Python has looked at a node, torch frees it by recursion, which overflows the stack on a
    long graph. So at intervals a node's parents go into a `_FreedInTurn`, which ends the recursion.
    """
    parents = [parent for parent, _ in node.next_functions]
    run = compat.node_number(node) // _LONGEST_RUN
    for parent in parents:
        is_inner = parent is not None and not compat.is_leaf_node(parent)
        if is_inner and compat.node_number(parent) // _LONGEST_RUN != run:
            node.metadata["tracesplit"] = _FreedInTurn(parents)
            break
    return parents


def ancestors(roots: Iterable[Any], ends: Collection[Any] = ()) -> set[Any]:
    """Returns the roots and every node that they reach, without going past one of `ends`."""
    reached = set(roots)
    pending = list(reached)
    while pending:
        current = pending.pop()
        if current not in ends:
            for parent in parents_of(current):
                if parent is not None and parent not in reached:
                    reached.add(parent)
                    pending.append(parent)
    return reached


def settle_saved_tensors(roots: Iterable[Any]) -> None:
    """Makes the graph's saved tensors unpack with plain sizes inside `Symbols.settled_at`."""
    for node in ancestors(roots):
        for tensor, handle in compat.saved_by(node):
            if type(tensor) is Hollow and compat.has_symbols(tensor) and not handle.unpack_hook:
                handle.register_hooks(lambda saved: [saved.detach()], lambda box: settled(box[0]))


@contextlib.contextmanager
def contexts_restored(nodes: Iterable[Any], stateful: list[str]) -> Iterator[None]:
    """Restores the `ctx` of custom nodes, since each recording must find it as forward left it.

    The name of each node whose backward does more than drop an attribute is added to `stateful`.
    """
    backups = [_ContextBackup(node) for node in nodes if getattr(node, "__dict__", None)]
    try:
        yield
    finally:
        stateful += [type(backup.node).__name__ for backup in backups if backup.has_changed()]
        for backup in backups:
            backup.restore()


class _ContextBackup:
    """The attributes of one custom node, with a shallow copy of each container among them."""

    def __init__(self, node: Any) -> None:
        if _SPENT in vars(node):
            raise TraceSplitError(
                f"{type(node).__name__} changes an object on its ctx, so it cannot be traced for "
                "another backward. Keep what it changes in plain attributes of ctx."
            )
        self.node, self.items = node, dict(vars(node))
        self.copies = {name: _copied(item) for name, item in self.items.items()}
        self.contents = _contents(self.copies.values())
        self.thorough = {name: _contents([item], True) for name, item in self.items.items()}

    def has_changed(self) -> bool:
        return any(
            item is not None and not _same(self.thorough.get(name, []), _contents([item], True))
            for name, item in vars(self.node).items()
        )

    def restore(self) -> None:
        """Replaces a changed container by its copy, since the program may hold the original too.

        A deeper change cannot be undone in that way, so the node then refuses another recording.
        """
        state = vars(self.node)
        state.clear()
        for name, backup in self.copies.items():
            item = self.items[name]
            state[name] = item if _same(_members(item), _members(backup)) else backup
        if not _same(self.contents, _contents(self.copies.values())):
            state[_SPENT] = True


def _copied(item: Any) -> Any:
    return copy.copy(item) if type(item) in (list, dict, set) else item


def _members(item: Any, is_thorough: bool = False) -> list[Any]:
    """Returns what the item holds directly.

    Closures and private attributes tend to be caches, so they count only with `is_thorough`.
    """
    if isinstance(item, int | float):  # A symbol leads to the whole tracer.
        return []
    if isinstance(item, dict):
        return [*item, *item.values()]
    if isinstance(item, list | tuple | set | deque):
        return [*item]
    if is_thorough and not (objects.is_opaque(item) or isinstance(item, Tensor | logging.Logger)):
        is_function = isinstance(item, types.FunctionType)
        return list((objects.cells(item) if is_function else objects.children(item)).values())
    if callable(item) or isinstance(item, Tensor | types.ModuleType):
        return []
    return [value for name, value in getattr(item, "__dict__", {}).items() if name[:1] != "_"]


def _contents(items: Iterable[Any], is_thorough: bool = False) -> list[Any]:
    reached, seen = list(items), set()
    for item in reached:
        if id(item) not in seen:
            seen.add(id(item))
            reached += _members(item, is_thorough)
    return reached


def _same(first: list[Any], second: list[Any]) -> bool:
    return [*map(id, first)] == [*map(id, second)]
