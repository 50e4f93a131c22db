"""Names the places in a snapshot as the user would write them, as in `model.layers.0.weight`."""

import inspect
import types
from typing import Any

import torch

from tracesplit import compat
from tracesplit.tracer.python import objects
from tracesplit.tracer.python.nodes import Kind, StateNode


def path_of(part: StateNode, key: Any, call: StateNode, labels: tuple[str, ...]) -> str:
    """Returns the path of the value at `key` of a part. `labels` name the positional arguments."""
    if part is call or part.kind is Kind.REFERENT:
        return part.path
    if part.kind is Kind.CELLS:
        return key
    if part.holder is call and part.kind is Kind.ITEMS:
        is_labelled = isinstance(key, int) and key < len(labels)
        return labels[key] if is_labelled else key if isinstance(key, str) else f"arg{key}"
    if part.kind is Kind.ITEMS and not _is_module_table(part):
        return f"{part.path}[{key!r}]" if objects.is_value(key) else f"{part.path}[...]"
    if key in compat.MODULE_TABLES or key in ("__self__", "__func__", "_original"):
        return part.path
    return f"{part.path}.{key}" if part.path else str(key)


def _is_module_table(part: StateNode) -> bool:
    holder = part.holder
    return holder is not None and any(
        holder.before.get(name) is part.thing for name in compat.MODULE_TABLES
    )


def module_paths(module: StateNode | None) -> tuple[str, str] | None:
    """Returns the module's path, and its path within the outermost module that holds it."""
    if module is None:
        return None
    outermost, node = module, module.parent
    while node is not None:
        outermost = node if isinstance(node.thing, torch.nn.Module) else outermost
        node = node.parent
    inner = module.path.removeprefix(outermost.path).lstrip(".")
    if "defaults__" in outermost.path:  # For a default argument, the class's name says more.
        return ".".join(filter(None, (type(outermost.thing).__name__, inner))), inner
    return module.path, inner


def parameter_names(function: Any) -> tuple[str, ...]:
    """Returns the names of the positional parameters. `self` gets "", which keeps paths short."""
    function = function.forward if isinstance(function, torch.nn.Module) else function
    is_bound = isinstance(function, types.MethodType)
    function = inspect.unwrap(function.__func__ if is_bound else function)
    code = getattr(function, "__code__", None)
    if not isinstance(code, types.CodeType):
        return ()
    names = code.co_varnames[is_bound : code.co_argcount]
    return tuple("" if name == "self" else name for name in names)
