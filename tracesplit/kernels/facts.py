"""The one store of what has been learnt about kernels, for traced and live calls alike.

A key holds everything that selects a kernel. The store has an op's `Outcome` and `Cost` for traces,
and its memory for live calls. Any fact may be forgotten, and is then learnt again.
"""

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tracesplit import compat
from tracesplit.ir import Layout, Modes, Op
from tracesplit.ir.nodes import signature

_GENERATION_SIZE = 20_000


@dataclass(frozen=True)
class Fresh:
    """A result on a new storage."""

    layout: Layout
    nbytes: int


@dataclass(frozen=True)
class Alias:
    """A result on an existing storage. `index` counts the tensor operands, then fresh results."""

    index: int
    layout: Layout
    offset: int


@dataclass(frozen=True)
class Outcome:
    """What an op returns, with a `Fresh` or an `Alias` in the place of each tensor."""

    results: Any
    operands: tuple[Layout, ...]
    """The operands' layouts afterwards: an `out=` argument may have been resized."""


class Cost(NamedTuple):
    time: float
    workspace: int
    layouts: bool | None = None
    """Whether the real results are laid out as traced. None if that is not known."""


class Basis(enum.IntEnum):
    """The source of a fact."""

    GUESS = enum.auto()
    """A fake kernel's answer, or a cost that was scaled from another size."""
    RUN = enum.auto()
    """A run of the real kernel."""


Key = tuple[Any, ...]


def outcome_key(op: Op) -> Key:
    """Returns a key with the exact floats, since one can decide a shape, as in `arange`."""
    return signature(op), _settings(op.modes)


def cost_keys(ops: Iterable[Op]) -> list[Key]:
    """Returns keys that include the traced results, since a cost says whether those are right."""
    usual = _settings(Modes())
    return [(op.work, _settings(op.modes) if op.has_modes else usual) for op in ops]


def _settings(modes: Modes) -> tuple[Any, ...]:
    """Returns the caller's default dtype and backend flags, overridden by an op's modes."""
    flags = compat.kernel_settings()
    flags.update(modes.settings)
    return modes.default_dtype or torch.get_default_dtype(), modes.autocast, *flags.values()


class Facts:
    """A cache in two generations. Reading a fact moves it into the recent one."""

    def __init__(self) -> None:
        self.recent: dict[Key, Any] = {}
        self.older: dict[Key, Any] = {}

    def get(self, key: Key) -> Any:
        if (fact := self.recent.get(key)) is None and (fact := self.older.get(key)) is not None:
            self.recent[key] = fact
        return fact

    def put(self, key: Key, fact: Any) -> None:
        self.recent[key] = fact

    def add(self, key: Key, fact: Outcome | Cost, basis: Basis) -> None:
        """Adds a fact unless one with this basis is known. Plans rely on facts not changing."""
        if self.get((basis, key)) is None:
            self.put((basis, key), fact)

    def lower_time(self, key: Key, time: float) -> None:
        """Corrects a measured time that noise has made too long."""
        cost = self.from_run(key)
        self.put((Basis.RUN, key), cost._replace(time=min(cost.time, time)))

    def from_run(self, key: Key) -> Any:
        return self.get((Basis.RUN, key))

    def best(self, key: Key) -> Any:
        """Returns the fact from a run if there is one, and otherwise the guess or None."""
        return self.from_run(key) or self.get((Basis.GUESS, key))

    def forget_if_full(self) -> None:
        """Once the recent generation is full, forgets the facts that were not used during it.

        This is called before a trace is planned, and when a live call meets a new op. A planner
        therefore never pushes out its own facts, however many it adds.
        """
        if len(self.recent) > _GENERATION_SIZE:
            self.older, self.recent = self.recent, {}


FACTS = Facts()
