"""A shared `Budget` in loops that skip a batch, survive an error, or mix sizes and backwards."""

import contextlib

import pytest
import torch

import tracesplit
from benchmarks.memory import allocations, peak_of
from tests.oracles import assert_identical, distance, on_cpu_only, tensors
from tests.planner.test_shared_budgets import (
    MODES,
    ROWS,
    blocks,
    chain,
    contrastive,
    each_under,
    trained,
)

pytestmark = pytest.mark.filterwarnings("error:tracesplit")


@MODES
@pytest.mark.parametrize("share", ["75%", "100%"])
def test_a_share_serves_a_gan(mode, share):
    def gan(generator, critic):
        def step(rows):
            noise, real = torch.randn(2, rows, 32)

            def passes():
                fake = generator(noise)
                for x in (real, fake.detach(), fake):
                    critic(x).mean().backward()

            return passes

        return step

    model = torch.nn.Sequential(blocks(4), blocks(3))
    expected, eager = trained(model, gan(*model), [ROWS] * 3)
    actual, peaks = trained(
        model, gan(*each_under(tracesplit.Budget(share), model, mode)), [ROWS] * 3
    )
    assert_identical(actual, expected)
    assert max(peaks) <= int(share[:-1]) / 100 * max(eager)


@MODES
@pytest.mark.parametrize(
    "last", [(64, 4096), *map(on_cpu_only, [(4096, 64), (64, 64, 4096)])], ids=str
)
def test_a_share_follows_the_size_of_each_call(mode, last):
    model, sizes = blocks(6), [(64, 128), (80, 160), last, last]
    expected, eager = trained(model, contrastive(model), sizes)
    fast = tracesplit.compile(model, budget=tracesplit.Budget("50%"), mode=mode)
    actual, peaks = trained(model, contrastive(fast), sizes)
    assert max(map(distance, tensors(actual), tensors(expected))) < 1e-5
    assert max(peaks) <= (0.5 if mode == "traced" else 0.53) * max(eager)  # Live, it is estimated.


@MODES
@pytest.mark.only_on("cpu")
def test_a_share_serves_a_larger_model_after_a_small_one(mode):
    model, budget = blocks(8), tracesplit.Budget("50%")
    small, large = each_under(budget, model[:4], mode), each_under(budget, model, mode)
    eager = trained(model, chain(model), [8 * ROWS])[1][0]
    trained(model, chain(small), [128] * 2)
    assert max(trained(model, chain(large), [8 * ROWS] * 2)[1]) <= 0.5 * eager


@MODES
def test_a_share_that_cannot_be_met_still_raises(mode):
    model = blocks(2)
    fast = tracesplit.compile(model, budget=tracesplit.Budget("5%"), mode=mode)
    with pytest.raises(tracesplit.BudgetError):
        trained(model, chain(fast), [ROWS] * 2)


@contextlib.contextmanager
def failing(parameter):
    def hook(grad):
        raise ValueError("a bad gradient")

    with parameter.register_hook(hook), pytest.raises(ValueError, match="a bad gradient"):
        yield


@MODES
@pytest.mark.parametrize("is_whole", [True, False], ids=["whole", "blocks"])
@pytest.mark.parametrize("bad", [0, 2])
@pytest.mark.parametrize("mishap", ["skipped", "failed"])
def test_training_goes_on_while_a_bad_batchs_loss_is_held(mode, is_whole, bad, mishap):
    def story(run):
        held, grads, peaks = [None], [], []

        def step(x, is_bad):
            held[0] = run(x).square().mean()
            if not is_bad:
                held[0].backward()
            elif mishap == "failed":
                with failing(model[-2][1].weight):
                    held[0].backward()

        for number in range(bad + 3):
            torch.manual_seed(number)
            model.zero_grad()
            x = torch.randn(ROWS, 32)
            peaks.append(peak_of(lambda x=x, number=number: step(x, number == bad)))
            grads += [] if number == bad else [p.grad for p in model.parameters()]
        return grads, peaks

    model = blocks(6)
    expected, eager = story(model)
    budget = tracesplit.Budget(limit := max(eager) * 2 // 3)
    whole = tracesplit.compile(model, budget=budget, mode=mode)
    actual, peaks = story(whole if is_whole else each_under(budget, model, mode))
    assert_identical(actual, expected)
    assert max(peaks) <= limit


@pytest.mark.only_on("cpu")
def test_a_failed_traced_backward_lets_go_of_its_values():
    model, x = blocks(6), torch.randn(ROWS, 32)
    fast, held = tracesplit.compile(model, budget="100%"), []

    def step():
        held.append(fast(x).sum())
        with failing(model[-2][1].weight):
            held[-1].backward()
        model.zero_grad()

    step()
    live = allocations(step)[0]
    assert live[-1] < 0.1 * max(live)
