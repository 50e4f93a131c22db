"""The store of what is known about kernels, keyed on everything that picks one."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tracesplit import _torch
from tracesplit.ir import Layout, Modes, Op
from tracesplit.ir.nodes import signature

_MOST_FACTS = 200_000


@dataclass(frozen=True)
class Fresh:
    layout: Layout
    nbytes: int


@dataclass(frozen=True)
class Alias:
    """A result on the storage of a tensor operand or, counting on from those, an earlier result."""

    index: int
    layout: Layout
    offset: int


@dataclass(frozen=True)
class Outcome:
    results: Any
    operands: tuple[Layout, ...]
    """The operands' layouts afterwards: an `out=` argument may have been resized."""


class Cost(NamedTuple):
    time: float
    workspace: int
    layouts: bool | None = None
    """Whether the real results are laid out as traced. None if that is not known."""


class Basis(enum.Enum):
    """What a fact rests on."""

    GUESS = enum.auto()
    """A fake kernel's word, or a cost that was scaled from another size."""
    RUN = enum.auto()
    """A run of the real kernel."""


Key = tuple[Any, ...]


def outcome_key(op: Op) -> Key:
    """A float argument can decide a shape, as in `arange`, so here its exact value counts."""
    return signature(op), _settings(op.modes)


def cost_keys(ops: Iterable[Op]) -> list[Key]:
    """They have the traced results, since a cost also says whether the real ones are the same."""
    usual = _settings(Modes())
    return [(op.work, _settings(op.modes) if op.has_modes else usual) for op in ops]


def _settings(modes: Modes) -> tuple[Any, ...]:
    """Those under which an op runs: the caller's, but for what its modes set."""
    switches = _torch.kernel_settings()
    switches.update(modes.settings)
    return modes.default_dtype or torch.get_default_dtype(), *switches.values()


class Facts:
    """Facts are added, and never corrected: one from a run hides the guess with the same key."""

    def __init__(self) -> None:
        self.tables: dict[Basis, dict[Key, Any]] = {basis: {} for basis in Basis}

    def best(self, key: Key) -> Any:
        """The fact with the firmest basis, or None."""
        return self.tables[Basis.RUN].get(key) or self.tables[Basis.GUESS].get(key)

    def from_run(self, key: Key) -> Any:
        return self.tables[Basis.RUN].get(key)

    def add(self, key: Key, fact: Outcome | Cost, basis: Basis) -> None:
        self.tables[basis].setdefault(key, fact)

    def forget_if_full(self) -> None:
        """For the start of a pipeline, when no plan is waiting for what has just been learnt."""
        if sum(map(len, self.tables.values())) > _MOST_FACTS:
            self.tables = {basis: {} for basis in Basis}


FACTS = Facts()
