"""Runs in place the ops that autograd would run in place if no dispatch mode were on.

Under a mode, autograd makes a third tensor for the sum of a shared weight's gradients, which for
tied embeddings can set the step's peak. A gradient may be overwritten if only the engine has seen
it.
"""

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from tracesplit import compat
from tracesplit.ir import Layout
from tracesplit.kernels.storages import size_of
from tracesplit.live.memory_manager import MemoryManager

aten = torch.ops.aten


class InPlaceSums:
    def __init__(self, manager: MemoryManager) -> None:
        self.manager, self.store = manager, manager.store
        self.private: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        """The storages of the gradients that only the engine has seen."""
        self.finished: int | None = None
        """The node whose gradients the engine is adding to others."""

    def await_end(self, node: Any) -> None:
        """Hooks the end of a running node that shares a leaf with other nodes."""
        if isinstance(node, compat.CustomNode) or torch.is_grad_enabled():
            return
        number, first = compat.node_number(node), len(self.store.log.entries)
        to_leaves = [compat.is_leaf_node(parent) for parent, _ in node.next_functions]

        def after(grads: Sequence[Tensor | None], _: Any) -> None:
            is_only_hook = compat.hook_count(handle) == 1
            handle.remove()
            ours = [g.untyped_storage() for g in grads if g is not None and compat.is_ordinary(g)]
            for grad, is_leaf in zip(grads, to_leaves, strict=True) if is_only_hook else ():
                if is_leaf and grad is not None and compat.is_ordinary(grad):
                    storage = grad.untyped_storage()
                    version = self.store.version_of(storage)
                    if version and version.maker >= first and Counter(ours)[storage] == 1:
                        self.private.add(storage)
            self.finished = number if is_only_hook else None

        handle = node.register_hook(after)

    def in_place(self, func: Any, args: Any) -> tuple[Any, Any]:
        """Returns the op to run in the place of a backward op, and its arguments."""
        if func is aten.add.Tensor and self.finished is not None and (pair := self._ordered(*args)):
            return aten.add_.Tensor, pair
        # The out-of-place result has other strides, so later sums would round differently.
        if func is aten.masked_scatter.default and _is_running("MaskedSelectBackward0"):
            return aten.masked_scatter_.default, args
        return func, args

    def _ordered(self, first: Any, second: Any) -> tuple[Tensor, Tensor] | None:
        """Returns an `add`'s operands with one in front that may be overwritten, or None."""
        is_plain = compat.is_ordinary(first) and compat.is_ordinary(second)
        if self.finished != compat.running_node_number() or not is_plain:
            return None
        for target, other in ((first, second), (second, first)):
            if target.untyped_storage() in self.private and Layout.of(target).is_dense:
                if target is first and compat.is_only_user(first):
                    return target, other
                return (target, other) if self._must_outdo_eager(target) else None
        return None

    def _must_outdo_eager(self, target: Tensor) -> bool:
        """Returns whether the budget requires a sum in place that eager would not make.

        An unwatched backward could not repeat such a sum, so none may follow this one.
        """
        manager, pool = self.manager, self.store.pools[target.device]
        needed = pool.live + size_of(target) + manager.unseen(target.device)
        if needed <= manager.limits.target(pool, 0):
            return False
        if manager.recording is not None:
            manager.recording.can_be_followed = False
        return True


def _is_running(name: str) -> bool:
    return type(compat.running_node()).__name__ == name and not torch.is_grad_enabled()
