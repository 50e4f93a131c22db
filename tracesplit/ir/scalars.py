"""Python floats that change from call to call, and that ops take as scalar operands.

No shape, layout or plan depends on such a float. So the planner sees the traced value, and only
generated code computes the formula, from the floats of its own call.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tracesplit.ir.trees import leaves


class Scalar(float):
    """The float that an operand was in one call, with a formula for all calls.

    As for a `Size`, `==` is true only if it is so in every call. Arithmetic drops the formula, so a
    rewrite may move a scalar to another op, but must not compute with it.
    """

    text: str
    """A Python expression. Symbols are `f0`, `f1` and so on."""
    sources: Mapping[int, str]
    """The path of each symbol in the formula, by the symbol's number."""

    def __eq__(self, other: object) -> bool:
        return type(other) is Scalar and self.text == other.text

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return self.text

    def at(self, floats: Sequence[float]) -> float:
        """Returns the formula's value for these values of the symbols."""
        return eval(self.text, float_names(floats))


def scalar(value: float, text: str, sources: Mapping[int, str]) -> Scalar:
    made = Scalar(value)
    made.text, made.sources = text, sources
    return made


def float_names(floats: Iterable[float]) -> dict[str, Any]:
    """Returns the namespace in which formulas take these values of the symbols."""
    return {f"f{number}": value for number, value in enumerate(floats)}


def has_scalars(ops: Iterable[Any]) -> bool:
    return any(leaves((*op.args, *op.kwargs.values()), Scalar) for op in ops)
