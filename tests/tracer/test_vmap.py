import itertools

import pytest
import torch
from torch.nn import functional as F

import tracesplit
from tests.oracles import BUDGETS, mlp, step_peak

SIZE = 3


def batchings(shapes, together=()):
    """Every choice of batch dimension, or none, for each input.

    The inputs in `together` are changed in place, so vmap needs them batched if any input is, and
    with the batch outermost in memory: otherwise torch's own vmap updates a copy.
    """
    for dims in itertools.product(*([None, *range(len(shape) + 1)] for shape in shapes)):
        if any(d is not None for d in dims) and all(dims[i] is not None for i in together):
            inputs = []
            for i, (shape, dim) in enumerate(zip(shapes, dims, strict=True)):
                batch = torch.rand(SIZE, *shape, dtype=torch.double) + 0.5
                x = batch[0] if dim is None else batch.movedim(0, dim)
                inputs.append(x if i in together else x.contiguous())
            yield dims, inputs


def looped(function, dims):
    def run(*inputs):
        pairs = list(zip(inputs, dims, strict=True))
        rows = [[x if dim is None else x.select(dim, i) for x, dim in pairs] for i in range(SIZE)]
        # Batch norm's CPU kernels misread strided parameters, so each call gets dense copies.
        copies = [[x.clone(memory_format=torch.contiguous_format) for x in row] for row in rows]
        outputs = [function(*row) for row in copies]
        for x, copy in zip(itertools.chain(*rows), itertools.chain(*copies), strict=True):
            if not x.requires_grad:
                x.copy_(copy)
        return torch.stack(outputs)

    return run


def batch_norm(x, mean, variance, weight):
    return F.batch_norm(x, mean, variance, weight, training=True).sin()


CASES = {
    "matmul": (lambda a, b: (a @ b).tanh(), [(2, 4), (4, 5)], ()),
    "layer norm": (lambda x, w: F.layer_norm(x, (4,), w).exp(), [(2, 4), (4,)], ()),
    "batch norm": (batch_norm, [(5, 2), (2,), (2,), (2,)], (1, 2)),
}


@BUDGETS
@pytest.mark.parametrize("outside", [True, False])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.filterwarnings("ignore:tracesplit. Traced")
def test_vmap_on_either_side_matches_a_loop(case, outside, budget):
    function, shapes, statistics = CASES[case]
    for dims, inputs in batchings(shapes, statistics):
        fast = tracesplit.compile(
            function if outside else torch.vmap(function, dims), budget=budget
        )
        seen = []
        for run in (torch.vmap(fast, dims) if outside else fast, looped(function, dims)):
            own = [x.clone().requires_grad_(i not in statistics) for i, x in enumerate(inputs)]
            output = run(*own)
            output.square().sum().backward()
            seen.append((output, own, [x.grad for x in own]))
        torch.testing.assert_close(*seen)
        assert tracesplit.last_split(fast) is not None


def test_vmap_outside_is_budgeted():
    model, x = mlp(12), torch.randn(4, 256, 64)
    fast = tracesplit.compile(model, budget="40%")
    peak = step_peak(torch.vmap(fast, randomness="different"), x)
    model.zero_grad()
    assert peak <= 0.41 * step_peak(torch.vmap(model, randomness="different"), x)
