"""Tensor subclasses, taken apart with `__tensor_flatten__` and rebuilt with its inverse."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tracesplit import compat
from tracesplit.ir import Layout
from tracesplit.tracer.hollow import layout_of
from tracesplit.tracer.python.objects import context_of, differs


@dataclass(frozen=True, eq=False)
class Wrapper:
    kind: Any
    inner: dict[str, "Structure"]
    """The inner tensors, by attribute name."""
    attributes: dict[str, Any]
    """The inner values that are not tensors, and the subclass's own context."""
    layout: Layout

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Wrapper)
            and (self.kind, self.inner, self.layout) == (other.kind, other.inner, other.layout)
            and not differs(self.attributes, other.attributes)
        )

    def __hash__(self) -> int:
        return hash((self.kind, self.layout))


Structure = Layout | Wrapper
"""The description of a tensor, without its data."""

_CONTEXT = "__context__"


def flatten(tensor: Tensor) -> tuple[list[Tensor], Structure]:
    """Returns the plain tensors inside a tensor, and what is needed to rebuild it from them."""
    if not compat.is_wrapper_subclass(tensor):
        return [tensor], layout_of(tensor)
    names, context = context_of(tensor)
    leaves: list[Tensor] = []
    inner, attributes = {}, {_CONTEXT: context}
    for name in names:
        item = getattr(tensor, name)
        if isinstance(item, Tensor):
            own, inner[name] = flatten(item)
            leaves += own
        else:
            attributes[name] = item
    return leaves, Wrapper(type(tensor), inner, attributes, layout_of(tensor))


def build(structure: Structure, leaf: Callable[[Layout], Tensor]) -> Tensor:
    """Builds a tensor of this structure. `leaf` makes each plain tensor inside it."""
    if isinstance(structure, Layout):
        return leaf(structure)
    inner: dict[str, Any] = {name: build(item, leaf) for name, item in structure.inner.items()}
    inner |= {name: item for name, item in structure.attributes.items() if name != _CONTEXT}
    shape, stride, *_ = structure.layout
    context = copy.copy(structure.attributes[_CONTEXT])
    return structure.kind.__tensor_unflatten__(inner, context, shape, stride)


def unflatten(structure: Structure, leaves: Iterator[Tensor]) -> Tensor:
    return build(structure, lambda _: next(leaves))
