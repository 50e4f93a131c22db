"""The partitioner's input: sizes, times and edges. Storages and tasks are known by number.

Inputs and cotangents are always available and never freed, so they are not storages here.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple


class Task(NamedTuple):
    """One op."""

    reads: tuple[int, ...]
    writes: tuple[int, ...]
    time: float
    workspace: int = 0
    rerunnable: bool = True
    reuses: tuple[tuple[int, int], ...] = ()
    """Pairs of a read and a written storage. The second overwrites the first, if that dies here."""
    copy_time: float = 0.0
    """The extra time for each of `reuses` that cannot happen."""
    reads_unsaved: bool = False
    """Whether the task reads an input that eager would let the caller change before backward."""
    nominal_time: float | None = None
    """A time estimated from shapes, and so the same in every process. None stands for `time`."""
    check_time: float = 0.0
    """The part of `time` that only a rerun pays, to see that its inputs have not changed."""
    unpacks: tuple[int, ...] = ()
    """Storages that stand for inputs which a hook has packed. No task writes such a storage. It is
    live from the first to the last task of backward that lists it here."""


class Columns(NamedTuple):
    """The tasks' fields as one list each, which the inner loops index faster."""

    reads: list[tuple[int, ...]]
    writes: list[tuple[int, ...]]
    time: list[float]
    workspace: list[int]
    reuses: list[tuple[tuple[int, int], ...]]


class Packing(NamedTuple):
    """Another form of a storage, such as a bit mask or a copy on the host, and its two tasks."""

    storage: int
    packed: int
    pack: int
    unpack: int
    readers: frozenset[int] | None = None
    """The only tasks that can use the unpacked storage, if it is not whole."""
    host: int = 0
    """The bytes that the packed form takes on the host, if that is where it is."""

    def serves(self, task: int) -> bool:
        return self.readers is None or task in self.readers


class Pool(NamedTuple):
    """One device's part of a step that uses several."""

    storages: frozenset[int]
    tasks: frozenset[int]
    incoming: int
    overhead: int


class Schedule(NamedTuple):
    """Task indices in running order. Each task reads the latest instance of a storage."""

    order: Sequence[int]
    boundary: int
    """The position at which backward starts."""


_TABLES = (
    *("nominal", "columns", "by_pool", "producer", "rebuildable"),
    *("last_forward_read", "first_backward_read"),
)


@dataclass(frozen=True)
class Problem:
    """One training step, as tasks that read and write storages."""

    sizes: tuple[int, ...]
    tasks: tuple[Task, ...]
    """The step's tasks in eager's order, then those of the packings."""
    boundary: int
    held: frozenset[int] = frozenset()
    """Storages whose first instance lives to the end: outputs and gradients."""
    volatile: frozenset[int] = frozenset()
    """Outputs that the caller may change, so that backward cannot read their first instance."""
    reserved: frozenset[int] = frozenset()
    """Held storages that count as saved, although this backward may not read them."""
    incoming: int = 0
    """Bytes of cotangents, which are live throughout backward."""
    overhead: int = 0
    """Bytes that are live throughout."""
    packings: tuple[Packing, ...] = ()
    resumed: frozenset[int] | None = None
    """The storages that forward has left, if it has run already and only backward is planned."""
    pools: tuple[Pool, ...] = ()
    """The devices, if there are several. A schedule's peak is then the highest of theirs."""
    host_limit: float = math.inf
    """The most bytes that a schedule may park on the host."""
    has_unpack_hooks: bool = False
    backwards: int = 1
    """How often backward runs."""
    first_workspaces: tuple[int, ...] = ()
    """If it runs twice, each task's workspace in the first run, which retains the graph."""
    retains: bool = False
    """Whether all that forward has saved stays live to the end."""

    @cached_property
    def by_pool(self) -> tuple["Problem", ...]:
        """The problem as each device sees it, in which other devices' storages take no bytes.

        If backward runs twice, each run has a view of its own. A plan must fit all the views.
        """
        if self.first_workspaces:
            second = dataclasses.replace(self, first_workspaces=())
            pairs = zip(self.tasks, self.first_workspaces, strict=True)
            tasks = tuple(task._replace(workspace=nbytes) for task, nbytes in pairs)
            first = dataclasses.replace(second, tasks=tasks, retains=True)
            return (*(first.by_pool or [first]), *(second.by_pool or [second]))

        def seen_by(pool: Pool) -> Problem:
            tasks = enumerate(self.tasks)
            return dataclasses.replace(
                self,
                sizes=tuple(size * (s in pool.storages) for s, size in enumerate(self.sizes)),
                tasks=tuple(t if i in pool.tasks else t._replace(workspace=0) for i, t in tasks),
                incoming=pool.incoming,
                overhead=pool.overhead,
                pools=(),
            )

        return tuple(map(seen_by, self.pools))

    @cached_property
    def length(self) -> int:
        """The number of tasks that eager runs."""
        return len(self.tasks) - 2 * len(self.packings)

    @cached_property
    def start(self) -> int:
        return 0 if self.resumed is None else self.boundary

    @cached_property
    def base_time(self) -> float:
        """The time of a schedule without reruns."""
        again = (self.backwards - 1) * sum(t.time for t in self.tasks[self.boundary : self.length])
        return sum(t.time for t in self.tasks[self.start : self.length]) + again - self.unchecked

    @cached_property
    def unchecked(self) -> float:
        """The `check_time` that first runs do not pay."""
        return sum(task.check_time for task in self.tasks[self.start : self.length])

    @cached_property
    def nominal(self) -> "Problem":
        """The problem with nominal times in place of measured ones."""
        tasks = (
            t if t.nominal_time is None else t._replace(time=t.nominal_time) for t in self.tasks
        )
        return dataclasses.replace(self, tasks=tuple(tasks))

    @cached_property
    def nominal_base_time(self) -> float:
        return self.nominal_time_of(range(self.start, self.length))

    def nominal_time_of(self, order: Iterable[int]) -> float:
        tasks = map(self.tasks.__getitem__, order)
        return sum(t.time if t.nominal_time is None else t.nominal_time for t in tasks)

    @cached_property
    def columns(self) -> Columns:
        return Columns(*([getattr(task, name) for task in self.tasks] for name in Columns._fields))

    @cached_property
    def floor(self) -> int:
        """A lower bound on the peak of any schedule."""
        if self.pools:
            return max(part.floor for part in self.by_pool)
        needs = [sum(self.sizes[s] for s in self.held)]
        for task in self.tasks[self.start : self.length]:
            storages = {*task.reads, *task.writes}.difference(new for _, new in task.reuses)
            needs.append(sum(self.sizes[s] for s in storages) + task.workspace)
        return max(needs)

    @cached_property
    def producer(self) -> dict[int, int]:
        return {s: i for i, task in enumerate(self.tasks[: self.length]) for s in task.writes}

    @cached_property
    def last_forward_read(self) -> dict[int, int]:
        return {s: i for i, task in enumerate(self.tasks[: self.boundary]) for s in task.reads}

    @cached_property
    def first_backward_read(self) -> dict[int, int]:
        indices = reversed(range(self.boundary, self.length))
        return {s: index for index in indices for s in self.tasks[index].reads}

    @cached_property
    def packing_of(self) -> dict[int, Packing]:
        return {packing.storage: packing for packing in self.packings}

    @cached_property
    def host_bytes(self) -> dict[int, int]:
        """The storages that can be parked on the host, with the bytes that they take there."""
        return {packing.storage: packing.host for packing in self.packings if packing.host}

    def parked_by(self, schedule: Schedule) -> list[int]:
        """Returns the bytes of each storage that the schedule parks on the host."""
        tasks = set(schedule.order) if self.host_bytes else ()
        return [each.host for each in self.packings if each.host and each.pack in tasks]

    @cached_property
    def unrebuildable(self) -> frozenset[int]:
        made = (storage for task in self.tasks[: self.boundary] for storage in task.writes)
        return frozenset(made) - self.rebuildable

    @cached_property
    def rebuildable(self) -> frozenset[int]:
        """Storages that can be made again, whatever else has been dropped."""
        storages: set[int] = set()
        for index, task in enumerate(self.tasks[: self.boundary]):
            if task.rerunnable and all(
                s in storages or self.survives(s, index) for s in task.reads
            ):
                storages.update(task.writes)
        return frozenset(storages)

    def survives(self, storage: int, reader: int) -> bool:
        """Returns whether the storage can be kept from forward for a reader in backward."""
        if self.resumed is None:
            return storage not in self.volatile
        packing = self.packing_of.get(storage)
        return storage in self.resumed or (
            packing is not None and packing.packed in self.resumed and packing.serves(reader)
        )

    def forget(self) -> None:
        """Drops the tables that a search has built, which are several times the problem's size."""
        for name in _TABLES:
            vars(self).pop(name, None)

    def pinning(self, condition: Callable[[Task], bool]) -> "Problem":
        """Returns a copy in which the tasks that meet the condition cannot be rerun."""
        tasks = (t._replace(rerunnable=False) if condition(t) else t for t in self.tasks)
        return dataclasses.replace(self, tasks=tuple(tasks))
