import random

import pytest

from tests import random_programs, random_sizes, random_state
from tests.oracles import in_sweeps, on_cpu_only

pytestmark = pytest.mark.slow

STARTS = in_sweeps(range(0, 500, 50), but=[0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("start", STARTS)
def test_random_programs_match_eager_inside_their_budgets(start):
    assert sum(map(random_programs.check, range(start, start + 50))) > 25


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("start", STARTS)
def test_random_programs_match_eager_with_chunking_forced_on(start):
    assert sum(map(random_programs.check_chunked, range(start, start + 50))) > 15


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("start", STARTS)
def test_random_programs_match_eager_live(start):
    assert sum(map(random_programs.check_live, range(start, start + 50))) > 25


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_chunked", [False, on_cpu_only(True)])
@pytest.mark.parametrize("count", in_sweeps([10, 25], but=[10]))
def test_random_programs_match_eager_at_ten_sizes_each(is_chunked, count):
    assert sum(random_sizes.count_general(seed, is_chunked) for seed in range(count)) > 1.6 * count


@pytest.mark.filterwarnings("ignore")
@pytest.mark.only_on("cpu")
@pytest.mark.parametrize(
    "seed",
    [890, 1798, 3485, 8159, 11141],
    ids=[
        "a hook comes first",
        "masked_select on a transpose",
        "a sum that eager copies",
        "a view of a changed tensor is returned",
        "an inner backward releases a raw result that is still in use",
    ],
)
def test_rare_live_programs(seed):
    assert random_programs.check_live(seed)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("seed", [8425, 9354, 10491, 10499, 12478])
def test_a_result_that_is_copied_to_its_traced_strides_counts_twice(seed):
    assert random_programs.check_chunked(seed)


@pytest.mark.only_on("cpu")
@pytest.mark.filterwarnings("ignore:.*This call runs live.* A trace cannot watch the cache")
def test_random_paths_to_python_state_never_go_stale():
    """Only a cache in a tuple, where no stand-in can take its place, makes a call run live."""
    assert [random_state.check(seed) for seed in range(300)].count("traced") >= 294


def test_a_transposed_output_with_gaps_keeps_its_chunked_peak():
    assert random_programs.check_chunked(5027)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("mode", ["traced", "live"])
def test_a_seeded_part_of_pytorchs_operator_samples(mode):
    from tests import operator_samples

    names = random.Random(0).sample(sorted(operator_samples.OPERATORS), 120)
    names = names[:60] if mode == "traced" else names[60:]  # `make sweep` runs all in both modes.
    outcomes = {name: operator_samples.outcome_of(name, 3, mode) for name in names}
    assert {n: found for n, found in outcomes.items() if found[0] in ("wrong", "crashed")} == {}
    assert sum(outcome != "refused" for outcome, _ in outcomes.values()) >= 0.95 * len(names)
