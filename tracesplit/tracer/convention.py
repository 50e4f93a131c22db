"""How a trace stands in for a Python call: what it takes, what it returns, and what it changes.

The guard checks a call and returns the objects that a run needs, as a `Bound`. Each `position` here
is an index into that list.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from tracesplit import compat
from tracesplit.errors import TraceError
from tracesplit.ir import Origin, Value
from tracesplit.tracer.lineage import Lineage
from tracesplit.tracer.outputs import Output, Update
from tracesplit.tracer.python.calls import Bound, Call
from tracesplit.tracer.python.effects import Template
from tracesplit.tracer.python.guards import Exports, Guard
from tracesplit.tracer.python.late_reads import LateRead
from tracesplit.tracer.python.nodes import Kind
from tracesplit.tracer.recording.inputs import Input, Inputs
from tracesplit.tracer.recording.wrappers import Structure, flatten
from tracesplit.tracer.uses import Target


class Argument(NamedTuple):
    """A tensor that the call reads: an argument proper, a parameter, a buffer or a global."""

    name: str
    position: int
    values: tuple[Value, ...]
    structure: Structure
    is_cast: bool = False
    """Whether the gradient goes to autocast's cast of the tensor."""
    has_later_use: bool = False
    """Whether the next gradient is another of the same tensor, which autograd must get later."""


class GeneratorArgument(NamedTuple):
    position: int | None
    """None for a generator that the call creates."""
    device: torch.device


class Branch(NamedTuple):
    """A tensor value that Python read, as in `if x.any()`, with the traced value as text."""

    expected: str
    origin: Origin


@dataclass(frozen=True, eq=False)
class Arguments:
    plain: tuple[Argument, ...]
    """The trace's inputs, in order. The inner tensors of subclasses are among them."""
    subclasses: tuple[Argument, ...]
    differentiable: tuple[Argument, ...]
    """The arguments that gradients can reach."""
    generators: tuple[GeneratorArgument, ...]

    @classmethod
    def of(
        cls, inputs: Inputs, sources: list[Input], targets: Sequence[Target], exports: Exports
    ) -> "Arguments":
        def argument(each: Input) -> Argument:
            structure = flatten(each.stand_in)[1]
            return Argument(each.node.path, exports.of(each.node), each.values, structure)

        return cls(
            plain=tuple(argument(each) for each in inputs.by_real.values() if each.is_plain),
            subclasses=tuple(argument(e) for e in inputs.by_real.values() if not e.is_plain),
            differentiable=tuple(
                argument(each)._replace(is_cast=target.is_cast, has_later_use=each is following)
                for each, target, following in zip(
                    sources, targets, [*sources[1:], None], strict=False
                )
            ),
            generators=tuple(
                GeneratorArgument(exports.of(node) if node else None, generator.device)
                for generator, node in inputs.generators
            ),
        )

    @cached_property
    def labels(self) -> dict[Value, str]:
        """The user's name for each input, made unique."""
        by_label: dict[str, Value] = {}
        for name, _, (value,), *_ in self.plain:
            by_label[name if name not in by_label else value.name] = value
        return {value: label for label, value in by_label.items()}

    def tensors(self, bound: list[Any]) -> dict[Value, torch.Tensor]:
        return {argument.values[0]: bound[argument.position] for argument in self.plain}


@dataclass(frozen=True, eq=False)
class Returns:
    outputs: tuple[Output, ...]
    used: tuple[int, ...]
    """The numbers of the outputs that `build` and the replays of effects take, in order."""
    build: Template
    """Builds the call's result."""
    scalar_fields: tuple[str, ...]
    """The fields of the result that the option `outputs` could keep, to save memory."""

    @cached_property
    def differentiable(self) -> tuple[int, ...]:
        return tuple(i for i, output in enumerate(self.outputs) if output.is_differentiable)


@dataclass(frozen=True, eq=False)
class Effects:
    replays: tuple[Template, ...]
    """One function for each change to Python state, which repeats that change."""
    sites: tuple[tuple[Kind, int], ...]
    """The kind and the position of each part of the state that the replays change."""
    mutated: frozenset[Value]
    """The inputs that the call changes in place."""
    updates: tuple[Update, ...]
    flags: tuple[tuple[int, bool], ...]
    """The position of each input whose `requires_grad` the call sets, with the new value."""


@dataclass(frozen=True, eq=False)
class Convention:
    guard: Guard
    branches: tuple[Branch, ...]
    arguments: Arguments
    returns: Returns
    effects: Effects
    lineage: Lineage
    default_dtype: torch.dtype
    late_reads: tuple[LateRead, ...]
    settings: tuple[Any, ...]
    """The backend flags under which forward was traced."""
    viewed: frozenset[Value]
    """The inputs that forward takes views of."""
    operands: frozenset[Value]
    """The inputs that forward hands to kernels as they are."""

    has_subclass_functions: bool
    """Whether an input overrides `__torch_function__`."""

    def plainly(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context for using the inputs. The trace holds what their classes would do."""
        if self.has_subclass_functions:
            return compat.no_subclass_functions()
        return contextlib.nullcontext()

    def bind(self, call: Call) -> Bound:
        """Returns the objects of a call that has just been traced, which its guard must accept."""
        bound = self.guard.check(call)
        if isinstance(bound, int):
            raise TraceError(
                f"The program's state changes by itself: {self.guard.reason(bound)} since it was "
                "traced a moment ago. Keep other threads from changing it during a call."
            )
        return bound
