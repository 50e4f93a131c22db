"""A shared budget's sums, on made-up plans and with no model."""

import itertools
import random
from fractions import Fraction

import pytest
import torch

from tracesplit.budget import PlanCost, PlanOptions
from tracesplit.budget.profiles import CallProfile, StepProfile
from tracesplit.budget.shared import SharedBudget
from tracesplit.limits import Limit

pytestmark = pytest.mark.only_on("cpu")

FAST, MIDDLE, SMALL = PlanCost(100, 120, 1.0), PlanCost(40, 70, 1.2), PlanCost(10, 50, 1.6)
OPTIONS = PlanOptions((FAST, MIDDLE, SMALL), FAST, outputs=0, cotangents=0)


class Graph:
    """A call stays open while this lives."""


def shared(limit):
    return SharedBudget(limit, [torch.device("cpu")])


def forward(budget, name, options=OPTIONS, leaves=()):
    record = budget.admit(name, [])
    record.expect(leaves)
    if record.choose(options):
        record.kept_graph = Graph()
        record.register(record.kept_graph, range(0))
    return record


def backward(record):
    lack = record.budget.backward_begins(record)
    record.end(has_failed=False)
    return lack


@pytest.fixture(autouse=True)
def graphs_are_not_retained(monkeypatch):
    monkeypatch.setattr("tracesplit.compat.keeps_graph", lambda: False)


def step(budget, *options):
    records = [forward(budget, name, each) for name, each in enumerate(options)]
    assert not any(map(backward, reversed(records)))
    return [record.plan for record in records]


def peak_of(plans):
    held = [0, *itertools.accumulate(plan.held for plan in plans)]
    return max(before + plan.peak for before, plan in zip(held, plans, strict=False))


def test_the_first_step_takes_small_plans_and_the_next_the_fastest_that_fit():
    budget = shared(Limit(195))
    assert step(budget, OPTIONS, OPTIONS) == [SMALL, SMALL]
    second = step(budget, OPTIONS, OPTIONS)
    assert sorted(second) == [MIDDLE, FAST] and peak_of(second) <= 195


@pytest.mark.parametrize("seed", range(20))
def test_a_profile_finds_the_fastest_combination_that_brute_force_finds(seed):
    rng = random.Random(seed)

    def options():
        held = sorted(rng.sample(range(5, 100), 4), reverse=True)
        plans = [
            PlanCost(n, n + rng.randrange(60), 1 + i + rng.random()) for i, n in enumerate(held)
        ]
        return PlanOptions(tuple(plans), plans[0], 0, 0)

    calls = [options() for _ in range(4)]
    # A step of several calls leaves room for one more of its last call.
    further = min(calls[-1].plans, key=lambda plan: plan.peak_if_repeated)
    peaks = {
        each: peak_of([*each, further]) for each in itertools.product(*(c.plans for c in calls))
    }
    limit = rng.randint(min(peaks.values()), max(peaks.values()))
    best = min(sum(p.seconds for p in each) for each, peak in peaks.items() if peak <= limit)
    step(budget := shared(Limit(10**6)), *calls)
    budget.limit = Limit(limit)
    plans = step(budget, *calls)
    assert peak_of(plans) <= limit and sum(p.seconds for p in plans) == pytest.approx(best)


def test_each_call_has_the_room_that_the_open_ones_leave():
    budget = shared(Limit(65))
    first, second = forward(budget, "a"), forward(budget, "b")
    assert (first.room, second.room) == (65, 55)
    third = budget.admit("c", [])
    assert third.room == 45 and third.choose(OPTIONS) is None
    del first.kept_graph
    assert budget.admit("c", []).room == 55


def test_gradients_count_from_their_backward_to_the_end_of_the_step():
    budget, weight = shared(Limit(1000)), torch.zeros(50, requires_grad=True)
    outer, inner = forward(budget, "a"), forward(budget, "b", leaves=[weight])
    assert outer.left == weight.nbytes
    backward(inner)
    assert budget.admit("c", []).room == 1000 - SMALL.held - weight.nbytes
    backward(outer)
    assert budget.admit("c", []).room == 1000


def test_a_backward_that_comes_early_takes_back_what_later_calls_hold():
    budget = shared(Limit(55))
    first = forward(budget, "a")
    second = forward(budget, "b", PlanOptions((PlanCost(30, 40, 1),), FAST, 0, 0))
    second.give_up = lambda: 20
    assert backward(first) == SMALL.peak + (30 - 20) - 55
    assert second.given_up == 20


def test_a_share_is_of_eagers_peak_over_all_calls():
    assert StepProfile((CallProfile(OPTIONS),) * 3).eager_peak == 100 + 100 + 120
    budget = shared(Limit(share=Fraction(1, 2)))
    step(budget, OPTIONS, OPTIONS, OPTIONS)
    assert forward(budget, 0).room == budget.limit.largest == 160


def test_a_share_that_is_out_of_reach_allows_what_the_largest_call_was_allowed():
    limit = Limit(share=Fraction(2, 5))
    assert limit.at(100) == (40, 40)
    limit.admit(1000)
    assert limit.at(100) == (40, 400) and limit.at(2000) == (800, 800)
