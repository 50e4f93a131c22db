"""One trace serves every value of a float that changes, or else the float is pinned."""

import functools
import json
import math
import re
from unittest import mock

import numpy
import pytest
import torch
from torch import nn

import tracesplit
from tests.oracles import (
    assert_identical,
    backward,
    distance,
    forced_chunking,
    mlp,
    rand,
    same_story,
)
from tracesplit import pipeline

VALUES = (0.3, 0.7, 0.1, 1 / 3)
EDGES = (1.0, 0.0, -0.0, -2.5, math.inf, math.nan)


def same_for_all(function, values=VALUES, dtype=torch.float32, budget=None):
    """Calls `function(x, w)` for all values, and only then runs their backwards."""

    def story(wrap):
        run, xs = wrap(function), [rand(4, 8, dtype=dtype) for _ in values]
        results = [run(x, w) for x, w in zip(xs, values, strict=True)]
        grads = [backward(result, [x]) for result, x in zip(results, xs, strict=True)]
        return results, grads

    same_story(story, budget, modes=["traced"])


def operands(x, w):
    y = x.sin()
    return (
        *(x * w, w * y, x + w, w + x, x - w, w - x, x / w, w / x, torch.div(w, y)),
        *(torch.add(x, y, alpha=w), x.sub(y, alpha=w), torch.addcmul(x, x, y, value=w)),
        *(x.clamp(-w, w), x.clamp_min(w), y.clip(max=w), x.masked_fill(y > w, w), x * (w <= y)),
        *(torch.lerp(x.detach(), y, w), x.cos().mul_(w).add_(w), x.addcdiv(y, x, value=w)),
        x * ((1 - w) * 0.5 + 2 / (3 + w * w) - max(w, 0.05)),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_scalar_operands_need_no_new_trace(dtype, traces):
    same_for_all(lambda x, w: torch.stack(operands(x, w)), dtype=dtype)
    assert len(traces()) == 2


def test_special_values_and_the_branches_of_autograd():
    same_for_all(lambda x, w: torch.add(x * w, x.sin(), alpha=w).clamp(max=w), (*VALUES, *EDGES))


def test_a_comparison_is_a_condition(traces):
    same_for_all(lambda x, w: x * w if w > 0.5 else x / w, (0.6, 0.7, 0.2, 0.9, 0.1, 0.5))
    assert len(traces()) == 3 and "(w > 0.5) is True no longer holds" in traces()[2]


def _or_else(function, x):
    try:
        return function()
    except (TypeError, ZeroDivisionError):
        return x.cos()


@functools.cache
def _halved(number):
    return number / 2


OTHER_USES = {
    "math": lambda x, w: x * math.exp(w) * w**2 * round(w, 1) * abs(w),
    "text": lambda x, w: x * len(f"{w}"),
    "a key": lambda x, w: x * {0.1: 2}.get(w, 3),
    "NumPy": lambda x, w: x * numpy.exp(w),
    "a cache": lambda x, w: x * _halved(w),
    "dropout": lambda x, w: nn.functional.dropout(x, w),
    "a shape": lambda x, w: x.sum() * torch.arange(0, 1, w),
    "an exponent": lambda x, w: x.abs() ** w,
    "lerp": lambda x, w: x.lerp(x.sin(), w),
    "a tensor": lambda x, w: x * torch.tensor([w]),
    "sum": lambda x, w: x.double() * sum([w, 1e16, -1e16]),
    "a long formula": lambda x, w: x * functools.reduce(lambda a, _: a * w, range(300), 1e100),
    "C that takes no symbol": lambda x, w: _or_else(lambda: x * len(json.dumps(w)), x),
    "a division by zero": lambda x, w: _or_else(lambda: x * (1 / (w - 0.1)), x),
    "types": lambda x, w: x * w if type(w) is float and isinstance(w, float) else x,
}


@pytest.mark.parametrize("name", OTHER_USES)
def test_other_uses_do_as_in_eager(name):
    same_for_all(OTHER_USES[name], VALUES[:3])
    assert type(_halved(0.7)) is float


def test_an_integer_may_take_the_place_of_a_float():
    same_for_all(lambda x, w: (x * w, x.long() * w), (0, 0.5, 1.0, 1, 2, 2.0))


def test_a_pinned_float_leaves_the_other_symbols_free(traces, caplog):
    def function(x, w, p):
        return nn.functional.dropout(x, p) * w

    def story(wrap):
        run = wrap(function)
        return [run(rand(3 + i, 4), 0.1 * i, (0.1, 0.2, 0.3)[i % 3]) for i in range(9)]

    same_story(story, None, modes=["traced"])
    line = function.__code__.co_firstlineno + 1
    assert re.search(rf"is pinned to 0.2 at .*floats.py:{line}", caplog.text)
    assert len(traces()) == 4


class Scheduled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.beta, self.log = nn.ModuleList(mlp(1, 32) for _ in range(3)), 0.9, {}

    def forward(self, x):
        for layer in self.layers:
            x = layer(x * self.beta).div(1 + self.beta).tanh()
        self.beta *= 0.9
        self.log["rest"] = 1 - self.beta
        return x.square().mean(), self.beta


def test_reruns_use_their_own_calls_float_and_no_symbol_is_left(traces):
    def story(wrap):
        model = Scheduled()
        model.log["rest"], run = 0.0, wrap(model)
        results = [run(rand(64, 32)) for _ in range(5)]
        sum(loss for loss, _ in results).backward()
        assert {type(n) for n in (model.beta, model.log["rest"], results[1][1])} == {float}
        assert run is model or "rng.floats" in str(tracesplit.last_split(run).backward_trace)
        return results, model.beta, model.log, [p.grad for p in model.parameters()]

    same_story(story, "min", modes=["traced"])
    assert len(traces()) == 2


def test_a_new_value_is_neither_planned_nor_generated():
    fast = tracesplit.compile(lambda x, w: (x * w).sin().sum(), budget="1MiB")
    for length, w in [(4, 0.1), (5, 0.2)]:
        fast(rand(length, 4), w).backward()
    with mock.patch("tracesplit.dispatch.cached_trace.CachedTrace.chain_for") as choose:
        fast(rand(5, 4), 0.3).backward()
    with mock.patch.object(pipeline, "plan") as plan, mock.patch.object(pipeline, "lower") as lower:
        fast(rand(6, 4), 0.4).backward()
    assert not (choose.called or plan.called or lower.called)


def _penalty(results, x):
    (slope,) = torch.autograd.grad(results[0], x, create_graph=True)
    return torch.autograd.grad(slope.sum(), x)


BACKWARDS = {
    "from another output": lambda results, x: torch.autograd.grad(results[1].sum(), x),
    "create_graph": _penalty,
}


@pytest.mark.filterwarnings("ignore:tracesplit")
@pytest.mark.parametrize("growth", [0, 1])
@pytest.mark.parametrize("name", BACKWARDS)
def test_an_unplanned_backward_uses_its_own_calls_float(name, growth, traces):
    def function(x, w):
        y = torch.add(w, (x * w).clamp(max=w), alpha=w) / w
        return y.sin().sum(), y.cos() * w

    def story(wrap):
        run, xs = wrap(function), [rand(4 + growth * i, 8) for i in range(6)]
        calls = [(run(x, w), x) for x, w in zip(xs, VALUES, strict=False)]
        grads = [BACKWARDS[name](*call) for call in calls]
        return grads, [BACKWARDS[name](run(x, w), x) for x, w in [(xs[4], 0.8), (xs[5], 0.9)]]

    same_story(story, None, modes=["traced"])
    # Under create_graph, each new size needs a trace.
    assert len(traces()) == (4 if growth and name == "create_graph" else 2)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.w = -w
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * (math.exp(ctx.w) if torch.is_grad_enabled() else ctx.w), None


@pytest.mark.filterwarnings("ignore:tracesplit")
def test_a_float_on_a_ctx_is_pinned():
    def story(wrap):
        run, x = wrap(lambda x, w: Reversed.apply(x, w).sin().sum()), rand(4, 8)
        return [torch.autograd.grad(run(x, w), x, create_graph=True) for w in VALUES]

    same_story(story, None, modes=["traced"])


@pytest.mark.filterwarnings("ignore:tracesplit")
def test_a_backward_that_pins_a_float_after_the_guard_raises():
    def factor(ctx):
        return math.exp(ctx.w)

    class Hidden(Reversed):
        @staticmethod
        def backward(ctx, grad):
            return grad * (factor(ctx) if torch.is_grad_enabled() else 1), None

    fast, x = tracesplit.compile(lambda x, w: Hidden.apply(x, w).sum()), rand(4, 8)
    losses = [fast(x, w) for w in VALUES]
    with pytest.raises(tracesplit.TraceSplitError, match="needs the value of a float"):
        torch.autograd.grad(losses[-1], x, create_graph=True)


@pytest.mark.filterwarnings("ignore:tracesplit")
@pytest.mark.parametrize("values", [VALUES, (3, 7, 5, 4)])
def test_state_that_a_custom_backward_reads_is_pinned(values):
    state = {}

    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad * state["w"])

    def story(wrap):
        run, grads = wrap(lambda x: Scaled.apply(x)), []
        for step, state["w"] in enumerate(values):
            x, cotangent = rand(4, 8), torch.ones(8, 4).t() if step > 1 else torch.ones(4, 8)
            grads += torch.autograd.grad(run(x), x, cotangent)
        return grads

    same_story(story, None, modes=["traced"])


def test_a_split_and_an_evicted_call_keep_their_float():
    body = mlp(2, 64, 0.0)

    def function(x, w):
        return body(x * w).square().mean() * w

    fast, x = tracesplit.compile(function, budget=tracesplit.Budget("1GiB")), rand(256, 64)
    grads = []
    for w in VALUES:
        loss = fast(x, w)
        freed = loss.grad_fn.state[0].rng.eviction.drop()
        grads.append(torch.autograd.grad(loss, x))
    expected = [torch.autograd.grad(function(x, w), x) for w in VALUES]
    assert freed
    assert_identical(grads, expected)
    split = tracesplit.last_split(fast)
    assert str(split.report()) and tracesplit.verify(fast, x, 0.6)
    loss, saved = split.forward(x, VALUES[2])
    assert_identical(split.backward(saved, torch.ones_like(loss)).args[:1], expected[2])


def test_chunks_take_the_float(traces):
    head, labels = nn.Linear(16, 512, dtype=torch.float64), torch.randint(512, (64,))

    def loss(x, t):
        return nn.functional.cross_entropy(head(x) / t, labels) * (1 - t)

    with forced_chunking(1):
        fast, x = tracesplit.compile(loss, budget="min", exact=False), rand(64, 16).double()
        for t in VALUES:
            assert distance(*(torch.autograd.grad(run(x, t), x)[0] for run in (fast, loss))) < 1e-12
    assert "for chunk in range(" in str(tracesplit.last_split(fast).forward_trace)
    assert len(traces()) == 2
