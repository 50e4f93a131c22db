import ast
import pathlib

import pytest

from tests.exact_plans import brute_force, integer_program, random_problem, replay
from tracesplit import partitioner
from tracesplit.partitioner import Problem, Task

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", range(30))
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
