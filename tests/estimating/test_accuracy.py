"""An estimate is within 5% of the allocator, and a step that only just fits does fit.

On an accelerator these tests ask about "cuda".
"""

import pytest
import torch

from tests.oracles import in_sweeps

estimates = pytest.importorskip("benchmarks.estimates")
pytestmark = pytest.mark.slow


def assert_close(model, index):
    estimate, pairs = estimates.at_the_edge(model, index)
    assert [row.fits for row, _ in pairs] == [False, True]
    assert pairs[1][1] <= estimate.budget_bytes
    for row, peak in pairs:
        assert row.total_bytes == pytest.approx(peak, rel=0.05)


@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.parametrize("name", in_sweeps([*estimates.ARCHITECTURES], but=["gpt2"]))
def test_eager_and_exact(name, has_lora):
    assert_close(estimates.small_model(name, has_lora, torch.float32), 1)


@pytest.mark.parametrize("has_lora", in_sweeps([False, True], but=[False]))
@pytest.mark.parametrize("index", [2, 3], ids=["chunked", "offloaded"])
def test_chunked_and_offloaded(index, has_lora):
    dtype = torch.float32 if torch.get_default_device().type == "cpu" else torch.bfloat16
    assert_close(estimates.small_model("llama", has_lora, dtype), index)
