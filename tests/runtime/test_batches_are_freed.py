"""A finished step leaves nothing that holds its batch, even until the next collection."""

import contextlib
import weakref

import pytest
import torch

import tracesplit
from tests.oracles import mlp
from tracesplit.ir.loader import no_collections

pytestmark = pytest.mark.filterwarnings("ignore:tracesplit")


def plain(model, x):
    return model(x).square().mean()


def masked(model, x):
    return plain(model, x[x[:, 0] > 0])


def catches_the_refusal(model, x):
    with contextlib.suppress(Exception):
        x = x[x[:, 0] > 0]
    return plain(model, x)


def uses_numpy(model, x):
    return plain(model, x) * float(x.cpu().numpy().max())


def raises(model, x):
    plain(model, x)
    raise ValueError("a bad batch")


OPTIONS = {
    "default": dict,
    "share": lambda: {"budget": "80%"},
    "auto": lambda: {"budget": "auto"},
    "live": lambda: {"mode": "live"},
    "refused": lambda: {"budget": 1},
    "refused and shared": lambda: {"budget": tracesplit.Budget(1)},
}


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("loss", [plain, masked, catches_the_refusal, uses_numpy, raises])
def test_the_batch_goes_with_the_callers_reference(loss, options):
    model = mlp(3)
    fast = tracesplit.compile(lambda x: loss(model, x), **OPTIONS[options]())

    def step(rows):
        x = torch.randn(rows, 64)
        with contextlib.suppress(tracesplit.BudgetError, ValueError):
            fast(x).backward()
        return weakref.ref(x.untyped_storage())

    with no_collections():
        for rows in (256, 256, 320, 384):
            batch = step(rows)
            torch.ones(1, requires_grad=True).sum().backward()  # Autograd drops the last graph.
            assert batch() is None
