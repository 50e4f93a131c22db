"""Holds the budget through backward. A hook before each node turns the watcher on.

The engine turns it off again after the node, and after it has added up that node's gradients.
"""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tracesplit import _torch
from tracesplit.ir import Op
from tracesplit.kernels.needs import Need, parts_of, size_of
from tracesplit.live.log import Cell, Entry
from tracesplit.live.watcher import Watcher


def cotangent() -> None:
    """Stands in the log for a gradient that was made out of our sight."""


class Backward:
    """The nodes own this object, so it lasts as long as the graph."""

    def __init__(self, watcher: Watcher, roots: list[Tensor]) -> None:
        """`roots` are the outputs that are expected to get cotangents."""
        self.watcher, self.store, self.room = watcher, watcher.store, watcher.room
        self.running: set[int] = set()
        self.expected = [
            (_awaited_by(root), part.device, size_of(part))
            for root in roots
            for part in parts_of([root])
        ]
        self.awaited: list[tuple[int | None, torch.device, int]] = []
        """Cotangents that may exist already, although they have not reached their node."""

    def attach(self, roots: Iterable[Any], numbers: range) -> list[Tensor]:
        """Hooks the nodes with these sequence numbers. Gives the leaves that they lead to."""
        pending, leaves, handles = [*dict.fromkeys(roots)], [], []
        seen, enter, own = set(pending), self.enter, weakref.ref(self)

        def enter_leaf(grads: Sequence[Tensor | None]) -> None:
            """A leaf's node can outlive the step, and serve other steps."""
            if (backward := own()) is not None and _torch.backward_id() in backward.running:
                backward.enter(grads)

        while pending:
            node = pending.pop()
            if _torch.is_leaf_node(node):
                leaves.append(node.variable)
                handles.append(node.register_prehook(enter_leaf))
            elif _torch.node_number(node) in numbers:
                node.register_prehook(enter)
                for parent, _ in node.next_functions:
                    if parent is not None and parent not in seen:
                        seen.add(parent)
                        pending.append(parent)
        weakref.finalize(self, _remove, handles).atexit = False
        return leaves

    def enter(self, grads: Sequence[Tensor | None]) -> None:
        watcher, store = self.watcher, self.store
        if _torch.backward_id() not in self.running:
            self.begin()
        if not _torch.dispatch_mode_count() or watcher not in _torch.dispatch_modes():
            _torch.push_dispatch_mode(watcher)
        with store.lock, _torch.no_torch_function():
            watcher.unpacked.clear()
            made: list[Cell] = []
            store.sweep()
            watcher.adopt_any([grad for grad in grads if grad is not None], [], made)
            if made:
                self.stop_awaiting(
                    [e for e in self.awaited if e[0] == _torch.running_node_number()]
                )
                need = Need(Op(cotangent, ()), made[0].device, is_measured=True)
                entry = Entry(need, watcher.origins.current(), (), tuple(made), "it is a gradient")
                self.room.count(watcher.recorder.append(entry), 0, had_room=True)

    def stop_awaiting(self, cotangents: list[tuple[int | None, torch.device, int]]) -> None:
        for each in cotangents:
            self.awaited.remove(each)
            self.store.pools[each[1]].live -= each[2]

    def begin(self) -> None:
        number, limits = _torch.backward_id(), self.room.limits
        self.stop_awaiting(list(self.awaited))
        for _, device, nbytes in self.expected:
            self.store.pools[device].live += nbytes
        self.awaited = list(self.expected)
        limits.surplus = max(limits.surplus, sum(nbytes for *_, nbytes in self.expected[1:]))
        self.running.add(number)
        self.store.is_idle = False
        self.room.move_to(self.store.log.boundary)
        _torch.after_backward(lambda: self.end(number))
        if torch.is_grad_enabled() and limits.budget is not None:
            limits.history.warn(
                "create_graph",
                "The budget does not apply to a backward through gradients that were made with "
                "create_graph=True. Move autograd.grad inside the compiled function.",
            )

    def end(self, number: int) -> None:
        store, room = self.store, self.room
        self.running.discard(number)
        with store.lock:
            self.watcher.unpacked.clear()
            room.move_to(-1)
            room.tidy(thoroughly=True)
            if not store.proxies:
                store.clear()
                self.watcher.recorder.reruns.clear()
            room.publish()
            store.is_idle = store.log.is_complete = True
            room.limits.end_backward(room.fullest(), *room.peak_at)


def _awaited_by(root: Tensor) -> int | None:
    """The node that gets its cotangent. A hook may put another tensor in that one's place."""
    if root.grad_fn is None or _torch.watches_gradient(root):
        return None
    return _torch.node_number(root.grad_fn)


def _remove(handles: list[Any]) -> None:
    for handle in handles:
        handle.remove()
