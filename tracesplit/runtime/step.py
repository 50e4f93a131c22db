"""A planned call: its generated code, and the work around its forward. Autograd is not here."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tracesplit import _torch
from tracesplit.choice import Choice
from tracesplit.errors import TraceError
from tracesplit.ir import Layout, Value, primitives
from tracesplit.ir.printer import load, print_trace
from tracesplit.ir.randomness import Draws
from tracesplit.reconstructor import Passes
from tracesplit.runtime.resuming import History
from tracesplit.tracer import Cotangents, Program, wrappers
from tracesplit.tracer.outputs import Output


def input_labels(program: Program) -> dict[Value, str]:
    """The user's name for each input, made unique."""
    labels: dict[str, Value] = {}
    for source in program.inputs:
        (value,) = source.values
        labels[source.name if source.name not in labels else value.name] = value
    return {value: label for label, value in labels.items()}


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
            modes.enter_context(primitives.default_dtype(dtype))
        with _torch.below_autograd():
            return function(*args)


class Step:
    def __init__(
        self, program: Program, cotangents: Cotangents, choice: Choice, passes: Passes
    ) -> None:
        self.program = program
        self.cotangents = cotangents
        self.choice = choice
        self.passes = passes
        self.joint = choice.chosen.model.joint
        self.structures = program.lineage.graph.backward(cotangents).structures
        self.dtype = program.default_dtype
        self.labels = input_labels(program)
        self.positions = [source.position for source in program.inputs]
        self.position_of = dict(zip(self.joint.inputs, self.positions, strict=True))
        self.root_number = {value: i for i, value in enumerate(program.roots)}

    @cached_property
    def run_forward(self) -> Callable[..., Any]:
        return load(print_trace(self.passes.forward), "forward")

    @cached_property
    def run_backward(self) -> Callable[..., Iterator[None]]:
        return load(print_trace(self.passes.backward), "backward")

    @cached_property
    def history(self) -> History:
        return History.of(self.program, self.choice)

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

    def forward(self, found: list[Any]) -> tuple[list[Tensor], list[Tensor], list[Tensor], Draws]:
        """The outputs, the saved tensors, the reserve and the draws.

        Raises `Diverged`, with nothing changed, if the data takes another branch than the trace.
        """
        program = self.program
        inputs = [*map(found.__getitem__, self.positions)]
        if program.mutated:
            self.refuse_overlaps(inputs)
        rng = Draws(
            [found[g] if isinstance(g, int) else torch.Generator(g) for g in program.generators]
            if program.generators
            else ()
        )
        try:
            roots, saved, reserve = plainly(self.dtype, self.run_forward, inputs, rng)
        except primitives.Diverged:
            rng.roll_back()
            raise
        outputs: list[Tensor] = []
        for output in program.outputs:
            outputs.append(self.output(output, roots, found, outputs))
        return outputs, saved, reserve, rng

    def root(self, value: Value, roots: list[Tensor], found: list[Any]) -> Tensor:
        number = self.root_number.get(value)
        return found[self.position_of[value]] if number is None else roots[number]

    def output(
        self, output: Output, roots: list[Tensor], found: list[Any], earlier: list[Tensor]
    ) -> Tensor:
        """Outputs share their version counters with what is saved, so that changes are noticed."""
        view = output.views[0]
        if output.is_whole and view.value in self.root_number:
            return roots[self.root_number[view.value]].detach()
        if output.view_kind is not None:
            base, offset = self.root(view.value, roots, found), view.offset
            if output.base is not None:
                base = earlier[output.base]
                offset -= self.program.outputs[output.base].views[0].offset
            shape, stride, dtype, _, conj, neg = view.layout
            with torch.set_grad_enabled(output.view_kind.name != "NO_GRAD_MODE"):
                return primitives.strided(base, shape, stride, offset, dtype, conj, neg)
        if type(output.structure) is Layout:
            tensor = primitives.apply_view(view, self.root(view.value, roots, found)).detach()
        else:
            inner = (
                primitives.apply_view(v, self.root(v.value, roots, found)) for v in output.views
            )
            tensor = wrappers.unflatten(output.structure, map(Tensor.detach, inner))
        return (
            tensor.requires_grad_() if output.requires_grad > output.is_differentiable else tensor
        )

    def update_inputs(self, found: list[Any], outputs: Sequence[Tensor]) -> None:
        for update in self.program.updates:
            if update.has_history:
                found[update.position].copy_(outputs[update.output])
            else:
                found[update.position].data = outputs[update.output]
        for position, flag in self.program.flags:
            found[position].requires_grad_(flag)

    def result(self, found: list[Any], outputs: Sequence[Tensor]) -> Any:
        """Replays the call's effects on Python state, and builds what it returns."""
        program = self.program
        context: Any = found, [*map(outputs.__getitem__, program.returned)], {}
        for effect in program.effects:
            effect(*context)
        return program.result(*context)

    def refuse_overlaps(self, inputs: list[Tensor]) -> None:
        """A trace treats its inputs as separate memory, which matters once it changes one."""
        values, mutated = self.joint.inputs, self.mutated
        with _torch.no_torch_function():
            starts = sorted((tensor.data_ptr(), i) for i, tensor in enumerate(inputs))
        reach = {False: (0, 0), True: (0, 0)}
        for start, index in starts:
            value = values[index]
            is_mutated = value in mutated
            end, other = max(reach.values()) if is_mutated else reach[True]
            if value.nbytes and start and start < end:
                raise TraceError(
                    f"{self.labels[value]} and {self.labels[values[other]]} share memory, and the "
                    "program changes one of them in place. Pass a clone of one."
                )
            reach[is_mutated] = max(reach[is_mutated], (start + value.nbytes, index))

    @cached_property
    def mutated(self) -> frozenset[Value]:
        return frozenset(self.program.mutated)
