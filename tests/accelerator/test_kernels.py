"""Kernels that behave as those of CUDA and MPS do, mimicked on the stand-in."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tracesplit
from tests import standin
from tests.oracles import BUDGETS, assert_identical, rand, same_steps, step_peak

pytestmark = pytest.mark.only_on("standin")

aten = torch.ops.aten


def on_cpu(op):
    """The op's CPU kernel, for use inside a kernel that has taken its place."""

    def run(*args, **kwargs):
        moved = [arg.cpu() if isinstance(arg, torch.Tensor) else arg for arg in args]
        return op(*moved, **kwargs).to(args[0].device)

    return run


@pytest.mark.parametrize("exact", [True, False])
def test_batch_norms_backward_gets_the_reserve_that_its_forward_made(exact):
    reserves = set()

    def forward(x, *args):
        return *aten.native_batch_norm(x, *args), x.new_full((2048,), 7, dtype=torch.uint8)

    def backward(x, grad, weight, mean, variance, saved_mean, saved_scale, eps, reserve):
        reserves.add((reserve.numel(), int(reserve.sum())))
        statistics = mean, variance, saved_mean, saved_scale
        return aten.native_batch_norm_backward(grad, x, weight, *statistics, True, eps, [True] * 3)

    norms = nn.ModuleList(nn.BatchNorm2d(8) for _ in range(3))

    def function(x):
        for norm in norms:
            state = norm.weight, norm.bias, norm.running_mean, norm.running_var
            x = aten.cudnn_batch_norm(x.sin(), *state, True, 0.1, 1e-5)[0]
        return x.sin().mean()

    with standin.kernels(cudnn_batch_norm=forward, cudnn_batch_norm_backward=backward):
        fast = tracesplit.compile(function, budget="min", exact=exact)
        assert tracesplit.verify(fast, torch.randn(8, 8, 16, 16))
    assert reserves == {(2048, 7 * 2048)}


def test_no_kernel_is_given_indices_pivots_or_offsets_that_the_program_would_not_give_it():
    """On CUDA each of these checks is an assert that ends the process."""
    checks = []

    def repeat(counts, *, output_size=None):
        checks.append(int(counts.sum()) == output_size)
        return on_cpu(aten.repeat_interleave.Tensor)(counts, output_size=output_size)

    def solve(factors, pivots, *args, **kwargs):
        checks.append(bool((pivots > torch.arange(pivots.shape[-1], device=pivots.device)).all()))
        return on_cpu(aten.linalg_lu_solve.default)(factors, pivots, *args, **kwargs)

    def function(weight, counts, matrices):
        rows = weight.repeat_interleave(counts + 1, 0, output_size=10)
        factors, pivots, _ = torch.linalg.lu_factor_ex(matrices * 2)
        return rows.sum() + torch.linalg.lu_solve(factors, pivots, matrices).sum()

    with standin.kernels(**{"repeat_interleave.Tensor": repeat, "linalg_lu_solve": solve}):
        tracesplit.split(function, (rand(4, 8), torch.tensor([1, 2, 0, 3]), rand(3, 8, 8)))
    assert len(checks) > 2 and all(checks)


def shuffled_index_add():
    """With atomics, the terms are added in another order each time."""
    order = torch.Generator().manual_seed(0)

    def index_add(total, dim, index, source, *, alpha=1):
        shuffle = torch.randperm(len(index), generator=order, device="cpu").to(index.device)
        return on_cpu(aten.index_add.default)(total, dim, index[shuffle], source[shuffle])

    return standin.kernels(index_add=index_add)


@pytest.mark.parametrize("exact", [True, False])
def test_a_maximum_is_found_again_after_a_kernel_that_is_not_deterministic(exact):
    layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(6))
    sources, targets = torch.randint(1024, (2, 4096))

    def graph_network(x):
        total = 0
        for layer in layers:
            x = torch.zeros_like(x).index_add(0, targets, layer(x)[sources]).mul(0.25).tanh()
            total = total + x.view(16, -1, 32).amax(1).square().mean()
        return total

    x, fast = torch.randn(1024, 32), tracesplit.compile(graph_network, budget="min", exact=exact)
    with shuffled_index_add():
        grads = [
            torch.autograd.grad(run(x), [*layers.parameters()]) for run in (fast, graph_network)
        ]
    torch.testing.assert_close(*grads)


def test_backward_follows_the_experts_that_forward_picked():
    """All scores tie but for rounding, so each run of the sum picks other experts."""
    terms = torch.randn(64, 1, 1).expand(64, 256, 16).flatten(0, 1).contiguous().flatten()
    places = torch.arange(256 * 16).repeat(64)

    def route(experts):
        picked = torch.zeros(256 * 16).index_add(0, places, terms).view(256, 16).topk(2).indices
        return experts.gather(1, picked).sum(), torch.zeros(256, 16).scatter(1, picked, 1.0)

    experts = rand(256, 16)
    with shuffled_index_add():
        loss, chosen = tracesplit.compile(route, saved_budget="min", recompute=["aten.*"])(experts)
        loss.backward()
    assert_identical(experts.grad, chosen)


@BUDGETS
def test_an_op_with_a_kernel_on_the_device_alone_is_not_decomposed(budget):
    def forward(x, shape, weight, eps):
        scale = (x.double().square().mean(-1, keepdim=True) + eps).rsqrt()
        return (x * scale * weight).float(), scale.float()

    def backward(grad, x, shape, scale, weight, mask):
        normed, scaled = x * scale, grad * weight
        mean = (scaled * normed).mean(-1, keepdim=True)
        return (scaled - normed * mean) * scale, (grad * normed).sum(0)

    def function(x, weight):
        return aten._fused_rms_norm(x.sin(), [64], weight, 1e-6)[0].sin().mean()

    with standin.kernels(_fused_rms_norm=forward, _fused_rms_norm_backward=backward):
        same_steps(function, rand(256, 64), rand(64), budget=budget)


@BUDGETS
def test_a_pooling_backward_that_reads_its_input_gets_it(budget):
    def backward(grad, x, *options):
        indices = aten.max_pool2d_with_indices(x, *options[:-1])[1]
        return on_cpu(aten.max_pool2d_with_indices_backward)(grad, x, *options[:-1], indices)

    def function(x):
        return F.max_pool2d(x.sin(), 2, return_indices=True)[0].square().sum()

    with standin.kernels(max_pool2d_with_indices_backward=backward):
        same_steps(function, rand(2, 4, 16, 16), budget=budget)


def test_a_recurrent_layer_is_refused_before_cudnns_composite_runs(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: True)
    weights, state = [rand(24, 8), rand(24, 8)], torch.zeros(1, 2, 8)

    def layer(x):
        return torch.gru(x, state, weights, False, 1, 0.0, True, False, False)[0]

    with pytest.raises(tracesplit.TraceError, match=r"cuDNN's recurrent.*test_kernels\.py"):
        tracesplit.split(layer, (torch.randn(5, 2, 8),))


def test_cudnns_own_recurrent_op_is_refused():
    weights, state, flat = [rand(24, 8), rand(24, 8)], torch.zeros(1, 2, 8), torch.zeros(384)
    options = 3, 8, 0, 1, False, 0.0, True, False, [], None

    def layer(x):
        return aten._cudnn_rnn(x, weights, 2, flat, state, None, *options)[0]

    with pytest.raises(tracesplit.TraceError, match="cuDNN's recurrent"):
        tracesplit.split(layer, (torch.randn(5, 2, 8),))


def test_a_kernel_that_ran_out_of_memory_is_measured_once_there_is_room():
    conv, x = nn.Conv2d(8, 8, 7, padding=3), torch.randn(2, 8, 64, 64)
    with standin.capacity(8 * x.nbytes), pytest.raises(torch.OutOfMemoryError):
        tracesplit.split(conv, (x,))
    fast = tracesplit.compile(conv)
    assert 8 * x.nbytes < step_peak(fast, x) <= tracesplit.last_split(fast).peak_bytes


def test_cudnns_recurrent_op_runs_once_in_a_live_call():
    """Its dropout has a state of its own, so a second run would give other numbers."""
    weights, state, flat = [rand(24, 8), rand(24, 8)], torch.zeros(1, 2, 8), torch.zeros(384)
    options, runs = (3, 8, 0, 1, False, 0.0, True, False, [], None), []

    def forward(x, *rest):
        runs.append(None)
        reserve = torch.zeros(64, dtype=torch.uint8, device=x.device)
        return x * len(runs), state.clone(), state.new_empty(0), reserve, flat.clone()

    def backward(x, weights, stride, flat, hx, cx, output, grad, *rest):
        return grad * output, None, None, [weight.clone() for weight in weights]

    def function(x):
        y = aten._cudnn_rnn(x.sin(), weights, 2, flat, state, None, *options)[0]
        return y.cos().sin().sum()

    x, grads = rand(64, 2, 8), []
    with standin.kernels(_cudnn_rnn=forward, _cudnn_rnn_backward=backward):
        for run in (function, tracesplit.compile(function, saved_budget="min", mode="live")):
            runs.clear()
            grads.append(torch.autograd.grad(run(x), x))
            assert len(runs) == 1
    assert_identical(*grads)


def test_verify_allows_for_rounding_only_where_eager_differs_from_itself():
    places, x = torch.randint(4, (4096,)), rand(4096, 8)
    fast = tracesplit.compile(lambda x: torch.zeros(4, 8).index_add(0, places, x).sin().sum())
    assert not tracesplit.verify(fast, x).eager_varies
    with shuffled_index_add():
        result = tracesplit.verify(fast, x)
    assert result and "eager differs from itself" in str(result)
