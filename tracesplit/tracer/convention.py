"""How a trace stands in for a Python call: what it takes, what it returns, and what it changes.

The guard checks a call and returns the objects that a run needs, as a list. That list is called
`bound` everywhere, and each `position` here is an index into it. Its last item has the values of
the trace's symbols.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from tracesplit.errors import TraceError
from tracesplit.ir import Origin, Value
from tracesplit.tracer.late_reads import Place
from tracesplit.tracer.lineage import Lineage
from tracesplit.tracer.outputs import Output, Update
from tracesplit.tracer.state.effects import Template
from tracesplit.tracer.state.guards import Guard
from tracesplit.tracer.state.nodes import Kind
from tracesplit.tracer.wrappers import Structure


class Argument(NamedTuple):
    """A tensor that the call reads: an argument proper, a parameter, a buffer or a global."""

    name: str
    position: int
    values: tuple[Value, ...]
    structure: Structure


class GeneratorArgument(NamedTuple):
    position: int | None
    """None for a generator that the call creates."""
    device: torch.device


class Branch(NamedTuple):
    """A tensor value that Python read, as text."""

    expected: str
    origin: Origin


@dataclass(frozen=True, eq=False)
class Arguments:
    plain: tuple[Argument, ...]
    """The trace's inputs, in order. The inner tensors of subclasses are among them."""
    subclasses: tuple[Argument, ...]
    differentiable: tuple[Argument, ...]
    """Those that gradients can reach."""
    generators: tuple[GeneratorArgument, ...]

    @cached_property
    def labels(self) -> dict[Value, str]:
        """The user's name for each input, made unique."""
        by_label: dict[str, Value] = {}
        for name, _, (value,), _ in self.plain:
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
    scalar_fields: tuple[str, ...]
    """What the option `outputs` could keep of the result, to save memory."""

    @cached_property
    def differentiable(self) -> tuple[int, ...]:
        return tuple(i for i, output in enumerate(self.outputs) if output.is_differentiable)


@dataclass(frozen=True, eq=False)
class Effects:
    replays: tuple[Template, ...]
    """Each repeats one change to Python state."""
    sites: tuple[tuple[Kind, int], ...]
    """What the replays change, by position."""
    mutated: frozenset[Value]
    updates: tuple[Update, ...]
    flags: tuple[tuple[int, bool], ...]
    """The inputs whose `requires_grad` the call sets."""


@dataclass(frozen=True, eq=False)
class Convention:
    guard: Guard
    branches: tuple[Branch, ...]
    arguments: Arguments
    returns: Returns
    effects: Effects
    lineage: Lineage
    default_dtype: torch.dtype
    late_reads: tuple[Place, ...]
    settings: tuple[Any, ...]
    """The kernel switches around forward."""
    viewed: frozenset[Value]
    operands: frozenset[Value]
    """The inputs that forward takes views of, and those that it hands to kernels as they are."""

    def bind(self, call: tuple[Any, ...]) -> list[Any]:
        """The objects of a call that has just been traced."""
        bound = self.guard.check(call)
        if isinstance(bound, int):
            raise TraceError(
                f"The program's state changes by itself: {self.guard.reason(bound)} since it was "
                "traced a moment ago. Keep other threads from changing it during a call."
            )
        return bound
