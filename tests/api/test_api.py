import copy
import inspect
import pickle
import sys

import pytest
import torch
from torch import nn

import tracesplit
from tests.oracles import assert_identical, is_close_below, mlp, rand, step_peak
from tracesplit.options import Options


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm = mlp(), nn.BatchNorm1d(64)

    def forward(self, x, scale=1.0):
        return (self.norm(self.body(x)) * scale).square().mean()

    @tracesplit.compile(budget="min")
    def decorated(self, x):
        return self.forward(x)


def wave(x):
    return x.sin().cos().sum()


def test_every_spelling_of_compile_splits_the_call():
    x, net = rand(8, 64), Net()
    for fast in (tracesplit.compile(wave), tracesplit.compile(budget="1MB")(wave), net.decorated):
        fast(x).backward()
        assert isinstance(tracesplit.last_split(fast), tracesplit.Split)


@pytest.mark.parametrize(
    ("text", "nbytes"), [("1.5GiB", 3 * 2**29), ("800 mb", 8 * 10**8), ("2KIB", 2048), (77, 77)]
)
def test_sizes(text, nbytes):
    assert Options.parse({"budget": text}).budget.nbytes == nbytes


@pytest.mark.parametrize(
    "options",
    [{"budget": bad} for bad in (0.5, "1,5GB", "0.5", "lots", -1, 0, True, "0%", "1XB", [1])]
    + [{"budgte": 1}, {"save": "fc"}, {"recompute": [3]}, {"saved_budget": 1.0}],
)
def test_a_bad_option_fails_at_compile(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        tracesplit.compile(wave, **options)


def test_a_small_budget_is_refused_with_the_smallest_that_works():
    net, x = Net(), torch.randn(512, 64)
    before = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    with pytest.raises(tracesplit.BudgetError) as caught:
        tracesplit.compile(net, budget=1000)(x)
    assert_identical((net.state_dict(), torch.get_rng_state()), before)
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.op.startswith("aten.") and "test_api.py" in error.source
    least = error.min_peak_bytes
    assert step_peak(tracesplit.compile(net, budget=least), x) <= least
    with pytest.raises(tracesplit.BudgetError):
        tracesplit.compile(net, budget=least - 1)(x)


def test_more_memory_never_selects_a_slower_plan():
    net, x = Net(), torch.randn(512, 64)
    split = tracesplit.split(net, (x,))
    times = {plan.peak_bytes: plan.relative_time for plan in split.frontier}
    budgets = range(split.min_peak_bytes, split.eager_peak_bytes, split.eager_peak_bytes // 12)
    chosen = [times[tracesplit.split(net, (x,), budget=b).peak_bytes] for b in budgets]
    assert chosen == sorted(chosen, reverse=True) and len(set(chosen)) > 3
    assert 0 <= tracesplit.split(net, (x,), budget="50%").optimality_gap < 0.5


@pytest.mark.parametrize("share", [100, 50, 20])
@pytest.mark.only_on("cpu")  # It reads the CPU's allocator.
def test_saved_budget_bounds_what_is_held_between_the_passes(share):
    from benchmarks.memory import allocations

    net, x = Net(), torch.randn(512, 64)
    eager_held = allocations(lambda: net(x))[0][-1]
    fast = tracesplit.compile(net, saved_budget=f"{share}%")
    fast(x)
    held = allocations(lambda: fast(x))[0][-1]
    assert held <= eager_held * share / 100
    assert held == tracesplit.last_split(fast).saved_bytes + 4


def test_a_compiled_module_is_a_twin():
    net = Net()
    fast = tracesplit.compile(net)
    assert isinstance(fast, Net) and list(fast.state_dict()) == list(net.state_dict())
    assert (type(fast).__qualname__, type(fast).__module__) == ("Net", Net.__module__)
    assert inspect.signature(fast.forward) == inspect.signature(net.forward)
    fast.eval().note = 3
    assert not net.training and net.note == 3
    fast.forward = lambda x: "assigned"
    assert fast(0) == "assigned" and "Split" not in net(rand(4, 64)).grad_fn.name()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_compiled_and_independent(clone):
    fast, x = tracesplit.compile(mlp(dropout=0), budget="min"), torch.randn(8, 64)
    expected = fast(x)
    other = clone(fast)
    assert_identical(other(x), expected)
    other(x).sum().backward()
    assert tracesplit.last_split(other) and fast[0].weight.grad is None


def test_without_gradients_or_when_disabled_the_call_is_plain(monkeypatch):
    fast = tracesplit.compile(wave)
    with torch.no_grad():
        fast(rand(3))
    monkeypatch.setenv("TRACESPLIT_DISABLE", "1")
    fast(rand(3))
    assert tracesplit.last_split(fast) is None


@pytest.mark.only_on("cpu")  # It plans for the CPU.
def test_a_model_on_the_meta_device_plans_like_a_real_one():
    from benchmarks import workloads

    real = workloads.build("llama", small=True)
    with torch.device("meta"):
        ghost = workloads.llama(small=True).model
    planned = tracesplit.split(ghost, kwargs=real.batch, device="cpu", budget="50%")
    measured = tracesplit.split(real.model, kwargs=real.batch, budget="50%")
    assert planned.eager_peak_bytes == pytest.approx(measured.eager_peak_bytes, rel=0.02)
    assert "flash_attention_for_cpu" in str(planned.forward_trace)


def test_verify_leaves_everything_as_it_was():
    net, x = Net(), rand(512, 64)
    net.calls = 0
    net.body.register_forward_hook(lambda *_: setattr(net, "calls", 1))
    before = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    result = tracesplit.verify(tracesplit.compile(net, budget="min"), x)
    assert result and {"output", "x.grad", "norm.running_mean"} <= result.differences.keys()
    assert is_close_below(result.measured_peak_bytes, result.predicted_peak_bytes, 0.03)
    assert_identical((net.state_dict(), torch.get_rng_state()), before)
    assert net.calls == 0 and x.grad is None and net.norm.weight.grad is None


def test_verify_names_a_difference():
    def two_faced(x):
        return (x * (2.0 if sys.getprofile() is None else 3.0)).sum()

    result = tracesplit.verify(tracesplit.compile(two_faced), rand(4))
    assert not result and result.differences["x.grad"] == pytest.approx(0.5)
