"""Dynamo in front of tracesplit."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tracesplit
from tests.oracles import assert_identical, mlp, rand, step_peak


@pytest.fixture(autouse=True)
def fresh_dynamo():
    yield
    torch.compiler.reset()


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


class Filtering(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.norm, self.after = mlp(8), nn.BatchNorm1d(64), mlp(2)

    def forward(self, x):
        x = self.norm(Doubled.apply(self.before(x)))
        return checkpoint(self.after, x[x[:, 0] > 0], use_reentrant=False).square().mean()


def test_the_backend_runs_what_needs_a_graph_break(traces):
    with pytest.raises(tracesplit.TraceError, match="depends on the data"):
        tracesplit.compile(Filtering(), mode="traced")(rand(512, 64))
    seen, peaks = [], []
    for options in (None, {"budget": "min"}):
        torch.manual_seed(0)
        model = Filtering()
        run = torch.compile(model, backend="tracesplit", options=options) if options else model
        for rows in (512, 512, 300, 512):
            model.zero_grad()
            peak = step_peak(run, rand(rows, 64))
        peaks.append(peak)
        seen.append(([p.grad for p in model.parameters()], model.state_dict(), torch.rand(1)))
    assert_identical(seen[1], seen[0])
    assert peaks[1] < 0.6 * peaks[0] and len(traces()) > 2


@pytest.mark.parametrize("mode", ["traced", "live"])
def test_dropout_under_a_checkpoint_keeps_its_mask(mode):
    def function(x):
        return checkpoint(lambda x: torch.dropout(x.sin(), 0.5, True), x, use_reentrant=False)

    x, grads = rand(16, 16), []
    for run in (torch.compile(function, backend="tracesplit", options={"mode": mode}), function):
        torch.manual_seed(0)
        grads.append(torch.autograd.grad(run(x).square().sum(), x))
    assert_identical(*grads)


@pytest.mark.parametrize("options", [{"budgt": 1}, {"outputs": ["loss"]}])
def test_the_backend_refuses_bad_options(options):
    with pytest.raises(RuntimeError, match=next(iter(options))):
        torch.compile(lambda x: x.sin(), backend="tracesplit", options=options)(rand(3))


@pytest.mark.parametrize("mode", ["traced", "live"])
def test_a_compiled_module_keeps_its_budget_under_torch_compile(mode):
    fast = tracesplit.compile(torch.nn.Linear(64, 64), budget=1000, mode=mode)
    with pytest.raises(tracesplit.BudgetError):
        torch.compile(fast, backend="eager")(torch.randn(64, 64))


@pytest.mark.skipif(
    torch.__version__ < "2.13", reason="linear pins the sizes of a transposed input"
)
def test_a_dynamic_graph_is_not_traced_again_for_each_size(traces):
    model = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    fast = torch.compile(model, backend="tracesplit", dynamic=True, options={"budget": "min"})
    for number, length in enumerate((40, 23, 64, 96, 31, 50)):
        x, seen = rand(3 + number % 3, length, 32), []
        for run in (fast, model):
            torch.manual_seed(0)
            seen.append(torch.autograd.grad(run(x).square().mean(), [x, *model.parameters()]))
        assert_identical(*seen)
    assert len(traces()) == 2
