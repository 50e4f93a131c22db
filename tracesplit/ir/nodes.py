"""Values, ops and joint traces.

A `Value` is one version of one storage. Ops read values through `View`s, so there are no view ops:
a view is free, and keeps its storage alive. An in-place op consumes one version and defines the
next, which keeps traces functional without changing any of eager's strides.
"""

import dataclasses
import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from tracesplit.ir.layouts import Layout
from tracesplit.ir.scalars import Scalar
from tracesplit.ir.trees import SEQUENCES, leaves, map_arguments

_FAST_PATHS = (0.0, 0.5, 1.0, 2.0, 3.0)
"""Numbers for which kernels such as `pow` have a quicker way."""


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """One version of a storage. At run time it is a tensor with this layout."""

    name: str
    layout: Layout
    nbytes: int

    @property
    def whole(self) -> "View":
        return View(self, self.layout)


@dataclass(frozen=True, slots=True)
class View:
    """An operand. `offset` is in bytes, from the first element of the value."""

    value: Value
    layout: Layout
    offset: int = 0
    step: int = 0
    """The bytes by which the offset grows with each chunk, inside a loop."""

    @property
    def covers_storage(self) -> bool:
        """Whether the view has every byte of its storage, once."""
        return self.offset == 0 and self.layout.is_dense and self.layout.span == self.value.nbytes


@dataclass(frozen=True, slots=True)
class Variable:
    """An argument of the generated function that is not a tensor."""

    name: str


class Origin(NamedTuple):
    """The module path and the user's `file:line` that an op came from."""

    module: str = ""
    source: str = ""
    submodule: str = ""
    """The path within the outermost module, without the variable that holds that module."""


class Draw(NamedTuple):
    """Names the generator state that a random op starts from."""

    key: str
    is_rerun: bool


class Expectation(NamedTuple):
    """What Python read from a tensor when the trace was recorded."""

    number: int
    """The number of this read among the trace's data-dependent branches."""
    text: str
    """The `repr` of what was read."""


class Modes(NamedTuple):
    """How an op is called, beyond its arguments. `modes.py` turns each into a wrapper."""

    grad_enabled: bool = False
    default_dtype: torch.dtype | None = None
    """The default dtype, if it differs from that of the rest of the trace."""
    settings: tuple[tuple[str, Any], ...] = ()
    """The backend flags, such as oneDNN's, that the program changed around this op."""
    autocast: tuple[tuple[str, torch.dtype], ...] = ()
    """A custom op's kernel runs under autocast for these device types, with these dtypes."""
    awaited: bool = False
    """Whether the op is a collective, which is run to its end."""
    catches_failure: bool = False
    """Whether the op is a linear algebra check that returns its error's message and never raises.
    """
    expects: Expectation | None = None
    draw: Draw | None = None
    checks_layouts: bool = False
    """Whether its results' layouts are checked at run time, as no measurement confirmed them."""


_NO_MODES = Modes()
_NO_KWARGS: Mapping[str, Any] = MappingProxyType({})
_NO_ORIGIN = Origin()
_CALL_FIELDS = frozenset({"target", "args", "kwargs", "results", "writes"})


class Work:
    """A key that is quick to hash, shared by all ops that do the same work on other data."""

    __slots__ = ("__weakref__",)


_works: weakref.WeakValueDictionary[tuple[Any, ...], Work] = weakref.WeakValueDictionary()


@dataclass(eq=False, slots=True)
class Op:
    """One call of a kernel.

    An op is never changed once made. The class is not frozen only because that slows long traces.
    """

    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=lambda: _NO_KWARGS)
    results: Any = None
    """A tree like what `target` returns, with a `Value` for each new tensor and None elsewhere."""
    writes: tuple[tuple[Value, Value], ...] = ()
    """The versions before and after of each storage that the op changes in place."""
    origin: Origin = _NO_ORIGIN
    generator: int | None = None
    """The number of the call's generator that the op draws from, if it is random."""
    pinned: str = ""
    """Why the op must run exactly once and in its place, if it must."""
    reuse: View | None = None
    """An operand that can take the result, if nothing reads it later."""
    modes: Modes = _NO_MODES
    node: int | None = None
    """In backward, the number of the built-in autograd node that ran the op."""
    _operands: tuple[View, ...] | None = field(default=None, init=False, repr=False)
    _reads: tuple[Value, ...] | None = field(default=None, init=False, repr=False)
    _defines: tuple[Value, ...] | None = field(default=None, init=False, repr=False)
    _work: Work | None = field(default=None, init=False, repr=False)

    @property
    def operands(self) -> tuple[View, ...]:
        if self._operands is None:
            self._operands = tuple(leaves((*self.args, *self.kwargs.values()), View))
        return self._operands

    @property
    def reads(self) -> tuple[Value, ...]:
        if self._reads is None:
            views = leaves((*self.args, *self.kwargs.values()), View)
            self._reads = tuple({view.value: None for view in views})
        return self._reads

    @property
    def defines(self) -> tuple[Value, ...]:
        if self._defines is None:
            self._defines = (*leaves(self.results, Value), *[new for _, new in self.writes])
        return self._defines

    @property
    def work(self) -> Work:
        """A key for the target, arguments and result layouts. It ignores most floats' values."""
        if self._work is None:
            results = [(value.layout, value.nbytes) for value in leaves(self.results, Value)]
            key = *signature(self, exact_floats=False), *results
            self._work = _works.get(key) or _works.setdefault(key, Work())
        return self._work

    @property
    def name(self) -> str:
        return str(self.target) if hasattr(self.target, "namespace") else self.target.__name__

    @property
    def has_effect(self) -> bool:
        """Whether the op matters even if nothing reads its results."""
        return bool(self.pinned) or self.generator is not None or not self.defines

    @property
    def has_modes(self) -> bool:
        """Whether the op is more than a call of its target, so that no rewrite may replace it."""
        return self.modes != _NO_MODES

    def replace(self, **changes: Any) -> "Op":
        call = self.target, self.args, self.kwargs, self.results, self.writes
        op = Op(*call, self.origin, self.generator, self.pinned, self.reuse, self.modes, self.node)
        for name, value in changes.items():
            setattr(op, name, value)
        if _CALL_FIELDS.isdisjoint(changes):
            op._operands, op._reads = self._operands, self._reads
            op._defines, op._work = self._defines, self._work
        return op

    def with_modes(self, **changes: Any) -> "Op":
        return self.replace(modes=self.modes._replace(**changes))

    def map_operands(self, function: Callable[[View], Any]) -> "Op":
        args, kwargs = map_arguments(function, self.args, self.kwargs, View)
        return self.replace(args=args, kwargs=kwargs or _NO_KWARGS)

    def reading(self, values: Mapping[Value, Value]) -> "Op":
        """Returns a copy that reads `values[v]` in place of each `v` in that mapping."""
        args, kwargs = map_arguments(lambda v: rebased(v, values), self.args, self.kwargs, View)
        writes = tuple([(values.get(old, old), new) for old, new in self.writes])
        return self.replace(args=args, kwargs=kwargs or _NO_KWARGS, writes=writes)


@dataclass(frozen=True, eq=False)
class Form:
    """A smaller form of a value, or a copy on the host, with the ops that convert it."""

    value: Value
    pack: Op
    unpack: Op
    """The op that defines `value` again: whole, or only the part that the ops in `serves` use."""
    serves: Callable[[Op], bool] | None = None

    @property
    def packed(self) -> Value:
        return self.pack.defines[0]

    @property
    def is_on_host(self) -> bool:
        return self.packed.layout.device != self.value.layout.device


class Unpacked(NamedTuple):
    """The inputs and outputs of which an unpack hook may make a copy, if backward reads them."""

    at_start: tuple[Value, ...]
    when_read: tuple[Value, ...]


class Stepping(NamedTuple):
    """How an optimizer uses a step's gradients. Gradients are known by their number."""

    overhead: int
    """The bytes that the optimizer may hold at any time."""
    after_backward: int
    """The optimizer's workspace once backward has ended."""
    early: tuple[tuple[int, int], ...] = ()
    """The gradients that it uses and frees at their hand-over, each with its workspace."""
    late: frozenset[int] = frozenset()
    """The ids of the parameters that must wait, since another input shares their memory."""
    order: tuple[int, ...] = ()
    """If any are used early, the order in which all gradients are handed over."""
    backwards: int = 1
    """With 2, a first backward only measures the gradients, and frees nothing that was saved."""


@dataclass(frozen=True, eq=False)
class Joint:
    """One step: a forward and a backward that reads its values."""

    inputs: tuple[Value, ...]
    forward: tuple[Op, ...]
    outputs: tuple[Value, ...]
    cotangents: tuple[Value, ...]
    backward: tuple[Op, ...]
    gradients: tuple[tuple[View, ...], ...]
    """The tensors that make up each differentiable input's gradient. There may be none."""
    owners: tuple[tuple[Value, ...], ...]
    """The values of each differentiable input itself, which a gradient hook may update. A gradient
    that is followed by another of the same input has none."""
    protected: frozenset[Value] = frozenset()
    """The inputs and outputs that eager's backward reads, which the caller may not change."""
    reserve: tuple[Value, ...] = ()
    """Values kept so that a backward from other outputs remains possible."""
    forms: tuple[Form, ...] = ()
    literals: tuple[Value, ...] = ()
    """The inputs that tracing made from Python data. They count in the first call's peak."""
    scalar_bytes: int = 0
    """The bytes of the Python numbers that autograd saved as host tensors, which count there too.
    """
    host_limit: float = math.inf
    """The most bytes that the forms on the host may take together."""
    unpacked: Unpacked | None = None
    """This is set under the user's saved-tensor hooks."""
    stepping: Stepping | None = None
    """This is set in a `train_step`. Otherwise all gradients are kept."""

    @property
    def ops(self) -> tuple[Op, ...]:
        return self.forward + self.backward

    @property
    def gradient_values(self) -> tuple[Value, ...]:
        return tuple(view.value for views in self.gradients for view in views)

    @property
    def boundary_values(self) -> set[Value]:
        """The values that the caller passes or receives, which no op may free or overwrite."""
        return {*self.inputs, *self.cotangents, *self.outputs, *self.gradient_values}

    def replace(self, **changes: Any) -> "Joint":
        return dataclasses.replace(self, **changes)


def rebased(view: View, values: Mapping[Value, Value]) -> View:
    value = values.get(view.value)
    return view if value is None else View(value, view.layout, view.offset)


def signature(op: Op, exact_floats: bool = True) -> tuple[Any, ...]:
    """Returns a key that is shared by the ops that do the same work on other data."""
    kwargs = _frozen(op.kwargs.items(), exact_floats) if op.kwargs else ()
    return op.target, _frozen(op.args, exact_floats), kwargs


def _frozen(items: Iterable[Any], exact_floats: bool) -> tuple[Any, ...]:
    keys: list[Any] = []
    for item in items:
        kind = type(item)
        if kind is View:
            keys.append(item.layout)
        elif kind in SEQUENCES:
            keys.append(_frozen(item, exact_floats))
        elif kind in (float, Scalar) and not exact_floats and item not in _FAST_PATHS:
            keys.append(float)
        else:
            keys.append((kind, item))  # 1, 1.0 and True promote differently.
    return tuple(keys)
