"""Recipes that rebuild what a traced call returned or stored, with a later call's real tensors."""

import functools
import io
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tracesplit import _torch
from tracesplit.errors import Untraceable
from tracesplit.ir.sizes import evaluated, names_for
from tracesplit.tracer.hollow import Hollow
from tracesplit.tracer.inputs import UNKNOWN, Inputs
from tracesplit.tracer.state import objects
from tracesplit.tracer.state.effects import Template
from tracesplit.tracer.state.guards import Exports
from tracesplit.tracer.state.snapshot import Snapshot
from tracesplit.tracer.symbols.integers import SYMBOLIC, from_torch


class Encoder:
    def __init__(self, snapshot: Snapshot, inputs: Inputs, exports: Exports) -> None:
        self.snapshot = snapshot
        self.inputs = inputs
        self.exports = exports
        self.tensors: list[torch.Tensor] = []
        """The traced tensors that the templates need, each once."""
        self.arrays: list[Any] = []
        """The NumPy arrays that the templates copy."""
        self._known: dict[int, tuple[Any, Template]] = {}

    def encode(self, thing: Any) -> Template:
        thing = self.inputs.original(thing)
        if id(thing) not in self._known:
            self._known[id(thing)] = thing, self._encode(thing)
        return self._known[id(thing)][1]

    def _encode(self, thing: Any) -> Template:
        if node := self.snapshot.find(thing):
            position = self.exports.of(node)
            return lambda bound, tensors, built: bound[position]
        if isinstance(thing, SYMBOLIC):
            size = from_torch(thing)
            return lambda bound, *_: evaluated(size, names_for(bound[-1]))
        if type(thing) is torch.Size:
            return self._call(lambda *sizes: torch.Size(sizes), *thing)
        if isinstance(thing, str) and "tensor(<traced " in thing:
            raise Untraceable("The program keeps the text of a tensor. Format it outside the call")
        if thing is objects.MISSING or objects.is_value(thing) or objects.is_opaque(thing):
            return _constant(thing)
        if isinstance(thing, torch.Tensor):
            return self._tensor(thing)
        if objects.is_array(thing):
            self.arrays.append(thing)
            array = thing.copy()
            return lambda *_: array.copy()
        if isinstance(thing, types.MethodType):
            return self._call(types.MethodType, thing.__func__, thing.__self__)
        if isinstance(thing, functools.partial):
            return self._call(_partial, thing.func, thing.args, thing.keywords)
        if isinstance(thing, slice):
            return self._call(slice, thing.start, thing.stop, thing.step)
        if isinstance(thing, tuple | frozenset):
            return self._call(_maker(type(thing)), *objects.items(thing).values())
        if objects.has_hidden_state(thing) or isinstance(thing, _NOT_REBUILT):
            if objects.instances_in(thing, Hollow):
                raise Untraceable(
                    f"A {type(thing).__name__} leaves the call with a tensor inside, and cannot be "
                    "rebuilt. Use tuples, lists, dicts or objects with attributes"
                )
            if isinstance(thing, (Iterator, *objects.BUFFERS)) and not isinstance(thing, io.IOBase):
                raise Untraceable(
                    f"A {type(thing).__name__} leaves the call, and later calls would share it. "
                    "Use a list instead"
                )
            return _constant(thing)
        return self._mutable(thing)

    def _tensor(self, tensor: torch.Tensor) -> Template:
        if _torch.is_batched(tensor):
            inner, position = _torch.unwrapped(tensor), _torch.batch_position(tensor)
            return self._call(_torch.add_batch_dim, inner, *position)
        if type(tensor) is not Hollow and not _torch.is_wrapper_subclass(tensor):
            if type(tensor) is not torch.Tensor or (tensor.numel() and not tensor.data_ptr()):
                raise Untraceable(
                    f"The program makes a {type(tensor).__name__}, a tensor subclass without "
                    "__tensor_flatten__. Make it outside the compiled function"
                )
            raise Untraceable(UNKNOWN)
        index, attributes = len(self.tensors), vars(tensor) if type(tensor) is Hollow else {}
        self.tensors.append(tensor)
        self._known[id(tensor)] = tensor, lambda bound, tensors, built: tensors[index]
        if not attributes:
            return self._known[id(tensor)][1]
        own = self.encode(dict(attributes))

        def with_attributes(bound: list[Any], tensors: list[Any], built: dict[int, Any]) -> Any:
            if isinstance(tensors[index], torch.Tensor):
                vars(tensors[index]).update(own(bound, tensors, built))
            return tensors[index]

        return with_attributes

    def _call(self, function: Callable[..., Any], *args: Any) -> Template:
        parts = [self.encode(arg) for arg in args]
        return lambda *context: function(*[part(*context) for part in parts])

    def _mutable(self, thing: Any) -> Template:
        """The object is made empty first and filled afterwards, which allows for cycles."""
        key, new = len(self._known), objects.blank(thing)
        fills: list[tuple[Callable[..., None], Template, Template]] = []

        def build(bound: list[Any], tensors: list[Any], built: dict[int, Any]) -> Any:
            if key not in built:
                built[key] = made = new()
                for put, name, value in fills:
                    put(made, name(bound, tensors, built), value(bound, tensors, built))
            return built[key]

        self._known[id(thing)] = thing, build
        parts: list[tuple[Callable[..., None], dict[Any, Any]]] = []
        if objects.container_type(thing):
            parts.append((objects.add_item, objects.items(thing)))
        if isinstance(thing, types.FunctionType):
            parts.append((objects.set_cell, objects.cells(thing)))
        names = [n for n in objects.field_names(type(thing)) if n not in ("__code__", "maxlen")]
        parts.append((objects.set_field, {name: objects.field(thing, name) for name in names}))
        parts.append((_set_attribute, objects.attributes(thing) or {}))
        for put, contents in parts:
            for name, value in contents.items():
                if value is not objects.MISSING:
                    fills.append((put, self.encode(name), self.encode(value)))
        return build


_NOT_REBUILT = (
    types.BuiltinMethodType,
    types.MethodWrapperType,
    *objects.REFERENCES,
    torch.Generator,
    property,
    staticmethod,
    classmethod,
)


def _constant(thing: Any) -> Template:
    return lambda *_: thing


def _partial(function: Callable[..., Any], args: Any, keywords: Any) -> Any:
    return functools.partial(function, *args, **keywords)


def _maker(kind: Any) -> Callable[..., Any]:
    if hasattr(kind, "n_sequence_fields") or not issubclass(kind, tuple):
        return lambda *items: kind(items)
    return lambda *items: tuple.__new__(kind, items)


def _set_attribute(thing: Any, name: str, value: Any) -> None:
    objects.field(thing, "__dict__")[name] = value
