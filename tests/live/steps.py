"""Training steps on new data, run eagerly and live, with the allocator as the judge of peaks."""

import random

import numpy
import torch
from torch import nn

import tracesplit
from benchmarks.memory import peak_of
from tests.oracles import assert_identical, backward, rng_states

ROWS, WIDTH = 256, 32


class Chain(nn.Module):
    """Layers that leave much to drop, with `step` between them."""

    def __init__(self, step=lambda x: x, depth=8):
        super().__init__()
        self.step = step
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = self.step(layer(x).sin().tanh().cos() + x)
        return x.square().mean()


def rows():
    return {"x": torch.randn(ROWS, WIDTH)}


def trained(model, run, batch=rows, steps=3):
    """What each step gives and leaves, and each step's peak."""
    seen, peaks = [], []
    for number in range(steps):
        for seed in (torch.manual_seed, random.seed, numpy.random.seed):
            seed(number)
        model.zero_grad()
        inputs, results = batch(), []
        peaks.append(peak_of(lambda i=inputs, r=results: (r.append(run(**i)), backward(r[0]))))
        grads = [p.grad for p in model.parameters()]
        buffers = [buffer.clone() for buffer in model.buffers()]
        seen.append((results, grads, buffers, rng_states(), random.random(), numpy.random.rand()))
        with torch.no_grad():
            for parameter in (p for p in model.parameters() if p.grad is not None):
                parameter -= 0.01 * parameter.grad.clamp(-1, 1)
    return seen, peaks


def assert_trains_inside(share, build, batch=rows, steps=3, extra=0, **options):
    """In a budget of that share of eager's measured peak, plus `extra`. Returns the model."""
    models = [(torch.manual_seed(0), build())[1] for _ in range(2)]
    expected, eager_peaks = trained(models[0], models[0], batch, steps)
    budget = int(share * max(eager_peaks)) + extra
    fast = tracesplit.compile(models[1], budget=budget, **{"mode": "live"} | options)
    actual, peaks = trained(models[1], fast, batch, steps)
    assert_identical(actual, expected)
    assert max(peaks) <= budget
    return fast
