import pytest
import torch

import tracesplit
from tests.timings import nothing_learnt


@pytest.fixture(autouse=True)
def unknown_kernels():
    """A test may swap a kernel, so what was learnt of it must not carry over."""
    with nothing_learnt():
        yield


@pytest.fixture(autouse=True)
def fresh_auto_budget(monkeypatch):
    """Under "auto", the process remembers that a device has run out of memory."""
    monkeypatch.setattr("tracesplit.options._AUTO", tracesplit.Budget("auto"))


@pytest.fixture
def second_device(device):
    if torch.accelerator.device_count() < 2:
        pytest.skip("needs two devices")
    return torch.device(device.type, 1)
