"""The object behind a `SymInt` or a `SymBool`. Torch's C++ calls its methods by name.

Torch's own nodes work with sympy, and leave open what they cannot prove. A `SizeNode` always knows
the answer, so C++ takes the path that it takes for plain sizes.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tracesplit.ir import Size
from tracesplit.tracer.symbols.table import Condition, Symbols

_Nodes = Sequence["SizeNode"]


class Truth(NamedTuple):
    """The answer to a question about sizes."""

    value: bool
    grounds: tuple[Condition, ...] = ()
    """The conditions under which the answer stays the same."""


def compared(test: str, a: Any, b: Any) -> Truth:
    """Compares two sizes. `test` is `>=` or `==`."""
    gap = a - b
    if type(gap) is not Size:
        return Truth(a >= b if test == ">=" else a == b)
    if test == ">=":
        return Truth(gap >= 0, (Condition(gap if gap >= 0 else -gap - 1, ">="),))
    return Truth(not int(gap), (Condition(gap, "!=" if int(gap) else "=="),))


def _negated(truth: Truth) -> Truth:
    return Truth(not truth.value, truth.grounds)


def _any(truths: Sequence[Truth]) -> Truth:
    if true := [truth for truth in truths if truth.value]:
        return min(true, key=lambda truth: len(truth.grounds))
    return Truth(False, tuple(ground for truth in truths for ground in truth.grounds))


def _all(truths: Sequence[Truth]) -> Truth:
    return _negated(_any([*map(_negated, truths)]))


def _arithmetic(operation: Callable[[Any, Any], Any]) -> Callable[..., "SizeNode"]:
    return lambda self, other: self.wrap(operation(self.content, other.content))


def _division(operation: Callable[[Any, Any], Any]) -> Callable[..., "SizeNode"]:
    def divide(self: "SizeNode", divisor: "SizeNode") -> "SizeNode":
        divisor.eq(divisor.wrap(0)).guard()  # The guard must keep the divisor from 0.
        return self.wrap(operation(self.content, divisor.content))

    return divide


def _on_values(operation: Callable[..., Any]) -> Callable[..., "SizeNode"]:
    """Returns a method that pins its operands, because a formula cannot hold a float."""
    return lambda *nodes: nodes[0].wrap(operation(*(node.guard() for node in nodes)))


def _dense_in(order: Sequence[int] | None) -> Callable[..., "SizeNode"]:
    """Returns a test for a dense layout. `order` lists the dimensions, innermost first."""

    def test(self: "SizeNode", sizes: _Nodes, strides: _Nodes) -> "SizeNode":
        shape, steps = [n.content for n in sizes], [n.content for n in strides]
        expected, truths = 1, []
        for dim in order or sorted(range(len(shape)), key=lambda dim: steps[dim]):
            single, fits = compared("==", shape[dim], 1), compared("==", steps[dim], expected)
            truths.append(_any([single, fits]))
            expected *= shape[dim]
        return self.wrap(_all(truths))

    return test


def _ascending_in(order: Sequence[int]) -> Callable[..., "SizeNode"]:
    """Returns torch's test for strides in channels-last order, which may have gaps."""

    def test(self: "SizeNode", sizes: _Nodes, strides: _Nodes) -> "SizeNode":
        shape, steps = [n.content for n in sizes], [n.content for n in strides]
        least, truths = steps[1], [_negated(compared("==", steps[1], 0))]
        for dim in order:
            truths += [_negated(compared("==", shape[dim], 0)), compared(">=", steps[dim], least)]
            if dim == 0:
                truths.append(_negated(compared("==", least, steps[1])))
            least = steps[dim] * shape[dim]
        return self.wrap(_all(truths))

    return test


class SizeNode:
    __slots__ = ("_content", "symbols")

    def __init__(self, symbols: Symbols, content: Any) -> None:
        self.symbols, self._content = symbols, content

    @property
    def content(self) -> Any:
        """A number, a `Size` or a `Truth`. A size that has outlived its trace becomes a number."""
        content, symbols = self._content, self.symbols
        if type(content) is not Size or (symbols.is_recording and symbols.settled is None):
            return content
        return symbols.current(content) if symbols.is_recording else int(content)

    def wrap(self, content: Any) -> "SizeNode":
        return SizeNode(self.symbols, Truth(content) if type(content) is bool else content)

    def guard(self, *place: Any) -> Any:
        """Returns the plain value, and makes the trace's guard require it."""
        content = self.content
        if type(content) is Truth:
            self.symbols.require(content.grounds)
            return content.value
        return self.symbols.pin(content) if type(content) is Size else content

    wrap_int = wrap_float = wrap_bool = wrap
    guard_int = guard_float = guard_bool = int_ = bool_ = expect_true = guard
    guard_size_oblivious = guard_or_false = guard_or_true = statically_known_true = guard

    def is_int(self) -> bool:
        return type(self._content) in (int, Size)

    def is_float(self) -> bool:
        return isinstance(self._content, float)

    def is_bool(self) -> bool:
        return type(self._content) is Truth

    def is_nested_int(self) -> bool:
        return False

    def has_hint(self) -> bool:
        return True

    def is_symbolic(self) -> bool:
        return type(self.content) is not int

    def is_constant(self) -> bool:
        return False

    def maybe_as_int(self) -> int | None:
        return content if type(content := self.content) is int else None

    def str(self) -> Any:
        """Torch writes this into the message of an error, which it may or may not raise."""
        if type(content := self.content) is not Size:
            return repr(content)
        self.symbols.mentioned.append(content)
        return repr(int(content))

    def _graph_repr(self) -> Any:
        return repr(self.content)

    def clone(self) -> "SizeNode":
        return self

    add, sub, mul = map(_arithmetic, (operator.add, operator.sub, operator.mul))
    mod = _division(operator.mod)
    floordiv = int_floordiv = _division(operator.floordiv)
    truediv = float_truediv = int_truediv = _on_values(operator.truediv)
    pow = float_pow = pow_by_natural = _on_values(operator.pow)
    sym_float = _on_values(float)
    ceil, floor = _on_values(math.ceil), _on_values(math.floor)

    eq = _arithmetic(lambda a, b: compared("==", a, b))
    ne = _arithmetic(lambda a, b: _negated(compared("==", a, b)))
    ge = _arithmetic(lambda a, b: compared(">=", a, b))
    le = _arithmetic(lambda a, b: compared(">=", b, a))
    gt = _arithmetic(lambda a, b: _negated(compared(">=", b, a)))
    lt = _arithmetic(lambda a, b: _negated(compared(">=", a, b)))
    sym_or = _arithmetic(lambda a, b: _any([a, b]))
    sym_and = _arithmetic(lambda a, b: _all([a, b]))

    def sym_sum(self, terms: _Nodes) -> "SizeNode":
        return self.wrap(sum(term.content for term in terms))

    def neg(self) -> "SizeNode":
        return self.wrap(-self.content)

    def sym_not(self) -> "SizeNode":
        return self.wrap(_negated(self.content))

    def sym_ite(self, then: "SizeNode", otherwise: "SizeNode") -> "SizeNode":
        return then if self.guard() else otherwise

    def sym_max(self, other: "SizeNode") -> "SizeNode":
        """Returns the larger node. At a tie it prefers a formula to a number."""
        first, second = (self, other) if self.is_symbolic() else (other, self)
        return first if first.ge(second).guard() else second

    def sym_min(self, other: "SizeNode") -> "SizeNode":
        first, second = (self, other) if self.is_symbolic() else (other, self)
        return first if first.le(second).guard() else second

    def is_contiguous(self, sizes: _Nodes, strides: _Nodes) -> "SizeNode":
        dense = _dense_in(range(len(sizes))[::-1])(self, sizes, strides).content
        return self.wrap(_any([dense, *(compared("==", n.content, 0) for n in sizes)]))

    is_non_overlapping_and_dense = _dense_in(None)
    is_channels_last_contiguous_2d = _dense_in((1, 3, 2, 0))
    is_channels_last_contiguous_3d = _dense_in((1, 4, 3, 2, 0))
    is_channels_last_strides_2d = _ascending_in((1, 3, 2, 0))
    is_channels_last_strides_3d = _ascending_in((1, 4, 3, 2, 0))
