"""Planning does no work twice. The work is counted here, and timed in the benchmarks."""

import pytest
import torch
from torch import nn

import tracesplit
from tests.oracles import mlp
from tracesplit import pipeline
from tracesplit.partitioner import frontier, search


@pytest.fixture
def searches(monkeypatch):
    monkeypatch.setattr(search, "_results", {})
    limits, run = [], frontier.Search.run
    monkeypatch.setattr(frontier.Search, "run", lambda self: limits.append(self.limit) or run(self))
    return limits


def language_model():
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(20)))
    head = nn.Linear(16, 2048)

    def loss(x, labels):
        logits = head(layers(x))
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}

    return loss, (torch.randn(512, 16), torch.randint(2048, (512,)))


def test_a_refusal_traces_once_and_names_options_that_work(monkeypatch):
    traces, trace = [], pipeline.trace
    monkeypatch.setattr(pipeline, "trace", lambda *args: traces.append(args) or trace(*args))
    loss, args = language_model()
    with pytest.raises(tracesplit.BudgetError, match=r"With exact=False and outputs=\['loss'\]"):
        tracesplit.compile(loss, budget="2MiB")(*args)
    assert len(traces) == 1
    tracesplit.compile(loss, budget="2MiB", exact=False, outputs=["loss"])(*args)


def test_a_budget_below_the_gradients_is_refused_after_one_search_with_no_advice(searches):
    loss, args = language_model()
    with pytest.raises(tracesplit.BudgetError) as refusal:
        tracesplit.compile(loss, budget="64KiB")(*args)
    assert "exact=False" not in str(refusal.value) and len(searches) == 1


def test_the_plans_for_other_sizes_come_from_the_search_for_the_limit(searches):
    fast = tracesplit.compile(mlp(depth=40), budget="3MiB")
    for rows in (200, 180, 260, 100, 300):
        fast(torch.randn(rows, fast[0].in_features)).square().sum().backward()
    assert len(searches) == 2
