"""The symbolic float that Python code sees, which behaves as a `float`, even in `isinstance`.

Arithmetic extends its formula, a comparison becomes a condition, and the functions in
`_TAKE_SCALARS` pass it on to their ops. Every other use pins it. A trace that pins a float is not
kept: the call is traced again with the plain value, which the guard then requires.
"""

import dis
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch

from tracesplit.ir.scalars import Scalar, scalar
from tracesplit.tracer.symbols.nodes import SizeNode, Truth

_TAKE_SCALARS = frozenset({
    "add", "radd", "iadd", "sub", "rsub", "isub", "mul", "rmul", "imul", "div", "rdiv", "idiv",
    "truediv", "rtruediv", "itruediv", "addcmul", "addcdiv", "lerp", "masked_fill", "clamp", "clip",
    "clamp_min", "clamp_max", "eq", "ne", "lt", "le", "gt", "ge", "fill",
})  # fmt: skip
"""The torch functions and ATen ops whose results have the same layout for any scalar operand."""

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/"}
_OPERATORS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_LONGEST_FORMULA = 400
_BINARY_OP = dis.opmap["BINARY_OP"]


class FloatNode(SizeNode):
    """The object behind a `SymFloat`. Autograd's formulas ask it questions too, as `alpha == 1`."""

    @property
    def formula(self) -> Any:
        """A `Scalar` or a number. A float that has outlived its trace becomes a number."""
        return self._content if self.symbols.is_recording else float(self._content)

    @property
    def content(self) -> float:
        """The plain value. Reading it pins the float, and so every inherited operation does."""
        return self.symbols.pin_float(self.formula)

    def wrap_float(self, value: float) -> "FloatNode":
        return FloatNode(self.symbols, value)

    def combined(self, name: str, other: Any, is_reflected: bool = False) -> Any:
        """Applies the operator `name` to this float and a number. It returns a `Real` or a bool."""
        a, b = (other, self.formula) if is_reflected else (self.formula, other)
        if name == "truediv" and type(b) is Scalar:
            self.wrap_float(b).combined("eq", 0)  # The guard must keep the divisor from 0.
        value = getattr(operator, name)(*(float(n) if type(n) is Scalar else n for n in (a, b)))
        if not (sources := {**getattr(a, "sources", {}), **getattr(b, "sources", {})}):
            return value
        text = f"({_spelled(a)} {_OPERATORS[name]} {_spelled(b)})"
        if type(value) is bool:
            self.symbols.require_of_floats(f"{text} is {value}")
            return value
        node = self.wrap_float(scalar(value, text, sources))
        return Real(node) if len(text) <= _LONGEST_FORMULA else node.guard()

    def eq(self, other: SizeNode) -> SizeNode:
        return SizeNode(self.symbols, Truth(self.combined("eq", other.content)))


def _spelled(number: float) -> str:
    text = repr(number)
    return f"float('{text}')" if text in ("inf", "-inf", "nan") else text


def _pinning(operation: Callable[..., Any]) -> Any:
    """Returns a method that pins the float, and applies the operation to its value."""
    return lambda *args, **kwargs: operation(*map(pinned, args), **kwargs)


def _method(name: str, is_reflected: bool = False) -> Any:
    on_values = _pinning(getattr(operator, name))

    def method(self: Any, other: Any) -> Any:
        if isinstance(other, torch.Tensor | str | None):
            return NotImplemented
        caller = sys._getframe(1)
        # From Python 3.12 on, `sum` rounds plain floats otherwise than a series of `+` does.
        is_in_sum = name == "add" and caller.f_code.co_code[caller.f_lasti] != _BINARY_OP
        if is_in_sum or type(other) not in (Real, float, int, bool):
            return on_values(other, self) if is_reflected else on_values(self, other)
        return self.node.combined(name, formula_of(other), is_reflected)

    return method


class Real(torch.SymFloat):
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float

    __array__ = _pinning(lambda value, *a, **k: sys.modules["numpy"].array(value, *a))
    __reduce_ex__ = _pinning(lambda value, protocol: (float, (value,)))
    __sym_float__ = _pinning(float)

    def __neg__(self) -> Any:
        return self.node.combined("mul", -1.0)

    def __bool__(self) -> bool:
        return self != 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(float, name):
            raise AttributeError(name)
        return getattr(pinned(self), name)


for _name in vars(float).keys() - {"__new__", "__getattribute__"} - vars(Real).keys():
    if callable(getattr(float, _name)):
        setattr(Real, _name, _pinning(getattr(float, _name)))
for _name in _OPERATORS:
    setattr(Real, f"__{_name}__", _method(_name))
    if hasattr(float, f"__r{_name}__"):
        setattr(Real, f"__r{_name}__", _method(_name, is_reflected=True))


def formula_of(thing: Any) -> Any:
    """Returns the `Scalar` in a symbolic float, and anything else as it is."""
    node: Any = thing.node if isinstance(thing, torch.SymFloat) else None
    return node.formula if type(node) is FloatNode else thing


def pinned(thing: Any) -> Any:
    """Pins a symbolic float and returns its value. It returns anything else as it is."""
    return thing.node.guard() if type(thing) is Real else thing


def takes_scalars(name: str) -> bool:
    """Returns whether the torch function or ATen op of this name is in `_TAKE_SCALARS`."""
    return name.strip("_") in _TAKE_SCALARS
