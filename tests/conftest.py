import logging

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def traces(caplog):
    """A function that lists the reasons for each trace so far."""
    caplog.set_level(logging.INFO, logger="tracesplit")
    return lambda: [r.getMessage() for r in caplog.records if r.name == "tracesplit"]
