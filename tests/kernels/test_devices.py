"""What can be checked of other devices on a machine without them."""

import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import tracesplit
from tests.oracles import rand
from tracesplit.ir.randomness import default_generator

pytestmark = pytest.mark.only_on("cpu")


def test_mps_has_a_default_generator(monkeypatch):
    generator = torch.Generator()
    monkeypatch.setattr(torch.mps, "_default_mps_generator", generator)
    assert default_generator(torch.device("mps:0")) is generator


def test_autocast_on_mps_is_part_of_the_trace(traces):
    fast, x = tracesplit.compile(torch.sin), rand(3)
    fast(x)
    torch.set_autocast_enabled("mps", True)
    try:
        fast(x)
    finally:
        torch.set_autocast_enabled("mps", False)
    assert traces()[-1].endswith("autocast changed")


def test_the_order_and_precision_of_attention_kernels_are_part_of_the_trace(traces):
    fast = tracesplit.compile(lambda x: F.scaled_dot_product_attention(x, x, x))
    x, kernels = rand(1, 1, 8, 8), [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]
    for order in (kernels, kernels[::-1]):
        with sdpa_kernel(order, set_priority=True):
            fast(x)
    fast(x)
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        fast(x)
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)
    assert len(traces()) == 4


@pytest.mark.skipif(torch.xpu.is_available(), reason="needs a device to be missing")
def test_the_error_for_a_missing_device_points_to_estimate():
    with pytest.raises(ValueError, match=r"ask tracesplit\.estimate"):
        tracesplit.split(torch.sin, (rand(3),), device="xpu")
