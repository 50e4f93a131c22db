"""Loops of many steps, whose carried state is not among what eager saves."""

import gc
import sys

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tracesplit
from tests.oracles import BUDGETS, mlp, on_cpu_only, rand, same_steps, step_peak
from tests.timings import seeded_times
from tracesplit.ir import interpreter

STEPS = 48


def advance(x, v, stiffness, steps):
    for _ in range(steps):
        v = 0.99 * v + 0.02 * (stiffness * x.tanh() - x.flip(0))
        x = x + 0.02 * v
    return x, v


def simulate(x, stiffness, steps=STEPS):
    return advance(x, torch.zeros_like(x), stiffness, steps)[0].square().mean()


@pytest.mark.only_on("cpu")
def test_the_smallest_plan_is_below_every_even_spacing_of_checkpoints_whatever_the_times():
    def by_hand(x, stiffness, spacing):
        v = torch.zeros_like(x)
        for _ in range(STEPS // spacing):
            x, v = checkpoint(advance, x, v, stiffness, spacing, use_reentrant=False)
        return x.square().mean()

    x, peaks = torch.randn(4096), []
    best = min(step_peak(by_hand, x, rand(4096), spacing) for spacing in (2, 4, 6, 8, 12, 16, 24))
    for seed in range(4):
        with seeded_times(seed):
            peaks.append(step_peak(tracesplit.compile(simulate, budget="min"), x, rand(4096)))
    assert max(peaks) <= min(best, 1.05 * min(peaks))


@BUDGETS
@pytest.mark.slow
@pytest.mark.only_on("cpu")
def test_a_trace_that_is_searched_coarsely_and_compiled_in_pieces(budget):
    same_steps(lambda x, k: simulate(x, k, 400), rand(512), rand(512), budget=budget, steps=1)


def guarded_loop(x, weight, steps):
    total = x * 0
    for _ in range(steps):
        x = F.dropout(x @ weight, 0.1).tanh()
        total = total + x * torch.rand(())
        if x.sum() > 0:
            x = x - total / steps
    return (x + total).sum()


@pytest.mark.only_on("cpu")
def test_a_value_that_is_read_at_every_step_takes_no_rerun_from_the_start(monkeypatch):
    calls, call = [], interpreter.call
    monkeypatch.setattr(interpreter, "call", lambda *args: calls.append(1) or call(*args))
    counts = []
    for steps in (10, 100):
        calls.clear()
        tracesplit.split(guarded_loop, (rand(64, 32), rand(32, 32), steps))
        counts.append(len(calls))
    assert counts[1] <= 12 * counts[0]


@pytest.mark.parametrize("budget", [None, on_cpu_only("min")])
def test_values_that_are_kept_between_reads_lead_down_eagers_branches(budget):
    same_steps(guarded_loop, rand(64, 32), rand(32, 32), 20, budget=budget, steps=3)


@pytest.mark.only_on("cpu")
def test_planning_leaves_little_for_the_collector():
    """The collector is off meanwhile, and what it frees later is scattered among other objects."""
    model, x = mlp(16), torch.randn(256, 64)
    tracesplit.split(model, (x,))
    while gc.collect():  # Earlier tests' garbage can take several collections.
        pass
    gc.disable()
    try:
        split = tracesplit.split(model, (x,), budget="min")
        with_garbage = sys.getallocatedblocks()
        gc.collect()
    finally:
        gc.enable()
    assert split and with_garbage - sys.getallocatedblocks() < 20_000


def test_what_is_kept_between_reads_leaves_the_first_call_inside_its_budget():
    def function(x, stiffness):
        for _ in range(3):
            history = []
            for _ in range(30):
                x = x + 0.02 * (stiffness * x.tanh())
                history.append(x.sin())
            if x.abs().max() > 1e3 or torch.stack(history).abs().max() > 1e9:
                break
        return x.sum()

    fast = tracesplit.compile(function, budget=1_100_000)
    assert step_peak(fast, torch.randn(4096), rand(4096)) <= 1_100_000
