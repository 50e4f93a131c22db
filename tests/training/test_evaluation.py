"""A call with gradients off keeps a budget in bytes, and stays plain PyTorch where that fits."""

import pytest
import torch
from torch import nn

import tracesplit
from benchmarks.memory import peak_of
from tests.oracles import assert_identical, distance, mlp, on_cpu_only

MIB = 2**20
OFF = pytest.mark.parametrize("off", [torch.no_grad, on_cpu_only(torch.inference_mode)])
"""The stand-in cannot take views of weights in inference mode."""


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 4096)

    def forward(self, x, y=None):
        logits = self.linear(x)
        loss = None if y is None else nn.functional.cross_entropy(logits, y)
        return {"loss": loss, "logits": logits}


def batch(rows):
    return torch.randn(rows, 32), torch.randint(4096, (rows,))


def measured(function, *args):
    results = []
    return peak_of(lambda: results.append(function(*args))), results[0]


@OFF
@pytest.mark.parametrize("budget", [8 * MIB, tracesplit.Budget(8 * MIB)], ids=["bytes", "shared"])
def test_a_call_that_would_pass_the_budget_is_chunked(off, budget):
    head = Head()
    fast = tracesplit.compile(head, budget=budget, exact=False, outputs=["loss"])
    with off():
        for rows in (1024, 1500, 700, 1100):
            peak, result = measured(fast, *(args := batch(rows)))
            assert peak <= 8 * MIB and not result["loss"].requires_grad
            assert distance(result["loss"], head(*args)["loss"]) < 1e-5
        assert tracesplit.last_split(fast).peak_bytes <= 8 * MIB
        assert_identical(fast(*(args := batch(16))), head(*args))  # It has all its fields.
    fast(*batch(1024))["loss"].backward()
    assert head.linear.weight.grad is not None


@OFF
@pytest.mark.parametrize("mode", ["auto", "traced", "live"])
def test_calls_that_fit_run_the_programs_own_python(off, mode, traces, capsys):
    model = mlp(dropout=0.5)

    def noisy(x):
        print("ran")
        return model(x)

    fast = tracesplit.compile(noisy, budget="4MiB", mode=mode)
    with off():
        fast(torch.randn(40, 64))
        capsys.readouterr()
        for rows in range(1, 60):
            torch.manual_seed(rows)
            result = fast(x := torch.ones(rows, 64))
            torch.manual_seed(rows)
            assert_identical(result, model(x))
    assert capsys.readouterr().out.count("ran") == 59
    assert not traces() and tracesplit.last_split(fast) is None


def test_the_effects_of_a_call_that_fits_happen_once():
    model, calls = nn.BatchNorm1d(4), []
    fast = tracesplit.compile(lambda x: calls.append(1) or model(x), budget="1MiB")
    with torch.no_grad():
        fast(torch.randn(8, 4))
    assert calls == [1] and model.num_batches_tracked == 1


def test_tensors_that_python_holds_on_to_are_counted():
    def keeps_all(x):
        states = [x]
        for _ in range(16):
            states.append(states[-1].sin())
        return states[-1].sum()

    x, fast = torch.randn(2**16), tracesplit.compile(keeps_all, budget=MIB)
    with torch.no_grad():
        peak, result = measured(fast, x)
        assert peak <= MIB < peak_of(lambda: keeps_all(x))
    assert_identical(result, keeps_all(x))


@OFF
@pytest.mark.parametrize("mode", ["auto", "live"])
def test_a_call_that_cannot_fit_is_refused(off, mode):
    fast = tracesplit.compile(Head(), budget=8 * MIB, mode=mode)
    with off():
        fast(*batch(8))
        with pytest.raises(tracesplit.BudgetError, match="gradients off"):
            fast(*batch(1024))


@OFF
def test_the_parts_of_an_untraceable_call_are_chunked(off):
    class Loss(Head):
        def forward(self, x, y):
            return super().forward(x, y)["loss"]

    head = Loss()
    loss = lambda x, y: head(x[y > 10], y[y > 10])  # noqa: E731
    fast = tracesplit.compile(loss, budget=8 * MIB, exact=False)
    with off():
        for rows in (1024, 1024, 1200):
            peak, result = measured(fast, *(args := batch(rows)))
            assert peak <= 8 * MIB and distance(result, loss(*args)) < 1e-5


@pytest.mark.parametrize("budget", [None, "min", "10%", "auto"])
def test_other_budgets_leave_evaluation_alone(budget):
    fast = tracesplit.compile(head := Head(), budget=budget, outputs=["loss"])
    with torch.no_grad():
        assert_identical(fast(*(args := batch(256))), head(*args))
