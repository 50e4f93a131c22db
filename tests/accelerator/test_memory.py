"""The budget, as each device's own allocator sees it."""

import contextlib
import threading

import pytest
import torch
from torch import nn

import tracesplit
from benchmarks.memory import peak_of
from tests import standin
from tests.oracles import BUDGETS, assert_identical, backward, mlp, rand, same_story, step_peak

pytestmark = pytest.mark.only_on("standin", "cuda")


def test_the_readmes_example():
    def story(wrap):
        layers = (nn.TransformerEncoderLayer(128, 4, 512) for _ in range(8))
        model, x = nn.Sequential(*layers), torch.randn(128, 8, 128)
        run = wrap(model)
        peak = peak_of(lambda: run(x).square().mean().backward())
        assert (peak <= 2**26) == (run is not model)
        return [parameter.grad for parameter in model.parameters()]

    same_story(story, "64MiB")


@pytest.mark.only_on("standin")
def test_a_step_trains_on_a_device_that_eager_runs_out_of():
    model, x = mlp(12), torch.randn(2048, 64)
    room = step_peak(model, x) // 3
    model.zero_grad()
    with standin.capacity(room):
        with pytest.raises(torch.OutOfMemoryError):
            model(x)
        backward(tracesplit.compile(model, budget=room)(x))
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("depths", [(1, 12), (12, 1), (8, 8)])
def test_the_budget_holds_on_each_device_and_is_not_shared_between_them(
    depths, device, second_device
):
    first, second, x = mlp(depths[0]), mlp(depths[1]).to(second_device), torch.randn(1000, 64)
    parameters = [*first.parameters(), *second.parameters()]

    def function(x):
        return second(first(x).to(second_device)).square().mean()

    def step(run):
        torch.manual_seed(0)
        seen = []

        def both_passes():
            seen.append(torch.autograd.grad(run(x), parameters))

        seen.append(peak_of(lambda: seen.append(peak_of(both_passes, second_device)), device))
        states = [torch.get_device_module(d).get_rng_state(d) for d in (device, second_device)]
        return (seen[0], states), seen[1:]

    expected, eager_peaks = step(function)
    budget = max(eager_peaks) * 2 // 3
    fast = tracesplit.compile(function, budget=budget)
    actual, peaks = step(fast)
    assert_identical(actual, expected)
    split = tracesplit.last_split(fast)
    assert 0.8 * budget < max(peaks) <= split.peak_bytes <= budget
    assert sum(split.report().to_dict()["at_peak"]["bytes_by_kind"].values()) == split.peak_bytes


def replicas(module, devices):
    """What `nn.DataParallel` makes for each call. Its own helper works on CUDA alone."""
    for device in devices:
        copies = {each: each._replicate_for_data_parallel() for each in module.modules()}
        for original, copy in copies.items():
            for name, child in original.named_children():
                setattr(copy, name, copies[child])
            for name, parameter in original.named_parameters(recurse=False):
                setattr(copy, name, parameter.to(device, copy=True))
        yield copies[module]


def test_data_parallel_replicas_keep_the_budget(device, second_device, traces):
    model, devices = mlp(8, dropout=0.0), (device, second_device)
    shards = [torch.randn(1000, 64, device=each) for each in devices]

    def step(module):
        losses = {}

        def run(replica, x):
            losses[x.device] = replica(x).square().mean().to(device)

        pairs = zip(replicas(module, devices), shards, strict=True)
        threads = [threading.Thread(target=run, args=pair) for pair in pairs]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
        grads.append(torch.autograd.grad(sum(map(losses.get, devices)), [*model.parameters()]))

    grads = []
    eager = peak_of(lambda: step(model), second_device)
    fast = tracesplit.compile(model, budget=eager // 2)
    peaks = [peak_of(lambda: step(fast), second_device) for _ in range(3)]
    assert max(peaks) < 0.75 * eager and len(traces()) == 2  # The loss is outside the budget.
    assert_identical(grads[-1], grads[0])


@BUDGETS
def test_small_tensors_and_literals_take_whole_blocks(budget):
    def function(x):
        for number in range(20):
            x = (x * torch.tensor([1.0, 2.0, number])).sin()
        return x.sum()

    fast = tracesplit.compile(function, budget=budget)
    assert step_peak(fast, rand(3)) <= tracesplit.last_split(fast).peak_bytes


@pytest.mark.only_on("standin")
@pytest.mark.parametrize("workspace", [2**20, 2**23])
def test_the_workspace_that_matmuls_keep_counts_in_the_first_step_or_warns(workspace):
    model, x, budget = mlp(16), torch.randn(1024, 64), 6 * 2**20
    fast, fits = tracesplit.compile(model, budget=budget), workspace < budget
    warning = contextlib.nullcontext() if fits else pytest.warns(match="16.0 MiB.*workspace")
    with standin.blas_workspace(workspace):
        with warning:
            first = step_peak(fast, x)
        model.zero_grad()
        assert (first <= budget) == fits and step_peak(fast, x) <= budget


@pytest.mark.only_on("standin")
def test_a_live_call_makes_room_for_the_workspace_of_its_first_matmul():
    model, x, budget = mlp(16), torch.randn(1024, 64), 6 * 2**20
    with standin.blas_workspace(2**20):
        peak = step_peak(tracesplit.compile(model, budget=budget, mode="live"), x)
    assert budget - 2**19 < peak <= budget


def test_verify_sees_the_peak_of_both_threads():
    model, x = mlp(8), torch.randn(1024, 64)
    fast = tracesplit.compile(model, budget="min")
    fast(x)
    # First, since verify's gradients can be freed late, which would lower the next step's figure.
    peak = step_peak(fast, x)
    result = tracesplit.verify(fast, x)
    assert result and result.measured_peak_bytes == peak


def test_planning_leaves_the_callers_peak_statistic_alone():
    torch.empty(2**26, dtype=torch.uint8)
    before = torch.accelerator.max_memory_allocated()
    tracesplit.split(nn.Linear(8, 8), (torch.randn(4, 8),))
    assert torch.accelerator.max_memory_allocated() >= before >= 2**26


def test_save_on_cpu_takes_the_saved_tensors_off_the_device():
    model, x = mlp(8, 256), torch.randn(1024, 256)
    fast = tracesplit.compile(model)
    fast(x).sum().backward()
    before = torch.accelerator.memory_allocated()
    with torch.autograd.graph.save_on_cpu():
        output = fast(x)
    assert torch.accelerator.memory_allocated() - before <= output.nbytes
    output.sum().backward()


@pytest.mark.parametrize("budget", [None, "50%", "min"])
def test_dropout_replays_and_the_budget_holds(budget):
    def story(wrap):
        model, x = mlp(8, 128), torch.randn(2048, 128)
        run = wrap(loss := lambda x: model(x).square().mean())
        peak = step_peak(run, x)
        assert run is loss or peak <= tracesplit.last_split(run).peak_bytes
        return [parameter.grad for parameter in model.parameters()]

    same_story(story, budget)


@pytest.mark.only_on("standin")
@pytest.mark.parametrize("depth", [2, 12])
@pytest.mark.parametrize("budget", ["min", "auto"])
def test_a_steady_step_waits_for_the_device_once_at_most(budget, depth):
    layers = ((nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Dropout()) for _ in range(depth))
    model, x = nn.Sequential(*(each for layer in layers for each in layer)), torch.randn(512, 64)
    fast = tracesplit.compile(model, budget=budget)
    ours, eagers = (
        [standin.waits_of(lambda run=run: run(x).square().mean().backward()) for _ in range(3)][-1]
        for run in (fast, model)
    )
    assert ours - eagers == (budget == "min")


@pytest.mark.only_on("standin")
@pytest.mark.parametrize("mode", ["traced", "live"])
def test_workspace_is_measured_with_an_allocator_that_keeps_no_totals(mode):
    conv, x = nn.Conv2d(8, 8, 7, padding=3), torch.randn(2, 8, 64, 64)
    fast = tracesplit.compile(conv, budget="1GiB", mode=mode)
    torch.ops.standin.keep_totals(False)
    try:
        peak = [step_peak(fast, x) for _ in range(3)][-1]
    finally:
        torch.ops.standin.keep_totals(True)
    assert 8 * x.nbytes < peak <= 1.05 * tracesplit.last_split(fast).peak_bytes


@pytest.mark.only_on("standin")
def test_a_live_call_runs_on_where_the_workspace_of_matmuls_takes_its_whole_budget():
    fast, x = tracesplit.compile(mlp(), budget="1MiB", mode="live"), torch.randn(256, 64)
    with standin.blas_workspace(2**19):
        with pytest.warns(UserWarning, match="BLAS has taken 1.0 MiB"):
            step_peak(fast, x)
        assert step_peak(fast, x) <= 2**20


@pytest.mark.only_on("standin")
def test_a_live_call_does_not_learn_the_workspace_of_a_kernels_first_run():
    tuned = set()

    def tuning(x, dims):
        torch.empty(2**26 * (x.shape not in tuned), dtype=torch.uint8, device=x.device)
        tuned.add(x.shape)
        return x.clone()

    fast = tracesplit.compile(lambda x: x.flip(0).sin().sum(), budget="1MiB", mode="live")
    with standin.kernels(flip=tuning):
        with pytest.warns(UserWarning, match="flip.* passed the budget"):
            step_peak(fast, rand(64, 64))
        assert max(step_peak(fast, rand(64, 64)) for _ in range(3)) <= 2**20
