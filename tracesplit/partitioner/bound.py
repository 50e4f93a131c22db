"""A lower bound on the time of any schedule that fits a limit.

While the task at some moment runs, a schedule holds a set of storages from which it makes all that
later tasks read. So for any price, its extra time is at least the priced min-cut at that moment,
less the price of the bytes that it has room for. Every moment and price gives a bound: take the
largest. They cannot be added, because one rerun can serve several moments.
"""

import dataclasses

from tracesplit.partitioner.mincut import min_cut, prices, readers_from
from tracesplit.partitioner.plan import Trial
from tracesplit.partitioner.policy import like_eager
from tracesplit.partitioner.problem import Problem

_REFINEMENTS = 9


def least_time(problem: Problem, peak: int | None, saved: int | None = None) -> float:
    """No schedule within these limits on the peak and on the saved bytes is faster."""
    if problem.pools:
        return max(least_time(part, peak, saved) for part in problem.by_pool)
    bounds = [0.0]
    relaxed = dataclasses.replace(problem, volatile=frozenset())
    if saved is not None:
        bounds.append(_best_price(relaxed, problem.boundary, set(), saved))
    if peak is not None:
        for moment in _fullest_moments(problem, peak):
            task = problem.tasks[moment]
            free = {s for s in problem.held if problem.producer.get(s, moment) < moment}
            free.update(task.reads)
            new = set(task.writes) - {target for _, target in task.reuses}
            certain = sum(problem.sizes[s] for s in free | new) + task.workspace + problem.overhead
            certain += problem.incoming * (moment >= problem.boundary)
            bounds.append(_best_price(relaxed, moment, free, peak - certain))
    return problem.base_time + max(bounds)


def _fullest_moments(problem: Problem, peak: int) -> list[int]:
    eager = Trial(problem, like_eager(problem))
    memory = eager.simulation.memory
    over = sorted((p for p in range(len(memory)) if memory[p] > peak), key=lambda p: -memory[p])
    return [eager.moments[position] for position in over[: max(1, 400 // max(len(memory), 1))]]


def _best_price(problem: Problem, moment: int, free: set[int], room: int) -> float:
    """Maximises the bound, which is concave in the price, by bisection on its slope."""
    readers = readers_from(problem, moment)
    candidates = prices(problem, 2)
    if not candidates:
        return 0.0
    low, high, best = candidates[0] / 16, candidates[-1] * 4, 0.0
    for _ in range(_REFINEMENTS):
        price = (low * high) ** 0.5
        cut = min_cut(problem, range(moment), readers, price, free)
        best = max(best, cut.value - price * room)
        held = sum(problem.sizes[s] for s in cut.saved)
        held += sum(problem.sizes[problem.packing_of[s].packed] for s in cut.packed)
        low, high = (price, high) if held > room else (low, price)
    return best
