"""Memory that changes with no op that a live call sees. Reruns must read what forward read."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from torch.nn.functional import one_hot

import tracesplit
from tests.live.steps import ROWS, WIDTH, Chain, trained
from tests.oracles import assert_identical, rand, same_story

ON_CPU = pytest.mark.only_on("cpu")


def same_training(build, steps=3):
    """`build()` gives the step between the layers."""

    def story(wrap):
        model = Chain(build(), depth=4)
        return trained(model, wrap(model), steps=steps)[0]

    same_story(story, "min", ["live"])


def elsewhere(function, *args):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(function, *args).result()


@ON_CPU
@pytest.mark.parametrize("rows", [1, ROWS])
@pytest.mark.parametrize("is_made_inside", [False, True])
def test_an_array_that_is_refilled_during_forward(rows, is_made_inside):
    def build():
        array = numpy.empty((rows, WIDTH), "f")
        outside = torch.from_numpy(array)

        def step(x):
            noise = torch.from_numpy(array) if is_made_inside else outside
            for _ in range(2):
                array[:] = numpy.random.randn(rows, WIDTH)
                x = (x + noise).sin()
            return x

        return step

    same_training(build)


@pytest.mark.parametrize("rows", [1, ROWS])
@pytest.mark.parametrize("way", [lambda t: t, lambda t: t.data], ids=["in place", ".data"])
def test_a_buffer_that_another_thread_refills(rows, way):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(list).result()

        def build():
            noise = torch.zeros(rows, WIDTH)

            def step(x):
                x = (x + noise).sin()
                pool.submit(way(noise).add_, 0.25).result()
                return x

            return step

        same_training(build)


def _by_pointer(tensor):
    """As a C++ extension would write, with no call that torch reports."""
    ctypes.memset(torch._C.TensorBase.data_ptr(tensor), 0, tensor.nbytes // 2)


WRITES = [
    pytest.param(lambda t: elsewhere(t.mul_, 2), id="a thread"),
    pytest.param(lambda t: elsewhere(t.data.mul_, 2), id=".data on a thread"),
    pytest.param(lambda t: elsewhere(lambda: t.numpy().fill(1)), id="NumPy", marks=ON_CPU),
    pytest.param(_by_pointer, id="an extension", marks=ON_CPU),
]


@pytest.mark.parametrize("write", WRITES)
def test_a_result_that_is_written_unseen(write):
    def step(x):
        shift = x.detach().cos()
        early = (x + shift).sin()
        write(shift)
        return (early + shift).sin()

    same_training(lambda: step)


@pytest.mark.parametrize("write", [WRITES[0], WRITES[2]])
def test_a_write_by_a_thread_that_begins_in_a_later_step(write):
    def build():
        calls = []

        def step(x):
            calls.append(1)
            shift = x.detach().cos()
            if len(calls) > 8:
                write(shift)
            return (x + shift).sin()

        return step

    same_training(build, steps=4)


def gradient_after_changing_an_output(wrap, rows):
    torch.manual_seed(0)
    x = rand(rows, WIDTH)
    middle, loss = wrap(lambda: (y := x.tanh(), (y + 2).sin().cos().sin().sum()))()
    middle.data.mul_(0.5)
    return torch.autograd.grad(loss, x)


RECOMPUTING = {"budget": "200%", "recompute": ["aten.add", "aten.sin", "aten.cos"]}


@pytest.mark.parametrize(("mode", "rows"), [("live", ROWS), ("live", 8), ("traced", 8)])
@pytest.mark.parametrize("options", [{"budget": "min"}, RECOMPUTING], ids=["min", "recomputing"])
def test_an_output_that_is_changed_through_data(mode, rows, options):
    actual = gradient_after_changing_an_output(tracesplit.compile(mode=mode, **options), rows)
    assert_identical(actual, gradient_after_changing_an_output(lambda function: function, rows))


def test_a_trace_raises_if_it_recomputes_from_a_large_output_that_was_changed():
    with pytest.raises(tracesplit.TraceSplitError, match="An output was modified"):
        gradient_after_changing_an_output(tracesplit.compile(**RECOMPUTING), ROWS)


@pytest.mark.parametrize("mode", ["live", "traced"])
@pytest.mark.parametrize("kind", [torch.nn.Parameter, torch.Tensor.requires_grad_])
def test_a_large_saved_input_that_is_changed_through_data_raises(kind, mode):
    x, weight = rand(ROWS, 128), kind(torch.randn(128, 128))
    fast = tracesplit.compile(lambda: (x @ weight).sin().sum(), saved_budget=0, mode=mode)
    loss = fast()
    weight.data.mul_(2)
    with pytest.raises(tracesplit.TraceSplitError, match="modified between forward and backward"):
        loss.backward()


@ON_CPU
def test_one_hot_checks_its_labels_under_any_name():
    x = rand(3)
    fast = tracesplit.compile(lambda labels: one_hot(labels, 3) * x, mode="live")
    assert_identical(fast(torch.arange(3)), torch.eye(3) * x)
    with pytest.raises(RuntimeError, match="smaller than num_classes"):
        fast(torch.tensor([3]))
