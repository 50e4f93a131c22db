"""Finds which inputs each output depends on, from the autograd graph of the hollow tensors."""

import contextlib
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from tracesplit.errors import RecordingFailed
from tracesplit.ir import Op
from tracesplit.tracer.gradients import Cotangents, Differentiator
from tracesplit.tracer.hollow import Hollow
from tracesplit.tracer.outputs import OutputCollector
from tracesplit.tracer.recording import wrappers
from tracesplit.tracer.recording.autograd_nodes import ancestors
from tracesplit.tracer.recording.inputs import Input
from tracesplit.tracer.uses import Target, by_use, uses_in


class OutputGroup(NamedTuple):
    """Differentiable outputs that share autograd nodes, and depend on the same inputs."""

    outputs: tuple[int, ...]
    """Indices among the differentiable outputs."""
    sources: frozenset[int]
    """Indices among the differentiable arguments."""


@dataclass(frozen=True, eq=False)
class Lineage:
    """How the differentiable outputs are connected in eager's autograd graph."""

    groups: tuple[OutputGroup, ...]
    nodes: tuple[frozenset[int], ...]
    """The ids of the autograd nodes that the backward of each differentiable output runs."""
    usual: Cotangents
    """The cotangents to plan for: of the scalar outputs, or of all outputs if none is a scalar."""
    feeds: tuple[tuple[int, int], ...]
    """Pairs of differentiable outputs of which the second is computed from the first."""
    is_divisible: bool
    """Whether eager could run backward from one output, and afterwards from another."""

    def other_backward(self, autograd: Differentiator, cotangents: Cotangents) -> tuple[Op, ...]:
        """Returns the ops of a backward from all outputs, or none if `cotangents` cover that."""
        used = [nodes for nodes, given in zip(self.nodes, cotangents, strict=True) if given]
        if self.is_divisible or frozenset().union(*used) != frozenset().union(*self.nodes):
            # An output without a derivative is an error only if it is ever differentiated.
            with contextlib.suppress(RecordingFailed):
                return autograd.backward(autograd.natural).ops
        return ()


def lineage_of(collector: OutputCollector) -> tuple[Lineage, Differentiator, list[Input]]:
    """Returns the lineage, the recorder of backwards, and the inputs that gradients reach."""
    tensors, visible = [], []
    for tensor, output in zip(collector.tensors, collector.outputs, strict=True):
        if output.is_differentiable:
            tensors.append(tensor)
            visible.append(output.is_visible)
    for each in collector.inputs:
        if each.edge is None and each.stand_in.requires_grad and each.stand_in.is_leaf:
            each.edge = get_gradient_edge(each.stand_in)
    ends = {each.edge.node for each in collector.inputs if each.edge}
    reached = [ancestors([tensor.grad_fn], ends) for tensor in tensors]
    everything = set().union(*reached)
    leaves = {node for node in everything - ends if hasattr(node, "variable")}
    for node in leaves:
        _check_leaf(node.variable, collector)

    sources = [each for each in collector.inputs if each.edge and each.edge.node in everything]
    sources, targets = _targets(sources, everything - ends, collector.recorder.splits_uses)
    edges = [each.edge for each in sources if each.edge]
    nodes = [frozenset(map(id, upstream - ends - leaves)) for upstream in reached]
    members: dict[tuple[int, frozenset[int]], list[int]] = {}
    for index, component in enumerate(_components(nodes)):
        depends = frozenset(i for i, edge in enumerate(edges) if edge.node in reached[index])
        members.setdefault((component, depends), []).append(index)
    groups = tuple(OutputGroup(tuple(indices), key[1]) for key, indices in members.items())

    autograd = Differentiator(collector.recorder, tensors, targets)
    scalar = [visible[i] and tensor.dim() == 0 for i, tensor in enumerate(tensors)]
    chosen = scalar if any(scalar) else visible if any(visible) else [True] * len(visible)
    usual = tuple(n if keep else None for n, keep in zip(autograd.natural, chosen, strict=True))
    is_divisible = len({component for component, _ in members}) > 1
    feeds = tuple(
        (i, j)
        for i, tensor in enumerate(tensors)
        for j, upstream in enumerate(reached)
        if visible[i] and tensor.grad_fn in upstream and tensor.grad_fn is not tensors[j].grad_fn
    )
    return Lineage(groups, tuple(nodes), usual, feeds, is_divisible), autograd, sources


def _targets(
    inputs: list[Input], nodes: set[Any], splits_uses: bool
) -> tuple[list[Input], list[Target]]:
    """Returns the gradients that backward returns, after the input that each is for."""
    sources, targets, uses = [], [], uses_in(nodes) if splits_uses else {}
    for each in inputs:
        assert each.edge is not None
        whole = Target(each.edge, each.layout if hasattr(each.edge.node, "variable") else None)
        own = by_use(whole, each.stand_in, uses) if splits_uses else [whole]
        sources += [each] * len(own)
        targets += own
    return sources, targets


def _components(sets: list[frozenset[int]]) -> list[int]:
    """Returns a label for each set, equal for sets that overlap directly or through others."""
    labels = list(range(len(sets)))
    for i, first in enumerate(sets):
        for j in range(i):
            if labels[i] != labels[j] and not first.isdisjoint(sets[j]):
                labels = [labels[j] if label == labels[i] else label for label in labels]
    return labels


def _check_leaf(leaf: Tensor, collector: OutputCollector) -> None:
    """Refuses a leaf that is not an input, if it would lose its gradient."""
    if any(type(inner) is not Hollow for inner in wrappers.flatten(leaf)[0]):
        collector.recorder.refuse(
            "A tensor that requires grad reached autograd without passing through a torch "
            "function, so its gradient cannot be traced. That happens inside TorchScript, and with "
            "a stored `apply`: write MyFunction.apply(...) out at the call"
        )
    if any(leaf is tensor for tensor in collector.tensors):
        collector.recorder.refuse(
            "The program creates a leaf that requires grad, uses it and lets it out. "
            "Create it outside the compiled function"
        )
