"""Runs a generated backward, stage by stage or to its end."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tracesplit import compat
from tracesplit.errors import RecordingFailed, TraceSplitError, as_original_error
from tracesplit.ir import Layout, Value, primitives
from tracesplit.reconstructor import Passes
from tracesplit.runtime.packed import Packed
from tracesplit.runtime.replay import Replay
from tracesplit.runtime.step import Step, run_generated
from tracesplit.runtime.unplanned import Resumed, Resumer
from tracesplit.tracer import Cotangents
from tracesplit.tracer.recording import wrappers
from tracesplit.tracer.recording.wrappers import Structure

Gradient = Tensor | None


class Run:
    """A backward in progress, which owns its tensors so that each is freed at its last use."""

    __slots__ = ("dtype", "grads", "stages", "structures")

    def __init__(
        self,
        passes: Passes,
        structures: Sequence[Structure | None],
        saved: list[Any],
        cotangents: list[Tensor],
        rng: Replay,
        dtype: torch.dtype,
        sizes: Sequence[int] = (),
    ) -> None:
        trace = rng.backward_of(passes, saved)
        if rng.is_lazy and any(type(each) is Packed for each in saved):
            saved[:] = [e if type(e) is Packed else Packed.of(e) for e in saved]
            trace = passes.lazy(trace)
        function = trace.function
        function = functools.partial(function, sizes) if sizes else function
        self.grads: dict[int, list[Any]] = {}
        self.structures = structures
        self.dtype = dtype
        self.stages = function(saved, cotangents, rng, self.grads) if any(structures) else iter(())

    @staticmethod
    def of(step: Step, saved: list[Tensor], cotangents: list[Tensor], rng: Replay) -> "Run":
        """Starts the step's planned backward."""
        sizes = step.sized.values
        return Run(step.passes, step.structures, saved, cotangents, rng, step.dtype, sizes)

    def take(self, slots: Sequence[int]) -> list[Gradient]:
        """Runs until these inputs' gradients are final, and returns them without keeping them."""
        grads = self.grads
        taken: list[Gradient] = []
        for slot in slots:
            structure = self.structures[slot]
            if structure is None:
                taken.append(None)
                continue
            while slot not in grads:
                run_generated(self.dtype, next, self.stages)
                self.unpack()
            leaves = grads.pop(slot)
            is_plain = type(structure) is Layout
            taken.append(leaves[0] if is_plain else wrappers.unflatten(structure, iter(leaves)))
        return taken

    def finish(self) -> None:
        """Runs the ops after the last gradient, which are there for their effects."""
        while run_generated(self.dtype, next, self.stages, True) is None:
            self.unpack()

    def unpack(self) -> None:
        for each in self.grads.pop(primitives.UNPACK, ()):
            each.unpack()


class Finished:
    """A stand-in for a `Run` whose gradients are all known already."""

    def __init__(self, grads: Sequence[Gradient]) -> None:
        self.grads = dict(enumerate(grads))

    def take(self, slots: Sequence[int]) -> list[Gradient]:
        return [self.grads.pop(slot, None) for slot in slots]

    def finish(self) -> None:
        pass


def describe(cotangents: Sequence[Gradient]) -> tuple[list[Tensor], Cotangents]:
    """Returns the cotangents' plain inner tensors, and the layout of each cotangent."""
    leaves: list[Tensor] = []
    structures: list[Structure | None] = []
    for cotangent in cotangents:
        if cotangent is not None and cotangent.layout != torch.strided:
            cotangent = cotangent.to_dense()
        inner, structure = ([], None) if cotangent is None else wrappers.flatten(cotangent)
        leaves += inner
        structures.append(structure)
    return leaves, tuple(structures)


@as_original_error()
def resume(
    resumer: Resumer,
    kept: dict[Value, Tensor],
    rng: Replay,
    cotangents: list[Gradient],
    dtype: Any,
    taken: int = 0,
) -> tuple[Run, Resumed]:
    """Starts a backward for whatever cotangents have come. Empties `kept` and `cotangents`."""
    leaves, structures = describe(cotangents)
    try:
        resumed = resumer.backward(structures, leaves, kept, taken=taken)
    except RecordingFailed:
        # A custom backward that changes an object on its ctx can be recorded only once. That
        # recording was for the natural strides, so the cotangents are copied to those.
        natural = tuple(s and n for s, n in zip(structures, resumer.natural, strict=True))
        if natural == structures or not all(type(n) is Layout for n in natural if n):
            raise
        layouts = [layout for layout in natural if isinstance(layout, Layout)]
        leaves = [primitives.conformed(*pair) for pair in zip(leaves, layouts, strict=True)]
        resumed = resumer.backward(natural, leaves, kept, taken=taken)
    saved = [kept[value] for value in resumed.passes.saved]
    kept.clear()
    cotangents.clear()
    return Run(resumed.passes, resumed.backward.structures, saved, leaves, rng, dtype), resumed


def is_batched(cotangents: Sequence[Gradient]) -> bool:
    return any(
        c is not None and (compat.is_batched(c) or compat.is_legacy_batched(c)) for c in cotangents
    )


@as_original_error()
def differentiate(
    resumer: Resumer,
    kept: dict[Value, Tensor],
    rng: Replay,
    cotangents: Sequence[Gradient],
    dtype: torch.dtype,
    targets: Callable[[], list[Tensor]],
) -> list[Gradient]:
    """Returns all gradients at once, for batched cotangents or `create_graph`, with no budget."""
    if is_batched(cotangents):
        return _for_each(
            cotangents, lambda one: differentiate(resumer, kept, rng, one, dtype, targets)
        )
    create_graph = torch.is_grad_enabled()
    leaves, structures = describe(cotangents)
    resumed = resumer.backward(structures, leaves, kept, create_graph)
    backward = resumed.backward
    saved = [kept[value] for value in resumed.passes.saved]
    run = Run(resumed.passes, backward.structures, saved, list(leaves), rng, dtype)
    grads = run.take(range(len(backward.structures)))
    run.finish()
    if resumed.next_order is None or not any(backward.has_history):
        return grads
    kept = kept | dict(zip(backward.cotangents, leaves, strict=True))
    results = [
        g.detach()
        for g, flag in zip(grads, backward.has_history, strict=True)
        if flag and g is not None
    ]
    edges = [*targets(), *(cotangent for cotangent in cotangents if cotangent is not None)]
    state = resumed.next_order, kept, rng, dtype, results
    attached = iter(compat.direct_apply(_Derivative)(state, *edges))
    return [
        next(attached) if flag else g for g, flag in zip(grads, backward.has_history, strict=True)
    ]


class _Derivative(torch.autograd.Function):
    """The node that makes gradients differentiable with respect to inputs and cotangents."""

    @staticmethod
    def forward(ctx: Any, state: Any, *edges: Tensor) -> tuple[Tensor, ...]:
        ctx.resumer, kept, ctx.rng, ctx.dtype, results = state
        ctx.values = tuple(kept)
        ctx.save_for_backward(*kept.values(), *edges)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Gradient) -> tuple[Gradient, ...]:
        saved = ctx.saved_tensors
        kept, edges = dict(zip(ctx.values, saved, strict=False)), list(saved[len(ctx.values) :])
        return None, *differentiate(
            ctx.resumer, kept, ctx.rng, cotangents, ctx.dtype, lambda: edges
        )


def _for_each(
    cotangents: Sequence[Gradient], backward: Callable[[list[Gradient]], list[Gradient]]
) -> list[Gradient]:
    """Runs one backward for each member of the batch, outside the vmap that made the batch."""
    with compat.outside_vmap(cotangents) as (unbatch, rebatch):
        stacks = [None if c is None else unbatch(c) for c in cotangents]
        size = max(len(stack) for stack in stacks if stack is not None)
        if not size:
            raise TraceSplitError("The batch of cotangents is empty.")
        rows = [
            backward([None if stack is None else stack[i % len(stack)] for stack in stacks])
            for i in range(size)
        ]
        columns = [None if c[0] is None else torch.stack(c) for c in zip(*rows, strict=True)]
    return [None if column is None else rebatch(column) for column in columns]
