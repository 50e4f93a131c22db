"""Finds out when a call's backward begins and ends, for traced and live calls alike."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tracesplit import compat
from tracesplit.tracer.python import fields


class BackwardHook:
    """A pre-hook on the autograd nodes of a call's outputs.

    Only those nodes hold it, so a weak reference to it tells whether the graph still exists.
    """

    def __init__(
        self,
        result: Any,
        first_node: int,
        begins: Callable[[], None] = lambda: None,
        ends: Callable[[bool], None] = lambda has_failed: None,
    ) -> None:
        """`first_node` is autograd's sequence number from just before the call."""
        self.begins, self.ends = begins, ends
        self.backward_id = -1
        self.nodes = range(first_node, compat.sequence_number())
        with compat.no_torch_function():
            found = [("", result)] if type(result) is Tensor else fields.tensors_in(result)
            tensors = [tensor for _, tensor in found]
            tensors += [base for base in map(compat.view_base, tensors) if base is not None]
            for node in {compat.innermost(tensor).grad_fn for tensor in tensors} - {None}:
                if compat.node_number(node) in self.nodes:
                    node.register_prehook(self)  # type: ignore[union-attr]

    def __call__(self, grads: Any) -> None:
        if self.backward_id != compat.backward_id():
            self.backward_id = compat.backward_id()
            self.begins()
            compat.AfterAnyBackward(self.ends)
