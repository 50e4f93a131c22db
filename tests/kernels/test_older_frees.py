"""The allocator also reports frees of older blocks, which would hide as much of a peak."""

import contextlib
import gc

import pytest
import torch

from benchmarks.memory import peak_of
from tracesplit.kernels import devices

SIZE = 2**16


@contextlib.contextmanager
def garbage_that_is_due():
    """A tensor in a cycle, which the next few thousand new lists would have collected."""
    gc.collect(1)
    cycle = []
    peak_of(lambda: cycle.append(torch.empty(SIZE, dtype=torch.uint8)))
    cycle.append(cycle)
    cycle = None
    yield
    assert gc.isenabled()


def work():
    lists = [[] for _ in range(50_000)]
    return torch.empty(SIZE, dtype=torch.uint8), lists


def test_the_peak_that_judges_a_step(device):
    with garbage_that_is_due():
        assert peak_of(work, device) == SIZE


@pytest.mark.only_on("cpu", "standin", "cuda")
def test_the_peak_of_an_op(device):
    with garbage_that_is_due(), devices.most_allocated([device]) as peaks:
        work()
    assert peaks == {device: SIZE}


@pytest.mark.only_on("cpu", "standin", "cuda")
def test_the_peak_that_verify_reports(device):
    with garbage_that_is_due(), devices.step_peak([device]) as peak:
        work()
    assert peak == [SIZE]


@pytest.mark.only_on("cpu")
def test_an_older_block_that_the_step_frees_does_not_lower_its_peak():
    older = []
    peak_of(lambda: older.append(torch.empty(100)))
    assert peak_of(lambda: (older.clear(), work())) == SIZE
