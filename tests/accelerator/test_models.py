"""The benchmark's workloads, at their small sizes, as modules that return all their outputs."""

import pytest
import torch

import tracesplit
from benchmarks.memory import peak_of
from tests.oracles import assert_identical, brief_search, rng_states

pytest.importorskip("transformers")
pytest.importorskip("diffusers")

from benchmarks import workloads

pytestmark = pytest.mark.only_on("standin", "cuda")


@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_a_workload_trains_like_eager_inside_its_budget(name, device):
    def train(budget=None):
        workload = workloads.build(name, small=True, device=device)
        model, batch = workload.model, workload.batch
        if name in ("llama", "distilgpt2", "t5_small"):
            batch |= {"use_cache": True}

        def whole(**batch):
            output = model(**batch)
            return workload.objective(output), output

        run = tracesplit.compile(whole, budget=budget) if budget else whole
        optimizer, seen, peaks = torch.optim.SGD(model.parameters(), 0.1), [], []

        def step():
            loss, output = run(**batch)
            loss.backward()
            seen.append([each.cpu() for each in output.values() if torch.is_tensor(each)])

        for _ in range(3):
            optimizer.zero_grad()
            peaks.append(peak_of(step))
            optimizer.step()
        limit = tracesplit.last_split(run).peak_bytes if budget else None
        return (seen, model.state_dict(), rng_states()), max(peaks), limit

    expected, eager_peak, _ = train()
    for budget in (eager_peak * 4 // 5, "min"):
        actual, peak, limit = train(budget)
        assert_identical(actual, expected)
        assert peak <= limit <= eager_peak * 4 // 5


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize("executor", ["torch", "inductor"])
@pytest.mark.parametrize("name", ["llama", "distilgpt2", "vit"])
def test_models_match_eager_to_rounding(name, executor):
    workload = workloads.build(name, small=True, device="cuda")
    fast = tracesplit.compile(workload.loss, budget="min", exact=False, executor=executor)
    result = tracesplit.verify(fast, **workload.batch)
    assert result, str(result)


@pytest.mark.only_on("standin")
@pytest.mark.parametrize("name", ["llama", "unet", "resnet50"])
def test_a_workload_is_traced_under_autocast(name, device):
    def train(wrap):
        workload = workloads.build(name, small=True, device=device)
        run = wrap(workload.loss)
        forward = torch.autocast(device.type, torch.bfloat16)(lambda: run(**workload.batch))
        peak = max(peak_of(lambda: forward().backward()) for _ in range(2))
        state = workload.model.state_dict(), [p.grad for p in workload.model.parameters()]
        return (state, rng_states()), peak, run

    with brief_search():
        actual, peak, fast = train(tracesplit.compile(budget="min", mode="traced"))
    expected, eager_peak, _ = train(lambda loss: loss)
    assert_identical(actual, expected)
    assert peak <= tracesplit.last_split(fast).peak_bytes <= 1.01 * eager_peak
