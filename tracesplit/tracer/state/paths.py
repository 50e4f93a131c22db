"""Names the places in a snapshot as the user would write them, as in `model.layers.0.weight`."""

import inspect
import types
from typing import Any

import torch

from tracesplit import _torch
from tracesplit.tracer.state import objects
from tracesplit.tracer.state.nodes import Kind, Node


def path_of(part: Node, key: Any, call: Node, labels: tuple[str, ...]) -> str:
    """Of what is at `key` of the part. `labels` name the positional arguments of `call`."""
    if part is call or part.kind is Kind.REFERENT:
        return part.path
    if part.kind is Kind.CELLS:
        return key
    holder = part.parent.parent if part.parent else None
    if holder is call and part.kind is Kind.ITEMS:
        is_labelled = isinstance(key, int) and key < len(labels)
        return labels[key] if is_labelled else key if isinstance(key, str) else f"arg{key}"
    if part.kind is Kind.ITEMS and not _is_module_table(part):
        return f"{part.path}[{key!r}]" if objects.is_value(key) else f"{part.path}[...]"
    if key in _torch.MODULE_TABLES or key in ("__self__", "__func__", "_original"):
        return part.path
    return f"{part.path}.{key}" if part.path else str(key)


def _is_module_table(part: Node) -> bool:
    holder = part.parent.parent if part.parent else None
    return holder is not None and any(
        holder.before.get(name) is part.thing for name in _torch.MODULE_TABLES
    )


def parameter_names(function: Any) -> tuple[str, ...]:
    function = function.forward if isinstance(function, torch.nn.Module) else function
    is_bound = isinstance(function, types.MethodType)
    function = inspect.unwrap(function.__func__ if is_bound else function)
    code = getattr(function, "__code__", None)
    if not isinstance(code, types.CodeType):
        return ()
    names = code.co_varnames[is_bound : code.co_argcount]
    return tuple("" if name == "self" else name for name in names)
