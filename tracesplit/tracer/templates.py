"""Makes templates, which rebuild what a traced call returned or stored for a later call.

A template is a function (`effects.Template`). An object that existed before the call is taken from
the guard's `Bound`, a tensor from the run's outputs, and a constant as it is. An object that the
call created is created anew each time, with the same sharing and the same cycles.
"""

import functools
import io
import types
import weakref
from collections.abc import Callable, Iterator, MappingView
from typing import Any

import torch

from tracesplit import compat
from tracesplit.errors import ColdCache, Untraceable
from tracesplit.ir import Scalar
from tracesplit.ir.sizes import evaluated, names_for
from tracesplit.tracer.hollow import Hollow
from tracesplit.tracer.python import objects, references, writing
from tracesplit.tracer.python.effects import Template
from tracesplit.tracer.python.guards import Exports
from tracesplit.tracer.python.snapshot import Snapshot
from tracesplit.tracer.python.traceability import is_unguardable
from tracesplit.tracer.recording.inputs import UNKNOWN, Inputs
from tracesplit.tracer.symbols.floats import formula_of
from tracesplit.tracer.symbols.integers import SYMBOLIC, from_torch


class TemplateEncoder:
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
        if type(thing) in weakref.ProxyTypes and not self.snapshot.find(thing):
            raise Untraceable("A weak proxy leaves the call. Create it outside the call")
        thing = self.inputs.original(thing)
        if id(thing) not in self._known:
            self._known[id(thing)] = thing, self._encode(thing)
        return self._known[id(thing)][1]

    def _encode(self, thing: Any) -> Template:
        if node := self.snapshot.find(thing):
            position = self.exports.of(node)
            return lambda bound, tensors, built: bound[position]
        if type(formula := formula_of(thing)) is Scalar:
            return lambda bound, *_: formula.at(bound.floats)
        if isinstance(thing, SYMBOLIC):
            size = from_torch(thing)
            return lambda bound, *_: evaluated(size, names_for(bound.sizes))
        if type(thing) is torch.Size:
            return self._call(lambda *sizes: torch.Size(sizes), *thing)
        if isinstance(thing, str) and "tensor(<traced " in thing:
            raise Untraceable("The program keeps the text of a tensor. Format it outside the call")
        if thing is objects.MISSING or objects.is_constant(thing):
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
        if isinstance(thing, types.BuiltinMethodType | types.MethodWrapperType):
            return self._call(getattr, thing.__self__, thing.__name__)
        if type(thing) is weakref.ReferenceType and thing.__callback__ is None:
            return _constant(thing) if thing() is None else self._call(weakref.ref, thing())
        if objects.has_hidden_state(thing) or isinstance(thing, _NOT_REBUILT):
            if objects.instances_in(thing, (Hollow, *SYMBOLIC), depth=6):
                raise Untraceable(
                    f"A {type(thing).__name__} leaves the call with a tensor or a size inside, and "
                    "cannot be rebuilt. Use tuples, lists, dicts or objects with attributes"
                )
            if isinstance(thing, _NOT_SHARED) and not isinstance(thing, io.IOBase):
                raise Untraceable(
                    f"A {type(thing).__name__} leaves the call, and later calls would share it. "
                    "Use plain containers instead"
                )
            is_generator = isinstance(thing, torch.Generator) or objects.random_state(thing)
            if is_generator or is_unguardable(thing):
                raise ColdCache(
                    f"A new {type(thing).__name__} leaves the call, and a trace cannot rebuild its "
                    "state. Create it outside the compiled function."
                )
            return _constant(thing)
        if objects.has_finalizer(type(thing)):
            raise Untraceable(
                f"A {type(thing).__name__} leaves the call, and its __del__ would run for each "
                "copy that a trace makes. Create it outside the compiled function"
            )
        return self._mutable(thing)

    def _tensor(self, tensor: torch.Tensor) -> Template:
        if compat.is_batched(tensor):
            inner, position = compat.unwrapped(tensor), compat.batch_position(tensor)
            return self._call(compat.add_batch_dim, inner, *position)
        if (stand_in := self.inputs.stand_in_of(tensor)) is not tensor:
            return self._disguised(tensor, stand_in)
        if type(tensor) is not Hollow and not compat.is_wrapper_subclass(tensor):
            if type(tensor) is not torch.Tensor or (tensor.numel() and not tensor.data_ptr()):
                raise Untraceable(
                    f"The program makes a {type(tensor).__name__}, a tensor subclass without "
                    "__tensor_flatten__. Make it outside the compiled function"
                )
            raise Untraceable(UNKNOWN)
        index, attributes = len(self.tensors), vars(tensor) if type(tensor) is Hollow else {}
        self.tensors.append(self.inputs.outside_checkpoints(tensor))
        self._known[id(tensor)] = tensor, lambda bound, tensors, built: tensors[index]
        if not attributes:
            return self._known[id(tensor)][1]
        own = self.encode(dict(attributes))

        def with_attributes(bound: list[Any], tensors: list[Any], built: dict[int, Any]) -> Any:
            if isinstance(tensors[index], torch.Tensor):
                vars(tensors[index]).update(own(bound, tensors, built))
            return tensors[index]

        return with_attributes

    def _disguised(self, disguise: torch.Tensor, stand_in: torch.Tensor) -> Template:
        key, kind, index = len(self._known), type(disguise), len(self.tensors)
        self.tensors.append(self.inputs.outside_checkpoints(stand_in))

        def build(bound: list[Any], tensors: list[Any], built: dict[int, Any]) -> Any:
            if not isinstance(tensors[index], torch.Tensor):
                return tensors[index]
            if key not in built:
                built[key] = torch.Tensor.as_subclass(tensors[index], kind)
                vars(built[key]).update(attributes(bound, tensors, built))
            return built[key]

        self._known[id(disguise)] = disguise, build
        attributes = self.encode(dict(vars(disguise)))
        return build

    def _call(self, function: Callable[..., Any], *args: Any) -> Template:
        parts = [self.encode(arg) for arg in args]
        return lambda *context: function(*[part(*context) for part in parts])

    def _mutable(self, thing: Any) -> Template:
        """Returns a template that makes the object empty and then fills it, to allow for cycles."""
        key, new = len(self._known), writing.blank(thing)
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
            parts.append((writing.add_item, objects.items(thing)))
        if isinstance(thing, types.FunctionType):
            parts.append((writing.set_cell, objects.cells(thing)))
        names = [n for n in objects.field_names(type(thing)) if n not in ("__code__", "maxlen")]
        parts.append((writing.set_field, {name: objects.field(thing, name) for name in names}))
        parts.append((_set_attribute, objects.attributes(thing) or {}))
        for put, contents in parts:
            for name, value in contents.items():
                if value is not objects.MISSING:
                    fills.append((put, self.encode(name), self.encode(value)))
        return build


_NOT_REBUILT = (
    *references.REFERENCES,
    torch.Generator,
    property,
    staticmethod,
    classmethod,
)
_NOT_SHARED = (Iterator, MappingView, types.MappingProxyType, weakref.ref, *references.BUFFERS)
"""These change, or refer to other objects of the call that made them."""


def _constant(thing: Any) -> Template:
    return lambda *_: thing


def _partial(function: Callable[..., Any], args: Any, keywords: Any) -> Any:
    return functools.partial(function, *args, **keywords)


def _maker(kind: Any) -> Callable[..., Any]:
    """Returns a function that builds a frozenset or a tuple of this class from its items."""
    if hasattr(kind, "n_sequence_fields") or not issubclass(kind, tuple):
        return lambda *items: kind(items)
    return lambda *items: tuple.__new__(kind, items)


def _set_attribute(thing: Any, name: str, value: Any) -> None:
    objects.field(thing, "__dict__")[name] = value
