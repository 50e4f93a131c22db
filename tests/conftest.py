import logging

import pytest
import torch

from tests.timings import seeded_times


def pytest_addoption(parser):
    parser.addoption("--times", type=int, default=0, help="seed of the op times that plans see")


@pytest.fixture(autouse=True)
def seeded(pytestconfig):
    torch.manual_seed(0)
    with seeded_times(pytestconfig.getoption("times")):
        yield


@pytest.fixture
def traces(caplog):
    """A function that lists the reasons for each trace so far."""
    caplog.set_level(logging.INFO, logger="tracesplit")
    return lambda: [r.getMessage() for r in caplog.records if r.name == "tracesplit"]
