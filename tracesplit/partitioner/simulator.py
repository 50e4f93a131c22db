"""Computes what is live at each position of a schedule, and so every plan's peak and time."""

import dataclasses
import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tracesplit.partitioner.problem import Problem, Schedule


@dataclass(slots=True)
class Instance:
    """One computation of a storage. It is live from `birth` to `death`, both included."""

    storage: int
    birth: int
    death: int
    uses: list[int]


@dataclass(frozen=True)
class Simulation:
    problem: Problem
    """The simulated problem or, if that has several devices, its fullest device's part."""
    memory: list[int]
    """Live bytes while each task runs, workspace included."""
    instances: list[Instance]
    reused: set[tuple[int, int]]
    """The (position, storage) pairs at which a task overwrites a storage that it reads."""
    time: float
    peak: int
    saved: int
    kept: list[int]
    """The storages that make up `saved`."""


def simulate(problem: Problem, schedule: Schedule, by_saved: bool = False) -> Simulation:
    """Simulates a schedule. With several devices, the details are those of the fullest.

    The fullest is the one with the highest peak, or with `by_saved` the one that saves most.
    """
    if problem.by_pool:
        parts = [simulate(part, schedule) for part in problem.by_pool]
        fullest = max(parts, key=lambda part: part.saved if by_saved else part.peak)
        peak, saved = max(part.peak for part in parts), max(part.saved for part in parts)
        return dataclasses.replace(fullest, peak=peak, saved=saved)
    order, boundary = schedule
    sizes, end = problem.sizes, len(order)
    instances, kept, chances = _instances(problem, order)
    instances += _unpacked_inputs(problem, schedule) if problem.has_unpack_hooks else ()
    carried = [instance for instance in instances if instance.birth < boundary <= instance.death]
    between = [instance.storage for instance in carried]
    kept += carried if problem.retains else ()
    for instance in kept:
        if instance.storage in problem.reserved and instance.death < boundary:
            between.append(instance.storage)
        instance.death = end

    change = [0] * (end + 2)  # A birth at -1 lands in the last entry, which is never read.
    change[boundary] = problem.incoming
    for instance in instances:
        size = sizes[instance.storage]
        change[instance.birth] += size
        change[instance.death + 1] -= size
    change[0] += problem.overhead + sum(sizes[s] for s in problem.resumed or ())
    totals = list(itertools.accumulate(change))
    memory = list(map(operator.add, totals, map(problem.columns.workspace.__getitem__, order)))

    time = sum(map(problem.columns.time.__getitem__, order)) - problem.unchecked
    if problem.backwards > 1:
        time += (problem.backwards - 1) * sum(
            map(problem.columns.time.__getitem__, order[boundary:])
        )
    reused = set()
    for position, instance, target in chances:
        # A saved tensor is never overwritten: `retain_graph` or a hook may want it again.
        if instance.death == position and not instance.birth < boundary <= position:
            reused.add((position, instance.storage))
            memory[position] -= sizes[target]
        else:
            time += problem.tasks[order[position]].copy_time
    peak = max(totals[end], max(memory, default=0))
    saved = sum(map(sizes.__getitem__, between))
    return Simulation(problem, memory, instances, reused, time, peak, saved, between)


def _unpacked_inputs(problem: Problem, schedule: Schedule) -> Iterable[Instance]:
    instances: dict[int, Instance] = {}
    for position in range(schedule.boundary, len(schedule.order)):
        for storage in problem.tasks[schedule.order[position]].unpacks:
            instances.setdefault(storage, Instance(storage, position, 0, [])).death = position
    return instances.values()


def _instances(
    problem: Problem, order: Sequence[int]
) -> tuple[list[Instance], list[Instance], list[tuple[int, Instance, int]]]:
    """Returns all instances, those that live to the end, and where a task could overwrite one."""
    reads, writes, _, _, reuses = problem.columns
    instances = [Instance(s, -1, -1, []) for s in problem.resumed or ()]
    latest: list[Any] = [None] * len(problem.sizes)
    for instance in instances:
        latest[instance.storage] = instance
    held = problem.held
    kept = [instance for instance in instances if instance.storage in held]
    chances = []
    for position, index in enumerate(order):
        for storage in reads[index]:
            instance = latest[storage]
            instance.uses.append(position)
            instance.death = position
        for source, target in reuses[index]:
            chances.append((position, latest[source], target))
        for storage in writes[index]:
            instance = Instance(storage, position, position, [])
            if storage in held and latest[storage] is None:
                kept.append(instance)
            latest[storage] = instance
            instances.append(instance)
    return instances, kept, chances
