"""Records a backward by running PyTorch's own autograd on hollow tensors.

The hollow autograd graph outlives the trace. So a backward for other outputs, for cotangents with
other strides, or of a higher order can be recorded when it is first needed.
"""

import contextlib
import copy
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from tracesplit import compat
from tracesplit.errors import as_recording_failure
from tracesplit.ir import Joint, Layout, Op, Resizer, Value, View, primitives, surely_at_most
from tracesplit.ir.dataflow import producers
from tracesplit.ir.layouts import dense_like
from tracesplit.ir.modes import default_dtype
from tracesplit.tracer.hollow import hollow
from tracesplit.tracer.recording import wrappers
from tracesplit.tracer.recording.autograd_nodes import (
    ancestors,
    contexts_restored,
    settle_saved_tensors,
)
from tracesplit.tracer.recording.checks import checking_for_nan
from tracesplit.tracer.recording.interception import LOCK, intercepting
from tracesplit.tracer.recording.recorder import Recorder
from tracesplit.tracer.recording.wrappers import Structure
from tracesplit.tracer.uses import Target, collected

Cotangents = tuple[Structure | None, ...]
"""The layout of each differentiable output's cotangent, or None for an output that gets none."""


@dataclass(frozen=True, eq=False)
class Backward:
    cotangents: tuple[Value, ...]
    ops: tuple[Op, ...]
    gradients: tuple[tuple[View, ...], ...]
    """The plain tensors that make up each target's gradient. A subclass can have several."""
    structures: tuple[Structure | None, ...]
    next_order: "Differentiator | None"
    """Differentiates the gradients that have history by the targets and the cotangents.

    This is set only with `create_graph`.
    """
    has_history: tuple[bool, ...]

    def after(self, forward: Joint) -> Joint:
        """Returns the joint trace of the forward and this backward."""
        return forward.replace(
            cotangents=self.cotangents,
            backward=self.ops,
            gradients=self.gradients,
            protected=forward.protected.union(*(op.reads for op in self.ops)),
        )


class Differentiator:
    """Records the backward of one forward for given cotangents, from its hollow graph."""

    def __init__(
        self, recorder: Recorder, outputs: Sequence[Tensor], targets: Sequence[Target]
    ) -> None:
        self._recorder = recorder
        self._edges = [get_gradient_edge(output) for output in outputs]
        self.targets = targets
        self.natural: Cotangents = tuple(_natural(wrappers.flatten(t)[1]) for t in outputs)
        """The cotangents that `ones_like` would give."""
        self.stateful: list[str] = []
        """The names of the custom nodes whose backward has changed its `ctx`."""
        self.arrivals: dict[int, None] = {}
        """The numbers of the targets that are leaves, in the order in which their hooks fire."""
        self._copies: dict[Value, list[Op]] = {}
        self._recorded: dict[tuple[Cotangents, bool], Backward] = {}
        self._resizers: tuple[Resizer, ...] = ()

    def at(self, resizer: Resizer) -> "Differentiator":
        """Returns a differentiator for the copy of forward that this resizer makes."""
        other = copy.copy(self)
        other.natural, other._resizers = resizer(self.natural), (*self._resizers, resizer)
        other._recorded = self._recorded if resizer.keeps_formulas else {}
        return other

    def _resized(self, thing: Any) -> Any:
        return functools.reduce(lambda copy, resizer: resizer(copy), self._resizers, thing)

    def backward(
        self, cotangents: Cotangents, create_graph: bool = False, again: bool = False
    ) -> Backward:
        """Records a backward, or reuses an earlier one unless `again`. Raises `RecordingFailed`."""
        recorder = self._recorder
        key = Resizer(recorder.symbols.values, keeps_formulas=True)(cotangents), create_graph
        if key in self._recorded and not again:
            return self._resized(self._recorded[key])
        with (
            LOCK,
            as_recording_failure(),
            compat.no_transforms(),
            compat.no_autocast(),
            intercepting(recorder),
            self._sizes_for_recording(),
            default_dtype(recorder.default_dtype),
        ):
            forward = recorder.ops
            values = [(slot, slot.value) for slot in recorder.storages.slots.values()]
            recorder.ops, recorder.origins.in_backward = [], True
            try:
                self._recorded[key] = self._record(*key)
            finally:  # The next backward starts from the end of forward again.
                recorder.ops, recorder.origins.in_backward = forward, False
                for slot, value in values:
                    slot.value = value
        return self._resized(self._recorded[key])

    def _sizes_for_recording(self) -> contextlib.AbstractContextManager[None]:
        """Replaces the symbols by a call's plain sizes if that call's forward has already run.

        A recording with symbols might find a condition on them that the call does not meet.
        """
        if not self._resizers or self._resizers[-1].keeps_formulas:
            self._recorder.shapes.learn_from(self._resizers[-1].values if self._resizers else ())
            return contextlib.nullcontext()
        settle_saved_tensors(edge.node for edge in self._edges)
        return self._recorder.symbols.settled_at(self._resizers[-1].values)

    def _record(self, cotangents: Cotangents, create_graph: bool) -> Backward:
        recorder, values = self._recorder, []

        def cotangent(layout: Layout) -> Tensor:
            tensor = hollow(layout, layout.span)
            values.append(recorder.storages.add(tensor, "cotangent", layout.span))
            return tensor

        edges = [edge for edge, given in zip(self._edges, cotangents, strict=True) if given]
        with recorder.working():
            seeds = [wrappers.build(given, cotangent) for given in cotangents if given]
            for seed in seeds:
                seed.requires_grad = create_graph
        wanted = [target.edge for target in self.targets]
        grads = self._run_autograd(edges, seeds, wanted, create_graph)
        with recorder.working():
            gradients, structures = self._returned(grads, values, create_graph)
        has_history = tuple(g is not None and g.requires_grad for g in grads)
        next_order = None
        if create_graph:
            outputs = [g for g in grads if g is not None and g.requires_grad]
            targets = [Target(each.edge, is_cast=each.is_cast) for each in self.targets]
            targets += [Target(get_gradient_edge(seed)) for seed in seeds]
            next_order = Differentiator(recorder, outputs, targets)
            next_order._resizers = self._resizers
        ops = tuple(self._with_copies(recorder.ops))
        return Backward(tuple(values), ops, gradients, structures, next_order, has_history)

    def _run_autograd(
        self, edges: list[Any], seeds: list[Tensor], wanted: list[Any], create_graph: bool
    ) -> Sequence[Tensor | None]:
        if not edges or not wanted:
            return [None] * len(wanted)
        nodes = ancestors(edge.node for edge in edges)
        with (
            contexts_restored(nodes, self.stateful),
            checking_for_nan(nodes if self._recorder.checks_for_nan else ()),
            contextlib.ExitStack() as hooks,
        ):
            with self._recorder.working():
                by_use = hooks.enter_context(collected(self.targets))
                for number, edge in enumerate(wanted):
                    if (leaf := getattr(edge.node, "variable", None)) is not None:
                        note = functools.partial(self._note_arrival, number)
                        hooks.enter_context(leaf.register_hook(note))
            grads = compat.run_backward(edges, seeds, wanted, create_graph)
        # A higher order has a target for each use too, and the first gets the whole gradient.
        return [
            by_use.get(number) if target.use else None if target.edge == before else grad
            for number, (target, grad, before) in enumerate(
                zip(self.targets, grads, [None, *wanted], strict=False)
            )
        ]

    def _note_arrival(self, number: int, gradient: Tensor) -> None:
        self.arrivals.setdefault(number)

    def _returned(
        self, grads: Sequence[Tensor | None], cotangents: list[Value], create_graph: bool
    ) -> tuple[tuple[tuple[View, ...], ...], tuple[Structure | None, ...]]:
        """Returns each gradient's views and structure. A value from forward is copied first."""
        recorder, gradients, structures = self._recorder, [], []
        made = set(producers(recorder.ops))
        returned: list[View] = []
        for gradient, target in zip(grads, self.targets, strict=True):
            leaves, structure = ([], None) if gradient is None else wrappers.flatten(gradient)
            views = [recorder.view(recorder.inputs.swap(leaf)) for leaf in leaves]
            if target.layout and isinstance(structure, Layout) and not create_graph:
                like = target.layout if recorder.symbols.is_open else self._resized(target.layout)
                views = [self._storable(views[0], like, made, returned)]
                made.add(views[0].value)
            views = [
                v if v.value in made or v.value in cotangents else self._copy(v) for v in views
            ]
            returned += views
            gradients.append(tuple(views))
            structures.append(structure)
        return tuple(gradients), tuple(structures)

    def _with_copies(self, ops: list[Op]) -> Iterator[Op]:
        """Yields the ops with each copy right after its source, which is then freed as in eager."""
        copies, self._copies = self._copies, {}
        made = producers(ops)
        yield from (copy for value in copies if value not in made for copy in copies[value])
        for op in ops:
            yield op
            for value in op.defines:
                yield from (copy.replace(origin=op.origin) for copy in copies.get(value, ()))

    def _storable(self, view: View, like: Layout, made: set[Value], returned: list[View]) -> View:
        """Returns the gradient in the form that `.grad` holds, so that autograd makes no copy."""
        layout = _dense(like._replace(dtype=view.layout.dtype))  # `grad_dtype` may differ.
        end = view.offset + view.layout.span
        is_shared = view.value not in made or any(
            other.value is view.value
            and not surely_at_most(end, other.offset)
            and not surely_at_most(other.offset + other.layout.span, view.offset)
            for other in returned
        )
        if view.layout.addresses_like(layout) and not is_shared:
            return View(view.value, layout, view.offset)
        return self._copy(view, layout)

    def _copy(self, view: View, layout: Layout | None = None) -> View:
        layout = layout or view.layout._replace(conj=False, neg=False)
        copy = Value(self._recorder.storages.names.fresh("gradient"), layout, layout.span)
        self._copies.setdefault(view.value, []).append(
            Op(primitives.relaid, (view, layout.stride), results=copy)
        )
        return copy.whole


def _dense(layout: Layout) -> Layout:
    if layout.is_dense:
        return layout._replace(conj=False, neg=False)
    return Layout.contiguous(layout.shape, layout.dtype, layout.device)


def _natural(structure: Structure) -> Structure:
    """Returns the layout without gaps, and with its dimensions in the same order in memory."""
    if isinstance(structure, wrappers.Wrapper):
        return structure
    if structure.is_dense or 0 in structure.stride:
        return _dense(structure)
    return _dense(dense_like(structure, structure.shape))
