"""What earlier steps have shown, and how a later step that runs the same ops follows them.

A step that was watched to its end becomes a `StepRecord`. The partitioner plans that log, and the
plan tells later forwards which values to keep. The others are dropped first, but only when memory
runs short, so one plan serves all sizes. Whatever a plan misses is left to online eviction.

Watching backward costs time for each op, and is not needed where forward has repeated a record at
sizes that are no larger. Such a backward stops only at *points*, which can be seen without a
dispatch mode: the arrival of a cotangent, and the unpacking of a saved tensor. At each, it makes as
much room as the recorded backward needed before its next point.
"""

import itertools
from dataclasses import dataclass, field
from typing import Any

from tracesplit import partitioner, progress
from tracesplit.ir.loader import no_collections
from tracesplit.kernels.op_memory import OpMemory, is_within
from tracesplit.kernels.traits import OpTraits
from tracesplit.live.log import Log
from tracesplit.live.problem import problem_of
from tracesplit.live.store import DeviceBytes

_MOST_RECORDS = 4
_MOST_BACKWARDS = 8
_MOST_PLANNED = 50_000
"""A log of more entries is not planned."""
_GROWTH = 1.15
"""A step is planned again once eager's peak has grown by this factor."""
_NEAR = 0.8
"""Under a share, a backward follows only a record that is at most this much larger."""
_SLOW_OP = 5e-4
"""If ops take this many seconds on average, backward is always watched, which is more precise."""

Plan = list[tuple[tuple[bool, bool], ...]]
"""For each of forward's entries, `is_kept` and `is_reused` of each version that it makes."""


@dataclass(slots=True)
class Point:
    """The bytes that backward's own tensors take at a point, and at most until the next one."""

    event: Any
    present: int
    most: int


@dataclass(eq=False)
class RecordedBackward:
    log: Log
    key: Any
    """What else than forward must be equal in a backward that follows this one."""
    pool: DeviceBytes
    eager_held: int
    """The bytes that eager had allocated between the passes."""
    points: list[Point] = field(default_factory=list)
    can_be_followed: bool = True

    def note_point(self, event: Any) -> None:
        own = self.pool.live - self.pool.of_forward
        self.points.append(Point(event, own, own))

    def note_op(self, traits: OpTraits, memory: OpMemory, workspace: int) -> None:
        point = self.points[-1]
        point.most = max(point.most, self.pool.live - self.pool.of_forward + workspace)
        if traits.reads_value or (memory.varies and not memory.least):
            self.can_be_followed = False  # What comes next depends on the data.


@dataclass(eq=False)
class StepRecord:
    """The steps that have run one sequence of ops."""

    log: Log
    """The log of the largest."""
    is_confirmed: bool
    """Whether the sequence is likely to come again, so that planning it is worth the time."""
    backwards: list[RecordedBackward] = field(default_factory=list)
    plan: Plan = field(default_factory=list)
    planned_peak: int = 0
    """Eager's peak in the step that was planned."""

    def is_repeated_by(self, log: Log) -> bool:
        ours, theirs = self.log.entries[: self.log.boundary], log.entries[: log.boundary]
        return (self.log.structure, len(ours)) == (log.structure, len(theirs)) and all(
            a.memory.op.target is b.memory.op.target for a, b in zip(ours, theirs, strict=True)
        )

    def backward_for(
        self, log: Log, key: Any, eager_held: int, limit: float | None
    ) -> RecordedBackward | None:
        """Returns the smallest backward that bounds this log's. `limit` is None under a share."""
        for each in sorted(self.backwards, key=lambda each: each.eager_held):
            is_near = eager_held >= _NEAR * each.eager_held
            fits = is_near if limit is None else each.log.peak <= limit
            if fits and each.key == key and eager_held <= each.eager_held:
                pairs = zip(log.entries, each.log.entries, strict=False)
                if all(is_within(ours.memory, theirs.memory) for ours, theirs in pairs):
                    return each if each.can_be_followed else None
        return None

    def add(self, log: Log, backward: RecordedBackward | None) -> None:
        if log.eager_peak >= self.log.eager_peak:
            self.log = log
        seconds = sum(entry.memory.time for entry in log.entries)
        if backward and backward.can_be_followed and seconds < _SLOW_OP * len(log.entries):
            self.backwards = [*self.backwards[1 - _MOST_BACKWARDS :], backward]

    def plan_if_due(self, is_min: bool) -> None:
        log = self.log
        if not self.is_confirmed or log.eager_peak <= _GROWTH * self.planned_peak:
            return
        if len(log.entries) <= _MOST_PLANNED and any(sample[-1] for sample in log.samples):
            self.planned_peak, self.backwards = log.eager_peak, []
            with no_collections(), progress.shown(progress.SEARCHING):
                self.plan = _planned(log, 0 if is_min else min(log.peak, log.limit or log.peak))


class Records:
    """The records of one compiled callable, with the latest used first."""

    def __init__(self) -> None:
        self.all: list[StepRecord] = []

    def repeated_by(self, log: Log) -> StepRecord | None:
        """Returns the record of the ops that this forward has run, if there is one."""
        record = next((each for each in self.all if each.is_repeated_by(log)), None)
        if record is not None:
            record.is_confirmed = True
            self.all = [record, *(each for each in self.all if each is not record)]
        return record

    def add(self, log: Log, backward: RecordedBackward | None) -> None:
        record = next((each for each in self.all if each.is_repeated_by(log)), None)
        if record is None:
            record = StepRecord(log, is_confirmed=not self.all)
            self.all = [record, *self.all[: _MOST_RECORDS - 1]]
        record.add(log, backward)


def _planned(log: Log, limit: int) -> Plan:
    problem = problem_of(log)
    if (plan := partitioner.best_plan(problem, limit)) is None:
        return []
    (order, boundary), kept, reused = plan.schedule, set(), set()
    backward_ops = [0, *itertools.accumulate(task >= problem.boundary for task in order)]
    for each in partitioner.simulate(problem, plan.schedule).instances:
        last = max(each.uses, default=each.birth)
        if each.birth < boundary <= last:
            kept.add(each.storage)
        elif backward_ops[last] > backward_ops[each.birth]:
            reused.add(each.storage)
    tasks = problem.tasks[: problem.boundary]
    return [tuple((each in kept, each in reused) for each in task.writes) for task in tasks]
