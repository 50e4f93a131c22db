"""A live call that passes its budget says so, by a warning or an error, and its results stay right.

The allocator shows that the budget really was passed, and that it holds again where that is
promised. Any warning that a test does not expect is an error.
"""

import re

import pytest
import torch
from torch import nn

import tracesplit
from benchmarks.memory import peak_of
from tests.live.steps import ROWS, WIDTH, Chain, rows, trained
from tests.oracles import assert_identical, step_peak
from tests.timings import nothing_learnt

pytestmark = pytest.mark.filterwarnings("error:tracesplit")

VALUE = 4 * ROWS * WIDTH


def live(target, budget):
    return tracesplit.compile(target, budget=budget, mode="live")


def one_step(model, run):
    """Returns the step's results, gradients and generator states, and its measured peak."""
    start = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    (seen,), (peak,) = trained(model, run, steps=1)
    model.load_state_dict(start)
    return seen, peak


def bytes_in(warning):
    number, unit = re.search(r" by ([\d.]+) (B|KiB|MiB)", str(warning.message)).groups()
    return float(number) * {"B": 1, "KiB": 2**10, "MiB": 2**20}[unit]


def test_a_share_that_cannot_be_met_is_passed_by_the_first_step_only():
    model = Chain()
    expected, eager = one_step(model, model)
    fast = live(model, "2%")
    with pytest.warns(match="later ones raise"):
        actual, peak = one_step(model, fast)
    assert_identical(actual, expected)
    assert 0.02 * eager < peak < 0.5 * eager
    with pytest.raises(tracesplit.BudgetError):
        one_step(model, fast)


@pytest.mark.only_on("cpu")
def test_a_share_is_passed_by_a_sum_that_eager_does_in_place():
    model = nn.Linear(WIDTH, 4096, bias=False)

    def function(x):
        return model.weight.gather(0, torch.zeros(2, WIDTH, dtype=torch.long)).sum() * x.sum()

    expected, eager = one_step(model, function)
    with pytest.warns(match="Eager adds up gradients in place") as caught:
        actual, peak = one_step(model, live(function, "100%"))
    assert_identical(actual, expected)
    assert peak - eager == pytest.approx(bytes_in(caught[0]), abs=8192) and peak > eager


@pytest.fixture
def wasteful_sinh(device):
    """Gives `sinh` a kernel whose workspace no estimate could foresee."""

    def kernel(x):
        return torch.sinh(x.repeat(16, 1)[: len(x)], out=torch.empty_like(x))

    key = {"cpu": "CPU", "cuda": "CUDA", "mps": "MPS"}.get(device.type, "PrivateUse1")
    with nothing_learnt(), torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("sinh", kernel, key)
        yield


@pytest.mark.usefixtures("wasteful_sinh")
@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
def test_an_op_that_takes_more_than_estimated_passes_the_budget_once():
    model, budget = nn.ModuleList([Chain(), Chain()]), 24 * VALUE

    def function(x):
        return model[0](x) + model[1](x.sinh())

    expected, _ = one_step(model, function)
    fast = live(function, budget)
    with pytest.warns(match="sinh.* took more memory than estimated") as caught:
        actual, peak = one_step(model, fast)
    assert_identical(actual, expected)
    assert budget < peak <= budget + 1.01 * bytes_in(caught[0])
    actual, peak = one_step(model, fast)
    assert_identical(actual, expected)
    assert peak <= budget


def test_a_backward_from_other_outputs_than_before_warns_once_and_then_fits():
    model, budget = nn.ModuleList([Chain(), Chain()]), 20 * VALUE

    def both(x):
        inner = model[0](x)
        side = inner.exp()
        return model[1](x * inner), side

    def step(run, chosen):
        held = []  # An output that is freed would make this another forward.
        return one_step(model, lambda x: held.extend(run(x)) or sum(held[chosen]))

    fast, first = live(both, budget), slice(1)
    for _ in range(3):
        assert step(fast, slice(2))[1] <= budget
    expected, eager = step(both, first)
    with pytest.warns(match="other outputs.*this once"):
        actual, peak = step(fast, first)
    assert_identical(actual, expected)
    assert peak <= eager
    actual, peak = step(fast, first)
    assert_identical(actual, expected)
    assert peak <= budget


def test_a_forward_that_passes_a_shared_share_warns_and_later_steps_plan_for_it():
    model, budget = Chain(depth=48), tracesplit.Budget("30%")

    def spike(x):
        return x.repeat(48, 1).sum() * model.layers[0].bias.sum()

    first, second = live(model, budget), live(spike, budget)
    for _ in range(3):  # The first call learns that it can take the whole budget.
        one_step(model, first)

    def fast(x):
        return first(x) + second(x)

    expected, eager = one_step(model, lambda x: model(x) + spike(x))
    with pytest.warns(match="passed the shared Budget"):
        actual, passed = one_step(model, fast)
    assert_identical(actual, expected)
    actual, peak = one_step(model, fast)
    assert_identical(actual, expected)
    assert peak <= 0.3 * eager < passed


def test_under_the_callers_saved_tensor_hooks_the_budget_is_only_checked():
    model, batch = Chain(), rows()
    eager = step_peak(model, **batch)
    model.zero_grad()

    def refused():
        with pytest.raises(tracesplit.BudgetError):
            live(model, eager // 2)(**batch)

    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
        assert peak_of(refused) <= eager // 2
        assert 0.95 * eager <= step_peak(live(model, 2 * eager), **batch) <= 2 * eager
