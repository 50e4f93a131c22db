"""A descent runs rounds of eviction one after another, each of which lowers the peak a little."""

import math
from collections.abc import Iterator

from tracesplit.partitioner.eviction import evict
from tracesplit.partitioner.plan import LONG, Trial
from tracesplit.partitioner.problem import Problem

STEP = 0.03
"""The share by which a round tries to lower the peak."""

_COARSEST = 0.25
_PATIENCE = 6
_WORK = 160 * LONG
"""The number of tasks that one descent may simulate, over all its rounds."""


def step_for(problem: Problem, step: float = STEP) -> float:
    """Returns the share by which a round lowers the peak. A long problem gets coarser rounds."""
    return min(step * max(problem.length / LONG, 1), _COARSEST)


def rounds_for(problem: Problem, effort: float = 1.0) -> int:
    work = effort * _WORK / (1 if problem.length <= LONG else 2)
    return max(int(work / max(problem.length, 1)), 2)


def lowest_reachable(trial: Trial) -> int:
    """Estimates the lowest peak that a descent from `trial` can reach before its rounds run out."""
    problem = trial.problem
    return int(trial.plan.peak * (1 - step_for(problem)) ** (rounds_for(problem) + 2))


def lowered(trial: Trial, step: float, slowest: float, effort: float = 1.0) -> Iterator[Trial]:
    """Yields ever smaller plans, until they take over `slowest` seconds or stop shrinking."""
    problem, lowest, failures = trial.problem, trial.plan.peak, 0
    patience = (_PATIENCE if problem.length <= LONG else 2) * max(len(problem.pools), 1)
    for _ in range(rounds_for(problem, effort)):
        if failures >= patience or trial.plan.time > slowest:
            return
        policy = evict(trial, min(math.floor(lowest * (1 - step)), lowest - 1))
        if policy is None:
            return
        trial.compacted()
        trial = Trial(problem, policy)
        failures = 0 if trial.plan.peak < lowest * (1 - step / 8) else failures + 1
        lowest = min(lowest, trial.plan.peak)
        yield trial
