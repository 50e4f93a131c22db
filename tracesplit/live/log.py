"""The record of one live step. The log holds no tensor, so it can outlive the step.

Each op that ran is an `Entry`, which reads and makes `StorageVersion`s. A version refers to entries
by number, since references in both directions would leave a log to the garbage collector.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from tracesplit.ir import Origin, Value
from tracesplit.kernels.op_memory import OpMemory

INPUT = -1
"""The `maker` of a storage that the call did not allocate."""


@dataclass(eq=False, slots=True)
class StorageVersion:
    """The contents of one storage between two writes, and what the step knows about them."""

    value: Value
    device: torch.device
    size: int
    maker: int
    """The number of the entry that wrote these contents."""
    offset: int = 0
    """The start of the value in its storage, in elements."""
    readers: list[int] = field(default_factory=list)
    """The entries that could be rerun from this version."""
    proxies: int = 0
    """The number of times that autograd has saved this version and not yet released it."""
    can_rebuild: bool = False
    is_blank: bool = False
    """Whether the storage is uninitialised, as far as the watched ops show."""
    must_rerun: bool = False
    """Whether `recompute` names the op, so that its result is not held for backward."""
    was_held: bool = False
    counter: int = 0
    """The value of autograd's version counter after the writes that were seen."""
    depth: int = 1
    """The length of the chain of unsaved values that leads to this one."""
    successor: "StorageVersion | None" = None
    """The next version of the same storage."""


@dataclass(eq=False, slots=True)
class Neighbourhood:
    """Adjacent evicted entries, which backward will rerun together.

    Neighbourhoods form a union-find forest: two that touch get a common parent with their totals.
    """

    time: float = 0.0
    size: int = 0
    parent: "Neighbourhood | None" = None


@dataclass(eq=False, slots=True)
class Entry:
    """One op that ran. Views get no entry."""

    memory: OpMemory
    origin: Origin
    reads: tuple[StorageVersion, ...]
    made: tuple[StorageVersion, ...]
    pinned: str
    """The reason why the op must not be rerun, or an empty string."""
    can_rerun: bool = False
    """Whether the op is not pinned, and everything that it reads is held or can be rebuilt."""
    neighbourhood: Neighbourhood | None = None


@dataclass(eq=False, slots=True)
class Lifetime:
    """The positions in `Log.samples` between which a version was allocated."""

    version: StorageVersion
    born: int
    died: int | None = None
    is_rerun: bool = False


class LogSample(NamedTuple):
    """One run of an entry, with the bytes allocated during it, here and in eager."""

    entry: int
    live: int
    eager: int
    is_rerun: bool


@dataclass(eq=False)
class Log:
    entries: list[Entry] = field(default_factory=list)
    samples: list[LogSample] = field(default_factory=list)
    lifetimes: list[Lifetime] = field(default_factory=list)
    boundary: int = 0
    """The number of forward's entries."""
    first_of_backward: int = 0
    """The position of backward's first sample."""
    saved: list[StorageVersion] = field(default_factory=list)
    """The versions that were held between the passes."""
    wanted: list[StorageVersion] = field(default_factory=list)
    """The versions that eager would have held between the passes."""
    outputs: list[StorageVersion] = field(default_factory=list)
    """The versions that the call returned."""
    device: torch.device | None = None
    """The device with the highest peak, to which all figures refer."""
    peak: int = 0
    eager_peak: int = 0
    unseen: int = 0
    """The bytes of the peak that belong to no watched storage."""
    limit: int | None = None
    saved_limit: int | None = None
    is_complete: bool = False
    """Whether a backward has run to its end."""
