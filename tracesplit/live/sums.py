"""Runs in place what autograd would, if no dispatch mode were on.

Under a mode it makes a third tensor for the sum of a shared weight's gradients, which for tied
embeddings can set the step's peak. A gradient may be overwritten if only the engine has seen it.
"""

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from tracesplit import _torch
from tracesplit.ir import Layout
from tracesplit.kernels.needs import size_of
from tracesplit.live.room import Room

aten = torch.ops.aten


class Sums:
    def __init__(self, room: Room) -> None:
        self.room, self.store = room, room.store
        self.private: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self.finished: int | None = None
        """The node whose gradients the engine is adding to others."""

    def await_end(self, node: Any) -> None:
        """For a running node that has an edge to a leaf, and shares that leaf with other nodes."""
        if isinstance(node, _torch.CustomNode) or torch.is_grad_enabled():
            return
        number, first = _torch.node_number(node), len(self.store.log.entries)
        to_leaves = [_torch.is_leaf_node(parent) for parent, _ in node.next_functions]

        def after(grads: Sequence[Tensor | None], _: Any) -> None:
            is_only_hook = _torch.hook_count(handle) == 1
            handle.remove()
            ours = [g.untyped_storage() for g in grads if g is not None and _torch.is_ordinary(g)]
            for grad, is_leaf in zip(grads, to_leaves, strict=True) if is_only_hook else ():
                if is_leaf and grad is not None and _torch.is_ordinary(grad):
                    storage = grad.untyped_storage()
                    cell = self.store.cell_of(storage)
                    if cell and cell.maker >= first and Counter(ours)[storage] == 1:
                        self.private.add(storage)
            self.finished = number if is_only_hook else None

        handle = node.register_hook(after)

    def in_place(self, func: Any, args: Any) -> tuple[Any, Any]:
        """For an op of backward: the op to run, and its arguments."""
        if func is aten.add.Tensor and self.finished is not None and (pair := self._ordered(*args)):
            return aten.add_.Tensor, pair
        # Out of place it would have other strides, and later sums would round differently.
        if func is aten.masked_scatter.default and _is_running("MaskedSelectBackward0"):
            return aten.masked_scatter_.default, args
        return func, args

    def _ordered(self, first: Any, second: Any) -> tuple[Tensor, Tensor] | None:
        """The operands of an `add`, with one in front that may take the sum, if there is one."""
        is_plain = _torch.is_ordinary(first) and _torch.is_ordinary(second)
        if self.finished != _torch.running_node_number() or not is_plain:
            return None
        for target, other in ((first, second), (second, first)):
            if target.untyped_storage() in self.private and Layout.of(target).is_dense:
                if target is first and _torch.is_only_user(first):
                    return target, other
                return (target, other) if self._must_outdo_eager(target) else None
        return None

    def _must_outdo_eager(self, target: Tensor) -> bool:
        """Only where there is no room, since an unwatched backward could not repeat it."""
        room, pool = self.room, self.store.pools[target.device]
        if pool.live + size_of(target) + room.unseen(target.device) <= room.limits.aim(pool, 0):
            return False
        if room.script is not None:
            room.script.is_repeatable = False
        return True


def _is_running(name: str) -> bool:
    return type(_torch.running_node()).__name__ == name and not torch.is_grad_enabled()
