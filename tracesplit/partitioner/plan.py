"""A `Trial` is a plan that a search is still working on, and a `Plan` is what it returns."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple, TypeVar

from tracesplit.partitioner.policy import Policy, unroll, within_host_limit
from tracesplit.partitioner.problem import Problem, Schedule
from tracesplit.partitioner.simulator import Instance, Simulation, simulate

SHORT = 64
"""A step of up to this many tasks also gets a local search, and its search never stops early."""
COARSE = 1000
"""A step of more tasks is searched in larger rounds, which makes its plans about 0.2% slower."""
LONG = 4000
"""A step of more tasks gets coarser and fewer rounds, and its simulations are not cached."""

Item = TypeVar("Item")


class Plan(NamedTuple):
    peak: int
    time: float
    saved: int
    """The bytes that are held between forward and backward."""
    schedule: Schedule


class Trial:
    """A policy with its schedule and simulation. `by_saved` is passed to `simulate`."""

    def __init__(self, problem: Problem, policy: Policy, by_saved: bool = False) -> None:
        self.problem = problem
        self.policy = policy = within_host_limit(problem, policy) if problem.host_bytes else policy
        self.by_saved = by_saved
        self.schedule, self.indices = unroll(problem, policy)
        """`indices` has, for each position, the index of the task in eager's order that is next."""
        result = self.simulation
        self.plan = Plan(result.peak, result.time, result.saved, self.schedule)

    @cached_property
    def simulation(self) -> Simulation:
        return simulate(self.problem, self.schedule, self.by_saved)

    def compacted(self) -> "Trial":
        """Frees a long step's simulation, which is many times the size of its schedule."""
        if self.problem.length > LONG:
            vars(self).pop("simulation", None)
            vars(self).pop("instances_of", None)
        return self

    @cached_property
    def instances_of(self) -> dict[int, list[Instance]]:
        instances = defaultdict(list)
        for instance in self.simulation.instances:
            instances[instance.storage].append(instance)
        return instances

    def index_at(self, position: int) -> int:
        """Returns the index of the task that runs at `position`, or that a rerun there is for."""
        if position < 0:
            return self.problem.start - 1
        return self.indices[position] if position < len(self.indices) else self.problem.length

    def position_of(self, index: int) -> int:
        """Returns the position at which the reruns for a task begin, or else the task's own."""
        return bisect.bisect_left(self.indices, index)


def undominated(items: Iterable[Item], plan_of: Callable[[Item], Plan]) -> list[Item]:
    """Returns the items whose plans none beats in both peak and time, the smallest first."""
    frontier: list[Item] = []
    for item in sorted(items, key=lambda item: plan_of(item)[:2]):
        if not frontier or plan_of(item).time < plan_of(frontier[-1]).time * (1 - 1e-12):
            frontier.append(item)
    return frontier
