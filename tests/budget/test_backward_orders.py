"""A shared `Budget` holds when a step has several backwards, in any order.

A step is written as words. "a" runs the forward of the first model, "A" its backward, and "A+" a
backward that retains the graph.
"""

import warnings

import pytest
import torch
from torch import nn

import tracesplit
from benchmarks.memory import peak_of
from tests.oracles import assert_identical, on_cpu_only
from tests.planner.test_shared_budgets import MODES

pytestmark = pytest.mark.filterwarnings("error:tracesplit")

SHAPES = {"tall": (700, 32), "wide": (160, 128)}
"""Each shape is the rows and the width. Gradients are a large part of the wide one's peak."""


def network(width):
    layers = [
        [nn.Linear(width, width), nn.BatchNorm1d(width), nn.GELU(), nn.Dropout(0.1)]
        for _ in range(6)
    ]
    return nn.Sequential(*(layer for block in layers for layer in block))


def run_steps(steps, shape, wrap):
    """Returns the gradients, the measured peak and the warnings of each step."""
    torch.manual_seed(0)
    x, names = torch.randn(shape), sorted(set(filter(str.islower, "".join(steps))))
    models = nn.ModuleDict({name: network(shape[1]) for name in names})
    calls = {name: wrap(lambda x, model=models[name]: model(x).square().mean()) for name in names}

    def run(step):
        losses = {}
        for word in step.split():
            if word.islower():
                losses[word] = calls[word](x)
            else:
                losses[word[0].lower()].backward(retain_graph=word.endswith("+"))

    grads, peaks, warned = [], [], []
    for step in steps:
        models.zero_grad()
        with warnings.catch_warnings(record=True, action="always") as caught:
            peaks.append(peak_of(lambda step=step: run(step)))
        warned.append([str(each.message) for each in caught if "tracesplit" in str(each.message)])
        grads.append([p.grad for p in models.parameters()])
    return grads, peaks, warned


def under_budget(steps, shape, mode, share):
    """Returns the limit, which is a share of eager's peak, and each step's peak and warnings."""
    expected, eager, _ = run_steps(steps, shape, lambda function: function)
    budget = tracesplit.Budget(limit := int(share * max(eager)))
    actual, peaks, warned = run_steps(
        steps, shape, lambda function: tracesplit.compile(function, budget=budget, mode=mode)
    )
    assert_identical(actual, expected)
    return limit, peaks, warned


ORDERS = {
    "forward order": ["a b A B"] * 4,
    "changing": ["a b B A", "a b A B", "a b A B"] * 2,
    "reversed until it is not": ["a b B A"] * 3 + ["a b A B"] * 3,
    "three in forward order": ["a b c A B C"] * 4,
    "the last of three first": ["a b c C A B"] * 4,
    "the middle of three first": ["a b c B A C", "a b c B C A"] * 2,
    "a pipeline": ["a b A c B d C D"] * 4,
    "one call around two steps": ["a b B c C A"] * 4,
    "a third call at times": ["a b c C B A", "a b A B", "a b A B"] * 2,
    "retained": ["a b A+ B A"] * 4,
    "retained in reverse": ["a b B+ A+ B A"] * 4,
    "retained before a forward": ["a A+ b B A"] * 4,
    "retained alone": ["a A+ A"] * 4,
}


@MODES
@pytest.mark.parametrize("shape", ["tall", on_cpu_only("wide")])
@pytest.mark.parametrize("order", ORDERS)
def test_every_step_fits_without_a_warning(order, shape, mode):
    limit, peaks, warned = under_budget(ORDERS[order], SHAPES[shape], mode, 0.5)
    assert max(peaks) <= limit and not any(warned)


@MODES
def test_the_first_retained_graph_fits_or_warns_and_later_ones_fit(mode):
    steps = ["a A"] * 2 + ["a A+ A"] * 3
    limit, peaks, warned = under_budget(steps, SHAPES["tall"], mode, 0.5)
    assert peaks[2] <= limit or "this once" in warned[2][0]
    assert max(peaks[3:]) <= limit and not any(warned[3:])


def test_backwards_that_no_plans_fit_do_not_promise_that_later_steps_will():
    limit, peaks, warned = under_budget(["a A+ A"] * 3, (64, 192), "traced", 0.65)
    assert min(peaks) > limit and "this once" in warned[0][0]
    assert all(each and "in every step like this one" in each[0] for each in warned[1:])


@MODES
@pytest.mark.parametrize("retains", [False, True])
def test_a_gan_whose_generator_waits_for_the_critics_backwards(mode, retains):
    def story(wrap):
        torch.manual_seed(0)
        models, (noise, real) = nn.ModuleList([network(32), network(32)]), torch.randn(2, 700, 32)
        generate, judge = wrap(models[0]), wrap(lambda x: models[1](x).square().mean())

        def step():
            fake = generate(noise)
            on_real, on_fake = judge(real), judge(fake if retains else fake.detach())
            on_real.backward()
            on_fake.backward(retain_graph=retains)
            (on_fake if retains else judge(fake)).backward()

        peaks = [(models.zero_grad(), peak_of(step))[1] for _ in range(4)]
        return [p.grad for p in models.parameters()], peaks

    expected, eager = story(lambda function: function)
    budget = tracesplit.Budget(limit := max(eager) // 2)
    actual, peaks = story(lambda function: tracesplit.compile(function, budget=budget, mode=mode))
    assert_identical(actual, expected)
    assert max(peaks) <= limit


@MODES
@pytest.mark.parametrize(("share", "shape"), [(60, (8, 64)), (15, (300, 32))])
def test_a_share_that_cannot_be_met_is_refused_in_every_step_after_the_first(share, shape, mode):
    model = network(shape[1])
    budget = tracesplit.Budget(f"{share}%")
    fast = tracesplit.compile(lambda x: model(x).square().mean(), budget=budget, mode=mode)
    fast(torch.randn(shape)).backward()
    for step in range(1, 5):
        model.zero_grad()
        with pytest.raises(tracesplit.BudgetError):
            fast(torch.randn(shape[0] + step, shape[1])).backward()
