import ast
import pathlib
import random

import pytest

from tests.exact_plans import brute_force, integer_program, random_problem, replay
from tests.oracles import in_sweeps
from tracesplit import partitioner
from tracesplit.partitioner import Problem, Task
from tracesplit.partitioner import plan as plan_module

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", in_sweeps(range(30), but=[*range(16), 24]))
def test_plans_are_valid_and_their_peaks_match_a_replay(seed):
    problem = random_problem(seed, 4 + seed, extras=True)
    frontier = partitioner.peak_plans(problem)
    for plan in (*frontier, *partitioner.saved_plans(problem), *partitioner.safe_plans(problem)):
        assert replay(problem, plan.schedule) == plan.peak
        assert partitioner.least_time(problem, plan.peak, plan.saved) <= plan.time + 1e-9
    assert [plan.time for plan in frontier] == sorted((p.time for p in frontier), reverse=True)


@pytest.mark.parametrize(
    ("oracle", "depth", "seed"),
    [(brute_force, 8, seed) for seed in range(20)] + [(integer_program, 13, s) for s in range(5)],
)
def test_plans_are_within_two_percent_of_the_optimum_and_the_bound_is_below_it(oracle, depth, seed):
    problem = random_problem(seed, depth)
    frontier = partitioner.peak_plans(problem)
    low, high = frontier[0].peak, frontier[-1].peak
    for limit in {low + (high - low) * share // 4 for share in range(4)}:
        plan = min(plan.time for plan in frontier if plan.peak <= limit)
        optimum = oracle(problem, limit)
        assert partitioner.least_time(problem, limit) - 1e-9 <= optimum <= plan + 1e-9
        assert plan <= 1.02 * optimum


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
@pytest.mark.sweep
def test_the_smallest_peak_hardly_depends_on_the_times():
    peaks = [partitioner.best_plan(layered_problem(seed, 20), 0).peak for seed in range(20)]
    assert max(peaks) <= 1.05 * min(peaks)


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
