"""A kernel that was measured at small sizes keeps the budget at large ones."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.nn import functional

import tracesplit
from tests.oracles import in_sweeps, rand, step_peak

pytestmark = [pytest.mark.only_on("cpu"), pytest.mark.filterwarnings("error:tracesplit")]


def attention(x, key_heads=2, **options):
    heads = x.unflatten(-1, (2, 16)).transpose(1, 2)
    keys = heads[:, :key_heads]
    return functional.scaled_dot_product_attention(heads, keys, keys, **options)


def image(x):
    return x.unflatten(-1, (2, 16)).transpose(1, 2).contiguous()


def indices(x):
    return (100 * x.detach()[..., 0].abs()).long() % 12


KERNELS = {
    "attention": lambda x: attention(x, is_causal=True),
    "masked attention": lambda x: attention(x, attn_mask=x.detach()[:, None, None, :, 0] < 2),
    "grouped attention": lambda x: attention(x, 1, enable_gqa=True),
    "mm": lambda x: x @ x.new_ones(32, 64),
    "bmm": lambda x: x @ x.mT,
    "convolution": lambda x: functional.conv2d(image(x), x.new_ones(8, 2, 3, 3)),
    "layer norm": lambda x: functional.layer_norm(x, (32,)),
    "group norm": lambda x: functional.group_norm(x.mT, 4),
    "batch norm": lambda x: functional.batch_norm(image(x), None, None, training=True),
    "pooling": lambda x: functional.max_pool2d(image(x), 2),
    "softmax": lambda x: x.softmax(1),
    "sort": lambda x: x.sort(1)[0],
    "cumsum": lambda x: x.cumsum(1),
    "embedding": lambda x: functional.embedding(indices(x), x[0]),
    "dropout": functional.dropout,
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("name", in_sweeps(KERNELS, but=["attention", "dropout"]))
def test_the_predicted_peak_bounds_the_measured_one_at_other_sizes(name, dtype):
    fast = tracesplit.compile(lambda x: KERNELS[name](x).square().mean(), budget="1GiB")
    for length in (14, 20, 12, 39, 300, 800):
        peak = step_peak(fast, rand(2, length, 32, dtype=dtype))
        assert peak <= tracesplit.last_split(fast).peak_bytes


@pytest.mark.parametrize("kind", [int, tracesplit.Budget])
@pytest.mark.parametrize("estimate", ["usual", "low"])
@pytest.mark.parametrize("fits", [True, False], ids=["fits", "refused"])
def test_a_far_larger_call_near_the_limit_is_measured(kind, estimate, fits):
    """With a low estimate, the call seems to fit in either case. A retry must be refused too."""

    def loss(x):
        return attention(x, is_causal=True).square().mean()

    def low(op, buffers=tracesplit.kernels.estimates.attention_buffers):
        return buffers(op) * 2 // 3

    small, other, large = (rand(1, n, 32, dtype=torch.bfloat16) for n in (12, 20, 800))
    least = tracesplit.split(loss, (large,), budget="min").peak_bytes
    limit = int(least * (1.05 if fits else 0.95))
    fast = tracesplit.compile(loss, budget=kind(limit))
    patch = mock.patch("tracesplit.costs.formulas.attention_buffers", low)
    with patch if estimate == "low" else contextlib.nullcontext():
        for x in (small, other):
            step_peak(fast, x)
        for _ in range(2):
            if fits:
                assert step_peak(fast, large) <= tracesplit.last_split(fast).peak_bytes <= limit
            else:
                with pytest.raises(tracesplit.BudgetError):
                    fast(large)


def test_a_far_larger_call_with_room_to_spare_is_not_measured():
    fast = tracesplit.compile(lambda x: attention(x).square().mean(), budget="1GiB")
    for length in (12, 20):
        step_peak(fast, rand(1, length, 32))
    with mock.patch("tracesplit.kernels.measure", side_effect=AssertionError):
        assert step_peak(fast, rand(1, 810, 32)) <= tracesplit.last_split(fast).peak_bytes
