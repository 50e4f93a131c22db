"""Cotangents with other strides than the plan's, for which backward is traced again."""

import functools
import types
import warnings

import pytest
import torch
from torch import nn

import tracesplit
from benchmarks.memory import peak_of
from tests.oracles import BUDGETS, mlp, rand, same_story
from tests.timings import nothing_learnt, seeded_times


@pytest.fixture(autouse=True)
def unknown_kernels():
    with nothing_learnt():
        yield


@pytest.mark.parametrize("budget", ["60%", "min"])
def test_an_expanded_cotangent_keeps_the_budget_on_the_first_call(budget):
    model, x = mlp(12), torch.randn(1024, 64)
    fast = tracesplit.compile(model, budget=budget)
    peak = peak_of(lambda: fast(x).sum().backward())
    split = tracesplit.last_split(fast)
    assert peak <= (split.peak_bytes if budget == "min" else 0.6 * split.eager_peak_bytes)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.filterwarnings("error:tracesplit")
def test_an_expanded_cotangent_keeps_the_smallest_budget_whatever_the_ops_times(seed):
    layers = [(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.2)) for _ in range(8)]
    model = nn.Sequential(*(layer for block in layers for layer in block), nn.Linear(64, 64))
    fast, x = tracesplit.compile(model, budget="min"), torch.randn(1024, 64)
    with seeded_times(seed):
        peak = peak_of(lambda: fast(x).sum().backward())
    assert peak <= tracesplit.last_split(fast).peak_bytes


def permuted_ones(like):
    return torch.ones(like.shape[::-1]).permute(*reversed(range(like.dim())))


def test_the_backward_for_a_permuted_cotangent_leaves_room_for_its_kernels_copies():
    """Measuring those kernels may not fit, and warns. It has its own thread, outside this peak."""
    model, x = mlp(12), torch.randn(1024, 64)
    fast = tracesplit.compile(model, budget="60%")
    with pytest.warns(UserWarning, match="other strides"):
        peak = peak_of(lambda: fast(x).backward(permuted_ones(x)))
    assert peak <= 0.6 * tracesplit.last_split(fast).eager_peak_bytes


@BUDGETS
@pytest.mark.filterwarnings("ignore:tracesplit")
def test_a_permuted_cotangent_rounds_as_in_eager_where_a_fake_kernel_has_other_strides(budget):
    def story(wrap):
        model, x = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64)), torch.randn(8, 64, 64)
        run, cotangent = wrap(model), permuted_ones(x).normal_()
        return [torch.autograd.grad(run(x), [*model.parameters()], cotangent) for _ in range(2)]

    same_story(story, budget)


@pytest.mark.only_on("cpu")  # oneDNN's LSTM
def test_an_lstm_keeps_its_budget_with_an_expanded_cotangent():
    model, x = nn.LSTM(32, 32, 4), torch.randn(32, 16, 32)
    fast = tracesplit.compile(lambda x: model(x)[0], budget="60%")
    fast(x)  # Tracing an LSTM runs its kernels.
    peak = peak_of(lambda: fast(x).sum().backward())
    assert peak <= 0.6 * tracesplit.last_split(fast).eager_peak_bytes


def same_with_permuted_cotangents(function, *leaves):
    def story(wrap):
        run, cotangent = wrap(function), permuted_ones(function()).normal_()
        return [torch.autograd.grad(run(), leaves, cotangent) for _ in range(2)]

    same_story(story, None)


def test_a_long_chain_of_wrong_fake_strides_is_corrected():
    sizes = [(32 + sum(range(20, width)), width) for width in range(20, 32)]
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(a, b), nn.LayerNorm(b)) for a, b in sizes)
    start = torch.randn(8, 9, 32)

    def function():
        x = start
        for block in blocks:
            x = torch.cat([x, block(x)], -1)
        return x

    same_with_permuted_cotangents(function, *blocks.parameters())


@torch.library.custom_op("tests::softmax_gradient", mutates_args=())
def softmax_gradient(grad: torch.Tensor, p: torch.Tensor) -> torch.Tensor:
    if not torch.allclose(p.sum(-1), torch.ones(())):
        raise ValueError("The rows must add up to one.")
    return (p * (grad - (grad * p).sum(-1, keepdim=True))).contiguous()


softmax_gradient.register_fake(lambda grad, p: torch.empty_like(grad))


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(p := x.softmax(-1))
        return p

    @staticmethod
    def backward(ctx, grad):
        return softmax_gradient(grad, *ctx.saved_tensors)


def test_a_custom_op_that_checks_its_data_is_corrected_on_real_data():
    x, bias = torch.randn(14, 15, 33), rand(33)
    same_with_permuted_cotangents(lambda: Softmax.apply(x + bias), bias)


class Spending(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.factors, ctx.scale = [2, 3, 5], 1
        return x + 1

    @staticmethod
    def backward(ctx, grad):
        ctx.scale *= 2
        return grad * ctx.factors.pop() * ctx.scale


def test_a_backward_that_changes_its_ctx_finds_it_as_forward_left_it():
    x = rand(4, 5, 6)
    same_with_permuted_cotangents(lambda: Spending.apply(x), x)


class Counting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.state = types.SimpleNamespace(runs=0)
        return x + 1

    @staticmethod
    def backward(ctx, grad):
        ctx.state.runs += 1
        return grad * ctx.state.runs


def test_a_backward_that_changes_an_object_on_its_ctx_is_not_traced_again():
    x = rand(4, 5, 6)
    same_with_permuted_cotangents(lambda: Counting.apply(x), x)
    _, y = tracesplit.compile(lambda: ((y := Counting.apply(x)).sum(), y), mode="traced")()
    with pytest.raises(tracesplit.TraceSplitError, match="changes an object on its ctx"):
        y.backward(torch.ones_like(y))


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, MemoryError])
def test_running_out_of_memory_while_recording_is_not_taken_for_an_untraceable_backward(error):
    class Failing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            if 0 in grad.stride():
                raise error("no room")
            return grad

    with pytest.raises(error, match="no room"):
        tracesplit.compile(lambda x: Failing.apply(x))(rand(8)).sum().backward()


@BUDGETS
@pytest.mark.filterwarnings("ignore:TF32", "error:tracesplit")
def test_a_switch_that_the_call_sets_holds_for_the_op_and_for_its_correction(budget):
    def story(wrap):
        conv = nn.Conv2d(8, 8, 3)

        def function(x):
            with torch.backends.mkldnn.flags(enabled=False):
                y = conv(x).roll(1, 2)  # Its fake kernel is wrong about channels-last strides.
            return torch.dropout(y, 0.5, True).sin().sum()

        x = torch.randn(4, 8, 32, 32).contiguous(memory_format=torch.channels_last)
        loss = wrap(function)(x)
        return loss, torch.autograd.grad(loss, conv.bias)

    same_story(story, budget)


def test_an_error_in_a_custom_backward_keeps_its_type_and_its_context():
    class Failing(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.sin())

        @staticmethod
        def backward(ctx, grad):
            try:
                return {}["key"]
            except KeyError:
                raise ValueError("mine")  # noqa: B904

    with pytest.raises(ValueError, match="mine") as raised:
        tracesplit.compile(lambda x: Failing.apply(x), mode="traced")(rand(8))
    assert isinstance(raised.value.__context__, KeyError)


def two_losses(width):
    """The second loss has large gradients, which do not fit beside what the first one saves."""
    trunk = mlp(12, 32, dropout=0.0)
    head = torch.nn.Sequential(torch.nn.Linear(32, width), torch.nn.Linear(width, width))

    def losses(x):
        hidden = trunk(x)
        return hidden.square().mean(), head(hidden.mean(0)).square().mean()

    def step(run, rows, which):
        x = torch.randn(rows, 32)
        trunk.zero_grad(), head.zero_grad()
        with warnings.catch_warnings(record=True, action="always") as caught:
            return peak_of(lambda: run(x)[which].backward()), len(caught)

    return losses, step


@pytest.mark.parametrize("wrap", [int, tracesplit.Budget])
@pytest.mark.parametrize("growth", [0, 1])
def test_steps_that_alternate_between_two_losses_pass_the_budget_only_with_a_warning(wrap, growth):
    losses, step = two_losses(384)
    fast = tracesplit.compile(losses, budget=wrap(limit := 1_500_000))
    steps = [step(fast, 400 + growth * i, i % 2) for i in range(10)]
    assert all(peak <= limit or warned for peak, warned in steps)
    assert max(peak for peak, _ in steps[6:]) <= limit


@pytest.mark.parametrize("wrap", [int, tracesplit.Budget])
@pytest.mark.parametrize("growth", [0, 1])
def test_one_backward_that_cannot_fit_refuses_one_call(wrap, growth):
    losses, step = two_losses(1024)
    fast = tracesplit.compile(
        lambda x: (lambda main, other: (main, other[None]))(*losses(x)), budget=wrap(1_500_000)
    )
    warned = [step(fast, 400 + growth * i, which)[1] for i, which in enumerate((0, 0, 1))]
    assert warned == [0, 0, 1]
    with pytest.raises(tracesplit.BudgetError):
        step(fast, 400, 0)
    assert step(fast, 400, 0)[0] <= 1_500_000


@pytest.mark.parametrize("retains", [False, True])
@pytest.mark.parametrize("growth", [0, 1])
def test_two_backwards_of_one_call_keep_the_budget_after_the_first_steps(retains, growth):
    towers, limit = nn.ModuleList([mlp(6, 64), mlp(6, 64)]), 800_000

    def losses(x):
        hidden = towers[0](x)
        return hidden.square().mean(), towers[1](hidden if retains else x).square().mean()

    fast, peaks, warned = tracesplit.compile(losses, budget=limit), [], []

    def step(x):
        first, second = fast(x)
        second.backward(retain_graph=retains)
        first.backward()

    for number in range(8):
        towers.zero_grad()
        with warnings.catch_warnings(record=True, action="always") as caught:
            peaks.append(peak_of(functools.partial(step, torch.randn(300 + growth * number, 64))))
        warned.append(bool(caught))
    assert max(peaks[:4]) <= limit or any(warned[:4])
    assert max(peaks[4:]) <= limit
