"""Puts a step into autograd, as a chain of Functions that share one running backward.

One Function for the whole backward would hold every gradient until its end. Here each link returns
the gradients that have just become final, so hooks fire and `.grad` accumulates as in eager.
Outputs enter the chain through exits, each tied only to the inputs that its outputs depend on.
The chain is drawn in docs/design.md.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tracesplit import _torch
from tracesplit.runtime.backward import Gradient
from tracesplit.runtime.chain import Chain
from tracesplit.runtime.pending import Pending
from tracesplit.runtime.siblings import refuse_partial_gradients
from tracesplit.runtime.witnesses import Replay
from tracesplit.tracer.late_reads import noted


def attached(chain: Chain, bound: list[Any], results: Any) -> Any:
    """What a call returns, from the results of `Step.forward`."""
    step, (outputs, saved, reserve, rng) = chain.step, results
    if _torch.transforms_active():
        with _torch.no_transforms():
            pending = _attach(chain, bound, outputs, saved, reserve, rng)
    else:
        pending = _attach(chain, bound, outputs, saved, reserve, rng)
    result = step.result(bound, outputs)
    if pending is not None and step.convention.late_reads:
        pending.late_reads = [noted(place, bound) for place in step.convention.late_reads]
    return result


def _attach(
    chain: Chain,
    bound: list[Any],
    outputs: list[Tensor],
    saved: list[Tensor],
    reserve: list[Tensor],
    rng: Replay,
) -> Pending | None:
    convention, pending = chain.step.convention, None
    for position, flag in convention.effects.flags:
        bound[position].requires_grad_(flag or bound[position].requires_grad)
    if chain.exits:
        sources = [*map(bound.__getitem__, chain.sources)]
        if chain.watched:
            rng.watch(saved, chain.watched)
        pending = Pending(chain, sources, reserve, rng)
        if chain.rebindable and not pending.is_hooked:
            rng.note_memory(saved, chain.rebindable)
        _make_nodes(pending, sources, outputs, saved)
        if chain.feeds:
            pending.inner = [(weakref.ref(outputs[n]), later) for n, later in chain.feeds.items()]
            refuse_partial_gradients(chain, outputs)
    for number, kind in chain.views:
        if _torch.view_base(outputs[number]) is not None:
            _torch.set_view_kind(outputs[number], kind)
    if convention.effects.updates or convention.effects.flags:
        chain.step.update_inputs(bound, outputs)
    return pending


def _make_nodes(
    pending: Pending, sources: list[Tensor], outputs: list[Tensor], saved: list[Tensor]
) -> None:
    """Autograd runs later nodes first, so the chain is made from its end."""
    chain = pending.chain
    shared, holder = [], None
    if not chain.is_single or not sources:
        shared = [_hold(saved, torch.empty(0, device="cpu", requires_grad=True))]
        holder, saved = shared[0].grad_fn, []
    tokens: dict[frozenset[int], Tensor] = {}
    for exits, slots in reversed(chain.links):
        tensors = [sources[slot] for slot in slots]
        following = tokens.get(exits, shared[0] if shared else None)
        tokens[exits] = _link((pending, exits, slots, exits not in tokens), following, *tensors)
    if holder is not None:
        pending.holder = holder
    for group, numbers in enumerate(chain.exits):
        edges = [*map(sources.__getitem__, chain.first)]
        if tokens or shared:
            edges += [token for exits, token in tokens.items() if group in exits] + shared
        # `apply` sets the `grad_fn` of the tensors that it is handed, so its result is not needed.
        _exit((pending, group, saved, map(outputs.__getitem__, numbers)), *edges)


class Holder(torch.autograd.Function):
    """Holds the saved tensors where several exits may need them.

    Autograd frees them when this node has run, on the CPU's thread. So it comes after each chain
    of links, which may be reading them on a device's thread.
    """

    @staticmethod
    def forward(ctx: Any, saved: list[Tensor], anchor: Tensor) -> Tensor:
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Any, token: Gradient) -> tuple[None, None]:
        return None, None


class Link(torch.autograd.Function):
    """Runs backward until some inputs' gradients are final, and returns them."""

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
            pending.exits.append(weakref.ref(ctx))
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *boxed: Any) -> tuple[Gradient, ...]:
        pending, group, count = ctx.state
        chain = pending.chain
        cotangents = _torch.unboxed(boxed)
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
            _ = ctx.saved_tensors  # Raises in a second backward.
            pending.arrive(group, cotangents)
        # Autograd runs a node on the thread of its incoming gradient's device, and on the CPU's
        # thread if that is None. An empty tensor keeps the links on the device's thread.
        token = None if chain.device.type == "cpu" else torch.empty(0, device=chain.device)
        tokens = [token] * (count - len(grads) - (pending.holder is not None))
        return None, *grads, *tokens, *[None] * (pending.holder is not None)


_torch.name_node(Exit, "SplitBackward")
_hold: Callable[..., Tensor] = _torch.direct_apply(Holder)
_link: Callable[..., Tensor] = _torch.direct_apply(Link)
_exit: Callable[..., tuple[Tensor, ...]] = _torch.direct_apply(Exit)
