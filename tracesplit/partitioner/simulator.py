"""The one judge of every plan: what is live at each position of a schedule."""

import dataclasses
import itertools
from dataclasses import dataclass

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
    """The one that was simulated or, if that has pools, its fullest pool's."""
    memory: list[int]
    """Live bytes while each task runs, workspace included."""
    instances: list[Instance]
    reused: set[tuple[int, int]]
    """(position, storage) wherever a task overwrites a storage that it reads."""
    time: float
    peak: int
    saved: int


def simulate(problem: Problem, schedule: Schedule, by_saved: bool = False) -> Simulation:
    """`by_saved` takes the pool that saves most, and not that with the highest peak, as fullest."""
    if problem.pools:
        parts = [simulate(part, schedule) for part in problem.by_pool]
        fullest = max(parts, key=lambda part: part.saved if by_saved else part.peak)
        peak, saved = max(part.peak for part in parts), max(part.saved for part in parts)
        return dataclasses.replace(fullest, peak=peak, saved=saved)
    order, boundary = schedule
    tasks, sizes, end = problem.tasks, problem.sizes, len(order)
    latest = {s: Instance(s, -1, -1, []) for s in problem.resumed or ()}
    instances = list(latest.values())
    kept = [instance for instance in instances if instance.storage in problem.held]
    chances: list[tuple[int, Instance, int]] = []
    for position, index in enumerate(order):
        task = tasks[index]
        for storage in task.reads:
            instance = latest[storage]
            instance.uses.append(position)
            instance.death = position
        for source, target in task.reuses:
            chances.append((position, latest[source], target))
        for storage in task.writes:
            instance = Instance(storage, position, position, [])
            if storage in problem.held and storage not in latest:
                kept.append(instance)
            latest[storage] = instance
            instances.append(instance)

    saved = sum(sizes[i.storage] for i in instances if i.birth < boundary <= i.death)
    for instance in kept:
        if instance.storage in problem.reserved and instance.death < boundary:
            saved += sizes[instance.storage]
        instance.death = end
    change = [0] * (end + 2)
    change[0] = problem.overhead
    change[boundary] += problem.incoming
    for instance in instances:
        size = sizes[instance.storage]
        change[max(instance.birth, 0)] += size
        change[instance.death + 1] -= size
    totals = list(itertools.accumulate(change))
    memory = [total + tasks[index].workspace for total, index in zip(totals, order, strict=False)]

    time = sum([tasks[index].time for index in order])
    reused = set()
    for position, instance, target in chances:
        # A saved tensor is never overwritten: `retain_graph` or a hook may want it again.
        if instance.death == position and not instance.birth < boundary <= position:
            reused.add((position, instance.storage))
            memory[position] -= sizes[target]
        else:
            time += tasks[order[position]].copy_time
    return Simulation(problem, memory, instances, reused, time, max([totals[end], *memory]), saved)
