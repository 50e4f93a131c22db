"""`train_step` and evaluation with published models and optimizers, and the size of the process."""

import importlib
import platform

import pytest
import torch

import tracesplit
from benchmarks import whole_step
from benchmarks.memory import peak_of
from examples import full_fine_tuning
from tests.oracles import assert_identical, distance, in_sweeps
from tests.training.loops import (
    Net,
    assert_trains_as_by_hand,
    batches,
    budget_for,
    grouped,
    way_of,
)

pytestmark = pytest.mark.slow
MIB = 2**20


@pytest.mark.parametrize("library", in_sweeps(["bitsandbytes", "torchao"], but=["bitsandbytes"]))
def test_8_bit_adam_steps_early(library):
    model, make = Net(32, 128), grouped(importlib.import_module(f"{library}.optim").AdamW8bit)
    budget = budget_for(model, make, 0.8, *batches(4))
    step = assert_trains_as_by_hand(model, make, batches(4, 4, 4), 0.05, budget)
    assert way_of(step) == "in a second backward"


@pytest.mark.sweep
def test_smollm2_fine_tunes_to_the_weights_of_the_loop_by_hand():
    assert full_fine_tuning.has_same_weights()


def test_a_language_model_evaluates_in_its_budget_and_generates_untraced(traces):
    model, ids = whole_step.llama(2, 64, 8192).eval(), torch.randint(8192, (2, 256))
    fast = tracesplit.compile(model, budget=8 * MIB, exact=False, outputs=["loss"])
    prompt = {"input_ids": ids[:1, :8], "max_new_tokens": 20, "do_sample": False, "use_cache": True}
    assert_identical(fast.generate(**prompt), model.generate(**prompt))
    assert not traces()
    loss = tracesplit.compile(lambda x: model(x, labels=x).loss, budget=8 * MIB, exact=False)
    with torch.no_grad():
        assert peak_of(lambda: loss(ids)) <= 8 * MIB
        assert distance(loss(ids), model(ids, labels=ids).loss) < 1e-5


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc is trimmed.")
@pytest.mark.parametrize("mode", in_sweeps(["traced", "live"], but=["traced"]))
def test_ragged_steps_raise_the_process_little_more_than_the_budget(mode):
    growth, _ = whole_step.in_own_process(mode, 300 * MIB)
    assert growth <= (1.25 * 300 + 150) * MIB
