import logging

import pytest
import torch

from tests.timings import seeded_times
from tracesplit import rewrites
from tracesplit.ir.checker import check_joint
from tracesplit.rewrites import chunking


def pytest_addoption(parser):
    parser.addoption("--times", type=int, default=0, help="seed of the op times that plans see")


@pytest.fixture(autouse=True)
def seeded(pytestconfig):
    torch.manual_seed(0)
    with seeded_times(pytestconfig.getoption("times")):
        yield


REWRITES = {
    rewrites: (
        *("with_stable_ties", "with_reserve", "without_dead_ops", "simplify", "reordered"),
        *("with_reuse", "with_forms", "as_eager_sums", "chunked"),
    ),
    chunking: ("prepared", "in_one_sweep", "in_each_pass"),
}


@pytest.fixture(autouse=True)
def checked_rewrites(monkeypatch):
    """Every joint trace that a rewrite makes in any test goes through the checker."""

    def checked(rewrite):
        def run(*args, **kwargs):
            made = rewrite(*args, **kwargs)
            for joint in made if isinstance(made, list) else filter(None, [made]):
                check_joint(joint)
            return made

        return run

    for module, names in REWRITES.items():
        for name in names:
            monkeypatch.setattr(module, name, checked(getattr(module, name)))


@pytest.fixture
def traces(caplog):
    """A function that lists the reasons for each trace so far."""
    caplog.set_level(logging.INFO, logger="tracesplit")
    return lambda: [r.getMessage() for r in caplog.records if r.name == "tracesplit"]
