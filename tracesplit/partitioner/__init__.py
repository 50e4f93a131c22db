"""Sizes, times and edges -> schedules, each with its peak and its time.

One simulator judges every schedule. Nothing in this package imports torch.
"""

from tracesplit.partitioner.bound import least_time
from tracesplit.partitioner.frontier import Caps
from tracesplit.partitioner.plan import Plan
from tracesplit.partitioner.problem import Packing, Pool, Problem, Schedule, Task
from tracesplit.partitioner.search import (
    best_plan,
    coarse_plans,
    eager_plan,
    peak_plans,
    resume,
    safe_plans,
    saved_plans,
)
from tracesplit.partitioner.simulator import Simulation, simulate

__all__ = [
    "Caps",
    "Packing",
    "Plan",
    "Pool",
    "Problem",
    "Schedule",
    "Simulation",
    "Task",
    "best_plan",
    "coarse_plans",
    "eager_plan",
    "least_time",
    "peak_plans",
    "resume",
    "safe_plans",
    "saved_plans",
    "simulate",
]
