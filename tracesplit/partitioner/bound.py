"""A lower bound on the time of any schedule that fits a limit.

While any one task runs, a schedule holds a set of storages from which it computes all that later
tasks read. So for any price of memory, its extra time is at least the min-cut at that task, less
the price of the bytes that the limit leaves free. Each task and price gives a bound, and the
largest counts. The bounds cannot be added, because one rerun can serve several tasks.
"""

import dataclasses

from tracesplit.partitioner.mincut import min_cut, prices, readers_from
from tracesplit.partitioner.plan import Trial
from tracesplit.partitioner.policy import like_eager
from tracesplit.partitioner.problem import Problem

_REFINEMENTS = 9


def least_time(problem: Problem, peak: int | None, saved: int | None = None) -> float:
    """Returns a time that no schedule beats within these limits on the peak and the saved bytes."""
    if problem.pools:
        return max(least_time(part, peak, saved) for part in problem.by_pool)
    bounds = [0.0]
    relaxed = dataclasses.replace(problem, volatile=frozenset())
    if saved is not None:
        bounds.append(_best_price(relaxed, problem.boundary, set(), saved))
    if peak is not None:
        for index in _fullest_tasks(problem, peak):
            task = problem.tasks[index]
            free = {s for s in problem.held if problem.producer.get(s, index) < index}
            free.update(task.reads)
            new = set(task.writes) - {target for _, target in task.reuses}
            certain = sum(problem.sizes[s] for s in free | new) + task.workspace + problem.overhead
            certain += problem.incoming * (index >= problem.boundary)
            bounds.append(_best_price(relaxed, index, free, peak - certain))
    return problem.base_time + max(bounds)


def _fullest_tasks(problem: Problem, peak: int) -> list[int]:
    """Returns the tasks at which eager passes `peak` by most. A longer step gets fewer."""
    eager = Trial(problem, like_eager(problem))
    memory = eager.simulation.memory
    over = sorted((p for p in range(len(memory)) if memory[p] > peak), key=lambda p: -memory[p])
    return [eager.indices[position] for position in over[: max(1, 400 // max(len(memory), 1))]]


def _best_price(problem: Problem, index: int, free: set[int], free_bytes: int) -> float:
    """Returns the best bound at one task. The bound is concave in the price, so bisection works."""
    readers = readers_from(problem, index)
    candidates = prices(problem, 2)
    if not candidates:
        return 0.0
    low, high, best = candidates[0] / 16, candidates[-1] * 4, 0.0
    for _ in range(_REFINEMENTS):
        price = (low * high) ** 0.5
        cut = min_cut(problem, range(index), readers, price, free)
        best = max(best, cut.value - price * free_bytes)
        held = sum(problem.sizes[s] for s in cut.saved)
        held += sum(problem.sizes[problem.packing_of[s].packed] for s in cut.packed)
        low, high = (price, high) if held > free_bytes else (low, price)
    return best
