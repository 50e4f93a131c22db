"""Every option bounds a live call as it bounds a trace."""

import gc
import math
import weakref

import pytest
import torch
from torch import nn

import tracesplit
from benchmarks.memory import allocations, peak_of
from benchmarks.planning import simulation
from tests.live.steps import ROWS, WIDTH, Chain, assert_trains_inside, rows, trained
from tests.oracles import assert_identical, rand, step_peak

VALUE = 4 * ROWS * WIDTH


def live(target, **options):
    return tracesplit.compile(target, mode="live", **options)


def held_by(forward):
    """The bytes that stay allocated while its result is kept."""
    if (device := torch.get_default_device()).type == "cpu":
        return allocations(forward)[0][-1]
    before, result = torch.accelerator.memory_allocated(device), forward()
    return result is not None and torch.accelerator.memory_allocated(device) - before


@pytest.mark.parametrize("share", [0.9, 0.5, 0.3])
def test_a_budget_in_bytes_holds_from_the_first_step(share):
    assert_trains_inside(share, lambda: Chain(nn.Dropout(0.1), depth=12), steps=4)


def test_a_budget_holds_while_sizes_change():
    def ragged():
        return {"x": torch.randn(int(torch.randint(1, 2 * ROWS, ())), WIDTH)}

    assert_trains_inside(0.4, Chain, ragged, steps=12)


def test_a_share_is_of_each_steps_eager_peak():
    model = Chain(depth=12)
    fast = live(model, budget="50%")
    for count in (ROWS, ROWS, 4 * ROWS, 2 * ROWS):
        x = torch.randn(count, WIDTH)
        peaks = [(model.zero_grad(), step_peak(run, x))[1] for run in (fast, model)]
        assert 0.4 * peaks[1] <= peaks[0] <= 0.5 * peaks[1]
        assert tracesplit.last_split(fast).eager_peak_bytes == pytest.approx(peaks[1], rel=0.02)


def test_a_small_last_batch_does_not_end_a_run_under_a_share():
    model = Chain()
    fast = live(model, budget="50%")
    peaks = [(model.zero_grad(), step_peak(fast, torch.randn(n, WIDTH)))[1] for n in (ROWS, 2)]
    assert peaks[1] < peaks[0]


def test_a_share_that_cannot_be_met_warns_on_the_first_step_and_then_raises():
    fast = live(Chain(), budget="2%")
    with pytest.warns(match="out of budget.*later ones raise"):
        fast(**rows()).backward()
    with pytest.raises(tracesplit.BudgetError):
        fast(**rows()).backward()


def test_a_budget_is_refused_at_the_op_that_would_pass_it_before_that_runs():
    def function(x):
        return (x.sin()[:, None] * x).sum()

    errors, x = [], rand(ROWS, WIDTH)

    def attempt():
        with pytest.raises(tracesplit.BudgetError, match=r"aten.mul.*test_limits\.py") as caught:
            live(function, budget=4 * VALUE)(x)
        errors.append(caught.value)

    assert peak_of(attempt) <= 4 * VALUE
    assert errors[0].min_peak_bytes > ROWS * VALUE


def test_a_budget_is_refused_in_backward_too():
    weight = rand(4096, WIDTH)
    loss = live(lambda: weight[:2].sum(), budget=VALUE)()
    with pytest.raises(tracesplit.BudgetError, match="slice_backward"):
        loss.backward()


@pytest.mark.parametrize("limit", [0, 5 * VALUE, "50%", "min"])
def test_saved_budget_bounds_what_forward_leaves(limit):
    model, twin, x = Chain(), Chain(), torch.randn(ROWS, WIDTH)
    twin.load_state_dict(model.state_dict())
    fast = live(model, saved_budget=limit)
    most = {"50%": held_by(lambda: twin(x)) // 2, "min": 0}.get(limit, limit)
    assert most - 2 * VALUE < held_by(lambda: fast(x)) <= most + 1024  # With the loss.
    assert tracesplit.last_split(fast).saved_bytes <= most
    assert_identical(trained(model, fast)[0], trained(twin, twin)[0])


def test_saved_budget_is_refused_for_what_cannot_be_rerun():
    with pytest.raises(tracesplit.BudgetError, match="saved_budget"):
        live(Chain(), saved_budget=VALUE, save=["layers.*"])(**rows())


def test_save_and_recompute_decide_what_is_held():
    def saved(**options):
        fast = live(Chain(), **options)
        fast(**rows()).backward()
        return {value.op.split(".")[1] for value in tracesplit.last_split(fast).saved_values}

    assert saved() == {"addmm", "tanh", "add"}
    assert "tanh" not in saved(recompute=[torch.ops.aten.tanh])
    assert saved(saved_budget="min", save=["layers.*"]) == {"addmm"}
    with pytest.raises(ValueError, match="nothing"):
        saved(save=["nothing.*"])


def test_fields_that_outputs_leaves_out_are_freed():
    def function(x):
        return {"loss": x.sum(), "wide": x.repeat(8, 1)}

    fast, x = live(function, outputs=["loss"]), rand(ROWS, WIDTH)
    assert fast(x)["wide"] is None
    assert held_by(lambda: fast(x)) < VALUE


@pytest.mark.parametrize("length", [100, 900])
def test_a_loop_needs_about_the_square_root_of_its_memory(length):
    weight = rand(ROWS * WIDTH)

    def loop(x):
        for _ in range(length):
            x = (x * weight).tanh()
        return x.sum()

    fast, x = live(loop, budget="min"), torch.randn(ROWS * WIDTH)
    expected = torch.autograd.grad(loop(x), weight)
    for _ in range(2):
        grads = []
        peak = peak_of(lambda grads=grads: grads.extend(torch.autograd.grad(fast(x), weight)))
        assert peak <= 3.5 * math.sqrt(length) * VALUE
        assert_identical(tuple(grads), expected)


def test_a_backward_that_repeats_an_earlier_one_is_not_watched():
    watched = []

    def step(x):
        x.register_hook(lambda grad: watched.append(torch._C._len_torch_dispatch_stack() > 0))
        return x * x.max().item()

    assert_trains_inside(0.5, lambda: Chain(step, depth=6), steps=4)
    assert watched[4 * 6] and not any(watched[-6:])


def test_a_backward_for_fewer_gradients_is_no_model_for_a_full_one():
    model, x, budget = Chain(depth=24), rand(WIDTH, WIDTH), 40 * 4 * WIDTH * WIDTH
    fast = live(model, budget=budget)
    for _ in range(3):
        model.zero_grad()
        for _ in range(3):
            torch.autograd.grad(fast(x), x)
        assert step_peak(fast, x) <= budget
        x.grad = None


def test_a_backward_that_departs_from_the_recorded_one_is_right():
    model = nn.ModuleList([Chain(), Chain()])

    def function(x):
        return model[0](x), model[1](x)

    fast = live(function, budget=30 * VALUE)
    for chosen in ([0, 1], [0, 1], [0, 1], [1], [0], [0, 1]):
        x, grads = torch.randn(ROWS, WIDTH), []
        for run in (fast, function):
            model.zero_grad()
            losses = run(x)
            sum(losses[index] for index in chosen).backward()
            grads.append([parameter.grad for parameter in model.parameters()])
        assert_identical(*grads)


@pytest.mark.slow
@pytest.mark.parametrize("has_backward", [True, False])
def test_a_thousand_steps_leak_nothing_with_the_collector_off(has_backward):
    made = weakref.WeakSet()

    def step(x):
        made.add(x.untyped_storage())
        x.register_hook(lambda grad: None)
        return nn.functional.dropout(x, 0.1)

    model, x = Chain(step, depth=2), torch.randn(ROWS, WIDTH)
    fast = live(model, budget=9 * VALUE)

    def objects_after(count):
        for _ in range(count):
            model.zero_grad()
            fast(x).backward() if has_backward else fast(x)
            assert not made
        # A device's autograd thread lets go of a graph just after backward returns.
        torch.ones(1, requires_grad=True).sum().backward()
        return len(gc.get_objects())

    objects_after(3)
    gc.disable()
    try:
        before = objects_after(10)
        assert objects_after(1000) - before < 100
    finally:
        gc.enable()


def test_a_loop_whose_state_autograd_does_not_save_keeps_a_share():
    run, batch = simulation(100)
    eager = step_peak(run, **batch)
    assert step_peak(tracesplit.compile(run, budget="30%", mode="live"), **batch) <= 0.31 * eager


def test_what_a_mask_took_in_one_step_does_not_bound_the_next():
    fast = tracesplit.compile(lambda x, mask: x[mask].sum(), budget="1GiB", mode="live")
    for rows_, share in ((ROWS, 0.01), (ROWS, 0.01), (ROWS - 1, 0.99), (ROWS, 0.99)):
        x, mask, losses = rand(rows_, WIDTH), torch.rand(rows_, WIDTH) < share, []
        peak = peak_of(lambda x=x, mask=mask, losses=losses: losses.append(fast(x, mask)))
        assert peak <= tracesplit.last_split(fast).peak_bytes
        losses.pop().backward()
