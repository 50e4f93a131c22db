import contextlib
import logging
import os
from unittest import mock

import pytest
import torch

from tests import standin
from tests.ir.joint_checker import check_joint
from tests.oracles import brief_search
from tests.timings import seeded_times
from tracesplit import rewrites
from tracesplit.kernels.devices import warm_up_matmuls
from tracesplit.rewrites import chunking

NOT_FOR_DEVICES = {"fusion", "partitioner", "report", "stacks", "test_project.py"}
"""All other tests are the core ones, which take the device as a parameter."""
ABOUT_PYTHON = {"test_caches.py", "test_python_state.py"}
"""In these files, only the tests that use the `device` fixture are repeated on other devices."""


def pytest_addoption(parser):
    parser.addoption("--times", type=int, default=0, help="seed of the op times that plans see")
    parser.addoption("--sweep", action="store_true", help="also run the tests marked `sweep`")
    parser.addoption("--device", default="cpu", help="cpu, standin, cuda or mps")


def pytest_configure(config):
    device = config.getoption("device")
    if device == standin.NAME:
        standin.load()
    elif device == "cuda":
        # Otherwise the allocator may count up to 1 MiB too much for a block that it does not split.
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
        torch.backends.cudnn.deterministic = True
        warm_up_matmuls(torch.device("cuda", 0))  # So that no eager baseline includes that.


def pytest_ignore_collect(collection_path, config):
    if config.getoption("device") != "cpu" and collection_path.name in NOT_FOR_DEVICES:
        return True
    return None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """MPS has no float64, no statistics of its allocator, and no kernels for some ops."""
    try:
        return (yield)
    except (TypeError, RuntimeError) as error:
        is_lacking = "MPS" in str(error) or "DeviceAllocator" in str(error)
        if item.config.getoption("device") == "mps" and is_lacking:
            pytest.skip(str(error))
        raise


def pytest_collection_modifyitems(config, items):
    """A test that is marked for other devices, or for sweeps, is left out."""
    device = config.getoption("device")

    def applies(item):
        only = item.get_closest_marker("only_on")
        kinds = {device, "cpu" if device == "cpu" else "accelerator"}
        if item.get_closest_marker("sweep") and not config.getoption("sweep"):
            return False
        if device != "cpu" and item.path.name in ABOUT_PYTHON and "device" not in item.fixturenames:
            return False
        return only is None or not kinds.isdisjoint(only.args)

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)


@pytest.fixture
def device(pytestconfig):
    return torch.empty(0, device=pytestconfig.getoption("device")).device


@pytest.fixture(autouse=True)
def default_device(pytestconfig):
    """Tensors are made on the device under test."""
    device = torch.empty(0, device=pytestconfig.getoption("device")).device
    with contextlib.nullcontext() if device.type == "cpu" else device:
        yield


@pytest.fixture(autouse=True)
def seeded(pytestconfig):
    torch.manual_seed(0)
    with seeded_times(pytestconfig.getoption("times")):
        yield


@pytest.fixture(autouse=True, scope="module")
def cheaper_searches(request):
    """Spares the partitioner's work where a folder's tests repeat it, or do not depend on it.

    Search results are normally freed with their problem. Here a file's tests share them, except
    in the folders that test for leaks.
    """
    folder = request.path.relative_to(request.config.rootpath).parts[1]
    with contextlib.ExitStack() as patches:
        if folder in ("budget", "planner", "rewrites", "stacks"):
            patches.enter_context(mock.patch("tracesplit.partitioner.search._results", {}))
        if folder == "tracer":
            patches.enter_context(brief_search())
        yield


REWRITES = {
    rewrites: (
        *("with_stable_ties", "with_reserve", "without_dead_ops", "simplify", "reordered"),
        *("with_reuse", "with_forms", "with_held_choices", "as_eager_sums", "chunked"),
        "with_split_gradients",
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
    return lambda: [line for line in caplog.messages if line.startswith("tracing ")]
