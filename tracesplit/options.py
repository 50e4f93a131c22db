"""The options of `compile` and `split`, checked when they are given."""

import difflib
import numbers
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

import torch

Limit = int | Fraction | Literal["min"] | None
"""Bytes, a share of what eager needs, the least possible, or no limit."""

_UNITS = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", start=1):
    _UNITS |= {f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power}

_PATTERNS = (str, type(torch.ops.aten.mm), type(torch.ops.aten.mm.default))
_SPELLINGS = 'Give bytes as an int, a size such as "1.5GiB", a share such as "40%", or "min".'


class Budget:
    """One limit on the peak of all the calls that are given this object as their `budget`.

    It holds from the first forward of a step to its last backward, on each device. `limit` is
    spelled as a budget is. A share is of the peak that the calls together have in eager.
    """

    def __init__(self, limit: int | str) -> None:
        if limit is None:
            raise TypeError(f"Budget needs a limit. {_SPELLINGS}")
        self._given, self._limit = limit, "auto" if _is_auto(limit) else _limit("budget", limit)
        self._ledgers: dict[torch.device, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Budget, (self._given,)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Budget":
        """Copies of a compiled block share their original's budget."""
        return self

    def __repr__(self) -> str:
        return f"tracesplit.Budget({self._given!r})"


def _is_auto(given: Any) -> bool:
    return isinstance(given, str) and given.strip().lower() == "auto"


Budget.__module__ = "tracesplit"
_AUTO = Budget("auto")


@dataclass(frozen=True)
class Options:
    budget: Limit = None
    saved_budget: Limit = None
    save: tuple[Any, ...] = ()
    recompute: tuple[Any, ...] = ()
    exact: bool = True
    outputs: tuple[str, ...] | None = None
    executor: str = "torch"
    mode: str = "auto"
    inplace: bool = False
    shared: Budget | None = None
    """Given as `budget`. While a call is planned, `budget` is then the room that it has."""

    def __post_init__(self) -> None:
        if self.executor == "inductor" and self.exact:
            raise ValueError('executor="inductor" changes rounding, so it needs exact=False.')
        if self.executor == "inductor" and self.mode == "live":
            raise ValueError('executor="inductor" compiles a trace, which mode="live" has not.')

    @staticmethod
    def parse(given: dict[str, Any]) -> "Options":
        known = list(_PARSERS)
        for name in given.keys() - known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The options are {known}."
            raise TypeError(f"{name!r} is not an option of tracesplit. {hint}")
        budget, shared = given.get("budget"), None
        if isinstance(budget, Budget) or _is_auto(budget):
            is_own = isinstance(budget, Budget) and budget._limit != "auto"
            given, shared = given | {"budget": None}, budget if is_own else _AUTO
        parsed = {name: _PARSERS[name](name, value) for name, value in given.items()}
        return Options(**parsed, shared=shared)

    @property
    def has_limit(self) -> bool:
        return any(each is not None for each in (self.budget, self.saved_budget, self.shared))


def _limit(name: str, given: Any) -> Limit:
    if given is None:
        return None
    if isinstance(given, float):
        raise TypeError(f"{name}={given!r} could mean bytes or a share. {_SPELLINGS}")
    if isinstance(given, bool) or not isinstance(given, numbers.Integral | str):
        raise TypeError(f"{name}={given!r} is not a limit. {_SPELLINGS}")
    limit = _from_text(name, given) if isinstance(given, str) else int(given)
    if limit != "min" and (limit < 0 or (limit == 0 and name == "budget")):
        raise ValueError(f"{name}={given!r} must be positive.")
    return limit


def _from_text(name: str, given: str) -> int | Fraction | Literal["min"]:
    text = given.strip().lower()
    if text == "min":
        return "min"
    match = re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+)\s*(%|[a-z]*)", text)
    if match and match[2] == "%":
        return Fraction(match[1]) / 100
    if match and match[2] in _UNITS and (match[2] or "." not in match[1]):
        return int(Fraction(match[1]) * _UNITS[match[2]])
    problem = "has a comma, which is ambiguous" if "," in text else "is not a limit"
    raise ValueError(f"{name}={given!r} {problem}. {_SPELLINGS}")


def _patterns(name: str, given: Any) -> tuple[Any, ...]:
    if given is None:
        return ()
    if not isinstance(given, list | tuple | set | frozenset):
        raise TypeError(f"{name} takes a list, such as {name}=[{given!r}].")
    for item in given:
        if not isinstance(item, _PATTERNS) and not is_function(item):
            raise TypeError(
                f"{name}: {item!r} is neither a module pattern, nor an ATen op or other op of "
                "torch.ops, nor an autograd.Function."
            )
    return tuple(given)


def is_function(pattern: Any) -> bool:
    return isinstance(pattern, type) and issubclass(pattern, torch.autograd.Function)


def _flag(name: str, given: Any) -> bool:
    if not isinstance(given, bool):
        raise TypeError(f"{name} must be True or False, not {given!r}.")
    return given


def _fields(name: str, given: Any) -> tuple[str, ...] | None:
    if given is None:
        return None
    is_collection = isinstance(given, list | tuple | set | frozenset)
    if not is_collection or not all(isinstance(item, str) for item in given):
        raise TypeError(f'{name} takes a list of names, such as ["loss"], not {given!r}.')
    if not given:
        raise ValueError(f"{name} must name at least one field.")
    return tuple(given)


def _executor(name: str, given: Any) -> str:
    if given not in ("torch", "inductor"):
        raise ValueError(f'{name} must be "torch" or "inductor", not {given!r}.')
    return given


def _mode(name: str, given: Any) -> str:
    if given not in ("auto", "traced", "live"):
        raise ValueError(f'{name} must be "auto", "traced" or "live", not {given!r}.')
    return given


_PARSERS: dict[str, Any] = {
    "budget": _limit,
    "saved_budget": _limit,
    "save": _patterns,
    "recompute": _patterns,
    "exact": _flag,
    "outputs": _fields,
    "executor": _executor,
    "mode": _mode,
    "inplace": _flag,
}


def format_bytes(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(nbytes) < 1024:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"
