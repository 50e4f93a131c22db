"""Outputs are siblings in autograd, even where the program computes one from another."""

import functools
import weakref
from typing import Any

from torch import Tensor

from tracesplit import _torch
from tracesplit.errors import TraceSplitError
from tracesplit.runtime.chain import Chain
from tracesplit.tracer.autograd_nodes import ancestors


def refuse_partial_gradients(chain: Chain, outputs: list[Tensor]) -> None:
    """`autograd.grad` for an output would miss what comes through the outputs made from it.

    It need not run any node of ours, so only a hook can tell.
    """
    numbers = chain.step.convention.returns.differentiable
    for number, later in chain.feeds.items():
        if outputs[number].requires_grad:
            edges = [_weak_edge(outputs[n]) for n in (number, *(numbers[i] for i in later))]
            _torch.hook_unseen(outputs[number], functools.partial(_check_target, *edges))


def _weak_edge(tensor: Tensor) -> tuple[Any, int]:
    node = tensor.grad_fn
    return weakref.ref(node) if isinstance(
        node, _torch.CustomNode
    ) else lambda: None, tensor.output_nr


def _check_target(own: tuple[Any, int], *rest: Any) -> None:
    *later, gradient = rest
    for roots, targets in _torch.running_grad_calls() if gradient is not None else ():
        if (own[0](), own[1]) in map(_edge, targets):
            edges = [*map(_edge, roots)]
            edges += [
                e for node in ancestors(n for n, _ in edges if n) for e in node.next_functions
            ]
            if any(node() is not None and (node(), number) in edges for node, number in later):
                raise TraceSplitError(
                    "autograd.grad was asked about an output from which other outputs are computed "
                    "inside the compiled function, and a trace does not show that part of its "
                    'gradient. Pass mode="live", or end the compiled function at that output.'
                )


def _edge(thing: Any) -> tuple[Any, int]:
    return thing.grad_fn if isinstance(thing, Tensor) else thing.node, thing.output_nr
