"""For the partitioner: random graphs, a plain replay, brute force and an integer program."""

import dataclasses
import heapq
import itertools
import math
import random

import numpy as np
from scipy import optimize, sparse

from tracesplit.partitioner import Packing, Problem, Task


def random_problem(seed, depth, extras=False):
    """A forward with skips, and its backward. Task i writes storage i."""
    rng = random.Random(seed)
    tasks, sizes = [], [rng.choice((1, 2, 2, 4, 8)) * 64 for _ in range(depth)]
    for i in range(depth):
        reads = {i - 1, *(j for j in range(i - 1) if rng.random() < 0.5 / i)} - {-1}
        tasks.append(Task(tuple(sorted(reads)), (i,), rng.choice((1, 1, 2, 5, 10)) * 1e-3))
    for i in reversed(range(depth)):
        saved = rng.choice((tasks[i].reads, tasks[i].reads, (i,), ()))
        tasks.append(Task((*saved, len(tasks) - 1), (len(tasks),), 2 * tasks[i].time))
        tasks[-1] = tasks[-1]._replace(reads=tuple(dict.fromkeys(tasks[-1].reads)))
        sizes.append(sizes[max(i - 1, 0)])
    held, packings = frozenset({2 * depth - 1}), []
    if not extras:
        return Problem(tuple(sizes), tuple(tasks), depth, held)
    for i, task in enumerate(tasks):
        same = [s for s in task.reads if sizes[s] == sizes[i] and rng.random() < 0.5]
        tasks[i] = task._replace(
            workspace=rng.choice((0, 0, 32)),
            rerunnable=rng.random() > 0.1,
            reuses=tuple((s, i) for s in same[:1]),
            copy_time=1e-4,
        )
    for storage in range(depth):
        if tasks[storage].rerunnable and rng.random() < 0.3:
            readers = [r for r in range(2 * depth) if storage in tasks[r].reads]
            served = frozenset(readers[-1:]) if rng.random() < 0.5 else None
            packings.append(Packing(storage, len(sizes), len(tasks), len(tasks) + 1, served))
            tasks += [Task((storage,), (len(sizes),), 2e-4), Task((len(sizes),), (storage,), 2e-4)]
            sizes.append(8)
    return Problem(tuple(sizes), tuple(tasks), depth, held, incoming=16, packings=tuple(packings))


def with_host(problem, seconds_for_64_bytes, limit=math.inf):
    """Gives each storage of forward a form on the host."""
    tasks, sizes, packings = list(problem.tasks), list(problem.sizes), []
    for storage in range(problem.boundary):
        seconds, size = seconds_for_64_bytes * sizes[storage] / 64, sizes[storage]
        packings.append(Packing(storage, len(sizes), len(tasks), len(tasks) + 1, None, size))
        tasks += [
            Task((storage,), (len(sizes),), seconds),
            Task((len(sizes),), (storage,), seconds),
        ]
        sizes.append(0)
    changes = {"tasks": tuple(tasks), "sizes": tuple(sizes), "packings": tuple(packings)}
    return dataclasses.replace(problem, **changes, host_limit=limit)


def replay(problem, schedule):
    """Checks a schedule, and gives its peak by looking ahead from each position."""
    order, boundary = schedule
    firsts = [index for index in dict.fromkeys(order) if index < problem.length]
    assert firsts == list(range(problem.length))
    assert all(problem.tasks[i].rerunnable or order.count(i) == 1 for i in order)
    assert all(order.count(i) == 1 for i in range(problem.boundary, problem.length))
    served = {p.unpack: p.readers for p in problem.packings}

    def is_needed(storage, position):
        for index in order[position + 1 :]:
            if storage in problem.tasks[index].reads:
                return True
            if storage in problem.tasks[index].writes:
                return False
        return storage in problem.held

    live, peak = {}, 0
    for position, index in enumerate(order):
        task = problem.tasks[index]
        for storage in task.reads:
            readers = served.get(order[live[storage]])
            assert readers is None or index in readers
        for source, _ in task.reuses:
            if not is_needed(source, position) and not live[source] < boundary <= position:
                del live[source]
        live.update(dict.fromkeys(task.writes, position))
        used = sum(problem.sizes[storage] for storage in live) + task.workspace
        peak = max(peak, used + problem.incoming * (position >= boundary))
        live = {storage: born for storage, born in live.items() if is_needed(storage, position)}
    return peak


def brute_force(problem, limit):
    """The least time of any schedule at all, by shortest path over the sets of live storages."""
    queue, seen, serial = [(0.0, 0, 0, frozenset())], set(), itertools.count(1)
    on_host = {packing.packed: packing.host for packing in problem.packings}
    copies = range(problem.length, len(problem.tasks))
    while queue:
        time, _, done, live = heapq.heappop(queue)
        if done == problem.length:
            return time
        live = frozenset(s for s in live if s < problem.boundary or s == done - 1 or s in on_host)
        if (done, live) in seen:
            continue
        seen.add((done, live))
        for storage in live - on_host.keys():
            heapq.heappush(queue, (time, next(serial), done, live - {storage}))
        for index in {*range(min(done, problem.boundary)), done, *copies}:
            task = problem.tasks[index]
            after = live.union(task.writes)
            if sum(on_host.get(s, 0) for s in after) > problem.host_limit:
                continue
            if live.issuperset(task.reads) and sum(problem.sizes[s] for s in after) <= limit:
                heapq.heappush(
                    queue, (time + task.time, next(serial), done + (index == done), after)
                )
    return None


def integer_program(problem, limit):
    """The least time if each task is preceded by reruns in forward's order, each at most once.

    `run[t, i]`: task i runs in stage t. `live[t, k, s]`: storage s is live at step k of stage t.
    """
    columns, rows, highs = {}, [], []

    def variable(*key):
        return columns.setdefault(key, len(columns))

    def at_most(bound, *terms):
        rows.append(terms)
        highs.append(bound)

    previous = None
    for t in range(problem.length):
        at_most(-1, (variable("run", t, t), -1))
        storages = {*range(min(t + 1, problem.boundary)), max(t - 1, 0), t}
        for k in (*range(min(t, problem.boundary)), t):
            run = variable("run", t, k)
            for s in (*problem.tasks[k].reads, k):
                at_most(0, (run, 1), (variable("live", t, k, s), -1))
            for s in storages:
                terms = [(variable("live", t, k, s), 1), *([(run, -1)] if s == k else [])]
                if previous and s in previous[2]:
                    terms.append((variable("live", *previous[:2], s), -1))
                at_most(0, *terms)
            at_most(limit, *((variable("live", t, k, s), problem.sizes[s]) for s in storages))
            previous = t, k, storages
    matrix = sparse.lil_matrix((len(rows), len(columns)))
    for number, terms in enumerate(rows):
        for column, weight in terms:
            matrix[number, column] = weight
    is_run = np.array([key[0] == "run" for key in columns])
    cost = [problem.tasks[key[2]].time * 1e3 if key[0] == "run" else 0 for key in columns]
    constraint = optimize.LinearConstraint(matrix.tocsr(), ub=highs)
    result = optimize.milp(cost, constraints=constraint, integrality=is_run, bounds=(0, 1))
    return result.fun / 1e3 if result.success else None
