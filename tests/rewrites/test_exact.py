import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tracesplit
from tests.oracles import assert_identical, on_cpu_only, rand, same_steps, step_peak
from tracesplit.ir import Layout
from tracesplit.rewrites.forms import pack_bits, unpack_bits


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 1), (3, 7), (16, 64)])
def test_bits_round_trip_with_their_strides(dtype, shape):
    mask = (torch.rand(shape) < 0.5).to(dtype).t()
    divisor = None if dtype == torch.bool else 0.7
    mask = mask.div_(divisor) if divisor else mask
    bits = pack_bits(mask)
    assert bits.nbytes == -(-mask.numel() // 8)
    restored = unpack_bits(bits, Layout.of(mask), divisor)
    assert_identical(restored, mask)
    assert restored.stride() == mask.stride()


@torch.library.custom_op(
    "tests::opaque", mutates_args=(), tags=[torch.Tag.nondeterministic_bitwise]
)
def opaque(x: torch.Tensor) -> torch.Tensor:
    """It cannot be rerun, so what follows it cannot be made again from the inputs."""
    return x.clone()


opaque.register_fake(torch.empty_like)
opaque.register_autograd(lambda ctx, grad: grad)

COUNT = 256 * 256


@pytest.mark.parametrize(
    ("function", "nbytes"),
    [
        (lambda x: opaque(x).relu(), COUNT // 8),
        (lambda x: torch.where(opaque(x) > 0, x, 0), COUNT // 8),
        on_cpu_only(lambda x: F.max_pool2d(opaque(x).view(256, 16, 16), 2), COUNT // 4),
        (lambda x: opaque(x.bfloat16()).float().sin(), COUNT * 2),
        (lambda x: (opaque(x) + 1)[:2, ::2].sin(), 256 * 4),
    ],
    ids=["relu", "boolean", "pooling", "cast", "small view"],
)
def test_values_are_saved_in_smaller_forms(function, nbytes):
    fast = tracesplit.compile(lambda x: function(x).sum(), saved_budget="min")
    assert tracesplit.verify(fast, rand(256, 256))
    assert tracesplit.last_split(fast).saved_bytes == nbytes


def test_a_dropout_mask_is_packed_since_drawing_it_again_costs_more():
    with torch.device("meta"):  # Estimated costs, so that no timing decides the test.
        x = rand(256, 256)
    split = tracesplit.split(lambda x: F.dropout(x).sum(), (x,), device="cpu", saved_budget="5%")
    assert split.saved_bytes == COUNT // 8


def test_pointwise_ops_reuse_dead_buffers():
    x = nn.Parameter(torch.randn(256, 256))
    fast = tracesplit.compile(lambda x: (-((x + 1) * 2 - 3) / 4).sum(), budget="min")
    assert step_peak(fast, x) < 1.01 * x.nbytes


def test_strided_complex_products_round_as_in_eager():
    x, y = rand(4, 6, 21, dtype=torch.cfloat), torch.randn(21, 6, 4, dtype=torch.cfloat)
    same_steps(lambda x, y: x.sin() * y.permute(2, 1, 0), x, y, budget="min")
