"""Stock code that cannot be traced trains unchanged, on new data at each step."""

import importlib
from unittest import mock

import pytest
import torch

import tracesplit
from benchmarks.memory import peak_of
from examples import loop
from tests.live.steps import trained
from tests.oracles import assert_identical, empty_caches, in_sweeps
from tests.stacks.untraceable import PROGRAMS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SHARES = {"adjoint_ode": 1.1}
"""Its whole solve is inside one custom backward, where the solver itself holds the memory."""
TRACED_AT_FIRST = ("layer_drop", "stored_item")
SLOW_REPEATS = {"rt_detr", "smolvlm", "gcn"}
"""These run only in sweeps, since detr, qwen2_vl and gat are of the same kinds."""


@pytest.mark.parametrize("name", in_sweeps(PROGRAMS, but=PROGRAMS.keys() - SLOW_REPEATS))
def test_five_steps_are_eagers_in_seven_tenths_of_the_memory(name):
    def five_steps(wrap):
        torch.manual_seed(0)
        model, loss, batch = PROGRAMS[name]()
        run = wrap(lambda **inputs: loss(model, **inputs))
        return run, *trained(model.train(), run, batch, steps=5)

    _, expected, eager_peaks = five_steps(lambda run: run)
    empty_caches()
    budget = int(SHARES.get(name, 0.7) * max(eager_peaks))
    fast, actual, peaks = five_steps(tracesplit.compile(budget=budget))
    assert_identical(actual, expected)
    assert max(peaks) <= budget
    assert tracesplit.last_split(fast).mode == "live" or name in TRACED_AT_FIRST


@pytest.mark.parametrize("name", ["graphs", "ode", *in_sweeps(["speech", "detection"])])
def test_an_example_has_eagers_losses_in_less_memory(name):
    example, runs, train = importlib.import_module(f"examples.live_{name}"), [], loop.train

    def measured(*args):
        peak = peak_of(lambda: runs.append(train(*args)))
        return runs[-1], peak

    with mock.patch.object(loop, "train", measured):
        (expected, eager_peak), (actual, peak) = example.train(lambda m: m), example.train()
    assert actual.losses == expected.losses and "Split(live" in str(actual)
    assert peak <= 0.65 * eager_peak  # The batch is made inside the loop, and outside the budget.
