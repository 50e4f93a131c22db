"""Adds up the gradients of a shared weight in place, as eager does.

Under a dispatch mode autograd makes a third tensor for such a sum, which for tied embeddings can
set the step's peak. A gradient may be overwritten if nothing but the engine has ever seen it.
"""

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from tracesplit import _torch
from tracesplit.ir import Layout
from tracesplit.live.store import Store


class Sums:
    def __init__(self, store: Store) -> None:
        self.store = store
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

    def ordered(self, first: Any, second: Any) -> tuple[Tensor, Tensor] | None:
        """The operands of an `add`, with one in front that may take the sum, if there is one."""
        if self.finished != _torch.running_node_number():
            return None
        for target, other in ((first, second), (second, first)):
            is_plain = _torch.is_ordinary(target) and _torch.is_ordinary(other)
            is_ours = is_plain and target.untyped_storage() in self.private
            if is_ours and Layout.of(target).is_dense:
                return target, other
        return None
