"""A planned call: its generated code, and the work around its forward, apart from autograd."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tracesplit import compat
from tracesplit.errors import Overlapping
from tracesplit.ir import Layout, Resizer, Trace, Value, View, primitives
from tracesplit.ir.loader import no_collections
from tracesplit.ir.modes import default_dtype
from tracesplit.kernels.devices import devices_of
from tracesplit.planner import Choice, SizedPlan
from tracesplit.planner.resuming import FinishedForward
from tracesplit.reconstructor import Passes
from tracesplit.runtime.replay import Replay
from tracesplit.runtime.unplanned import Resumer
from tracesplit.tracer import Bound, Cotangents, Program
from tracesplit.tracer.outputs import Output
from tracesplit.tracer.recording import wrappers


def run_generated(dtype: torch.dtype, function: Callable[..., Any], *args: Any) -> Any:
    """Runs generated code with the caller's modes off, since its trace's are built in."""
    if not (
        compat.any_autocast()
        or compat.function_mode_count()
        or compat.transforms_active()
        or torch.get_default_dtype() is not dtype
    ):
        with compat.below_autograd(), compat.no_subclass_functions():
            return function(*args)
    with contextlib.ExitStack() as modes:
        modes.enter_context(compat.no_transforms())
        modes.enter_context(compat.no_autocast())
        modes.enter_context(compat.no_torch_function())
        if torch.get_default_dtype() is not dtype:
            modes.enter_context(default_dtype(dtype))
        with compat.below_autograd():
            return function(*args)


class Step:
    _settle: Callable[[], "Step"] | None = None

    def __init__(
        self,
        program: Program,
        cotangents: Cotangents,
        structures: tuple[wrappers.Structure | None, ...],
        choice: Choice,
        passes: Passes,
    ) -> None:
        """The plan assumes `cotangents`, and gives gradients with the layouts in `structures`."""
        self.program = program
        self.convention = convention = program.convention
        self.cotangents = cotangents
        self.structures = structures
        self.choice = choice
        self.passes = passes
        self.peak, self.eager_peak = choice.chosen.plan.peak, choice.eager.plan.peak
        self.held, self.left = choice.chosen.plan.saved, self.peak
        """`left` is at least the bytes that are live when backward has ended."""
        self.device = devices_of(choice.chosen.priced.joint.forward)[0]
        self.is_repeatable = not any(
            op.pinned and isinstance(op.target, compat.OpOverload) and op.defines
            for op in passes.forward.ops
        )
        """Whether a second forward would have no effects, and give the same values."""
        self.joint = choice.chosen.priced.joint
        self.dtype = convention.default_dtype
        self.labels = convention.arguments.labels
        self.positions = [argument.position for argument in convention.arguments.plain]
        self.position_of = dict(zip(self.joint.inputs, self.positions, strict=True))
        self.root_number = {value: i for i, value in enumerate(self.joint.outputs)}
        self.kept_values = (*passes.saved, *self.joint.reserve)
        shared = self.position_of.keys() | self.root_number.keys()
        self.own_places = [i for i, value in enumerate(self.kept_values) if value not in shared]
        """The places in `kept_values` of those that are neither inputs nor outputs."""
        self.sized = Resizer(())
        """A function that replaces each formula by its value at this call's sizes."""

    def at(self, plan: SizedPlan, eager_peak: int) -> "Step":
        """Returns a copy for one call's sizes, which shares the generated code."""
        step = self._sized(Resizer(plan.sizes))
        step.peak, step.held, step.eager_peak = plan.peak, plan.saved, eager_peak
        step.left = plan.left
        if plan.sizes:
            step._settle = functools.cache(functools.partial(self._without_formulas, plan.values))
        return step

    def _sized(self, sized: Resizer) -> "Step":
        step = copy.copy(self)
        step.sized, step.cotangents = sized, sized(self.cotangents)
        if any(type(each) is wrappers.Wrapper for each in self.structures):
            step.structures = sized(self.structures)
        return step

    def _without_formulas(self, values: Sequence[int]) -> "Step":
        with no_collections():
            resizer = Resizer(values)
            spec, saved = resizer((self.passes.spec, self.passes.saved))
            passes = dataclasses.replace(self.passes, spec=spec, saved=saved)
            cotangents, structures = resizer((self.cotangents, self.structures))
            program, choice = self.program.at(resizer), self.choice.at(resizer)
        step = Step(program, cotangents, structures, choice, passes)
        return step._sized(Resizer(values[: len(program.symbols.values)]))

    @property
    def settled(self) -> "Step":
        """The step with numbers in the place of all formulas, for reports and unplanned backwards.

        Making this copies the whole trace, so a planned call never asks for it.
        """
        return self if self._settle is None else self._settle()

    @functools.cached_property
    def resumer(self) -> Resumer:
        return Resumer(FinishedForward.of(self.program, self.choice))

    def function(self, trace: Trace) -> Callable[..., Any]:
        values = self.sized.values
        return functools.partial(trace.function, values) if values else trace.function

    def as_planned(self, leaves: list[Tensor], given: Cotangents) -> list[Tensor] | None:
        """Returns the cotangents for the planned backward, or None if it cannot start from these.

        Strides can change rounding, so cotangents with other strides are copied only under
        `exact=False`.
        """
        if given == self.cotangents:
            return leaves
        kinds = [list(map(type, each)) for each in (given, self.cotangents)]
        layouts = [each for each in self.cotangents if isinstance(each, Layout)]
        if self.choice.options.exact or kinds[0] != kinds[1] or wrappers.Wrapper in kinds[0]:
            return None
        return [primitives.conformed(*pair) for pair in zip(leaves, layouts, strict=True)]

    def forward(self, bound: Bound) -> tuple[list[Tensor], list[Tensor], list[Tensor], Replay]:
        """Returns the outputs, the saved tensors, the reserve and what reruns need to replay.

        The reserve is what a backward from other outputs than planned would need. Raises `Diverged`
        if the data takes another branch than the trace did. An error leaves the generators as they
        were.
        """
        convention = self.convention
        inputs = [*map(bound.__getitem__, self.positions)]
        if convention.effects.mutated:
            self.refuse_overlaps(inputs)
        generators = self.generators(bound) if convention.arguments.generators else ()
        rng = Replay(generators, convention.settings, bound.floats)
        # All states are backed up, since a custom op may draw numbers that `rng` does not record.
        states = [*map(torch.Generator.clone_state, rng.generators)]
        try:
            forward = self.function(self.passes.forward)
            roots, saved, reserve = run_generated(self.dtype, forward, inputs, rng)
        except Exception:
            for generator, state in zip(rng.generators, states, strict=True):
                generator.set_state(state.get_state())
            raise
        outputs: list[Tensor] = []
        for output in convention.returns.outputs:
            outputs.append(self.output(output, roots, bound, outputs))
        return outputs, saved, reserve, rng

    def generators(self, bound: list[Any]) -> list[torch.Generator]:
        arguments = self.convention.arguments.generators
        return [torch.Generator(device) if at is None else bound[at] for at, device in arguments]

    def root(self, value: Value, roots: list[Tensor], bound: list[Any]) -> Tensor:
        number = self.root_number.get(value)
        return bound[self.position_of[value]] if number is None else roots[number]

    def viewed(self, view: View, roots: list[Tensor], bound: list[Any]) -> Tensor:
        return primitives.apply_view(self.sized(view), self.root(view.value, roots, bound)).detach()

    def output(
        self, output: Output, roots: list[Tensor], bound: list[Any], earlier: list[Tensor]
    ) -> Tensor:
        """Builds one output. Sharing a saved tensor's version counter makes later changes show."""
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
        is_new_leaf = output.requires_grad and not output.is_differentiable
        return tensor.requires_grad_() if is_new_leaf else tensor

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
        """Raises if an input that the program changes in place shares memory with another.

        A trace treats its inputs as separate memory, so it would miss the change in the other
        input.
        """
        values, mutated = self.joint.inputs, self.convention.effects.mutated
        with compat.no_torch_function():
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
