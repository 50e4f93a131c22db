import ast
import functools
import math
import pathlib
import random
import statistics
from unittest import mock

import networkx as nx
import pytest

from tests.exact_plans import brute_force, integer_program, random_problem, replay, with_host
from tests.oracles import in_sweeps
from tracesplit import partitioner
from tracesplit.partitioner import Problem, Task, frontier, mincut, search, smallest
from tracesplit.partitioner import plan as plan_module


@pytest.mark.parametrize("seed", in_sweeps(range(30), but=[*range(0, 16, 2), 24]))
def test_plans_are_valid_and_their_peaks_match_a_replay(seed):
    problem = random_problem(seed, 4 + seed, extras=True)
    plans = partitioner.peak_plans(problem)
    for plan in (*plans, *partitioner.saved_plans(problem), *partitioner.safe_plans(problem)):
        assert replay(problem, plan.schedule) == plan.peak
        assert partitioner.least_time(problem, plan.peak, plan.saved) <= plan.time + 1e-9
    assert [plan.time for plan in plans] == sorted((plan.time for plan in plans), reverse=True)


SOLVABLE = [(brute_force, 8, seed) for seed in range(20)]
SOLVABLE += [(integer_program, 13, seed) for seed in range(5)]


@functools.cache
def optimum_of(oracle, depth, seed, limit):
    return oracle(random_problem(seed, depth), limit)


def limits_for(plans):
    low, high = plans[0].peak, plans[-1].peak
    return {low + (high - low) * share // 4 for share in range(4)}


@pytest.mark.parametrize(("oracle", "depth", "seed"), SOLVABLE)
def test_plans_are_within_two_percent_of_the_optimum_and_the_bound_is_below_it(oracle, depth, seed):
    problem = random_problem(seed, depth)
    plans = partitioner.peak_plans(problem)
    for limit in limits_for(plans):
        time = min(plan.time for plan in plans if plan.peak <= limit)
        optimum = optimum_of(oracle, depth, seed, limit)
        assert partitioner.least_time(problem, limit) - 1e-9 <= optimum <= time + 1e-9
        assert time <= 1.02 * optimum


@pytest.mark.parametrize("quick", [smallest._QUICK, 0], ids=["a few layers", "a whole model"])
def test_the_search_of_a_longer_step_is_near_the_optimum_too(quick, monkeypatch):
    """Only short steps can be solved exactly, so they are given the search of longer ones.

    That search has no local edits, stops early, and drops plans that depend on measured times.
    """
    for module in (frontier, search, smallest):
        monkeypatch.setattr(module, "SHORT", 0)
    monkeypatch.setattr(smallest, "_QUICK", quick)
    monkeypatch.setattr(search, "_results", {})
    ratios = []
    for oracle, depth, seed in SOLVABLE:
        problem = random_problem(seed, depth)
        for limit in limits_for(partitioner.peak_plans(problem)):
            plan = partitioner.best_plan(problem, limit)
            assert replay(problem, plan.schedule) == plan.peak <= limit
            ratios.append(plan.time / optimum_of(oracle, depth, seed, limit))
    assert min(ratios) > 1 - 1e-9 and max(ratios) <= 1.13 and statistics.mean(ratios) <= 1.01


@pytest.mark.parametrize("seed", range(5))
def test_min_cuts_are_those_of_networkx(seed):
    problem = random_problem(seed, 30, extras=True)
    readers = mincut.readers_from(problem, problem.boundary)
    with mock.patch.object(mincut, "_solve", wraps=mincut._solve) as solve:
        for price in mincut.prices(problem, 8):
            mincut.min_cut(problem, range(problem.boundary), readers, price)
    for (arcs,), _ in solve.call_args_list:
        graph = nx.DiGraph()
        for tail, head, capacity in arcs:
            graph.add_edge(tail, head, **{} if capacity is None else {"capacity": capacity})
        value, (_, sink_side) = nx.minimum_cut(graph, mincut._SOURCE, mincut._SINK)
        assert mincut._solve(arcs) == (value, sink_side)


def test_reruns_nest_below_one_saved_storage_for_each_block():
    depth = 100
    forward = [Task((i - 1,) if i else (), (i,), 1.0) for i in range(depth)]
    backward = [Task((depth - 1 - i, depth + i - 1), (depth + i,), 2.0) for i in range(depth)]
    problem = Problem((1,) * 2 * depth, (*forward, *backward), depth)
    assert partitioner.peak_plans(problem)[0].peak < 14  # One level of reruns needs 14 or more.


def test_the_partitioner_does_not_import_torch():
    for path in pathlib.Path(partitioner.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                name = getattr(node, "module", None) or node.names[0].name
                assert "torch" not in name
                assert not name.startswith("tracesplit") or name.startswith("tracesplit.part")


def layered_problem(seed, layers, noise=0.7):
    """Equal layers of five ops around a residual. Each kind of op has one time, as measured."""
    rng = random.Random(seed)
    sizes, nominal = (4, 12, 12, 4, 4), (1.0, 8.0, 2.0, 8.0, 1.0)
    times = [time * rng.lognormvariate(0, noise) for time in nominal * 2]
    count, forward, backward = 5 * layers, [], []
    for storage in range(count):
        kind = storage % 5
        reads = tuple(s for s in (storage - 1, storage - 5 if kind == 4 else -1) if s >= 0)
        forward.append(Task(reads, (storage,), times[kind], nominal_time=nominal[kind]))
        saved = (storage - 1,) if storage and kind < 4 else ()
        gradient = 2 * count - 1 - storage
        reads = (*saved, gradient - 1)
        backward.append(
            Task(reads, (gradient,), 2 * times[5 + kind], nominal_time=2 * nominal[kind])
        )
    all_sizes = sizes * layers
    return Problem(all_sizes + all_sizes[::-1], (*forward, *backward[::-1]), count)


@pytest.mark.parametrize("seed", in_sweeps(range(2), but=[0]))
def test_a_search_that_stops_early_still_never_gives_more_memory_a_slower_plan(seed):
    problem = layered_problem(seed, 20)
    smallest, eager = partitioner.best_plan(problem, 0), partitioner.eager_plan(problem)
    limits = [smallest.peak + (eager.peak - smallest.peak) * i**2 // 144 for i in range(13)]
    plans = [partitioner.best_plan(problem, limit) for limit in limits]
    assert [plan.time for plan in plans] == sorted((plan.time for plan in plans), reverse=True)
    for limit, plan in zip(limits, plans, strict=True):
        assert replay(problem, plan.schedule) == plan.peak <= limit
        fitting = [each.time for each in partitioner.peak_plans(problem) if each.peak <= limit]
        assert plan.time <= 1.01 * min(fitting)


@pytest.mark.sweep
def test_the_smallest_peak_hardly_depends_on_the_times():
    peaks = [partitioner.best_plan(layered_problem(seed, 20), 0).peak for seed in range(20)]
    assert max(peaks) <= 1.05 * min(peaks)


@pytest.mark.slow
def test_the_work_of_a_search_grows_no_faster_than_the_step(monkeypatch):
    unroll, work = plan_module.unroll, []
    monkeypatch.setattr(plan_module, "unroll", lambda p, q: work.append(p.length) or unroll(p, q))
    totals = []
    for layers in (200, 2000):
        work.clear()
        problem = layered_problem(0, layers)
        assert partitioner.best_plan(problem, 0).peak < partitioner.eager_plan(problem).peak / 20
        totals.append(sum(work))
    assert totals[1] <= 10 * totals[0]


@pytest.mark.parametrize("host_limit", [math.inf, 256])
@pytest.mark.parametrize("seconds", [1e-4, 5e-4, 2e-3])
@pytest.mark.parametrize("seed", range(8))
def test_plans_that_may_offload_are_within_two_percent_of_the_optimum(seed, seconds, host_limit):
    problem = with_host(random_problem(seed, 6), seconds, host_limit)
    plans = partitioner.peak_plans(problem)
    for limit in limits_for(plans):
        plan = partitioner.best_plan(problem, limit)
        assert replay(problem, plan.schedule) == plan.peak <= limit
        assert sum(problem.parked_by(plan.schedule)) <= host_limit
        optimum = brute_force(problem, limit)
        assert partitioner.least_time(problem, limit) - 1e-9 <= optimum <= plan.time + 1e-9
        assert plan.time <= 1.02 * optimum
