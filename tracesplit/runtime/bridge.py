"""Puts a step into autograd, as a chain of Functions that share one running backward.

One Function for the whole backward would hold every gradient until its end. Here each link returns
the gradients that have just become final, so hooks fire and `.grad` accumulates as in eager.
Outputs enter the chain through exits, each tied only to the inputs that its outputs depend on.
"""

import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from tracesplit import _torch
from tracesplit.ir import Layout, primitives
from tracesplit.ir.randomness import Draws
from tracesplit.runtime.backward import Gradient
from tracesplit.runtime.pending import Pending
from tracesplit.runtime.step import Step
from tracesplit.tracer import Cotangents


class Listener(Protocol):
    def unplanned(self, step: Step, cotangents: Cotangents, peak: int) -> None: ...

    def unbounded(self, cause: str) -> None: ...


class Chain:
    """The shape of the chain for one step, worked out once."""

    def __init__(self, step: Step, listener: Listener) -> None:
        self.step = step
        self.listener = listener
        program, passes = step.program, step.passes
        groups = program.lineage.groups
        self.sources = [source.position for source in program.sources]
        self.exits = [[program.differentiable[i] for i in group.outputs] for group in groups]
        self.groups = groups
        idle = set(range(len(self.sources))).difference(*passes.stages)
        self.links: list[tuple[frozenset[int], tuple[int, ...]]] = []
        """In backward's order: the exits that lead to a link, and the inputs that it serves."""
        for stage in (*passes.stages, sorted(idle)):
            by_exits: dict[frozenset[int], list[int]] = {}
            for slot in stage:
                exits = frozenset(i for i, group in enumerate(groups) if slot in group.sources)
                by_exits.setdefault(exits, []).append(slot)
            self.links += [(exits, tuple(slots)) for exits, slots in by_exits.items()]
        self.is_single = len(groups) == 1
        self.first = self.links.pop(0)[1] if self.is_single and self.links else ()
        self.views = [
            (i, o.view_kind) for i, o in enumerate(program.outputs) if o.view_kind is not None
        ]
        self.fragile = [
            (i, step.labels[value])
            for i, value in enumerate(passes.saved)
            if value in step.labels and value not in step.joint.protected
        ]
        self.feeds: dict[int, list[int]] = {}
        for first, later in program.lineage.feeds:
            self.feeds.setdefault(program.differentiable[first], []).append(later)
        last = passes.backward.ops[-1:]
        self.has_tail = any(op.target is not primitives.hand_over for op in last)
        self.strides = [c.stride if type(c) is Layout else c for c in step.cotangents]
        devices = (source.values[0].layout.device for source in program.sources)
        self.device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))

    def call(self, found: list[Any]) -> Any:
        step = self.step
        outputs, saved, reserve, rng = step.forward(found)
        if _torch.transforms_active():
            with _torch.no_transforms():
                self.attach(found, outputs, saved, reserve, rng)
        else:
            self.attach(found, outputs, saved, reserve, rng)
        return step.result(found, outputs)

    def attach(
        self,
        found: list[Any],
        outputs: list[Tensor],
        saved: list[Tensor],
        reserve: list[Tensor],
        rng: Draws,
    ) -> None:
        program = self.step.program
        for position, flag in program.flags:
            found[position].requires_grad_(flag or found[position].requires_grad)
        if self.exits:
            sources = [*map(found.__getitem__, self.sources)]
            pending = Pending(self, sources, saved, reserve, rng)
            self.link(pending, sources, outputs, saved)
            if self.feeds:
                pending.inner = [
                    (weakref.ref(outputs[n]), later) for n, later in self.feeds.items()
                ]
        for number, kind in self.views:
            if _torch.view_base(outputs[number]) is not None:
                _torch.set_view_kind(outputs[number], kind)
        if program.updates or program.flags:
            self.step.update_inputs(found, outputs)

    def link(
        self, pending: Pending, sources: list[Tensor], outputs: list[Tensor], saved: list[Tensor]
    ) -> None:
        """Autograd runs later nodes first, so the chain is made from its end."""
        shared, holder = [], None
        if not self.is_single or not sources:
            shared = [_hold(saved, torch.empty(0, device="cpu", requires_grad=True))]
            holder, saved = shared[0].grad_fn, []
        tokens: dict[frozenset[int], Tensor] = {}
        for exits, slots in reversed(self.links):
            tensors = [sources[slot] for slot in slots]
            tokens[exits] = _link(
                (pending, slots, exits not in tokens), tokens.get(exits), *tensors
            )
        if holder is not None:
            pending.holder = holder
        for group, numbers in enumerate(self.exits):
            edges = [*map(sources.__getitem__, self.first)]
            if tokens or shared:
                edges += [token for exits, token in tokens.items() if group in exits] + shared
            # Autograd attaches history to the very tensors that forward returns.
            _exit((pending, group, saved, map(outputs.__getitem__, numbers)), *edges)


class Holder(torch.autograd.Function):
    """Holds the saved tensors where several exits may need them."""

    @staticmethod
    def forward(ctx: Any, saved: list[Tensor], anchor: Tensor) -> Tensor:
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Any, token: Gradient) -> tuple[None, None]:
        return None, None


class Stage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: Any, token: Tensor | None, *sources: Tensor) -> Tensor:
        ctx.state = state
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=state[0].chain.device)

    @staticmethod
    def backward(ctx: Any, token: Gradient) -> tuple[Gradient, ...]:
        pending, slots, is_last = ctx.state
        run = pending.runs.get(_torch.backward_id())
        if run is None:
            run = pending.start(pending.holder, pending.arrived[_torch.backward_id()])
            pending.keep_until_done(pending.runs, run)
        grads = run.take(slots)
        if is_last and slots is pending.chain.links[-1][1]:
            run.finish()
        return None, None if is_last else token, *grads


class Split(torch.autograd.Function):
    """An exit. It has this name because users see it as the `grad_fn` of their outputs."""

    boxed_grads_call = True  # Cotangents come in a list, so that they can be freed early.

    @staticmethod
    def forward(ctx: Any, state: Any, *edges: Tensor) -> tuple[Tensor, ...]:
        pending, group, saved, outputs = state
        ctx.state = pending, group, len(edges)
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
            pending.arrive(chain.groups[group].outputs, cotangents)
        # A real token keeps the links on the device's own autograd thread.
        token = None if chain.device.type == "cpu" else torch.empty(0, device=chain.device)
        tokens = [token] * (count - len(grads) - (pending.holder is not None))
        return None, *grads, *tokens, *[None] * (pending.holder is not None)


_hold: Callable[..., Tensor] = _torch.direct_apply(Holder)
_link: Callable[..., Tensor] = _torch.direct_apply(Stage)
_exit: Callable[..., tuple[Tensor, ...]] = _torch.direct_apply(Split)
