"""Describes the tensors that leave a traced call, what they alias, and the inputs it changed."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from tracesplit import compat
from tracesplit.ir import Op, Value, View, primitives
from tracesplit.tracer.python.guards import Exports
from tracesplit.tracer.recording import wrappers
from tracesplit.tracer.recording.inputs import Input
from tracesplit.tracer.recording.recorder import Recorder
from tracesplit.tracer.recording.wrappers import Structure

_OVERWRITTEN = "it reads an input that the call then changes"


@dataclass(frozen=True)
class Output:
    """How to make one tensor. Outputs are made in order, so that a view comes after its base."""

    views: tuple[View, ...]
    structure: Structure
    is_differentiable: bool
    requires_grad: bool
    is_visible: bool
    """Whether the caller gets this tensor. A shared base or an input's update is hidden."""
    view_kind: Any = None
    """The kind of view, if autograd must know the tensor as a view of an input or of `base`."""
    base: int | None = None
    """The number of the output that this one is a view of."""

    @cached_property
    def is_whole(self) -> bool:
        """Whether the value's tensor can be returned as it is, with no view or wrapper."""
        if self.view_kind is not None or self.requires_grad != self.is_differentiable:
            return False
        return self.structure == self.views[0].layout and self.views[0] == self.views[0].value.whole


@dataclass(frozen=True)
class Update:
    """A change to an input that takes more than copying data into it."""

    position: int
    output: int
    has_history: bool
    """Whether the output is copied in under autograd. Otherwise it is assigned to `.data`."""


class OutputCollector:
    def __init__(self, recorder: Recorder, exports: Exports) -> None:
        self.recorder = recorder
        self.exports = exports
        self.outputs: list[Output] = []
        self.tensors: list[Tensor] = []
        """The traced tensor of each output."""
        self.updates: list[Update] = []
        self.mutated: list[Value] = []
        self.inputs = list(recorder.inputs.by_real.values())
        self._index: dict[int, int] = {}
        self._rewritten: set[Value] = set()
        """The inputs that have an `Update`."""

    def collect(self, tensors: list[Tensor]) -> list[int]:
        """Describes the outputs and finishes the forward. Returns each tensor's output number."""
        recorder = self.recorder
        visible = {id(tensor) for tensor in tensors}
        aliased = {recorder.slot(t).input for each in tensors for t in wrappers.flatten(each)[0]}
        for each in self.inputs:
            if each.is_plain:
                is_returned = self.exports.has(each.node)
                self._mutation(each, is_returned or each.values[0] in aliased)
            elif each.edge and each.stand_in.grad_fn not in (None, each.edge.node):
                recorder.refuse(
                    f"The program changes the subclass {each.node.path} in place under autograd. "
                    "Use the out-of-place op"
                )
        bases = [compat.view_base(tensor) for tensor in tensors if tensor.requires_grad]
        shared = {
            id(b) for b in bases if id(b) in visible or sum(b is other for other in bases) > 1
        }
        numbers = [self._output(tensor, visible, shared) for tensor in tensors]
        mutated = set(self.mutated)
        recorder.ops = [
            op if op.pinned or mutated.isdisjoint(op.reads) else op.replace(pinned=_OVERWRITTEN)
            for op in recorder.ops
        ]
        return numbers

    def _mutation(self, each: Input, is_visible: bool) -> None:
        """Records how to bring a real input up to date, if the program has changed it."""
        recorder, stand_in, (value,) = self.recorder, each.stand_in, each.values
        view = recorder.view(stand_in)
        if view.layout != each.layout or (view.offset and recorder.slot(stand_in).input is value):
            recorder.refuse(
                f"The program changes the shape or strides of {each.node.path} in place. "
                "Use the out-of-place op"
            )
        if view.value is value:
            return
        self.mutated.append(value)
        has_history = stand_in.grad_fn is not None and (
            not each.edge or stand_in.grad_fn != each.edge.node
        )
        is_rebound = recorder.slot(stand_in).input is not value
        if is_rebound:
            recorder.detach_from_input(
                next(s for s in recorder.storages.slots.values() if s.input is value)
            )
        if has_history or is_rebound:
            position = self.exports.of(each.node)
            self.updates.append(Update(position, len(self.outputs), has_history))
            self._add(stand_in, Output((view,), view.layout, has_history, has_history, is_visible))
            self._rewritten.add(value)
        else:
            args = (value.whole, view, compat.version(stand_in) != each.version)
            recorder.append(Op(primitives.write_back, args))

    def _output(self, tensor: Tensor, visible: set[int], shared: set[int]) -> int:
        """Adds an output and returns its number.

        `visible` has the ids of the tensors that the caller gets, and `shared` those of the bases
        that must be outputs too, since several outputs alias them.
        """
        if id(tensor) in self._index:
            return self._index[id(tensor)]
        recorder = self.recorder
        leaves, structure = wrappers.flatten(tensor)
        leaves = [recorder.inputs.swap(leaf) for leaf in leaves]
        sources = [recorder.slot(leaf).input for leaf in leaves]
        views = tuple(
            View(source or view.value, view.layout, view.offset)
            for source, view in zip(sources, map(recorder.view, leaves), strict=True)
        )
        kind, number, base = None, None, compat.view_base(tensor)
        if base is not None and leaves[0] is tensor:
            if id(base) in recorder.inputs.by_stand_in:
                kind = compat.get_view_kind(tensor)
            elif id(base) in shared or id(base) in visible:
                kind, number = compat.get_view_kind(tensor), self._output(base, visible, shared)
        # A view of an input with new history gets its own history from that input.
        is_own = not (kind is not None and number is None and sources[0] in self._rewritten)
        has_history = tensor.grad_fn is not None and is_own
        is_visible = id(tensor) in visible
        output = Output(
            views, structure, has_history, tensor.requires_grad, is_visible, kind, number
        )
        self._index[id(tensor)] = self._add(tensor, output)
        return self._index[id(tensor)]

    def _add(self, tensor: Tensor, output: Output) -> int:
        self.outputs.append(output)
        self.tensors.append(tensor)
        return len(self.outputs) - 1
