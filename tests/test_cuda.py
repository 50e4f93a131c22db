import pytest
import torch
from torch import nn

import tracesplit
from benchmarks import workloads
from benchmarks.memory import peak_of
from tests.oracles import assert_identical, mlp

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def step(run, model, **batch):
    torch.manual_seed(1)
    model.zero_grad()
    peak = peak_of(lambda: run(**batch).backward(), "cuda")
    return peak, ([p.grad for p in model.parameters()], torch.cuda.get_rng_state())


@pytest.mark.parametrize("budget", [None, "50%", "min"])
def test_dropout_replays_and_the_budget_holds(budget):
    model, x = mlp(8, 256).cuda(), torch.randn(4096, 256, device="cuda")

    def loss(x):
        return model(x).square().mean()

    _, expected = step(loss, model, x=x)
    fast = tracesplit.compile(loss, budget=budget)
    peak, actual = step(fast, model, x=x)
    assert_identical(actual, expected)
    assert peak <= tracesplit.last_split(fast).peak_bytes


@pytest.mark.parametrize("executor", ["torch", "inductor"])
@pytest.mark.parametrize("name", ["llama", "distilgpt2", "vit"])
def test_models_match_eager_to_rounding(name, executor):
    workload = workloads.build(name, small=True, device="cuda")
    fast = tracesplit.compile(workload.loss, budget="min", exact=False, executor=executor)
    result = tracesplit.verify(fast, **workload.batch)
    assert result, str(result)


def test_planning_leaves_the_callers_peak_statistic_alone():
    torch.empty(2**28, dtype=torch.uint8, device="cuda")
    before = torch.cuda.max_memory_allocated()
    tracesplit.split(nn.Linear(8, 8).cuda(), (torch.randn(4, 8, device="cuda"),))
    assert torch.cuda.max_memory_allocated() >= before >= 2**28


def test_save_on_cpu_takes_the_saved_tensors_off_the_device():
    model, x = mlp(8, 256).cuda(), torch.randn(4096, 256, device="cuda")
    fast = tracesplit.compile(model)
    fast(x).sum().backward()
    before = torch.cuda.memory_allocated()
    with torch.autograd.graph.save_on_cpu():
        output = fast(x)
    assert torch.cuda.memory_allocated() - before <= output.nbytes
    output.sum().backward()
