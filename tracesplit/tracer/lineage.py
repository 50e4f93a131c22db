"""Which inputs each output depends on, read off the hollow autograd graph."""

import contextlib
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from tracesplit.errors import RecordingFailed
from tracesplit.ir import Op
from tracesplit.tracer import wrappers
from tracesplit.tracer.autograd_nodes import ancestors
from tracesplit.tracer.gradients import Cotangents, Differentiator, Target
from tracesplit.tracer.hollow import Hollow
from tracesplit.tracer.inputs import Input
from tracesplit.tracer.outputs import Boundary


class OutputGroup(NamedTuple):
    """Differentiable outputs that share autograd nodes, and depend on the same inputs."""

    outputs: tuple[int, ...]
    sources: frozenset[int]


@dataclass(frozen=True, eq=False)
class Lineage:
    """How the differentiable outputs hang together in eager's graph."""

    groups: tuple[OutputGroup, ...]
    nodes: tuple[frozenset[int], ...]
    """For each differentiable output, the autograd nodes that its backward runs."""
    usual: Cotangents
    """Those of the scalar outputs, or of all outputs if none is a scalar."""
    feeds: tuple[tuple[int, int], ...]
    """Pairs of differentiable outputs of which the second is computed from the first."""
    is_divisible: bool
    """Whether eager could run backward from one output, and afterwards from another."""

    def other_backward(self, autograd: Differentiator, cotangents: Cotangents) -> tuple[Op, ...]:
        """The backward from all outputs, if that could need more than the one for `cotangents`."""
        used = [nodes for nodes, given in zip(self.nodes, cotangents, strict=True) if given]
        if self.is_divisible or frozenset().union(*used) != frozenset().union(*self.nodes):
            # An output without a derivative is an error only if it is ever differentiated.
            with contextlib.suppress(RecordingFailed):
                return autograd.backward(autograd.natural).ops
        return ()


def lineage_of(boundary: Boundary) -> tuple[Lineage, Differentiator, list[Input]]:
    """The lineage, the recorder of backwards, and the inputs that gradients reach."""
    pairs = zip(boundary.tensors, boundary.outputs, strict=True)
    tensors, shown = [], []
    for tensor, output in pairs:
        if output.is_differentiable:
            tensors.append(tensor)
            shown.append(output.is_visible)
    for each in boundary.inputs:
        if each.edge is None and each.twin.requires_grad and each.twin.is_leaf:
            each.edge = get_gradient_edge(each.twin)
    ends = {each.edge.node for each in boundary.inputs if each.edge}
    reached = [ancestors([tensor.grad_fn], ends) for tensor in tensors]
    everything = set().union(*reached)
    leaves = {node for node in everything - ends if hasattr(node, "variable")}
    for node in leaves:
        _check_leaf(node.variable, boundary)

    sources = [each for each in boundary.inputs if each.edge and each.edge.node in everything]
    edges = [each.edge for each in sources if each.edge]
    targets = [
        Target(edge, each.layout if hasattr(edge.node, "variable") else None)
        for each, edge in zip(sources, edges, strict=True)
    ]
    nodes = [frozenset(map(id, upstream - ends - leaves)) for upstream in reached]
    members: dict[tuple[int, frozenset[int]], list[int]] = {}
    for index, component in enumerate(_components(nodes)):
        depends = frozenset(i for i, edge in enumerate(edges) if edge.node in reached[index])
        members.setdefault((component, depends), []).append(index)
    groups = tuple(
        OutputGroup(tuple(outputs), depends) for (_, depends), outputs in members.items()
    )

    autograd = Differentiator(boundary.recorder, tensors, targets)
    scalar = [
        is_shown and tensor.dim() == 0 for is_shown, tensor in zip(shown, tensors, strict=True)
    ]
    chosen = scalar if any(scalar) else shown if any(shown) else [True] * len(shown)
    usual = tuple(n if keep else None for n, keep in zip(autograd.natural, chosen, strict=True))
    is_divisible = len({component for component, _ in members}) > 1
    feeds = tuple(
        (i, j)
        for i, tensor in enumerate(tensors)
        for j, upstream in enumerate(reached)
        if shown[i] and tensor.grad_fn in upstream and tensor.grad_fn is not tensors[j].grad_fn
    )
    return Lineage(groups, tuple(nodes), usual, feeds, is_divisible), autograd, sources


def _components(sets: list[frozenset[int]]) -> list[int]:
    """A label for each set, equal for sets that overlap directly or through others."""
    labels = list(range(len(sets)))
    for i, first in enumerate(sets):
        for j in range(i):
            if labels[i] != labels[j] and not first.isdisjoint(sets[j]):
                labels = [labels[j] if label == labels[i] else label for label in labels]
    return labels


def _check_leaf(leaf: Tensor, boundary: Boundary) -> None:
    """A leaf that is not an input would lose its gradient."""
    if any(type(inner) is not Hollow for inner in wrappers.flatten(leaf)[0]):
        boundary.recorder.refuse(
            "A tensor that requires grad reached autograd without passing through a torch "
            "function, so its gradient cannot be traced. That happens inside TorchScript, and with "
            "a stored `apply`: write MyFunction.apply(...) out at the call"
        )
    if any(leaf is tensor for tensor in boundary.tensors):
        boundary.recorder.refuse(
            "The program creates a leaf that requires grad, uses it and lets it out. "
            "Create it outside the compiled function"
        )
