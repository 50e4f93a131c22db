"""The symbols of one trace: where each comes from, and the conditions that were found on them."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tracesplit.ir import Layout
from tracesplit.ir.layouts import strides_like
from tracesplit.ir.sizes import (
    UNBOUNDED,
    Size,
    evaluated,
    in_a_row,
    names_for,
    surely_at_most,
    symbol,
)

SMALLEST = 2
"""Sizes of 0 and 1 change broadcasting and strides, so they get traces of their own."""
_MOST_CALLS = 64

Numbers = Mapping[str, int]
"""The sizes, strides and integers that a call had, by names such as `x.shape[1]`."""


class Condition(NamedTuple):
    gap: int
    test: str
    """How it compares with 0: `>=`, `==` or `!=`."""


@dataclass
class History:
    """The calls of one compiled callable that were traced."""

    calls: list[Numbers] = field(default_factory=list)
    witness: Any = None
    """The latest `Program` without symbols."""
    times_pinned: int = 0
    takes_integers: bool = True
    takes_sizes: bool = True
    """Each is switched off once a trace with such symbols has failed."""

    def add(self, program: Any) -> None:
        self.calls = [*self.calls[1 - _MOST_CALLS :], program.symbols.numbers]
        self.witness = self.witness if program.symbols.values else program


class Symbols:
    def __init__(self, history: History, fixed: Collection[str] = ()) -> None:
        """The sources in `fixed` stay plain numbers."""
        self.history, self.fixed = history, fixed
        self.place: Callable[[], str] = str
        """Gives the user's line that is running."""
        self.numbers: dict[str, int] = {}
        self.sources: list[str] = []
        self.values: list[int] = []
        self.has_integers = self.is_recording = False
        self.conditions: dict[Condition, str] = {}
        """Each with the line that asked."""
        self.settled: dict[str, Any] | None = None
        self._by_course: dict[tuple[int | None, ...], int] = {}

    def of(self, name: str, value: int, is_size: bool = True) -> int:
        """A symbol if the number has changed. Numbers that have always been equal share one."""
        self.numbers[name] = value
        history = self.history
        course = (*(call.get(name) for call in history.calls), value)
        is_allowed = history.takes_sizes and (
            value >= SMALLEST if is_size else history.takes_integers
        )
        if not is_allowed or len(set(course) - {None}) == 1:
            return value
        self.has_integers |= not is_size
        if name in self.fixed:
            self._by_course[course] = value
        if course not in self._by_course:
            least = SMALLEST if value >= SMALLEST else UNBOUNDED
            self._by_course[course] = symbol(len(self.values), value, least)
            if value >= SMALLEST:
                self.conditions[Condition(self._by_course[course] - SMALLEST, ">=")] = ""
            self.sources.append(name)
            self.values.append(value)
        return self._by_course[course]

    def layout(self, path: str, real: Layout) -> Layout:
        """A stride with gaps, as in a slice of a larger batch, may be a symbol of its own."""
        shape = tuple(self.of(f"{path}.shape[{d}]", n) for d, n in enumerate(real.shape))
        stride = strides_like(real, shape, lambda d: self.of(f"{path}.stride({d})", real.stride[d]))
        return self.ordered(real._replace(shape=shape, stride=stride))

    def ordered(self, layout: Layout) -> Layout:
        """Kernels lay their results out by the order of strides, so that order is a condition."""
        for lower, higher in itertools.pairwise(sorted(layout.stride)):
            if self.at_most(higher, lower):
                self.pin(higher - lower)
        return layout

    def require(self, conditions: Sequence[Condition]) -> None:
        for condition in conditions:
            if condition not in self.conditions and self.is_recording:
                self.conditions[condition] = "" if _is_certain(condition) else self.place()

    def at_most(self, a: int, b: int) -> bool:
        """Whether `a <= b`, now and for every call that the guard lets through."""
        gap = self.current(b) - self.current(a)
        if type(gap) is Size:
            self.require([Condition(gap if gap >= 0 else -gap - 1, ">=")])
        return gap >= 0

    def pin(self, size: int) -> int:
        if type(size := self.current(size)) is Size:
            self.require([Condition(size - int(size), "==")])
        return int(size)

    def pin_all(self, place: str) -> None:
        for size in self._by_course.values():
            if type(size) is Size:
                self.conditions[Condition(size - int(size), "==")] = place

    @property
    def is_open(self) -> bool:
        return bool(self.values) and self.settled is None

    def expressions(self) -> dict[str, str]:
        """The conditions so far as Python, to be tested in order, each with its line."""
        conditions = self.open_conditions
        pairs = zip(in_a_row(c.gap for c in conditions), conditions.items(), strict=True)
        return {f"{gap} {condition.test} 0": line for gap, (condition, line) in pairs}

    def test(self) -> Callable[[Sequence[int]], bool]:
        """Whether values meet the conditions so far."""
        text = " and ".join(["True", *self.expressions()])
        code = compile(text, "<tracesplit conditions>", "eval")
        return lambda values: eval(code, names_for(values))

    def current(self, size: int) -> int:
        return size if self.settled is None else evaluated(size, self.settled)

    @contextlib.contextmanager
    def settled_at(self, values: Sequence[int]) -> Iterator[None]:
        """Every symbol is a plain number meanwhile. The values must meet the conditions."""
        self.settled = names_for(values)
        try:
            yield
        finally:
            self.settled = None

    @property
    def open_conditions(self) -> dict[Condition, str]:
        """Without those that follow from the first ones, on the least value of each symbol."""
        least = {Condition(size - SMALLEST, ">=") for size in self._by_course.values()}
        return {c: at for c, at in self.conditions.items() if c in least or not _is_certain(c)}

    def pins(self) -> dict[str, str]:
        """The sources of the symbols that no neighbouring value can stand in for, with the line."""
        equations = [(c.gap, at) for c, at in self.conditions.items() if c.test == "=="]

        def objection(number: int, step: int) -> str | None:
            names = names_for([n + step * (i == number) for i, n in enumerate(self.values)])
            return next((at for gap, at in equations if evaluated(gap, names)), None)

        doubts = {s: [objection(i, n) for n in (1, 840)] for i, s in enumerate(self.sources)}
        return {source: str(lines[1]) for source, lines in doubts.items() if None not in lines}


def _is_certain(condition: Condition) -> bool:
    gap, test = condition
    if test == "!=":
        return surely_at_most(1, gap) or surely_at_most(gap, -1)
    return test == ">=" and surely_at_most(0, gap)
