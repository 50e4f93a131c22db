"""Registered ops are rerun if they are pure, and chunked if they also work by rows."""

import copy
import itertools
import random

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import tracesplit
from benchmarks.memory import peak_of
from tests.oracles import assert_identical, distance, forced_chunking, rand, same_story, step_peak

numbers, python_random = itertools.count(), random.Random()


def registered(kernel):
    """Returns an op of two tensors, whose result is like the first, with a rule for backward."""
    name = f"custom_op_tests::op{next(numbers)}"
    op = torch.library.custom_op(
        name, kernel, mutates_args=(), schema="(Tensor x, Tensor w) -> Tensor"
    )
    op.register_fake(lambda x, w: torch.empty_like(x))
    op.register_autograd(lambda ctx, grad: (grad, None))
    return op


def layers(op, weight, depth=8):
    def function(x):
        for _ in range(depth):
            x = op(x, weight).sin()
        return x.mean()

    return function


@pytest.mark.parametrize("mode", ["traced", "live"])
def test_a_pure_op_is_rerun_with_no_option(mode):
    function, x = layers(registered(lambda x, w: x * w), torch.randn(64), 16), rand(512, 64)
    fast = tracesplit.compile(function, budget=11 * x.nbytes, mode=mode)
    assert max(step_peak(fast, x) for _ in "ab") <= 11 * x.nbytes
    assert_identical(*(torch.autograd.grad(run(x), x) for run in (fast, function)))


IMPURE = {
    "draws": lambda x, w: x + torch.rand_like(x),
    "draws in vain": lambda x, w: x + 0 * torch.rand_like(x),
    "has its own generator": lambda x, w: x + python_random.random(),
}


@pytest.mark.parametrize("mode", ["traced", "live"])
@pytest.mark.parametrize("name", IMPURE)
def test_any_other_op_runs_once(name, mode):
    op, results = registered(IMPURE[name]), []

    def function(x):
        made = [x := op(x.cos(), weight) for _ in range(4)]
        return sum(each.sin().sum() for each in made[-1:]), [each.clone() for each in made]

    weight, x = torch.randn(64), rand(256, 64)
    fast = tracesplit.compile(function, budget="min", mode=mode)
    fast(x)
    for run in (fast, function):
        torch.manual_seed(0), python_random.seed(0)
        results.append((torch.autograd.grad(run(x)[0], x), torch.rand(1)))
    assert_identical(*results)


def test_an_op_that_is_impure_for_some_arguments():
    @torch.library.custom_op(f"custom_op_tests::op{next(numbers)}", mutates_args=())
    def drop(x: Tensor, p: float) -> Tensor:
        return F.dropout(x, p).clone()

    drop.register_fake(lambda x, p: torch.empty_like(x))
    drop.register_autograd(lambda ctx, grad: (grad, None))

    def story(wrap):
        function = layers(lambda x, _: drop(drop(x, 0.0).cos(), 0.25), None)
        return torch.autograd.grad(wrap(function)(x := rand(256, 64)), x)

    same_story(story, "min")


@pytest.mark.parametrize("budget", [None, "min"])
@pytest.mark.parametrize("has_rule", [False, True])
def test_a_kernel_runs_under_the_callers_autocast(has_rule, budget, device):
    op = registered(lambda x, w: (x @ w) * 1.001)
    if has_rule and device.type not in ("cpu", "cuda"):
        pytest.skip("torch takes rules only for these devices")
    if has_rule:
        op.register_autocast(device.type, torch.float32)

    def story(wrap):
        run, seen = wrap(layers(op, torch.randn(64, 64) / 8, 3)), []
        for rows, is_on in ((64, True), (48, True), (56, True), (56, False)):
            with torch.autocast(device.type, torch.bfloat16, is_on):
                loss = run(x := rand(rows, 64))
            seen += [loss, *torch.autograd.grad(loss, x)]
        return seen

    same_story(story, budget)


def test_an_op_that_starts_to_draw_later():
    op = registered(lambda x, w: x + torch.rand_like(x) * w if w.any() else x.clone())

    def story(wrap):
        run, x = wrap(layers(op, scale := torch.zeros(64))), rand(256, 64)
        first = torch.autograd.grad(run(x), x)
        scale.add_(1)
        return first, torch.autograd.grad(run(x), x)

    same_story(story, "min")


BY_ROWS = {
    "matmul": (lambda x, w: x @ w, True),
    "softmax of a row": (lambda x, w: (x @ w).softmax(-1), True),
    "softmax of a column": (lambda x, w: (x @ w).softmax(0), False),
    "running sum": (lambda x, w: x.cumsum(0) / 9, False),
    "one scale": (lambda x, w: (x * 127 / x.abs().max()).round() * x.abs().max() / 127, False),
    "by position": (lambda x, w: x + torch.arange(len(x), device=x.device)[:, None] / 99, False),
    "dilated": (lambda x, w: x + F.pad(x, (0, 0, 99, 0))[: len(x)], False),
    "by count": (lambda x, w: x * (1 + 1 / len(x)), False),
    "behind a weight of zero": (lambda x, w: x + w[0, 0] * x.mean(0), False),
}


@pytest.mark.parametrize("name", BY_ROWS)
def test_an_op_is_chunked_if_its_rows_are_independent(name):
    kernel, is_chunked = BY_ROWS[name]
    op, weight, x = registered(kernel), torch.zeros(32, 32), rand(256, 32)

    def function(x):
        return op(x.cos(), weight).sin().square().sum()

    with forced_chunking(0):
        fast = tracesplit.compile(function, budget="min", exact=False)
        fast(x)
    weight.normal_()
    assert distance(*(torch.autograd.grad(run(x), x)[0] for run in (fast, function))) < 1e-5
    lines = str(tracesplit.last_split(fast).forward_trace).splitlines()
    assert any("custom_op_tests" in n and n.startswith(" " * 8) for n in lines) == is_chunked


def _scores(q, k):
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
    return scores + torch.full_like(scores, -torch.inf).triu(1)


@torch.library.custom_op("custom_op_tests::flash", mutates_args=())
def flash(q: Tensor, k: Tensor, v: Tensor, p: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """As flash-attn 2's, it also returns the logsumexp, an empty mask and an unused seed."""
    scores, seed = _scores(q, k), torch.tensor([next(numbers), 0], device=q.device)
    out = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v).contiguous()
    return out, scores.logsumexp(-1), q.new_empty(0), seed


@flash.register_fake
def _(q, k, v, p):
    sums = q.new_empty(q.shape[0], q.shape[2], q.shape[1])
    return q.new_empty(q.shape), sums, q.new_empty(0), q.new_empty(2, dtype=torch.long)


@torch.library.custom_op("custom_op_tests::flash_backward", mutates_args=("dq", "dk", "dv"))
def flash_backward(grad: Tensor, saved: list[Tensor], dq: Tensor, dk: Tensor, dv: Tensor) -> Tensor:
    q, k, v, out, sums, _ = saved
    weights, totals = (_scores(q, k) - sums[..., None]).exp(), (grad * out).sum(-1).mT.contiguous()
    scores = weights * (torch.einsum("bqhd,bkhd->bhqk", grad, v) - totals[..., None])
    dq.copy_(torch.einsum("bhqk,bkhd->bqhd", scores, k) / q.shape[-1] ** 0.5)
    dk.copy_(torch.einsum("bhqk,bqhd->bkhd", scores, q) / q.shape[-1] ** 0.5)
    dv.copy_(torch.einsum("bhqk,bqhd->bkhd", weights, grad))
    return totals


flash_backward.register_fake(lambda grad, saved, *grads: torch.empty_like(saved[4]))


class Flash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v):
        out, sums, _, seed = flash(q, k, v, 0.0)
        ctx.save_for_backward(q, k, v, out, sums, seed)
        return out

    @staticmethod
    def backward(ctx, grad):
        grads = [torch.empty_like(each) for each in ctx.saved_tensors[:3]]
        flash_backward(grad, list(ctx.saved_tensors), *grads)
        return tuple(grads)


class Attention(nn.Linear):
    def forward(self, x):
        return x + Flash.apply(*super().forward(x).unflatten(2, (3, 2, -1)).unbind(2)).flatten(2)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 64, 64) / 8)

    def forward(self, x):
        rows = x.flatten(0, 1)
        ends = torch.stack([(rows[:, 0] > 0).sum(), (rows[:, 0] == rows[:, 0]).sum()]).int()
        return F.grouped_mm(rows, self.weight.mT, offs=ends).view_as(x).sin()


@pytest.mark.parametrize("block", [lambda: Attention(64, 192), Experts], ids=["flash", "grouped"])
def test_kernels_of_large_models_are_traced_and_rerun_at_any_length(block, traces):
    model = nn.Sequential(*(block() for _ in range(9)))
    batches, results, peaks = [torch.randn(32, n, 64) for n in (12, 9, 16, 11)], [], []
    for run in (tracesplit.compile(copy.deepcopy(model), budget="min", mode="traced"), model):
        for x in batches:
            peak = peak_of(lambda run=run, x=x: run(x).square().mean().backward())
        results.append([weight.grad for weight in run.parameters()])
        peaks.append(peak)
    assert_identical(*results)
    assert len(traces()) == 2 and peaks[0] < 0.75 * peaks[1]
