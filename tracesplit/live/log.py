"""The record of one live step. It holds no tensor, so it can outlive the step.

Cells name entries by number. With references both ways, only the collector could free a log.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from tracesplit.ir import Origin, Value
from tracesplit.kernels.needs import Need

INPUT = -1
"""The maker of what the call was given."""


@dataclass(eq=False, slots=True)
class Cell:
    """One version of one storage: a `Value`, and how the step stands with it."""

    value: Value
    device: torch.device
    size: int
    maker: int
    offset: int = 0
    """Where the value starts in its storage, in elements."""
    readers: list[int] = field(default_factory=list)
    """The entries that could be rerun from it."""
    proxies: int = 0
    """How many autograd holds for it."""
    can_rebuild: bool = False
    is_blank: bool = False
    """It was allocated and not written by any op that we saw."""
    is_shunned: bool = False
    """`recompute` names its op, so it is not held for backward."""
    was_held: bool = False
    depth: int = 1
    """The length of the chain of unsaved values that leads to it."""
    successor: "Cell | None" = None
    """The next version of its storage."""


@dataclass(eq=False, slots=True)
class Stretch:
    """Neighbouring entries that backward will rerun together. Stretches merge into their parent."""

    time: float = 0.0
    size: int = 0
    parent: "Stretch | None" = None


@dataclass(eq=False, slots=True)
class Entry:
    """One op that ran, but for views."""

    need: Need
    origin: Origin
    reads: tuple[Cell, ...]
    made: tuple[Cell, ...]
    pinned: str
    """Why it must not be rerun, if it must not."""
    can_rerun: bool = False
    """It is not pinned, and all that it reads is held or can be rebuilt."""
    stretch: Stretch | None = None


@dataclass(eq=False, slots=True)
class Life:
    """The moments between which a storage was allocated."""

    cell: Cell
    born: int
    died: int | None = None
    is_rerun: bool = False


class Moment(NamedTuple):
    """One run of an entry, with the bytes that were live during it, and would be in eager."""

    entry: int
    live: int
    eager: int
    is_rerun: bool


@dataclass(eq=False)
class Log:
    entries: list[Entry] = field(default_factory=list)
    moments: list[Moment] = field(default_factory=list)
    lives: list[Life] = field(default_factory=list)
    boundary: int = 0
    """The number of forward's entries."""
    turn: int = 0
    """The number of forward's moments."""
    saved: list[Cell] = field(default_factory=list)
    """What was held between the passes."""
    wanted: list[Cell] = field(default_factory=list)
    """What eager would have held."""
    outputs: list[Cell] = field(default_factory=list)
    """What the caller held."""
    device: torch.device | None = None
    """The fullest, to which all figures refer."""
    peak: int = 0
    eager_peak: int = 0
    unseen: int = 0
    """The bytes in the peak that no storage stands for."""
    limit: int | None = None
    saved_limit: int | None = None
    is_complete: bool = False
    """A backward has run to its end."""

    @property
    def eager_saved(self) -> int:
        return sum(cell.size for cell in self.wanted)
