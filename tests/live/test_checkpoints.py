"""A live call plans the program's own checkpoints, and fits wherever they alone would fit."""

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tracesplit
from benchmarks.raw_kernels import Gate, Norm, Rotation, raw
from tests.live.steps import ROWS, WIDTH, assert_trains_inside, rows, trained
from tests.oracles import assert_identical, rand, same_story
from tracesplit.kernels.checksums import WORKSPACE

ON_HOST_MEMORY = pytest.mark.only_on("cpu", "standin")


class Visible(torch.autograd.Function):
    """Calls only torch's ops."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(result := x.tanh())
        return result

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 - ctx.saved_tensors[0] ** 2)


def with_raw_kernels(layer, x):
    x = Norm.apply(x)
    return layer.down(Gate.apply(Rotation.apply(layer.up(x).sin()), layer.gate(x)))


def plain(layer, x):
    return layer.down(F.dropout(layer.up(x).tanh() * layer.gate(x).sin(), 0.1))


class Stack(nn.Module):
    def __init__(self, body=plain, checkpoints=True, depth=6, **options):
        super().__init__()
        self.body, self.checkpoints, self.options, self.runs = body, checkpoints, options, 0
        sizes = {"up": (WIDTH, 128), "gate": (WIDTH, 128), "down": (128, WIDTH)}
        self.layers = nn.ModuleList(
            nn.ModuleDict({name: nn.Linear(*pair) for name, pair in sizes.items()})
            for _ in range(depth)
        )

    def block(self, layer, x):
        self.runs += 1
        return x + self.body(layer, x)

    def forward(self, x):
        x = x * self.layers[0].down.bias
        for layer in self.layers:
            if self.checkpoints:
                x = checkpoint(self.block, layer, x, use_reentrant=False, **self.options)
            else:
                x = self.block(layer, x)
        return x.square().mean()


BODIES = [plain, pytest.param(with_raw_kernels, marks=ON_HOST_MEMORY)]


@pytest.mark.parametrize("body", BODIES)
def test_a_checkpoint_is_not_rerun_when_there_is_room(body):
    fast = assert_trains_inside(10, lambda: Stack(body), steps=3)
    assert fast.runs == 3 * 6


@pytest.mark.parametrize("mode", ["live", "auto"])
@pytest.mark.parametrize("body", BODIES)
@pytest.mark.filterwarnings("ignore:.*This call runs live")
def test_a_checkpointed_model_fits_its_own_peak(body, mode):
    """On an accelerator, a live call also keeps room for taking a checksum."""
    extra = WORKSPACE * (torch.get_default_device().type != "cpu")
    assert_trains_inside(1.0, lambda: Stack(body), steps=4, extra=extra, mode=mode)


@ON_HOST_MEMORY
def test_only_some_regions_with_raw_kernels_are_rerun_when_there_is_some_room():
    fast = assert_trains_inside(1.8, lambda: Stack(with_raw_kernels), steps=3)
    assert 3 * 6 < fast.runs < 3 * 11


def masked_by_numpy(layer, x):
    mask = torch.tensor(numpy.tri(ROWS, 128, dtype="f"))
    return layer.down((layer.up(x) * mask).tanh() * layer.gate(x).sin())


def filled_by_numpy(layer, x):
    mask = torch.ones(128).cumsum(0) / 128
    mask.numpy()[::2] = 0
    return layer.down((layer.up(x) * mask).tanh() * (layer.gate(x) + mask).sin())


def with_visible_functions(layer, x):
    return layer.down(Visible.apply(layer.up(x)) * Visible.apply(layer.gate(x)))


@pytest.mark.parametrize(
    "body",
    [
        masked_by_numpy,
        with_visible_functions,
        pytest.param(filled_by_numpy, marks=pytest.mark.only_on("cpu")),
    ],
)
def test_a_model_without_checkpoints_fits_their_peak(body):
    models = [(torch.manual_seed(0), Stack(body, checkpoints))[1] for checkpoints in (False, True)]
    expected, peaks = trained(models[1], models[1])
    fast = tracesplit.compile(models[0], budget=max(peaks), mode="live")
    actual, own_peaks = trained(models[0], fast)
    assert_identical(actual, expected)
    assert max(own_peaks) <= max(peaks)


def test_a_region_that_draws_other_numbers_in_its_rerun_is_rerun_as_in_eager():
    fast = assert_trains_inside(10, lambda: Stack(preserve_rng_state=False), steps=2)
    assert fast.runs == 2 * 2 * 6


def test_the_output_of_a_checkpoint_may_be_changed_in_place():
    def story(wrap):
        def function(x):
            return checkpoint(torch.sigmoid, x, use_reentrant=False).mul_(2).sum()

        return [torch.autograd.grad(wrap(function)(x := rand(64, 64)), x) for _ in range(2)]

    same_story(story, 2**20, modes=["live"])


@ON_HOST_MEMORY
def test_a_function_is_audited_for_writes_that_show_only_in_the_data():
    class Extension(Visible):
        @staticmethod
        def forward(ctx, x):
            result = x.clone()
            if len(x) > ROWS:  # It takes the pointer as C++ would, and only at larger sizes.
                numpy.tanh(view := raw(result, torch._C.TensorBase.data_ptr), out=view)
            else:
                result.tanh_()
            ctx.save_for_backward(result)
            return result

    def story(wrap):
        model = Stack(lambda layer, x: layer.down(Extension.apply(layer.up(x)).sin()), False)
        sizes = iter([ROWS, ROWS, 2 * ROWS, 2 * ROWS])
        return trained(model, wrap(model), lambda: {"x": torch.randn(next(sizes), WIDTH)}, 4)[0]

    same_story(story, "min", modes=["live"])


@ON_HOST_MEMORY
def test_a_refusal_names_the_option_that_would_cure_it():
    fast = tracesplit.compile(Stack(with_raw_kernels, False), budget=2**20, mode="live")
    with pytest.raises(tracesplit.BudgetError, match=r"checkpoint.*recompute=\[.*Gate"):
        fast(**rows()).backward()
