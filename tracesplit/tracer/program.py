"""The result of tracing: everything that a later call needs to stand in for the Python."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from tracesplit.ir import Joint, Op, Origin, Value
from tracesplit.tracer.gradients import Backward
from tracesplit.tracer.guards import Guard
from tracesplit.tracer.lineage import Lineage
from tracesplit.tracer.outputs import Output, Update
from tracesplit.tracer.snapshot import Kind
from tracesplit.tracer.templates import Template
from tracesplit.tracer.wrappers import Structure


class Source(NamedTuple):
    """An input, and where it is among the objects that the guard returns."""

    name: str
    position: int
    values: tuple[Value, ...]
    structure: Structure


@dataclass(frozen=True, eq=False)
class Program:
    guard: Guard
    inputs: tuple[Source, ...]
    """Plain tensors, the inner ones of subclasses included."""
    subclasses: tuple[Source, ...]
    sources: tuple[Source, ...]
    """The inputs that gradients can reach."""
    generators: tuple[int | torch.device, ...]
    """A position among the guard's objects, or the device of a generator that the call creates."""
    forward: tuple[Op, ...]
    expected: tuple[str, ...]
    """The tensor values that the program branched on."""
    branches: tuple[Origin, ...]
    outputs: tuple[Output, ...]
    returned: tuple[int, ...]
    """The outputs that the templates use."""
    result: Template
    scalar_fields: tuple[str, ...]
    """What the option `outputs` could keep of the result, to save memory."""
    effects: tuple[Template, ...]
    sites: tuple[tuple[Kind, int], ...]
    """What the effects change, by position among the guard's objects."""
    mutated: tuple[Value, ...]
    updates: tuple[Update, ...]
    flags: tuple[tuple[int, bool], ...]
    """The inputs whose `requires_grad` the call sets."""
    literals: frozenset[Value]
    retained: int
    """Bytes that tracing allocates and keeps, which count in the first call."""
    lineage: Lineage
    default_dtype: torch.dtype

    @cached_property
    def differentiable(self) -> tuple[int, ...]:
        return tuple(i for i, output in enumerate(self.outputs) if output.is_differentiable)

    @cached_property
    def roots(self) -> tuple[Value, ...]:
        """The storages that the outputs are made of, inputs aside."""
        given = {source.values[0] for source in self.inputs}
        values = (view.value for output in self.outputs for view in output.views)
        return tuple(dict.fromkeys(value for value in values if value not in given))

    def joint(self, backward: Backward) -> Joint:
        read = {value for op in backward.ops for value in op.reads}
        return Joint(
            inputs=tuple(source.values[0] for source in self.inputs),
            forward=self.forward,
            outputs=self.roots,
            cotangents=backward.cotangents,
            backward=backward.ops,
            gradients=backward.gradients,
            owners=tuple(source.values for source in self.sources),
            overhead=self.retained,
            protected=frozenset(read | self.literals),
        )
