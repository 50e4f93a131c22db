import pytest
import torch

from tests.timings import nothing_learnt


@pytest.fixture(autouse=True)
def unknown_kernels():
    """A test may swap a kernel, so what was learnt of it must not carry over."""
    with nothing_learnt():
        yield


@pytest.fixture
def second_device(device):
    if torch.accelerator.device_count() < 2:
        pytest.skip("needs two devices")
    return torch.device(device.type, 1)
