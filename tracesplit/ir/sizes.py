"""Sizes that change from call to call.

A `Size` is the `int` that it was in one call, and also a formula for all calls. Arithmetic keeps
both. Comparisons differ:

- `a == b` is true only if it is so at every size.
- `a < b`, and anything with a float, reads the value. That is for heuristics.
- `surely_at_most(a, b)` is for decisions on which correctness rests.

A formula is a polynomial with integer coefficients, in a normal form. What a polynomial cannot say,
such as a division with a remainder, becomes an opaque factor.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

UNBOUNDED = -(2**63)
_LONG = 24


class Factor(NamedTuple):
    text: str
    """A Python expression. Symbols are `s0`, `s1` and so on."""
    least: int = UNBOUNDED


Terms = dict[tuple[Factor, ...], int]
"""The coefficient of each product of factors."""


def _method(operation: Any, is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: int, other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        return _result(operation, other, self) if is_reflected else _result(operation, self, other)

    return method


class Size(int):
    terms: Terms
    text: str

    __add__ = __radd__ = _method(operator.add)
    __mul__ = __rmul__ = _method(operator.mul)
    __sub__ = _method(operator.sub)
    __rsub__ = _method(operator.sub, is_reflected=True)
    __floordiv__ = _method(operator.floordiv)
    __rfloordiv__ = _method(operator.floordiv, is_reflected=True)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __neg__(self) -> Any:
        return 0 - self

    def __eq__(self, other: object) -> bool:
        return type(other) is Size and self.terms == other.terms and int(self) == int(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return self.text


def symbol(number: int, value: int, least: int = UNBOUNDED) -> int:
    return opaque(f"s{number}", value, least)


def opaque(text: str, value: int, least: int = 0) -> int:
    """Returns a size whose formula is `text`, which may be any Python expression in the symbols."""
    return _size({(Factor(text, least),): 1}, value)


def names_for(values: Sequence[int]) -> dict[str, Any]:
    """Returns the namespace in which formulas take these values of the symbols."""
    return {f"s{number}": value for number, value in enumerate(values)}


def evaluated(size: int, names: dict[str, Any]) -> int:
    return eval(_compiled(size.text), names) if type(size) is Size else size


def with_value(size: Size, value: int) -> int:
    return _size(size.terms, value)


def tuple_of(sizes: Iterable[int]) -> CodeType:
    """Compiles an expression that evaluates all the sizes into a tuple."""
    return compile(f"({''.join(f'{t}, ' for t in in_a_row(sizes))})", "<tracesplit sizes>", "eval")


def in_a_row(sizes: Iterable[int]) -> list[str]:
    """Returns an expression for each size. They must be evaluated in order.

    The first use of a long factor assigns it to a name, which the later uses read.
    """
    names: dict[Factor, str] = {}

    def spell(factor: Factor) -> str:
        if len(factor.text) <= _LONG or factor in names:
            return names.get(factor, factor.text)
        names[factor] = f"factor{len(names)}"
        return f"({names[factor]} := {factor.text})"

    return [_text(_terms(size), spell) for size in sizes]


def surely_at_most(a: int, b: int) -> bool:
    """Returns whether `a <= b` is known to hold at every size."""
    gap = b - a
    return _least(gap.terms) >= 0 if type(gap) is Size else gap >= 0


def largest(*sizes: int) -> int:
    """Returns a size that is the maximum of `sizes` for all values of the symbols."""
    if Size not in map(type, sizes):
        return max(sizes)
    kept: list[int] = []
    for size in sorted(dict.fromkeys(sizes), reverse=True):
        if not any(surely_at_most(size, other) for other in kept):
            kept.append(size)
    if len(kept) == 1:
        return kept[0]
    least = max(_least(_terms(size)) for size in kept)
    return opaque(f"max({', '.join(map(repr, kept))})", int(kept[0]), least)


@functools.lru_cache(maxsize=4096)
def _compiled(text: str) -> CodeType:
    return compile(text, "<tracesplit size>", "eval")


@functools.lru_cache(maxsize=16384)
def _result(operation: Any, a: int, b: int) -> int:
    value = operation(int(a), int(b))  # First, so that a division by zero raises as for an int.
    return _size(_ON_TERMS[operation](_terms(a), _terms(b)), value)


def _size(terms: Terms, value: int) -> int:
    if not any(terms):
        return value
    size = Size(value)
    size.terms, size.text = terms, _text(terms)
    return size


def _terms(size: int) -> Terms:
    return size.terms if type(size) is Size else {(): int(size)} if size else {}


def _rank(product: tuple[Factor, ...]) -> tuple[Any, ...]:
    return -len(product), product


def _text(terms: Terms, spell: Callable[[Factor], str] = operator.attrgetter("text")) -> str:
    parts = []
    for product in sorted(terms, key=_rank):
        number, factors = abs(terms[product]), [*map(spell, product)]
        body = " * ".join([str(number), *factors] if number != 1 or not factors else factors)
        parts.append(f"{'-' if terms[product] < 0 else '+'} {body}")
    return " ".join(parts).removeprefix("+ ") or "0"


def _sum(a: Terms, b: Terms, sign: int = 1) -> Terms:
    total = dict(a)
    for product, number in b.items():
        total[product] = total.get(product, 0) + sign * number
    return {product: number for product, number in total.items() if number}


def _product(a: Terms, b: Terms) -> Terms:
    total: Terms = {}
    for left, m in a.items():
        total = _sum(total, {tuple(sorted(left + right)): m * n for right, n in b.items()})
    return total


def _least(terms: Terms) -> int:
    """Returns a lower bound on a polynomial, or `UNBOUNDED`.

    Each factor is written as its least value plus a non-negative rest. If no term with a rest is
    then negative, the constant term is the bound.
    """
    shifted: Terms = {}
    for product, number in terms.items():
        term: Terms = {(): number}
        for factor in product:
            if factor.least == UNBOUNDED:
                return UNBOUNDED
            term = _product(term, {(factor,): 1, (): factor.least})
        shifted = _sum(shifted, term)
    is_growing = all(number > 0 for product, number in shifted.items() if product)
    return shifted.get((), 0) if is_growing else UNBOUNDED


def _quotient(a: Terms, b: Terms) -> Terms:
    if not any(b):
        return _by_number(a, b[()])
    whole, rest = _long_division(a, b)
    if not rest or (_least(rest) >= 0 and _least(_sum(b, rest, -1)) > 0):
        return whole
    least = 0 if _least(a) >= 0 and _least(b) > 0 else UNBOUNDED
    return {(Factor(f"(({_text(a)}) // ({_text(b)}))", least),): 1}


def _by_number(a: Terms, divisor: int) -> Terms:
    if divisor < 0:
        return _by_number(_sum({}, a, -1), -divisor)
    whole = _sum({}, {product: number // divisor for product, number in a.items()})
    rest = _sum({}, {product: number % divisor for product, number in a.items()})
    if not any(rest):
        return whole
    common = math.gcd(divisor, *(number for product, number in rest.items() if product))
    rest, divisor = _sum({}, {p: n // common for p, n in rest.items()}), divisor // common
    least = _least(rest)
    text = f"({_text(rest)})" if len(rest) > 1 else _text(rest)
    factor = Factor(f"({text} // {divisor})", least if least == UNBOUNDED else least // divisor)
    return _sum(whole, {(factor,): 1})


def _long_division(rest: Terms, divisor: Terms) -> tuple[Terms, Terms]:
    whole: Terms = {}
    leading = min(divisor, key=_rank)
    while rest:
        product = min(rest, key=_rank)
        left = list(product)
        for factor in leading:
            if factor not in left:
                return whole, rest
            left.remove(factor)
        number, misfit = divmod(rest[product], divisor[leading])
        if misfit:
            break
        step = {tuple(left): number}
        whole, rest = _sum(whole, step), _sum(rest, _product(step, divisor), -1)
    return whole, rest


_ON_TERMS: Mapping[Any, Any] = {
    operator.add: _sum,
    operator.sub: functools.partial(_sum, sign=-1),
    operator.mul: _product,
    operator.floordiv: _quotient,
}
