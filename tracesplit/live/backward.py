"""Holds the budget through backward. A hook before each node turns the watcher on.

The engine turns it off again after the node, once it has added up that node's gradients.
"""

import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tracesplit import _torch
from tracesplit.ir import Op
from tracesplit.kernels.needs import Need, layout_of, parts_of, size_of
from tracesplit.live import scripts
from tracesplit.live.log import Cell, Entry
from tracesplit.live.summary import Summary
from tracesplit.live.watcher import Watcher

Grads = Sequence[Tensor | None]


def cotangent() -> None:
    """Stands in the log for a gradient that was made out of our sight."""


class Expected(NamedTuple):
    """A cotangent. It exists from the start of backward, and is seen when it reaches its node."""

    node: int | None
    device: torch.device
    size: int


class Backward:
    """The nodes own this object, so it lasts as long as the graph, and must not refer to them."""

    def __init__(self, watcher: Watcher, summary: Summary, numbers: range) -> None:
        """`numbers` are the sequence numbers of the call's nodes."""
        self.watcher, self.store, self.room = watcher, watcher.store, watcher.room
        self.summary, self.numbers = summary, numbers
        self.running: set[int] = set()
        self.hooked: set[int] = set()
        self.leaves: list[Tensor] = []
        self.exits: list[Any] = []
        """The nodes outside the call to which gradients go."""
        self.sharers: set[int] = set()
        """The nodes that add to the gradient of a leaf which other nodes add to."""
        self.key: tuple[Any, ...] = ()
        self.expected: list[Expected] = []
        self.awaited: list[Expected] = []
        self.leaf_hooks: dict[int, Any] = {}
        watcher.backward = weakref.ref(self)
        weakref.finalize(self, _remove, self.leaf_hooks).atexit = False

    def attach(self, survivors: Iterable[Any], roots: list[Tensor]) -> None:
        """Backward can come in only at the nodes of surviving tensors. It should at `roots`."""
        doors: list[Any] = [*filter(self.owns, dict.fromkeys(survivors))]
        pending, seen, uses = list(doors), set(doors), Counter[Any]()
        shape: list[Any] = []
        exits: dict[Any, None] = {}
        while pending:
            node = pending.pop()
            shape += (type(node), _torch.node_number(node) - self.numbers.start)
            for parent, _ in node.next_functions:
                shape.append(parent is None)
                if parent is not None and not self.owns(parent):
                    exits[parent] = None
                if _torch.is_leaf_node(parent):
                    uses[parent, _torch.node_number(node)] += 1
                elif parent not in seen and self.owns(parent):
                    seen.add(parent)
                    pending.append(parent)
        users = Counter(leaf for leaf, _ in uses)
        self.leaves = [leaf.variable for leaf in users]
        self.sharers = {number for leaf, number in uses if users[leaf] > 1}
        self.key, self.exits = tuple(shape), list(exits)
        for node in doors:
            node.register_prehook(self.come_in)
        for root in roots:
            number = None if root.grad_fn is None else _torch.node_number(root.grad_fn)
            self.expected += [Expected(number, p.device, size_of(p)) for p in parts_of([root])]

    def owns(self, node: Any) -> bool:
        return node is not None and _torch.node_number(node) in self.numbers

    def come_in(self, grads: Grads) -> None:
        node = _torch.running_node()
        with self.store.lock, _torch.no_torch_function():
            layouts = tuple(None if grad is None else layout_of(grad) for grad in grads)
            event = _torch.node_number(node) - self.numbers.start, layouts
            if _torch.backward_id() not in self.running:
                self.begin(event)
            self.room.cue(event)
            if self.room.follower is None and _torch.node_number(node) not in self.hooked:
                self.hook_from(node)
                self.enter(grads)

    def before_hooks(self, grad: Tensor | None) -> None:
        """A tensor's own hooks run before those of its node."""
        with self.store.lock, _torch.no_torch_function():
            event = None if grad is None else layout_of(grad)
            if _torch.backward_id() not in self.running:
                self.begin(event)
            self.room.cue(event)
            if self.room.follower is None:
                self.enter([grad])

    def hook_from(self, door: Any) -> None:
        pending, own = [door], weakref.ref(self)

        def enter_leaf(grads: Grads) -> None:
            """A leaf's node can outlive the step, and serve other steps."""
            if (backward := own()) is not None and _torch.backward_id() in backward.running:
                backward.enter(grads)

        self.hooked.add(_torch.node_number(door))
        while pending:
            node = pending.pop()
            node.register_prehook(self.enter)
            for parent, _ in node.next_functions:
                if _torch.is_leaf_node(parent) and id(parent.variable) not in self.leaf_hooks:
                    self.leaf_hooks[id(parent.variable)] = parent.register_prehook(enter_leaf)
                elif self.owns(parent) and _torch.node_number(parent) not in self.hooked:
                    self.hooked.add(_torch.node_number(parent))
                    pending.append(parent)

    def enter(self, grads: Grads) -> None:
        watcher, store, number = self.watcher, self.store, _torch.running_node_number()
        if not _torch.dispatch_mode_count() or watcher not in _torch.dispatch_modes():
            _torch.push_dispatch_mode(watcher)
        with store.lock, _torch.no_torch_function():
            watcher.unpacked.clear()
            watcher.sums.finished = None
            if number in self.sharers:
                watcher.sums.await_end(_torch.running_node())
            made: list[Cell] = []
            watcher.adopt_any([grad for grad in grads if grad is not None], [], made)
            if made:
                self.stop_awaiting([each for each in self.awaited if each.node == number])
                store.sweep()
                need = Need(Op(cotangent, ()), made[0].device, is_measured=True)
                entry = Entry(need, watcher.origins.current(), (), tuple(made), "it is a gradient")
                self.room.count(watcher.recorder.append(entry), 0, had_room=True)

    def stop_awaiting(self, cotangents: list[Expected]) -> None:
        for each in cotangents:
            self.awaited.remove(each)
            self.store.pools[each.device].live -= each.size

    def begin(self, event: Any) -> None:
        room, store, number = self.room, self.store, _torch.backward_id()
        limits, history = room.limits, room.limits.history
        is_usual = not (store.log.is_complete or self.running or self.hooked)
        is_usual = is_usual and not (_torch.keeps_graph() or torch.is_grad_enabled())
        self.running.add(number)
        _torch.after_backward(lambda: self.end(number))
        room.move_to(store.log.boundary)
        room.script = room.follower = None
        if is_usual and any(wanted := tuple(map(_torch.gets_gradient, self.exits))):
            are_new = tuple([leaf.grad is None for leaf in self.leaves])
            state = scripts.state_of(store), _torch.numeric_switches(False), limits.share
            self.key = self.key, wanted, are_new, state, event, room.fullest().live
            script = history.scripts.get(self.key)
            if script is not None and (not limits.is_bytes or script.log.peak <= limits.ceiling):
                room.follower, self.summary.log = scripts.Follower(script, store), script.log
                return
            room.script = scripts.Script(store.log)
        store.is_idle, self.summary.log = False, store.log
        self.stop_awaiting(list(self.awaited))
        self.awaited = list(self.expected)
        for each in self.expected:
            store.pools[each.device].live += each.size
        limits.surplus = max(limits.surplus, sum(each.size for each in self.expected[1:]))
        if torch.is_grad_enabled() and limits.budget is not None:
            history.warn(
                "create_graph",
                "The budget does not apply to a backward through gradients that were made with "
                "create_graph=True. Move autograd.grad inside the compiled function.",
            )

    def end(self, number: int) -> None:
        store, room, known = self.store, self.room, self.room.limits.history.scripts
        self.running.discard(number)
        with store.lock:
            self.watcher.unpacked.clear()
            room.move_to(-1)
            room.tidy(thoroughly=True)
            if not store.proxies:
                store.clear()
                self.watcher.recorder.reruns.clear()
            store.is_idle = store.log.is_complete = True
            if self.summary.log is not store.log:
                return
            room.publish()
            has_fitted = room.limits.end_backward(room.fullest(), *room.peak_at)
            script, room.script = room.script, None
            if has_fitted and script is not None and script.is_worth_keeping:
                known[self.key] = script
                for key in list(known)[: -scripts.MOST_SCRIPTS]:
                    known.pop(key, None)


def _remove(hooks: dict[int, Any]) -> None:
    for handle in hooks.values():
        handle.remove()
