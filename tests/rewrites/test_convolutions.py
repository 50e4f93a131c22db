"""Below the floor that one convolution sets: exactly, by sample, and in tiles."""

import random
from unittest import mock

import pytest
import torch
from torch import nn

import tracesplit
from tests.oracles import assert_identical, backward, distance, forced_chunking, rand, step_peak
from tracesplit.rewrites.chunking import tiles


def gradients(run, model, x):
    return backward(run(x), list(model.parameters()))


def loss_of(model):
    return lambda x: model(x).square().mean()


def volumes():
    inner = (
        [nn.InstanceNorm3d(16), nn.LeakyReLU(), nn.Conv3d(16, 16, 3, 1, 1, bias=False)]
        for _ in range(2)
    )
    return nn.Sequential(
        nn.Conv3d(1, 16, 3, 1, 1, bias=False), *(m for each in inner for m in each)
    )


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("onednn", [True, False])
def test_the_two_gradients_apart_keep_every_bit(layout, onednn):
    layers = (
        nn.Conv2d(3, 16, 3),
        nn.Conv2d(16, 8, 3, 2),
        nn.ConvTranspose2d(8, 16, 2, 2),
        nn.Conv2d(16, 16, 3, groups=4),
    )
    model = nn.Sequential(*(m for layer in layers for m in (layer, nn.Tanh()))).to(
        memory_format=layout
    )
    x = torch.randn(4, 3, 40, 40).to(memory_format=layout)
    with torch.backends.mkldnn.flags(onednn), forced_chunking(0):
        fast = tracesplit.compile(loss_of(model), budget="min")
        assert_identical(gradients(fast, model, x), gradients(loss_of(model), model, x))
    assert "[True, False, False]" in str(tracesplit.last_split(fast).backward_trace)


@pytest.mark.only_on("cpu")
def test_a_batch_of_volumes_takes_less_than_half_of_the_exact_floor():
    model, x = volumes(), torch.randn(3, 1, 32, 32, 32)
    budget = tracesplit.split(loss_of(model), (x,), budget="min").peak_bytes * 2 // 5
    fast = tracesplit.compile(loss_of(model), budget=budget, exact=False)
    assert step_peak(fast, x) <= budget
    actual = [p.grad for p in model.parameters()]
    expected = gradients(loss_of(model.double()), model, x.double())
    assert max(map(distance, actual, expected)) < 1e-5


@pytest.mark.only_on("cpu")
def test_one_volume_goes_below_the_exact_floor():
    model, x = volumes(), torch.randn(1, 1, 40, 40, 40)
    budget = tracesplit.split(loss_of(model), (x,), budget="min").peak_bytes * 19 // 20
    assert step_peak(tracesplit.compile(loss_of(model), budget=budget, exact=False), x) <= budget


def images():
    inner = nn.Conv2d(16, 16, 3, 1, 1), nn.Tanh(), nn.Conv2d(16, 3, 3, 1, 1)
    return loss_of(nn.Sequential(nn.Conv2d(3, 16, 3, 1, 1), nn.Tanh(), *inner))


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("smaller", [(3, 3, 64, 64), (2, 3, 64, 64), (4, 3, 60, 52)], ids=str)
def test_a_smaller_batch_fits_where_a_larger_one_does(smaller):
    loss, x = images(), torch.randn(4, 3, 64, 64)
    budget = int(1.1 * tracesplit.split(loss, (x,), budget="min", exact=False).peak_bytes)
    fast = tracesplit.compile(loss, budget=budget, exact=False)
    for each in (x, torch.randn(smaller), x):
        assert step_peak(fast, each) <= budget


@pytest.mark.only_on("cpu")
def test_the_floor_is_the_same_with_no_budget():
    loss, args = images(), (torch.randn(4, 3, 64, 64),)
    least = tracesplit.split(loss, args, budget="min").peak_bytes
    assert tracesplit.split(loss, args).min_peak_bytes == least


class Hourglass(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(
            nn.Conv2d(2, 8, 3, 1, 1, padding_mode="reflect"), nn.GroupNorm(2, 8), nn.SiLU()
        )
        self.low = nn.Sequential(
            *(nn.MaxPool2d(2), nn.Conv2d(8, 24, 3, 1, 1), nn.InstanceNorm2d(24, affine=True)),
            *(
                nn.AvgPool2d(3, 1, 1),
                nn.Conv2d(24, 8, 1),
                nn.Upsample(scale_factor=2, mode="bilinear"),
            ),
        )
        self.last = nn.Sequential(
            nn.ConvTranspose2d(16, 8, 3, 1, 1), nn.Tanh(), nn.Conv2d(8, 8, 3, 1, 2, 2)
        )

    def forward(self, x):
        return self.last(torch.cat([y := self.first(x), self.low(y)], 1))


@pytest.mark.parametrize("sizes", [[3], [1], [5, 2, 7, 3]], ids=str)
def test_every_version_of_a_network_gives_its_gradients(sizes):
    model, codes = Hourglass().double(), []
    parameters = list(model.parameters())
    with mock.patch.object(tiles, "_LARGE", 256):
        for version in range(-1, -5, -1):
            with forced_chunking(version):
                fast = tracesplit.compile(loss_of(model), budget="min", exact=False, mode="traced")
                for size in sizes:
                    x = torch.randn(size, 2, 12, 10, dtype=torch.float64)
                    actual, expected = (
                        backward(run(x), parameters) for run in (fast, loss_of(model))
                    )
                    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-12)
            codes.append(str(tracesplit.last_split(fast).backward_trace))
    assert any("in_tiles" in code for code in codes)


@pytest.mark.parametrize("seed", range(30))
def test_tiles_of_any_geometry(seed):
    rng = random.Random(seed)
    rank, groups = rng.randint(1, 3), rng.choice([1, 2])
    kernel, stride, padding, dilation = (
        [rng.randint(low, high) for _ in range(rank)]
        for low, high in ((1, 3), (1, 3), (0, 4), (1, 2))
    )
    x = rand(rng.choice([1, 2, 35]), 4, rng.randint(5, 40), *[6] * (rank - 1), dtype=torch.float64)
    weight, geometry = (
        rand(6, 4 // groups, *kernel, dtype=torch.float64),
        (stride, padding, dilation, groups),
    )
    y = torch.convolution(x, weight, None, stride, padding, dilation, False, [0] * rank, groups)
    expected = y, *torch.autograd.grad(y, (x, weight), gradient := torch.randn_like(y))
    with torch.no_grad():
        actual = (
            tiles.in_tiles(x, weight, None, geometry, y.shape, y.stride()),
            tiles.input_gradient_in_tiles(gradient, weight, geometry, x.shape, x.stride()),
            tiles.weight_gradient_in_tiles(gradient, x, weight, geometry, weight.stride()),
        )
    torch.testing.assert_close(actual, expected)
