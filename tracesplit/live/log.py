"""The log of one live step. It holds no tensor, so it can outlive the step.

Each op that ran is an `Entry`, which reads and makes `StorageVersion`s. A version refers to entries
by number, since references in both directions would leave a log to the garbage collector.
"""

import math
import weakref
from dataclasses import dataclass, field

import torch

from tracesplit.ir import Layout, Origin, Value
from tracesplit.kernels.op_memory import OpMemory

INPUT = -1
"""The `maker` of a storage that the call did not allocate."""

# These are reasons for `Entry.pinned` that other modules look for.
NAMED_BY_SAVE = "named by save="
FUNCTION = "a custom Function may call raw kernels"
RAW_POINTER = "a raw pointer to its memory was taken"
UNSEEN = "something that torch cannot see has written to it"


@dataclass(eq=False, slots=True)
class StorageVersion:
    """The contents of one storage between two writes, and what the step knows about them."""

    layout: Layout
    """The layout of the tensor that first had the storage."""
    nbytes: int
    device: torch.device
    size: int
    """The bytes that the storage takes from the allocator."""
    maker: int
    """The number of the entry that wrote these contents."""
    readers: list[int]
    """The entries that could be rerun from this version."""
    counter: int = 0
    """The value of autograd's version counter after the writes that were seen."""
    shift: int = 0
    """For the copy of an input, the number of elements that come before the input's first."""
    proxies: int = 0
    """The number of times that this version has been saved for backward and not yet released."""
    claims: int = 0
    """How many of `proxies` a traced part has made, where eager saves nothing. These need the
    contents as they are now, and so do not pass to the storage's next version."""
    can_rebuild: bool = False
    is_blank: bool = False
    """Whether the storage is uninitialised, as far as the watched ops show."""
    must_rerun: bool = False
    """Whether `recompute` names the op, so that its result is not held for backward."""
    is_kept: bool | None = None
    """Whether the step's plan keeps this version until backward. None if there is no plan."""
    is_reused: bool = False
    """Whether the version should stay once it has been rebuilt, since later reruns read it too."""
    is_precious: bool = False
    """Whether the version is dropped only as a last resort."""
    was_held: bool = False
    depth: int = 1
    """The length of the chain of unsaved values that leads to this one."""
    need: int = 0
    """The most bytes that an op in that chain takes."""
    successor: "StorageVersion | None" = None
    """The next version of the same storage."""

    @property
    def value(self) -> Value:
        return Value(f"t{self.maker}", self.layout, self.nbytes)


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


class Lifetime(weakref.ref[torch.UntypedStorage]):
    """A weak reference to a storage, for the time during which it has one version."""

    __slots__ = ("born", "died", "is_eagers", "is_rerun", "key", "version")
    version: StorageVersion
    key: int
    """The id of the storage."""
    born: int
    died: int | None
    """`born` and `died` are positions in `Log.samples`."""
    is_rerun: bool
    is_eagers: bool
    """Whether eager would have this allocation too, even if autograd had not saved it."""


@dataclass(slots=True)
class Absence:
    """The positions in `Log.samples` between which a version is parked on the host."""

    version: StorageVersion
    start: int
    end: float = math.inf


@dataclass(eq=False)
class Log:
    entries: list[Entry] = field(default_factory=list)
    samples: list[tuple[int, int, int, int, bool]] = field(default_factory=list)
    """For each run of an op: its entry's number, the bytes allocated during it, the held part of
    those, the bytes that eager would have allocated, and whether it is a rerun."""
    lifetimes: list[Lifetime] = field(default_factory=list)
    absences: list[Absence] = field(default_factory=list)
    structure: list[int] = field(default_factory=list)
    """Numbers that say which of forward's ops read and saved which results. Two steps with equal
    numbers and equal ops differ only in their sizes and their data."""
    boundary: int = 0
    """The number of forward's entries."""
    first_of_backward: int = 0
    """The position of backward's first sample."""
    saved: list[StorageVersion] = field(default_factory=list)
    """The versions that were held between the passes."""
    offloaded: list[StorageVersion] = field(default_factory=list)
    """The versions that were parked on the host between the passes."""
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

    def parked_at(self, position: int) -> set[StorageVersion]:
        return {each.version for each in self.absences if each.start <= position < each.end}
