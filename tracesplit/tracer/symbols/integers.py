"""The symbolic size that Python code sees, which behaves as an `int`, even in `isinstance`."""

import operator
import sys
from collections.abc import Callable
from typing import Any

import torch

from tracesplit.ir import Size
from tracesplit.tracer.symbols import ranges
from tracesplit.tracer.symbols.nodes import SizeNode
from tracesplit.tracer.symbols.table import Symbols

SYMBOLIC: Any = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _method(operation: Callable[..., Any], name: str = "", is_reflected: bool = False) -> Any:
    """Returns a binary operator that calls the node's method `name`.

    Without a name, or with an operand that is no integer, the operator pins the size.
    """

    def method(self: "Integer", other: Any) -> Any:
        if not isinstance(other, int | float | complex):
            return NotImplemented
        if not name or not isinstance(other, int):
            operands = int(self), int(other) if type(other) is Integer else other
            return operation(*operands[:: -1 if is_reflected else 1])
        own: Any = self.node
        if type(other) is Integer and not own.is_symbolic():
            own = other.node.wrap(own.content)
        nodes = own, own.wrap(from_torch(other) if type(other) is Integer else int(other))
        first, second = nodes[:: -1 if is_reflected else 1]
        result = getattr(first, name)(second)
        return result.guard() if result.is_bool() else for_torch(result.content, own.symbols)

    return method


def _on_value(operation: Any) -> Any:
    """Returns a method that pins the size, and applies the operation to its value."""
    return lambda self, *args, **kwargs: operation(self.node.guard(), *args, **kwargs)


class Integer(torch.SymInt):
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def __index__(self) -> int:
        node: Any = self.node
        loop = ranges.start_and_step(sys._getframe(1))
        if loop is None:
            return int(node.guard())
        (start, step), value = loop, int(node.content)
        end = start + step * len(range(start, value, step))
        # Each comparison becomes a condition, and together they fix the number of iterations.
        has_as_many = self <= end and (end == start or self > end - step)
        return value if has_as_many else int(node.guard())

    __int__ = _on_value(int)
    __float__, __complex__, __hash__ = map(_on_value, (float, complex, hash))
    __str__ = __repr__ = _on_value(repr)
    __format__, __invert__, __round__ = map(_on_value, (format, operator.invert, round))
    __sym_float__ = __float__
    __reduce_ex__ = _on_value(lambda value, protocol: (int, (value,)))
    __array__ = _on_value(lambda value, *a, **k: torch.tensor(value, device="cpu").__array__(*a))

    def __pos__(self) -> Any:
        return self

    __trunc__ = __floor__ = __ceil__ = __sym_int__ = __copy__ = __pos__

    def __deepcopy__(self, memo: Any) -> Any:
        return self

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __bool__(self) -> bool:
        return self != 0

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __pow__(self, other: Any) -> Any:
        if type(other) is int and other > 0:
            return self * self ** (other - 1) if other > 1 else self
        return int(self) ** other

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(int, name):
            raise AttributeError(name)
        return getattr(int(self), name)


_HAVE_FORMULAS = ("add", "sub", "mul", "floordiv", "mod")
for _name in (*_HAVE_FORMULAS, "truediv", "and", "or", "xor", "lshift", "rshift"):
    _operation, _own = getattr(operator, f"__{_name}__"), _name if _name in _HAVE_FORMULAS else ""
    setattr(Integer, f"__{_name}__", _method(_operation, _own))
    setattr(Integer, f"__r{_name}__", _method(_operation, _own, is_reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Integer, f"__{_name}__", _method(getattr(operator, _name), _name))
for _name, _operation in {"sym_max": max, "sym_min": min}.items():
    setattr(Integer, f"__{_name}__", _method(_operation, _name))
Integer.__rpow__ = _method(operator.pow, is_reflected=True)  # type: ignore[method-assign]


def for_torch(size: Any, symbols: Symbols) -> Any:
    """Wraps a formula in a `SymInt`, and returns a plain number as it is."""
    return Integer(SizeNode(symbols, size)) if type(size) is Size else size


def from_torch(number: Any) -> Any:
    """Returns the formula in a `SymInt`, or the guarded value of a `SymFloat` or `SymBool`."""
    if not isinstance(number, SYMBOLIC):
        return number
    node: Any = number.node
    return node.content if node.is_int() else node.guard()


def as_integer(original: Callable[..., None]) -> Callable[..., None]:
    """Wraps `SymInt.__init__`, so that a size which C++ hands to Python becomes an `Integer`."""

    def __init__(self: Any, node: Any) -> None:
        original(self, node)
        if type(node) is SizeNode and type(self) is not Integer:
            self.__class__ = Integer

    return __init__
