"""The symbols of one trace: where each comes from, and the conditions that were found on them."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tracesplit.errors import TraceError
from tracesplit.ir import Layout, Size, surely_at_most
from tracesplit.ir.layouts import strides_like
from tracesplit.ir.scalars import Scalar, scalar
from tracesplit.ir.sizes import UNBOUNDED, evaluated, in_a_row, names_for, symbol

SMALLEST = 2
"""Sizes of 0 and 1 change broadcasting and strides, so they get traces of their own."""
_MOST_CALLS = 64

Numbers = Mapping[str, float]
"""The sizes, strides, integers and floats that a call had, by names such as `x.shape[1]`."""


class Condition(NamedTuple):
    """A requirement on the symbols, written as a comparison of a formula with 0."""

    gap: int
    test: str
    """The operator: `>=`, `==` or `!=`."""


@dataclass
class SizeHistory:
    """The sizes of the traced calls of one compiled callable, which decide what gets a symbol."""

    calls: list[Numbers] = field(default_factory=list)
    reference_trace: Any = None
    """The reference trace, which is the latest `Program` without symbols."""
    times_pinned: int = 0
    """The number of traces that have pinned all their symbols."""
    pinned_at: str | None = None
    """The latest line that has pinned a size by taking its value, if any has."""
    pinned_by: Collection[Any] = ()
    """The modules that were running at that line."""
    takes_integers: bool = True
    """Whether Python integers may get symbols. A failed trace with such symbols clears this."""
    takes_sizes: bool = True
    """Whether sizes and integers may get symbols."""

    def add(self, program: Any) -> None:
        self.calls = [*self.calls[1 - _MOST_CALLS :], program.symbols.numbers]
        self.reference_trace = self.reference_trace if program.symbols.count else program


class Symbols:
    def __init__(self, history: SizeHistory, fixed: Collection[str] = ()) -> None:
        self.history, self.fixed = history, fixed
        """The names in `fixed` stay plain numbers."""
        self.place: Callable[[], str] = str
        """Returns the user's line that is running."""
        self.numbers: dict[str, Any] = {}
        self.sources: list[str] = []
        """The name of the size or integer from which each symbol takes its value."""
        self.values: list[int] = []
        """The value of each symbol in the traced call."""
        self.floats: dict[str, Scalar] = {}
        """The symbolic floats by their sources. They are apart from `values`, which key plans."""
        self.float_conditions: dict[str, str] = {}
        """Each condition on floats as Python, with the user's line that caused it."""
        self.float_pins: dict[str, str] = {}
        """The source of each pinned float, with the line that pinned it."""
        self.has_integers = self.is_recording = self.has_guard = False
        self.conditions: dict[Condition, str] = {}
        """Each condition, with the user's line that caused it."""
        self.read_at: set[str] = set()
        """The lines that took a size's value. Another line may pin one by a chance equality."""
        self.mentioned: list[int] = []
        """The sizes that the running torch function has written into a message."""
        self.settled: dict[str, Any] | None = None
        self._by_series: dict[tuple[str, ...], Any] = {}
        """The symbols, by the values that each has had in all traced calls."""

    def of(self, name: str, value: Any, is_size: bool = True) -> Any:
        """Returns a symbol if the number has changed. Numbers that were always equal share one."""
        self.numbers[name] = value
        history = self.history
        # The text of a number tells 1 from 1.0, and 0.0 from -0.0.
        series = (*(repr(call.get(name)) for call in history.calls), repr(value))
        is_float = type(value) is float
        is_allowed = history.takes_sizes and (
            value >= SMALLEST if is_size else history.takes_integers
        )
        if not (is_float or is_allowed) or len(set(series) - {"None"}) == 1:
            return value
        self.has_integers |= not (is_size or is_float)
        if name in self.fixed or name in self.floats:
            self._by_series[series] = value
        if is_float and series not in self._by_series:
            index = len(self.floats)
            self._by_series[series] = self.floats[name] = scalar(value, f"f{index}", {index: name})
        if series not in self._by_series:
            least = SMALLEST if value >= SMALLEST else UNBOUNDED
            self._by_series[series] = symbol(len(self.values), value, least)
            if value >= SMALLEST:
                self.conditions[Condition(self._by_series[series] - SMALLEST, ">=")] = ""
            self.sources.append(name)
            self.values.append(value)
        return self._by_series[series]

    def layout(self, path: str, real: Layout) -> Layout:
        """Returns an input's layout with symbols. A stride with gaps may get one of its own."""
        shape = tuple(self.of(f"{path}.shape[{d}]", n) for d, n in enumerate(real.shape))
        stride = strides_like(real, shape, lambda d: self.of(f"{path}.stride({d})", real.stride[d]))
        return self.ordered(real._replace(shape=shape, stride=stride))

    def ordered(self, layout: Layout) -> Layout:
        """Makes the order of the strides a condition, since kernels lay out results by it."""
        for lower, higher in itertools.pairwise(sorted(layout.stride)):
            if self.at_most(higher, lower):
                self.pin(higher - lower)
        return layout

    def require(self, conditions: Sequence[Condition]) -> None:
        for condition in conditions:
            if condition not in self.conditions and self.is_recording:
                self.conditions[condition] = "" if _is_certain(condition) else self.place()

    def at_most(self, a: int, b: int) -> bool:
        """Returns whether `a <= b`, and makes the guard require the same answer."""
        gap = self.current(b) - self.current(a)
        if type(gap) is Size:
            self.require([Condition(gap if gap >= 0 else -gap - 1, ">=")])
        return gap >= 0

    def pin(self, size: int) -> int:
        """Returns the size's value, and makes the guard require that value."""
        if type(size := self.current(size)) is Size:
            self.require([condition := Condition(size - int(size), "==")])
            self.read_at.add(self.conditions.get(condition, ""))
        return int(size)

    def pin_float(self, number: float) -> float:
        """Returns the float's value, and notes that the trace holds for no other."""
        if type(number) is Scalar:
            self._refuse_if_late()
            self.float_pins = dict.fromkeys(number.sources.values(), self.place()) | self.float_pins
        return float(number)

    def require_of_floats(self, condition: str) -> None:
        if condition not in self.float_conditions:
            self._refuse_if_late()
            self.float_conditions[condition] = self.place()

    def _refuse_if_late(self) -> None:
        """Raises in a backward that is recorded after the guard, which can check nothing more."""
        if self.has_guard:
            raise TraceError(
                "This backward needs the value of a float that changes between calls, and the "
                'traced backward did not. Pass that float as a tensor, or pass mode="live".'
            )

    @property
    def count(self) -> int:
        """The number of symbols of all kinds."""
        return len(self.values) + len(self.floats)

    @property
    def is_open(self) -> bool:
        """Whether sizes are formulas at present. Inside `settled_at` they are plain numbers."""
        return bool(self.values) and self.settled is None

    def expressions(self) -> dict[str, str]:
        """Returns the conditions as Python, to be tested in order, each with its line.

        A condition that follows from the least values of the symbols is left out.
        """
        least = {Condition(size - SMALLEST, ">=") for size in self._by_series.values()}
        conditions = {
            c: at for c, at in self.conditions.items() if c in least or not _is_certain(c)
        }
        pairs = zip(in_a_row(c.gap for c in conditions), conditions.items(), strict=True)
        return {f"{gap} {condition.test} 0": line for gap, (condition, line) in pairs}

    def test(self) -> Callable[[Sequence[int]], bool]:
        """Returns a function that says whether values of the symbols meet the conditions."""
        text = " and ".join(["True", *self.expressions()])
        code = compile(text, "<tracesplit conditions>", "eval")
        return lambda values: eval(code, names_for(values))

    def current(self, size: int) -> int:
        return size if self.settled is None else evaluated(size, self.settled)

    @contextlib.contextmanager
    def settled_at(self, values: Sequence[int]) -> Iterator[None]:
        """Makes every symbol a plain number for a while. The values must meet the conditions."""
        self.settled = names_for(values)
        try:
            yield
        finally:
            self.settled = None

    def pins(self) -> dict[str, str]:
        """Returns the source of each pinned symbol, with the line that pinned it.

        A symbol counts as pinned if adding 1 and adding 840 each break an equation. The numbers
        up to 8 all divide 840, so that step keeps a condition such as `n % 8 == 0`.
        """
        equations = [(c.gap, at) for c, at in self.conditions.items() if c.test == "=="]

        def broken_at(number: int, step: int) -> str | None:
            names = names_for([n + step * (i == number) for i, n in enumerate(self.values)])
            return next((at for gap, at in equations if evaluated(gap, names)), None)

        broken = {s: [broken_at(i, n) for n in (1, 840)] for i, s in enumerate(self.sources)}
        return {source: str(lines[1]) for source, lines in broken.items() if None not in lines}


def _is_certain(condition: Condition) -> bool:
    gap, test = condition
    if test == "!=":
        return surely_at_most(1, gap) or surely_at_most(gap, -1)
    return test == ">=" and surely_at_most(0, gap)
