"""The backward, recorded from PyTorch's own autograd.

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
from torch.autograd.graph import GradientEdge, get_gradient_edge

from tracesplit import _torch
from tracesplit.errors import as_recording_failure
from tracesplit.ir import Joint, Layout, Op, Value, View, primitives
from tracesplit.ir.dataflow import producers
from tracesplit.ir.layouts import dense_like
from tracesplit.ir.modes import default_dtype
from tracesplit.ir.resizing import Resizer
from tracesplit.ir.sizes import surely_at_most
from tracesplit.tracer import wrappers
from tracesplit.tracer.autograd_nodes import ancestors, contexts_restored, settle_saved_tensors
from tracesplit.tracer.checks import check_for_nan
from tracesplit.tracer.hollow import hollow
from tracesplit.tracer.interception import LOCK, intercepting
from tracesplit.tracer.recorder import Recorder
from tracesplit.tracer.wrappers import Structure

Cotangents = tuple[Structure | None, ...]
"""For each differentiable output, how its cotangent is laid out, or None if it gets none."""


@dataclass(frozen=True)
class Target:
    """An input to differentiate with respect to. `layout` is set if it accumulates into `.grad`."""

    edge: GradientEdge
    layout: Layout | None


@dataclass(frozen=True, eq=False)
class Backward:
    cotangents: tuple[Value, ...]
    ops: tuple[Op, ...]
    gradients: tuple[tuple[View, ...], ...]
    structures: tuple[Structure | None, ...]
    next_order: "Differentiator | None"
    """With `create_graph`: from the targets and cotangents to the gradients that have history."""
    has_history: tuple[bool, ...]

    def after(self, forward: Joint) -> Joint:
        """The step that this backward makes with its forward."""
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
        self._copies: dict[Value, list[Op]] = {}
        self._recorded: dict[tuple[Cotangents, bool], Backward] = {}
        self._resizers: tuple[Resizer, ...] = ()

    def at(self, resizer: Resizer) -> "Differentiator":
        """For the copy of forward that this resizer makes."""
        other = copy.copy(self)
        other.natural, other._resizers = resizer(self.natural), (*self._resizers, resizer)
        other._recorded = self._recorded if resizer.keeps_formulas else {}
        return other

    def _resized(self, thing: Any) -> Any:
        return functools.reduce(lambda copy, resizer: resizer(copy), self._resizers, thing)

    def backward(
        self, cotangents: Cotangents, create_graph: bool = False, again: bool = False
    ) -> Backward:
        """Raises `RecordingFailed`. With `again`, an earlier recording is replaced."""
        recorder = self._recorder
        key = Resizer(recorder.symbols.values, keeps_formulas=True)(cotangents), create_graph
        if key in self._recorded and not again:
            return self._resized(self._recorded[key])
        with (
            LOCK,
            as_recording_failure(),
            _torch.no_transforms(),
            _torch.no_autocast(),
            intercepting(recorder),
            self._settling(),
        ):
            forward = recorder.ops
            values = [(slot, slot.value) for slot in recorder.storages.slots.values()]
            recorder.ops, recorder.origins.in_backward = [], True
            try:
                with default_dtype(recorder.default_dtype):
                    self._recorded[key] = self._record(*key)
            finally:
                recorder.ops, recorder.origins.in_backward = forward, False
                for slot, value in values:
                    slot.value = value
        return self._resized(self._recorded[key])

    def _settling(self) -> contextlib.AbstractContextManager[None]:
        """A backward that comes after its forward has run is recorded on that call's plain sizes.

        With symbols it might find a condition that the call does not meet.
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
        grads: Sequence[Tensor | None] = [None] * len(wanted)
        if edges and wanted:
            with contexts_restored(edge.node for edge in edges), contextlib.ExitStack() as hooks:
                if recorder.checks_for_nan:
                    for handle in check_for_nan(ancestors(edge.node for edge in edges)):
                        hooks.enter_context(handle)
                grads = _torch.run_backward(edges, seeds, wanted, create_graph)

        with recorder.working():
            made = set(producers(recorder.ops))
            handed: list[View] = []
            gradients, structures = [], []
            for gradient, target in zip(grads, self.targets, strict=True):
                leaves, structure = ([], None) if gradient is None else wrappers.flatten(gradient)
                views = [recorder.view(recorder.inputs.swap(leaf)) for leaf in leaves]
                if target.layout and isinstance(structure, Layout) and not create_graph:
                    views = [self._storable(views[0], self._current(target.layout), made, handed)]
                    made.add(views[0].value)
                views = [
                    v if v.value in made or v.value in values else self._copy(v) for v in views
                ]
                handed += views
                gradients.append(tuple(views))
                structures.append(structure)
        has_history = tuple(g is not None and g.requires_grad for g in grads)
        next_order = None
        if create_graph:
            outputs = [g for g in grads if g is not None and g.requires_grad]
            targets = [Target(edge, None) for edge in (*wanted, *map(get_gradient_edge, seeds))]
            next_order = Differentiator(recorder, outputs, targets)
            next_order._resizers = self._resizers
        ops = tuple(self._with_copies(recorder.ops))
        return Backward(
            tuple(values), ops, tuple(gradients), tuple(structures), next_order, has_history
        )

    def _current(self, layout: Layout) -> Layout:
        return layout if self._recorder.symbols.is_open else self._resized(layout)

    def _with_copies(self, ops: list[Op]) -> Iterator[Op]:
        """Each copy comes right after its source, so that the source is freed as in eager."""
        copies, self._copies = self._copies, {}
        made = producers(ops)
        yield from (copy for value in copies if value not in made for copy in copies[value])
        for op in ops:
            yield op
            for value in op.defines:
                yield from (copy.replace(origin=op.origin) for copy in copies.get(value, ()))

    def _storable(self, view: View, like: Layout, made: set[Value], handed: list[View]) -> View:
        """The gradient as `.grad` will hold it. Autograd would copy it outside the plan."""
        layout = _dense(like._replace(dtype=view.layout.dtype))  # As `grad_dtype` has it.
        end = view.offset + view.layout.span
        is_shared = view.value not in made or any(
            other.value is view.value
            and not surely_at_most(end, other.offset)
            and not surely_at_most(other.offset + other.layout.span, view.offset)
            for other in handed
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
    """Without gaps, and with the dimensions in the same order in memory."""
    if isinstance(structure, wrappers.Wrapper):
        return structure
    if structure.is_dense or 0 in structure.stride:
        return _dense(structure)
    return _dense(dense_like(structure, structure.shape))
