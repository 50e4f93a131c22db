"""The saved pytree, and how it becomes the environment of the backward."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from tracesplit.compat import pytree
from tracesplit.ir import Layout, Value, primitives


@dataclass(frozen=True)
class Saved:
    """What a forward leaves for its backward. The leaves are exactly the tensors, by name."""

    activations: dict[str, Any]
    """Tensors that the call allocated."""
    inputs: dict[str, Any]
    """Arguments, parameters and buffers. A subclass is here as its inner tensors."""
    constants: Mapping[str, Any] = field(default_factory=dict)
    """What is no tensor: generator states, subclasses' attributes and the call's structure."""


pytree.register_pytree_node(
    Saved,
    lambda saved: ([saved.activations, saved.inputs], saved.constants),
    lambda children, constants: Saved(*children, constants=constants),  # type: ignore[misc]
    flatten_with_keys_fn=lambda saved: (
        [(pytree.GetAttrKey(name), getattr(saved, name)) for name in ("activations", "inputs")],
        saved.constants,
    ),
    serialized_type_name="tracesplit.Saved",
)


def proxify(tree: Any) -> Any:
    """Returns the tree with a fresh proxy for each tensor. Every other entry stays as it is."""

    def proxy(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return Value("saved", Layout.of(leaf), Layout.of(leaf).span)
        return Value(leaf.name, leaf.layout, leaf.nbytes) if isinstance(leaf, Value) else leaf

    return pytree.tree_map(proxy, tree)


def environment(spec: Saved, saved: Saved) -> dict[Value, Any]:
    """Maps each value of `spec` to what stands in its place in `saved`: a proxy, or a tensor."""
    env = {}
    for part in ("activations", "inputs"):
        expected, given = getattr(spec, part), getattr(saved, part)
        if wrong := expected.keys() ^ given.keys():
            raise ValueError(f"saved.{part} is not this split's: it differs in {sorted(wrong)}.")
        for name, value in expected.items():
            leaf = given[name]
            env[value] = leaf if isinstance(leaf, Value) else restored(leaf, value, name)
    return env


def restored(tensor: Any, value: Value, name: str) -> torch.Tensor:
    """Checks a saved tensor that may have been moved or copied, and gives it the traced layout."""
    layout = value.layout
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"The saved value {name} must be a tensor, not {type(tensor).__name__}.")
    if (tensor.shape, tensor.dtype) != (layout.shape, layout.dtype):
        raise ValueError(f"The saved value {name} must be {layout}, not {Layout.of(tensor)}.")
    return primitives.conformed(tensor, layout)
