"""Finds the fields and tensors of a call's result, and keeps those that `outputs=` names."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module

from tracesplit import compat
from tracesplit.errors import NoLoss
from tracesplit.tracer.python import objects, writing

_LONGEST_PATH = 500


def fields_of(result: Any) -> dict[Any, Any]:
    """Returns the named fields of a mapping, named tuple, dataclass or plain object."""
    if isinstance(result, Mapping):
        return dict(result)
    if isinstance(result, tuple) and hasattr(result, "_fields"):
        return dict(zip(result._fields, result, strict=True))
    if dataclasses.is_dataclass(result):
        return {
            field.name: getattr(result, field.name, None) for field in dataclasses.fields(result)
        }
    return {} if isinstance(result, Tensor) else dict(objects.attributes(result) or {})


def tensors_in(
    thing: Any, path: str = "", seen: set[int] | None = None
) -> Iterator[tuple[str, Tensor]]:
    """Yields each tensor in a result with its path. Skips modules, and the ids in `seen`."""
    seen, pending = set() if seen is None else seen, [(path, thing)]
    while pending:
        path, thing = pending.pop()
        if id(thing) in seen or objects.is_constant(thing):
            continue
        seen.add(id(thing))
        if isinstance(thing, Tensor):
            yield path, thing
        elif not isinstance(thing, Module):
            children = reversed(objects.children(thing).items())
            pending += [(f"{path[-_LONGEST_PATH:]}.{key}", child) for key, child in children]


def leaves_in(given: Iterable[Any]) -> list[Any]:
    """Returns all that is in these things' containers, which may be deep or contain themselves."""
    things, containers = list(given), set()
    for thing in things:
        node = None if id(thing) in containers else compat.pytree_node(thing)
        if node is not None:
            containers.add(id(thing))
            things += node.flatten_fn(thing)[0]
    return [thing for thing in things if id(thing) not in containers]


def arguments_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    return [each for each in leaves_in((*args, *kwargs.values())) if isinstance(each, Tensor)]


def scalars_among_others(result: Any) -> tuple[str, ...]:
    """Returns the fields with a scalar that needs gradients, if the result has further fields."""
    if not (isinstance(result, dict | tuple) or dataclasses.is_dataclass(result)):
        return ()  # Another mapping may compute its items.
    fields = {name: item for name, item in fields_of(result).items() if item is not None}
    losses = [
        n for n, t in fields.items() if isinstance(t, Tensor) and t.requires_grad and not t.dim()
    ]
    is_choice = len(losses) < len(fields) and all(isinstance(name, str) for name in losses)
    return tuple(losses) if is_choice else ()


def selected(result: Any, names: Collection[str] | None) -> Any:
    """Returns a copy of the result with None in every field that is not named."""
    if names is None:
        return result
    fields = fields_of(result)
    if not fields:
        raise TypeError(
            f"outputs names fields, but the call returned a {type(result).__name__}. "
            "Return a dict, a named tuple or a dataclass, or only what you need."
        )
    # An optional field that is None, such as a ModelOutput's, is an attribute and no key.
    unknown = [name for name in names if name not in fields and not hasattr(result, name)]
    if unknown or all(fields.get(name) is None for name in names):
        present = [name for name, item in fields.items() if item is not None]
        raise ValueError(
            f"outputs: the call returned no {(unknown or list(names))[0]!r}. It returned {present}."
        )
    dropped = dict.fromkeys(name for name in fields if name not in names)
    if isinstance(result, tuple):
        return result._replace(**dropped)  # type: ignore[attr-defined]
    if isinstance(result, Mapping) and not isinstance(result, dict):
        return type(result)(fields | dropped)  # type: ignore[call-arg]
    made = writing.shallow_copy(result)
    for name in dropped:
        if isinstance(made, dict):
            made[name] = None
        else:
            object.__setattr__(made, name, None)
    return made


def loss_of(result: Any) -> Tensor:
    """Returns the result itself, or its field `loss`."""
    loss = result if isinstance(result, Tensor) else fields_of(result).get("loss")
    if not isinstance(loss, Tensor):
        present = [name for name, item in fields_of(result).items() if item is not None]
        raise NoLoss(
            f"train_step needs a loss, and the call returned a {type(result).__name__}"
            f"{f' with {present}' * bool(present)}. Return the loss, or a result with a field "
            "`loss`. A transformers model needs `labels` for that."
        )
    if loss.numel() != 1:
        raise NoLoss(
            "train_step needs a loss with one element, and the call returned the shape "
            f"{[*map(int, loss.shape)]}. Pass a function that computes the loss from that."
        )
    if not loss.requires_grad:
        raise NoLoss("The loss does not require grad: it depends on no trainable parameter.")
    return loss


def detached(thing: Any, copies: dict[int, Any] | None = None) -> Any:
    """Returns a result without gradient history. Whatever holds a tensor with history is copied."""
    copies = {} if copies is None else copies
    if id(thing) in copies or not any(tensor.grad_fn for _, tensor in tensors_in(thing)):
        return copies.get(id(thing), thing)
    if isinstance(thing, Tensor):
        return copies.setdefault(id(thing), thing.detach())
    if isinstance(thing, tuple):
        return getattr(thing, "_make", type(thing))([detached(item, copies) for item in thing])
    made = copies[id(thing)] = writing.shallow_copy(thing)
    if objects.container_type(thing):
        writing.set_items(made, [(k, detached(v, copies)) for k, v in objects.items(thing).items()])
    for name in objects.field_names(type(thing)):
        if (item := objects.field(thing, name)) is not objects.MISSING:
            writing.set_field(made, name, detached(item, copies))
    for name, item in (objects.attributes(thing) or {}).items():
        objects.field(made, "__dict__")[name] = detached(item, copies)
    return made
