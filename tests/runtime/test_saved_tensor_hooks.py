"""Under the user's saved-tensor hooks, backward unpacks each value when it first reads it."""

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

import tracesplit
from benchmarks.memory import peak_of
from tests.oracles import assert_identical, mlp, same_story

MIB = 2**20


def off_device(unpacked=None):
    """NumPy's memory stands for the host, since torch's allocator does not count it."""
    device = torch.get_default_device()

    def unpack(array):
        if unpacked is not None:
            unpacked.append(id(array))
        return torch.tensor(array, device=device)

    return saved_tensors_hooks(lambda tensor: tensor.detach().cpu().numpy().copy(), unpack)


def frozen():
    model = nn.Sequential(*(m for _ in range(16) for m in (nn.Linear(512, 512), nn.Tanh())))
    model.requires_grad_(False)[0].bias.requires_grad_()
    return model


def test_frozen_weights_come_back_one_at_a_time():
    model, unpacked = frozen(), []
    loss = lambda x: model(x).square().mean()  # noqa: E731
    fast = tracesplit.compile(loss, budget=3 * MIB)

    def step(run, x):
        with off_device(unpacked):
            value = run(x)
        model[0].bias.grad = None
        unpacked.clear()
        value.backward()

    fast(torch.randn(32, 512)).backward()  # A plan without hooks must not serve.
    for rows in (32, 40, 24):
        x = torch.randn(rows, 512)
        peak = peak_of(lambda x=x: step(fast, x))
        assert MIB < peak <= tracesplit.last_split(fast).peak_bytes <= 3 * MIB
        assert len(unpacked) == len(set(unpacked)) >= 15
        gradient = model[0].bias.grad
        step(loss, x)
        assert_identical(gradient, model[0].bias.grad)
    split = tracesplit.last_split(fast)
    assert sum(value.nbytes for value in split.saved_values) == split.saved_bytes
    facts = split.report().to_dict()
    assert sum(facts["at_peak"]["bytes_by_kind"].values()) == split.peak_bytes
    assert "peak" in str(split.report()) and "<svg" in split.report().html()


def test_a_budget_below_one_unpacked_weight_is_refused():
    model, x = frozen(), torch.randn(8, 512)
    fast = tracesplit.compile(lambda x: model(x).sum(), budget=MIB // 2)
    fast(x).backward()
    with off_device(), pytest.raises(tracesplit.BudgetError):
        fast(x)


@pytest.mark.parametrize("copies", [False, True])
def test_two_calls_and_two_backwards_equal_eager(copies):
    def story(wrap):
        model = nn.Sequential(nn.BatchNorm1d(64), mlp(), nn.BatchNorm1d(64))
        run, x = wrap(model), torch.randn(32, 64, requires_grad=True)
        with off_device() if copies else saved_tensors_hooks(torch.Tensor.detach, lambda t: t):
            first = run(x.sin())
            run(x)  # It changes the statistics that the first call has saved.
        first.backward(torch.ones_like(first), retain_graph=True)
        first.backward(first.detach())
        return x.grad, [p.grad for p in model.parameters()]

    same_story(story, "min", ["traced"])


def test_an_input_that_changes_under_a_hook_that_keeps_it_is_noticed():
    model, x = mlp(6, 128), torch.randn(256, 128)
    fast = tracesplit.compile(lambda x: model(x.sin()), recompute=["aten.sin"])
    with saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
        output = fast(x)
    x.data.add_(1)
    with pytest.raises(tracesplit.TraceSplitError, match="was modified"):
        output.backward(torch.ones_like(output))


def test_a_second_backward_raises_as_in_eager():
    with off_device():
        loss = tracesplit.compile(lambda x: x.sin().sum())(torch.randn(8, requires_grad=True))
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


@pytest.mark.parametrize("size", ["50%", "min", "auto", 0, -1, 1.5, True, "12 parsecs"])
def test_a_bad_size_for_offload_is_refused(size):
    with pytest.raises((TypeError, ValueError), match="is not a size"):
        tracesplit.compile(mlp(), offload=size)


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("mode", ["traced", "live"])
def test_offload_says_once_that_it_does_nothing_on_the_cpu(mode):
    fast = tracesplit.compile(mlp(), budget="min", offload="1GiB", mode=mode)
    with pytest.warns(UserWarning, match="offload does nothing on cpu") as caught:
        for _ in range(2):
            (output := fast(torch.randn(64, 64))).backward(torch.ones_like(output))
    assert len(caught) == 1


HOOKS = {
    "same tensor": lambda: saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor),
    "copied late": lambda: saved_tensors_hooks(lambda tensor: [tensor], lambda box: box[0].clone()),
    "copied": off_device,
}


@pytest.mark.parametrize("hooks", HOOKS)
@pytest.mark.parametrize("budget", [None, "min"])
def test_data_that_is_assigned_before_backward_is_read_as_in_eager(hooks, budget):
    def story(wrap):
        model, gain = nn.Sequential(mlp(), nn.LayerNorm(64), mlp()), torch.rand(64)
        with HOOKS[hooks]():
            loss = wrap(lambda x: (model(x) * gain).sin().sum())(torch.randn(256, 64))
        for tensor in (*model.parameters(), gain):
            tensor.data = tensor.data * 0.5
        loss.backward()
        return [p.grad for p in model.parameters()]

    same_story(story, budget, ["traced"])


def test_an_assigned_weight_that_eager_saves_in_two_ways_is_refused():
    weight, x = torch.randn(8, 8, requires_grad=True), torch.randn(8, 8, requires_grad=True)
    with HOOKS["same tensor"]():
        loss = tracesplit.compile(lambda x: (x @ weight.t() * weight).sum())(x)
    weight.data = weight.data * 2
    with pytest.raises(tracesplit.TraceSplitError, match="was assigned"):
        loss.backward()
