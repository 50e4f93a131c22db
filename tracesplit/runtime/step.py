"""A planned call: its generated code, and the work around its forward. Autograd is not here."""

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from tracesplit import _torch
from tracesplit.errors import Overlapping
from tracesplit.ir import Layout, Trace, Value, View, primitives
from tracesplit.ir.modes import default_dtype
from tracesplit.ir.resizing import Resizer
from tracesplit.kernels.devices import devices_of
from tracesplit.planner.choice import Choice
from tracesplit.reconstructor import Passes
from tracesplit.runtime.witnesses import Replay
from tracesplit.tracer import Backward, Cotangents, Program, wrappers
from tracesplit.tracer.outputs import Output


def plainly(dtype: torch.dtype, function: Callable[..., Any], *args: Any) -> Any:
    """Runs generated code, which has the modes of its trace built in, and must ignore others."""
    if not (
        _torch.any_autocast()
        or _torch.function_mode_count()
        or _torch.transforms_active()
        or torch.get_default_dtype() is not dtype
    ):
        with _torch.below_autograd():
            return function(*args)
    with contextlib.ExitStack() as modes:
        modes.enter_context(_torch.no_transforms())
        modes.enter_context(_torch.no_autocast())
        modes.enter_context(_torch.no_torch_function())
        if torch.get_default_dtype() is not dtype:
            modes.enter_context(default_dtype(dtype))
        with _torch.below_autograd():
            return function(*args)


@dataclass(frozen=True, eq=False)
class Resumed:
    """A backward that starts from what a forward has kept."""

    passes: Passes
    backward: Backward
    peak: int
    next_order: "Resumer | None"
    """With `create_graph`: for the derivatives of its gradients."""


class Resumer(Protocol):
    """Gives the backwards that were not planned with the forward."""

    natural: Cotangents
    """The cotangents that `ones_like` would give."""

    def backward(
        self,
        cotangents: Cotangents,
        leaves: Sequence[Tensor],
        kept: Mapping[Value, Tensor],
        create_graph: bool = False,
    ) -> Resumed:
        """Raises `RecordingFailed`."""


_AS_IT_IS = Resizer(())


class Step:
    _settle: Callable[[], "Step"] | None = None

    def __init__(
        self,
        program: Program,
        cotangents: Cotangents,
        structures: tuple[wrappers.Structure | None, ...],
        choice: Choice,
        passes: Passes,
        resumer: Resumer,
    ) -> None:
        """`cotangents` are those that it is planned for, and `structures` its gradients'."""
        self.program = program
        self.convention = convention = program.convention
        self.cotangents = cotangents
        self.structures = structures
        self.choice = choice
        self.passes = passes
        self.resumer = resumer
        self.peak, self.eager_peak = choice.chosen.plan.peak, choice.eager.plan.peak
        self.held = choice.chosen.plan.saved
        self.device = devices_of(choice.chosen.priced.joint.forward)[0]
        self.is_repeatable = not any(
            op.pinned and isinstance(op.target, _torch.OpOverload) and op.defines
            for op in passes.forward.ops
        )
        """Whether a second forward would have no effects, and give the same values."""
        self.joint = choice.chosen.priced.joint
        self.dtype = convention.default_dtype
        self.labels = convention.arguments.labels
        self.positions = [argument.position for argument in convention.arguments.plain]
        self.position_of = dict(zip(self.joint.inputs, self.positions, strict=True))
        self.root_number = {value: i for i, value in enumerate(self.joint.outputs)}
        self.sized = _AS_IT_IS
        """Puts the call's sizes in the place of formulas."""

    def at(self, sized: Resizer, settle: Callable[[], "Step"] | None = None) -> "Step":
        """For one call of a trace with symbols. `settle` makes the step that has no formulas."""
        step = copy.copy(self)
        step.sized, step.cotangents = sized, sized(self.cotangents)
        if any(type(each) is wrappers.Wrapper for each in self.structures):
            step.structures = sized(self.structures)
        step._settle = settle and functools.cache(settle)
        return step

    @property
    def settled(self) -> "Step":
        """All that is no part of a planned call works with this."""
        return self if self._settle is None else self._settle()

    def function(self, trace: Trace) -> Callable[..., Any]:
        values = self.sized.values
        return functools.partial(trace.function, values) if values else trace.function

    def as_planned(self, leaves: list[Tensor], given: Cotangents) -> list[Tensor] | None:
        """The cotangents for the planned backward, if it can run from these.

        Other strides can change rounding, so they are copied away only with `exact=False`.
        """
        if given == self.cotangents:
            return leaves
        kinds = [list(map(type, each)) for each in (given, self.cotangents)]
        layouts = [each for each in self.cotangents if isinstance(each, Layout)]
        if self.choice.options.exact or kinds[0] != kinds[1] or wrappers.Wrapper in kinds[0]:
            return None
        return [primitives.conformed(*pair) for pair in zip(leaves, layouts, strict=True)]

    def forward(self, bound: list[Any]) -> tuple[list[Tensor], list[Tensor], list[Tensor], Replay]:
        """The outputs, the saved tensors, the reserve and the draws.

        Raises `Diverged` if the data takes another branch than the trace. An error changes nothing.
        """
        convention = self.convention
        inputs = [*map(bound.__getitem__, self.positions)]
        if convention.effects.mutated:
            self.refuse_overlaps(inputs)
        generators = convention.arguments.generators
        rng = Replay(
            [torch.Generator(device) if at is None else bound[at] for at, device in generators]
            if generators
            else (),
            convention.settings,
        )
        # A custom op may draw numbers of which `rng` knows nothing.
        states = [*map(torch.Generator.clone_state, rng.generators)]
        try:
            forward = self.function(self.passes.forward)
            roots, saved, reserve = plainly(self.dtype, forward, inputs, rng)
        except Exception:
            for generator, state in zip(rng.generators, states, strict=True):
                generator.set_state(state.get_state())
            raise
        outputs: list[Tensor] = []
        for output in convention.returns.outputs:
            outputs.append(self.output(output, roots, bound, outputs))
        return outputs, saved, reserve, rng

    def root(self, value: Value, roots: list[Tensor], bound: list[Any]) -> Tensor:
        number = self.root_number.get(value)
        return bound[self.position_of[value]] if number is None else roots[number]

    def viewed(self, view: View, roots: list[Tensor], bound: list[Any]) -> Tensor:
        return primitives.apply_view(self.sized(view), self.root(view.value, roots, bound)).detach()

    def output(
        self, output: Output, roots: list[Tensor], bound: list[Any], earlier: list[Tensor]
    ) -> Tensor:
        """Outputs share their version counters with what is saved, so that changes are noticed."""
        view = output.views[0]
        if output.is_whole and view.value in self.root_number:
            return roots[self.root_number[view.value]].detach()
        if output.view_kind is not None:
            base, offset = self.root(view.value, roots, bound), view.offset
            if output.base is not None:
                base = earlier[output.base]
                offset -= self.convention.returns.outputs[output.base].views[0].offset
            (shape, stride, dtype, _, conj, neg), offset = self.sized((view.layout, offset))
            with torch.set_grad_enabled(output.view_kind.name != "NO_GRAD_MODE"):
                return primitives.strided(base, shape, stride, offset, dtype, conj, neg)
        if type(output.structure) is Layout:
            tensor = self.viewed(view, roots, bound)
        else:
            inner = (self.viewed(each, roots, bound) for each in output.views)
            tensor = wrappers.unflatten(self.sized(output.structure), inner)
        return (
            tensor.requires_grad_() if output.requires_grad > output.is_differentiable else tensor
        )

    def update_inputs(self, bound: list[Any], outputs: Sequence[Tensor]) -> None:
        for update in self.convention.effects.updates:
            if update.has_history:
                bound[update.position].copy_(outputs[update.output])
            else:
                bound[update.position].data = outputs[update.output]
        for position, flag in self.convention.effects.flags:
            bound[position].requires_grad_(flag)

    def result(self, bound: list[Any], outputs: Sequence[Tensor]) -> Any:
        """Replays the call's effects on Python state, and builds what it returns."""
        convention = self.convention
        context: Any = bound, [*map(outputs.__getitem__, convention.returns.used)], {}
        for effect in convention.effects.replays:
            effect(*context)
        return convention.returns.build(*context)

    def refuse_overlaps(self, inputs: list[Tensor]) -> None:
        """A trace treats its inputs as separate memory, which matters once it changes one."""
        values, mutated = self.joint.inputs, self.convention.effects.mutated
        with _torch.no_torch_function():
            starts = sorted((tensor.data_ptr(), i) for i, tensor in enumerate(inputs))
        reach = {False: (0, 0), True: (0, 0)}
        for start, index in starts:
            value, nbytes = values[index], self.sized(values[index].nbytes)
            is_mutated = value in mutated
            end, other = max(reach.values()) if is_mutated else reach[True]
            if nbytes and start and start < end:
                raise Overlapping(
                    f"{self.labels[value]} and {self.labels[values[other]]} share memory, and the "
                    "program changes one of them in place. Pass a clone of one."
                )
            reach[is_mutated] = max(reach[is_mutated], (start + nbytes, index))
