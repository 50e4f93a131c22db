"""Keeps backward within the budget. A hook before each autograd node turns the watcher on.

The engine turns the watcher off again after the node, once it has added up that node's gradients.
"""

import dataclasses
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tracesplit import compat
from tracesplit.ir import Op
from tracesplit.kernels.storages import layout_of, parts_of, size_of
from tracesplit.live import part_plans
from tracesplit.live.records import RecordedBackward, StepRecord
from tracesplit.live.summary import Summary
from tracesplit.live.watcher import OpWatcher
from tracesplit.options import Way
from tracesplit.tracer.recording.autograd_nodes import parents_of

Grads = Sequence[Tensor | None]


def cotangent() -> None:
    """The op that the log names for a gradient which was made outside the call."""


class Expected(NamedTuple):
    """A cotangent, which exists from the start of backward but is seen only at its node."""

    node: int | None
    device: torch.device
    size: int


class LiveBackward:
    """The hooks on one call's graph. The nodes own this object, so it must not refer to them."""

    def __init__(self, watcher: OpWatcher, summary: Summary, numbers: range) -> None:
        """`numbers` are the sequence numbers of the call's nodes."""
        self.watcher, self.store, self.manager = watcher, watcher.store, watcher.manager
        self.summary, self.numbers = summary, numbers
        self.running: set[int] = set()
        self.hooked: set[int] = set()
        self.leaves: list[Tensor] = []
        self.sharers: set[int] = set()
        """The nodes that add to the gradient of a leaf which other nodes add to."""
        self.record: StepRecord | None = None
        """The record of earlier steps whose ops this forward has repeated."""
        self.eager_held = 0
        self.survivors: list[weakref.ref[Tensor]] = []
        """The tensors with history that have outlived forward."""
        self.expected: list[Expected] = []
        self.awaited: list[Expected] = []
        self.leaf_hooks: dict[int, Any] = {}
        watcher.backward = weakref.ref(self)
        weakref.finalize(self, _remove, self.leaf_hooks).atexit = False

    def attach(self, survivors: Iterable[Any], roots: list[Tensor]) -> None:
        """Hooks the nodes of the tensors that outlive forward, where backward can enter.

        `roots` are the outputs that backward is expected to start from.
        """
        entry_nodes: list[Any] = [*filter(self.owns, dict.fromkeys(survivors))]
        pending, seen, numbers = list(entry_nodes), {None, *entry_nodes}, self.numbers
        users: dict[Any, Any] = {}
        while pending:
            for parent in parents_of(node := pending.pop()):
                if parent not in seen:
                    seen.add(parent)
                    if compat.is_leaf_node(parent):
                        users[parent] = node
                    elif compat.node_number(parent) in numbers:
                        pending.append(parent)
                elif users.get(parent, node) is not node:
                    self.sharers.update(map(compat.node_number, (users[parent], node)))
        self.leaves = [leaf.variable for leaf in users]
        self.store.log.structure += len(seen), len(users)
        for node in entry_nodes:
            node.register_prehook(self.arrive)
        for root in roots:
            number = None if root.grad_fn is None else compat.node_number(root.grad_fn)
            self.expected += [Expected(number, p.device, size_of(p)) for p in parts_of([root])]

    def owns(self, node: Any) -> bool:
        return node is not None and compat.node_number(node) in self.numbers

    def arrive(self, grads: Grads) -> None:
        node = compat.running_node()
        with self.store.lock, compat.no_torch_function():
            event = compat.node_number(node) - self.numbers.start, *map(_outline, grads)
            if self.reach(event) and compat.node_number(node) not in self.hooked:
                self.hook_from(node)
                if compat.node_number(node) in self.watcher.part_nodes:
                    self.take_gradients(grads)
                else:
                    self.enter(grads)

    def before_hooks(self, grad: Tensor | None) -> None:
        """Turns the watcher on for a tensor's own hooks, which run before its node's."""
        with self.store.lock, compat.no_torch_function():
            if self.reach(_outline(grad)):
                self.enter([grad])

    def reach(self, event: Any) -> bool:
        """Notes that a cotangent has arrived, and returns whether this backward is watched."""
        if compat.backward_id() not in self.running:
            self.begin(event)
        self.manager.reach_point(event)
        self.manager.leave_point()
        return self.manager.followed is None

    def hook_from(self, entry_node: Any) -> None:
        pending, own = [entry_node], weakref.ref(self)

        def enter_leaf(grads: Grads) -> None:
            # A leaf's node can outlive the step, and serve other steps.
            if (backward := own()) is not None and compat.backward_id() in backward.running:
                backward.enter(grads)

        self.hooked.add(compat.node_number(entry_node))
        while pending:
            node = pending.pop()
            if is_part := compat.node_number(node) in self.watcher.part_nodes:
                node.register_hook(self.leave_part)
            else:
                node.register_prehook(self.enter)
            for parent, _ in node.next_functions:
                if compat.is_leaf_node(parent):
                    if not is_part and id(parent.variable) not in self.leaf_hooks:
                        self.leaf_hooks[id(parent.variable)] = parent.register_prehook(enter_leaf)
                elif self.owns(parent) and compat.node_number(parent) not in self.hooked:
                    self.hooked.add(compat.node_number(parent))
                    pending.append(parent)

    def enter(self, grads: Grads) -> None:
        """Turns the watcher on for the running node, and counts gradients that are new to it."""
        watcher, node = self.watcher, compat.running_node()
        self.watch()
        with self.store.lock, compat.no_torch_function():
            if not compat.is_leaf_node(node):
                self.manager.end_part()
            watcher.unpacked.clear()
            if self.sharers and compat.node_number(node) in self.sharers:
                watcher.sums.await_end(node)
            self.take_gradients(grads)

    def leave_part(self, grads: Grads, _: Grads) -> None:
        """Counts the gradients that a traced part's node returns, and watches their sums."""
        self.watch()
        with self.store.lock, compat.no_torch_function():
            self.take_gradients([grad for grad in grads if grad is not None and grad.numel()])

    def watch(self) -> None:
        self.watcher.sums.finished = None
        if not compat.dispatch_mode_count() or self.watcher not in compat.dispatch_modes():
            compat.push_dispatch_mode(self.watcher)

    def take_gradients(self, grads: Grads) -> None:
        watcher, store = self.watcher, self.store
        if made := watcher.recorder.adopt_any([grad for grad in grads if grad is not None], []):
            number = compat.running_node_number()
            self.stop_awaiting([each for each in self.awaited if each.node == number])
            self.manager.end_part(sum(version.size for version in made))
            store.sweep()
            op = Op(cotangent, (), origin=watcher.origins.current())
            watcher.recorder.log_unseen(op, made, "it is a gradient")

    def stop_awaiting(self, cotangents: list[Expected]) -> None:
        for each in cotangents:
            self.awaited.remove(each)
            self.store.pools[each.device].live -= each.size

    def begin(self, event: Any) -> None:
        """Starts a backward, which follows a recorded one if it can and is watched if not."""
        manager, store, number = self.manager, self.store, compat.backward_id()
        limits, history = manager.limits, manager.limits.history
        limits.update()
        is_usual = not (store.log.is_complete or self.running or self.hooked)
        is_usual = is_usual and not (compat.keeps_graph() or torch.is_grad_enabled())
        self.running.add(number)
        compat.after_backward(lambda: self.end(number))
        manager.move_to(store.log.boundary)
        manager.recording = manager.followed = None
        history.has_higher_order |= torch.is_grad_enabled()
        history.watches_gradients |= not compat.wants_all_gradients() or any(
            compat.watches_gradient(tensor()) for tensor in self.survivors
        )
        is_alone = len(manager.counted()) == 1
        is_alone = is_alone and not (self.watcher.is_irregular or self.watcher.parts)
        is_usual = is_usual and self.summary.way is Way.AFTER_BACKWARD
        if is_usual and is_alone and compat.wants_all_gradients():
            are_new = tuple([leaf.grad is None for leaf in self.leaves])
            key = event, are_new, compat.numeric_flags(False), limits.share
            if self.follow(key):
                return
            manager.recording = RecordedBackward(store.log, key, manager.fullest(), self.eager_held)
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

    def follow(self, key: Any) -> bool:
        """Starts to follow a recorded backward, and returns False if none bounds this one."""
        manager, limits = self.manager, self.manager.limits
        limit = limits.hard_limit if limits.is_bytes or limits.budget is None else None
        found = self.record and self.record.backward_for(
            self.store.log, key, self.eager_held, limit
        )
        if not found:
            return False
        manager.followed, pool = found, manager.fullest()
        self.summary.log = dataclasses.replace(found.log)
        scale = self.eager_held / max(found.eager_held, 1)
        pool.eager_peak = max(pool.eager_peak, int(scale * found.log.eager_peak))
        if limits.budget is not None and limits.budget.is_min:
            pool.peak = max(pool.peak, int(scale * found.log.peak))
        return True

    def end(self, number: int) -> None:
        store, manager, log = self.store, self.manager, self.store.log
        self.running.discard(number)
        with store.lock:
            self.watcher.unpacked.clear()
            manager.end_part()
            manager.move_to(-1)
            manager.evictor.tidy(thoroughly=True)
            if not store.proxies:
                store.clear()
                self.watcher.recorder.rebuilder.reruns.clear()
            manager.limits.history.has_run_backward = True
            is_first, store.is_idle, log.is_complete = not log.is_complete, True, True
            if self.summary.log is not log:
                most = min(manager.assumed_peak, manager.limits.hard_limit)
                self.summary.log.peak = max(manager.fullest().peak, int(most))
                return
            manager.publish()
            has_fitted = manager.limits.end_backward(manager.fullest(), *manager.peak_at)
            recording, manager.recording = manager.recording, None
            if is_first:
                history, parts = manager.limits.history, self.watcher.parts
                history.records.add(log, recording if has_fitted else None)
                if parts:
                    part_plans.learn(history.surroundings, parts, log, manager.limits.working)


def _outline(grad: Tensor | None) -> Any:
    """Returns what decides a backward's ops, among the properties of a cotangent."""
    if grad is None:
        return None
    layout = layout_of(grad)
    return type(grad), layout.dtype, layout.is_dense, layout.stride[-1:]


def _remove(hooks: dict[int, Any]) -> None:
    for handle in hooks.values():
        handle.remove()
