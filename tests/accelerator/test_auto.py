"""`budget="auto"` on a device that is too small for eager."""

import contextlib
import random
from unittest import mock

import pytest
import torch

import tracesplit
from benchmarks.fragmentation import SCALE, ragged_batches, small_transformer
from benchmarks.memory import peak_of
from tests import standin
from tests.oracles import assert_identical, in_sweeps, mlp
from tracesplit.budget import CallRecord
from tracesplit.kernels import availability

pytestmark = pytest.mark.only_on("standin")


def fine_tuned(wrap, room=None, steps=100):
    """A Llama with AdamW and accumulation. Halfway, another tensor takes a fifth of the device."""
    model, rng, losses = pytest.importorskip("examples.tiny").llama(4), random.Random(0), []
    run, optimizer = wrap(model), torch.optim.AdamW(model.parameters(), foreach=False)
    with standin.capacity(room) if room else contextlib.nullcontext():
        for step in range(steps):
            if room and step == steps // 2:
                total = torch.accelerator.get_memory_info()[1]
                _other = torch.empty(total // 5, dtype=torch.uint8)
            for _ in range(2):
                ids = torch.randint(256, (4, rng.choice([64, rng.randint(8, 64)])))
                (loss := run(input_ids=ids, labels=ids).loss).backward()
                losses.append(loss.item())
            optimizer.step()
            optimizer.zero_grad()
    return losses, model.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "steps"), [("traced", 100), ("live", 12)])
def test_a_llama_trains_where_eager_runs_out_of_memory(mode, steps):
    room = 0.65 * peak_of(lambda: fine_tuned(lambda model: model, steps=3))
    with pytest.raises(torch.OutOfMemoryError):
        fine_tuned(lambda model: model, int(room), 2)
    expected = fine_tuned(lambda model: model, steps=steps)
    actual = fine_tuned(tracesplit.compile(budget="auto", mode=mode), int(room), steps)
    assert_identical(actual, expected)


def steps(run, model, x, count=3):
    torch.manual_seed(0)
    for _ in range(count):
        model.zero_grad()
        run(x).backward()
    return [p.grad.cpu() for p in model.parameters()]


def loss_of(model):
    return lambda x: model(x).square().mean()


def test_plans_follow_the_free_memory():
    model, x, peaks = mlp(12), torch.randn(1024, 64), []
    eager = peak_of(lambda: steps(loss_of(model), model, x, 1))
    fast = tracesplit.compile(loss_of(model), budget="auto")
    for share in (2, 0.6, 0.3, 2):
        model.zero_grad()
        with standin.capacity(int(share * eager)):
            steps(fast, model, x)
        peaks.append(tracesplit.last_split(fast).peak_bytes)
    assert peaks[3] == peaks[0] > peaks[1] > peaks[2]


@pytest.mark.parametrize("mode", ["traced", "live"])
def test_gradients_that_are_added_up_take_no_room(mode):
    model, x = mlp(16, 256), torch.randn(16, 256)
    fast = tracesplit.compile(loss_of(model), budget="auto", mode=mode)
    steps(fast, model, x, 1)
    with standin.capacity(sum(p.nbytes for p in model.parameters()) // 3):
        for _ in range(3):
            fast(x).backward()
        assert "Split" in repr(tracesplit.last_split(fast))


def test_a_forward_that_runs_out_of_memory_is_undone_and_that_is_remembered(monkeypatch):
    model, x = mlp(12), torch.randn(1024, 64)
    eager = peak_of(lambda: steps(loss_of(model), model, x, 1))
    expected, fast = (
        steps(loss_of(model), model, x),
        tracesplit.compile(loss_of(model), budget="auto"),
    )
    monkeypatch.setattr(availability, "free_bytes", lambda device: 2 * eager)
    original = CallRecord.ran_out_of_memory
    model.zero_grad()
    spy = mock.patch.object(CallRecord, "ran_out_of_memory", autospec=True)
    with standin.capacity(eager // 2), spy as failed:
        failed.side_effect = original
        assert_identical(steps(fast, model, x), expected)
        failures = failed.call_count
        steps(fast, model, x)
    assert failed.call_count == failures > 0


@pytest.mark.slow
@pytest.mark.parametrize("is_expandable", in_sweeps([False, True], but=[False]))
@pytest.mark.parametrize("mode", in_sweeps(["traced", "live"], but=["traced"]))
def test_ragged_steps_never_run_out_of_a_nearly_full_cache(mode, is_expandable):
    loss, optimizer, eager = small_transformer()
    fast, fullest = tracesplit.compile(loss, budget="auto", mode=mode), 0
    with standin.caching(is_expandable, SCALE), standin.capacity(room := 2 * eager // 3):
        for ids in ragged_batches():
            fullest = max(fullest, peak_of(lambda ids=ids: fast(ids).backward()))
            optimizer.step()
            optimizer.zero_grad()
    assert fullest > room * (0.5 if mode == "traced" else 0.4)


def test_plans_shrink_while_the_allocator_retries():
    model, x, peaks = mlp(12), torch.randn(1024, 64), []
    eager = peak_of(lambda: steps(loss_of(model), model, x, 1))
    fast = tracesplit.compile(loss_of(model), budget="auto")
    with standin.caching(False, scale=256), standin.capacity(eager):
        for _ in range(4):
            steps(fast, model, x, 2)
            peaks.append(tracesplit.last_split(fast).peak_bytes)
            with pytest.raises(torch.OutOfMemoryError):
                torch.empty(eager)
    assert peaks[-1] < 0.9 * peaks[0]


def test_a_limit_on_the_processs_share_of_the_device_is_kept():
    model, x = mlp(12), torch.randn(1024, 64)
    eager = peak_of(lambda: steps(loss_of(model), model, x, 1))
    expected, fast = (
        steps(loss_of(model), model, x),
        tracesplit.compile(loss_of(model), budget="auto"),
    )
    total, used = torch.accelerator.get_memory_info()[1], torch.accelerator.memory_allocated()
    failures = torch.accelerator.memory_stats()["num_ooms"]
    torch.ops.standin.set_fraction(0, (used + eager / 2) / total)
    try:
        assert_identical(steps(fast, model, x), expected)
    finally:
        torch.ops.standin.set_fraction(0, 1.0)
    assert torch.accelerator.memory_stats()["num_ooms"] == failures
