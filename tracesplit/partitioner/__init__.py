"""Chooses which results of a step to keep, and which to drop and compute again.

A `Problem` goes in: the sizes of storages, the times of tasks, and which task reads which storage.
`Plan`s come out, each a schedule with its peak memory and its time. One simulator computes those
figures for every schedule. Nothing in this package imports torch.

A task's *index* is its place in eager's order. A *position* is a place in a schedule, which also
holds reruns. `problem.py` and `policy.py` define the data, and `frontier.py` drives the search.
"""

# ruff: noqa: F401
from tracesplit.partitioner.bound import least_time
from tracesplit.partitioner.frontier import Caps
from tracesplit.partitioner.plan import Plan
from tracesplit.partitioner.problem import Packing, Pool, Problem, Schedule, Task
from tracesplit.partitioner.search import (
    best_plan,
    coarse_plans,
    eager_plan,
    peak_plans,
    plans_beside,
    resume,
    rough_plans,
    safe_plans,
    saved_plans,
)
from tracesplit.partitioner.simulator import Simulation, simulate
