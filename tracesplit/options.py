"""The options of `compile` and `split`, checked when they are given."""

import difflib
import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from tracesplit.errors import TraceError
from tracesplit.limits import SPELLINGS, ByteLimit, Limit, parse_limit

_PATTERNS = (str, type(torch.ops.aten.mm), type(torch.ops.aten.mm.default))


class Budget:
    """One limit on the peak of all the calls that are given this object as their `budget`.

    It holds from the first forward of a step to its last backward, on each device. `limit` is
    spelled as a budget is. A share is of the peak that the calls together have in eager.
    """

    def __init__(self, limit: int | str) -> None:
        if limit is None:
            raise TypeError(f"Budget needs a limit. {SPELLINGS}")
        self._given, self._limit = limit, None if _is_auto(limit) else parse_limit("budget", limit)
        self._by_device: dict[torch.device, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Budget, (self._given,)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Budget":
        """Copies of a compiled block share their original's budget."""
        return self

    def __repr__(self) -> str:
        return f"tracesplit.Budget({self._given!r})"


def _is_auto(given: Any) -> bool:
    return isinstance(given, str) and given.strip().lower() == "auto"


_AUTO = Budget("auto")


class Footprint(Protocol):
    @property
    def peak(self) -> int: ...
    @property
    def saved(self) -> int: ...


class Way(enum.Enum):
    """When a `train_step` runs its optimizer. Reports show the values."""

    AFTER_BACKWARD = "after backward"
    IN_BACKWARD = "in backward"
    IN_SECOND_BACKWARD = "in a second backward"


@dataclass(frozen=True, eq=False)
class Training:
    """What a plan must know of a `train_step`'s optimizer. All sizes are bytes on one device."""

    parameters: int
    state: int
    workspaces: Mapping[int, int]
    """The optimizer's temporaries while it steps one parameter alone, by that parameter's id."""
    eager_workspace: int
    """The optimizer's temporaries while it steps all parameters in one call."""
    least_workspace: int
    """The optimizer's temporaries after backward, if it steps the fewest parameters at a time."""
    norms: int
    """The memory of the gradients' norms, if they are clipped."""
    batch: int
    """In backward, small gradients wait for others until they and their temporaries take this."""
    early_way: Way | None
    """The way that needs less memory than keeping all gradients, if it may be used."""
    is_early_last_resort: bool = False
    """Step hooks may want the gradients. With this, a trace has only plans that keep them, and a
    live call keeps them if it can."""

    @property
    def resident(self) -> int:
        return self.parameters + self.state


@dataclass(frozen=True)
class Options:
    budget: Limit | None = None
    saved_budget: Limit | None = None
    save: tuple[Any, ...] = ()
    recompute: tuple[Any, ...] = ()
    exact: bool = True
    outputs: tuple[str, ...] | None = None
    executor: str = "torch"
    mode: str = "auto"
    inplace: bool = False
    offload: int = 0
    """The bytes of host memory in which saved values may be parked."""
    shared: Budget | None = None
    """A `Budget` that was given as `budget`. A search then gets the call's room as its `budget`."""
    is_part: bool = False
    """Whether these are the options of a module that is traced inside a live call."""
    training: Training | None = None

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
            is_own = isinstance(budget, Budget) and budget._limit is not None
            given, shared = given | {"budget": None}, budget if is_own else _AUTO
        parsed = {name: _PARSERS[name](name, value) for name, value in given.items()}
        return Options(**parsed, shared=shared)

    @property
    def has_limit(self) -> bool:
        return any(each is not None for each in (self.budget, self.saved_budget, self.shared))

    @property
    def resident(self) -> int:
        """The bytes that the user's budget and reports count, beside those of the call."""
        return 0 if self.training is None else self.training.resident

    def limits(self, eager: Footprint) -> dict[str, ByteLimit]:
        """Returns the limits in bytes, by the figure that they bound. "min" comes last."""
        given = [("saved", self.saved_budget), ("peak", self.budget)]
        present = [(name, limit) for name, limit in given if limit is not None]
        present.sort(key=lambda item: item[1].is_min)
        return {name: limit.at(getattr(eager, name)) for name, limit in present}

    def check_traceable(self) -> None:
        for function in filter(is_function, (*self.save, *self.recompute)):
            name = function.__name__
            raise TraceError(f"The options name {name}, and a trace has only the ops inside it.")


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


def parse_size(name: str, given: Any) -> int:
    if given is None:
        return 0
    problem = f'{name}={given!r} is not a size. Give bytes as an int, or a size such as "32GiB".'
    try:
        limit = parse_limit(name, given)
    except (TypeError, ValueError) as error:
        raise type(error)(problem) from None
    if limit is None or not limit.nbytes:
        raise ValueError(problem)
    return limit.nbytes


def _executor(name: str, given: Any) -> str:
    if given not in ("torch", "inductor"):
        raise ValueError(f'{name} must be "torch" or "inductor", not {given!r}.')
    return given


def _mode(name: str, given: Any) -> str:
    if given not in ("auto", "traced", "live"):
        raise ValueError(f'{name} must be "auto", "traced" or "live", not {given!r}.')
    return given


_PARSERS: dict[str, Any] = {
    "budget": parse_limit,
    "saved_budget": parse_limit,
    "save": _patterns,
    "recompute": _patterns,
    "exact": _flag,
    "outputs": _fields,
    "executor": _executor,
    "mode": _mode,
    "inplace": _flag,
    "offload": parse_size,
}
