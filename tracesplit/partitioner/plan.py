"""A policy with its schedule and simulation, and the plans that remain once a search is over."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple, TypeVar

from tracesplit.partitioner.policy import Policy, unroll
from tracesplit.partitioner.problem import Problem, Schedule
from tracesplit.partitioner.simulator import Instance, Simulation, simulate

SHORT = 64
"""Up to this many tasks a search tries small edits too, and never stops early."""
LONG = 4000
"""Past this many tasks a search takes coarser and fewer rounds, and holds less."""

Item = TypeVar("Item")


class Plan(NamedTuple):
    peak: int
    time: float
    saved: int
    schedule: Schedule


class Trial:
    """A plan that a search is still working on."""

    def __init__(self, problem: Problem, policy: Policy, by_saved: bool = False) -> None:
        self.problem = problem
        self.policy = policy
        self.by_saved = by_saved
        self.schedule, self.moments = unroll(problem, policy)
        result = self.simulation
        self.plan = Plan(result.peak, result.time, result.saved, self.schedule)

    @cached_property
    def simulation(self) -> Simulation:
        return simulate(self.problem, self.schedule, self.by_saved)

    def shelved(self) -> "Trial":
        """Lets go of a long step's simulation, which is many times the size of its schedule."""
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

    def moment(self, position: int) -> int:
        """The step's own task that a position works towards."""
        if position < 0:
            return self.problem.start - 1
        return self.moments[position] if position < len(self.moments) else self.problem.length

    def position(self, moment: int) -> int:
        """Where the work towards one of the step's own tasks begins."""
        return bisect.bisect_left(self.moments, moment)


def undominated(items: Iterable[Item], plan_of: Callable[[Item], Plan]) -> list[Item]:
    """Those whose plans no other beats in both peak and time, from the smallest to the fastest."""
    frontier: list[Item] = []
    for item in sorted(items, key=lambda item: plan_of(item)[:2]):
        if not frontier or plan_of(item).time < plan_of(frontier[-1]).time * (1 - 1e-12):
            frontier.append(item)
    return frontier
