"""Puts a step into autograd, as a chain of Functions that share one running backward.

One Function for the whole backward would hold every gradient until its end. Here each link returns
the gradients that have just become final, so hooks fire and `.grad` accumulates as in eager.
Outputs enter the chain through exits, each tied only to the inputs that its outputs depend on.
The chain is drawn in docs/design.md.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tracesplit import compat
from tracesplit.errors import TraceSplitError
from tracesplit.runtime.backward import Gradient
from tracesplit.runtime.chain import Chain, has_hooks
from tracesplit.runtime.pending import Pending
from tracesplit.tracer.python.late_reads import noted
from tracesplit.tracer.recording.autograd_nodes import ancestors


def attached(
    chain: Chain, bound: list[Any], results: Any, sources: list[Tensor] | None = None
) -> Any:
    """Attaches the results of `Step.forward` to autograd, and returns what the call returns.

    A part of a live call gives `sources`, the tensors that its gradients go to.
    """
    step, outputs = chain.step, results[0]
    if compat.transforms_active():
        with compat.no_transforms():
            pending = _attach(chain, bound, results, sources)
    else:
        pending = _attach(chain, bound, results, sources)
    result = step.result(bound, outputs)
    if pending is not None and step.convention.late_reads:
        pending.late_reads = [noted(place, bound) for place in step.convention.late_reads]
    return result


def _attach(
    chain: Chain, bound: list[Any], results: Any, given: list[Tensor] | None
) -> Pending | None:
    outputs, saved, reserve, rng = results
    convention, pending = chain.step.convention, None
    for position, flag in convention.effects.flags:
        bound[position].requires_grad_(flag or bound[position].requires_grad)
    if chain.exits:
        sources = given or [*map(bound.__getitem__, chain.sources)]
        if chain.listener.expects_hooks or has_hooks(sources):
            chain = chain.in_eager_order
        rng.is_lazy = chain.step.joint.unpacked is not None
        if chain.checked_inputs:
            rng.take_checksums(saved, chain.checked_inputs)
        pending = Pending(chain, sources, reserve, rng)
        if rng.is_lazy:
            rng.prepare_for_hooks(saved, chain.saved_inputs)
        elif chain.saved_inputs and not pending.is_hooked:
            rng.note_memory(saved, chain.saved_inputs)
        if inner := {slot: t for slot, t in enumerate(given or ()) if not t.is_leaf}:
            pending.anchors = dict(zip(inner, _anchor(*inner.values()), strict=True))
        _make_nodes(pending, sources, outputs, saved)
        if chain.feeds:
            pending.inner = [(weakref.ref(outputs[n]), later) for n, later in chain.feeds.items()]
            _refuse_partial_gradients(chain, outputs)
    for number, kind in chain.views:
        if compat.view_base(outputs[number]) is not None:
            compat.set_view_kind(outputs[number], kind)
    if convention.effects.updates or convention.effects.flags:
        chain.step.update_inputs(bound, outputs)
    return pending


def _make_nodes(
    pending: Pending, sources: list[Tensor], outputs: list[Tensor], saved: list[Tensor]
) -> None:
    """Builds the chain from its end, since autograd runs later nodes first."""
    chain = pending.chain
    shared = []
    if not chain.is_single or not sources:
        shared = [_hold(saved, torch.empty(0, device="cpu", requires_grad=True))]
        pending.holder, saved = shared[0].grad_fn, []
    tokens: dict[frozenset[int], Tensor] = {}
    for exits, slots in reversed(chain.links):
        tensors = [sources[slot] for slot in slots]
        following = tokens.get(exits, shared[0] if shared else None)
        tokens[exits] = _link((pending, exits, slots, exits not in tokens), following, *tensors)
    for group in chain.order:
        edges = [*map(sources.__getitem__, chain.first)]
        if tokens or shared:
            edges += [token for exits, token in tokens.items() if group in exits] + shared
        # No gradient takes these edges. They let `autograd.grad` find an earlier output.
        edges += map(outputs.__getitem__, chain.fed_by[group])
        # `apply` sets the `grad_fn` of the tensors that it is handed, so its result is not needed.
        _exit((pending, group, saved, map(outputs.__getitem__, chain.exits[group])), *edges)


class Holder(torch.autograd.Function):
    """The node that holds the saved tensors when several exits may need them.

    Autograd frees them once this node has run, on the CPU's thread. So the node comes after every
    chain of links, which may still be reading them on a device's thread.
    """

    @staticmethod
    def forward(ctx: Any, saved: list[Tensor], anchor: Tensor) -> Tensor:
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Any, token: Gradient) -> tuple[None, None]:
        return None, None


class Anchor(torch.autograd.Function):
    """Makes tensors that pass their gradients on to others, and do not keep those others' data."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(_scalar(t.dtype, t.device).expand(t.shape).detach() for t in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Gradient) -> tuple[Gradient, ...]:
        return grads


@functools.cache
def _scalar(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device)


class Link(torch.autograd.Function):
    """A node that runs backward until some inputs' gradients are final, and returns them."""

    @staticmethod
    def forward(ctx: Any, state: Any, token: Tensor | None, *sources: Tensor) -> Tensor:
        ctx.state = state
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=state[0].chain.device)

    @staticmethod
    def backward(ctx: Any, token: Gradient) -> tuple[Gradient, ...]:
        pending, exits, slots, is_last = ctx.state
        run = pending.run_for(exits)
        grads = run.take(slots)
        if is_last and slots is pending.chain.links[-1][1]:
            run.finish()
        return None, None if is_last else token, *grads


class Exit(torch.autograd.Function):
    """The `grad_fn` of a group of outputs, through which their cotangents enter the chain."""

    boxed_grads_call = True  # Cotangents come in a list, so that they can be freed early.

    @staticmethod
    def forward(ctx: Any, state: Any, *edges: Tensor) -> tuple[Tensor, ...]:
        pending, group, saved, outputs = state
        ctx.state = pending, group, len(edges)
        if pending.holder is not None:
            pending.exits[group] = weakref.ref(ctx)
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *boxed: Any) -> tuple[Gradient, ...]:
        pending, group, count = ctx.state
        chain = pending.chain
        cotangents = compat.unboxed(boxed)
        grads = []
        if pending.holder is None:
            run = pending.start(ctx, cotangents)
            grads = run.take(chain.first)
            if not chain.links:
                if chain.has_tail:
                    run.finish()
                return None, *grads
            pending.keep_until_done(pending.runs, run)
        else:
            _ = ctx.saved_tensors  # This raises in a second backward, as eager does.
            pending.arrive(group, cotangents)
        # Autograd runs a node on the thread of its incoming gradient's device, and on the CPU's
        # thread if that is None. An empty tensor keeps the links on the device's thread.
        token = None if chain.device.type == "cpu" else torch.empty(0, device=chain.device)
        rest = [None] * ((pending.holder is not None) + len(chain.fed_by[group]))
        return None, *grads, *[token] * (count - len(grads) - len(rest)), *rest


compat.name_node(Exit, "SplitBackward")
_hold: Callable[..., Tensor] = compat.direct_apply(Holder)
_anchor: Callable[..., tuple[Tensor, ...]] = compat.direct_apply(Anchor)
_link: Callable[..., Tensor] = compat.direct_apply(Link)
_exit: Callable[..., tuple[Tensor, ...]] = compat.direct_apply(Exit)


def _refuse_partial_gradients(chain: Chain, outputs: list[Tensor]) -> None:
    """Makes `autograd.grad` raise for an output from which other outputs are computed.

    Outputs are siblings in autograd, so the answer would lack the part that comes through those
    others. Autograd can give that answer without running any node of the chain, so only a hook on
    the output can notice.
    """
    numbers = chain.step.convention.returns.differentiable
    for number, later in chain.feeds.items():
        if outputs[number].requires_grad:
            edges = [_weak_edge(outputs[n]) for n in (number, *(numbers[i] for i in later))]
            compat.hook_unseen(outputs[number], functools.partial(_check_target, *edges))


def _weak_edge(tensor: Tensor) -> tuple[Any, int]:
    node = tensor.grad_fn
    reference = weakref.ref(node) if isinstance(node, compat.CustomNode) else lambda: None
    return reference, tensor.output_nr


def _check_target(own: tuple[Any, int], *rest: Any) -> None:
    later = rest[:-1]
    for roots, targets in compat.running_grad_calls():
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
