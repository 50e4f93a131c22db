"""One trace serves every size, and each call gets a plan that fits at its own."""

import builtins
import functools
import gc
import math
import re

import numpy
import pytest
import torch
from torch import nn

import tracesplit
from benchmarks.memory import peak_of
from tests.oracles import (
    BUDGETS,
    assert_identical,
    backward,
    distance,
    forced_chunking,
    mlp,
    rand,
    same_story,
    step_peak,
)

LENGTHS = (40, 23, 64, 96, 31, 128, 2)


def same_at_all(function, shapes, budget=None, outcome=None):
    """`outcome(run, x)` says what to compare. By default that is the result and the gradient."""

    def usual(run, x):
        result = run(x)
        return result, backward(result, [x])

    def story(wrap):
        run = wrap(function)
        return [(outcome or usual)(run, rand(*shape)) for shape in shapes]

    same_story(story, budget, modes=["traced"])


class Model(nn.Module):
    def __init__(self, depth=8):
        super().__init__()
        self.body = mlp(depth, 32)

    def forward(self, x):
        return self.body(x).square().mean()


@pytest.mark.skipif(
    torch.__version__ < "2.13", reason="linear pins the sizes of a transposed input"
)
@BUDGETS
def test_two_traces_serve_all_lengths_and_batch_sizes(budget, traces):
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    same_at_all(layer, [(2 + n % 3, n, 32) for n in LENGTHS], budget)
    assert len(traces()) == 2


def test_each_call_fits_and_short_ones_recompute_less(traces):
    model, budget, times = Model(), 12 * 4 * 128 * 8 * 32, {}
    fast = tracesplit.compile(model, budget=budget)
    for length in LENGTHS:
        x = torch.randn(8, length, 32)
        peak, eager = ((model.zero_grad(), step_peak(run, x))[1] for run in (fast, model))
        split = tracesplit.last_split(fast)
        assert split.mode == "traced" and peak <= split.peak_bytes <= budget
        assert split.eager_peak_bytes == pytest.approx(eager, rel=0.2)
        times[length] = split.report().to_dict()["relative_time"]
    assert times[2] == pytest.approx(1) and times[128] > times[64] and len(traces()) == 2


def test_a_share_follows_the_size_and_a_small_last_batch_runs():
    model = Model()
    for counts in [(2048, 16), (2048, 1500, 1024, 16, 3000, 5)]:
        fast = tracesplit.compile(model, budget="60%")
        for count in counts:
            x = torch.randn(count, 32)
            peak, eager = ((model.zero_grad(), step_peak(run, x))[1] for run in (fast, model))
            assert peak <= 0.6 * eager or count <= 16
    fast = tracesplit.compile(model, budget="60%")
    fast(torch.randn(2048, 32))
    fast(torch.randn(1, 32)).backward()
    with pytest.raises(tracesplit.BudgetError):
        tracesplit.compile(model, budget="60%")(torch.randn(1, 32))


def test_saved_budget_holds_at_every_size():
    fast = tracesplit.compile(Model(), saved_budget=200_000)
    for length in LENGTHS:
        fast(torch.randn(8, length, 32)).backward()
        assert tracesplit.last_split(fast).saved_bytes <= 200_000
    assert tracesplit.last_split(fast).report().to_dict()["relative_time"] == pytest.approx(1)


def test_a_refusal_says_what_would_fit():
    model, budget = Model(), 1_500_000
    fast = tracesplit.compile(model, budget=budget)
    for shape in [(4, 40), (6, 50)]:
        fast(torch.randn(*shape, 32))
    with pytest.raises(tracesplit.BudgetError) as caught:
        fast(torch.randn(16, 400, 32))
    pattern = r"would fit with x.shape\[0\] = (\d+), or with x.shape\[1\] = (\d+)"
    rows, length = map(int, re.search(pattern, str(caught.value)).groups())
    for shape in [(rows, 400), (16, length)]:
        model.zero_grad()
        assert budget / 2 < step_peak(fast, torch.randn(*shape, 32)) <= budget


def test_the_split_is_that_of_the_latest_call():
    model = Model(3)
    fast = tracesplit.compile(model, budget="min")
    for length in (40, 23, 77):
        x = rand(length, 32)
        fast(x)
    split = tracesplit.last_split(fast)
    assert "s0 = sizes[0]  # x.shape[0]" in str(split.forward_trace)
    assert "float32[s0, 32]" in str(split.backward_trace)
    assert {value.shape[0] for value in split.saved_values} <= {77, 77 * 4}
    assert sum(split.report().to_dict()["at_peak"]["bytes_by_kind"].values()) == split.peak_bytes
    torch.manual_seed(0)
    loss, saved = split.forward(x)
    torch.manual_seed(0)
    expected = torch.autograd.grad(model(x), x)
    assert_identical(split.backward(saved, torch.ones_like(loss)).args, expected)
    with pytest.raises(tracesplit.TraceError, match="other sizes"):
        split.forward(rand(23, 32))
    assert tracesplit.verify(fast, rand(50, 32))


PYTHON = {
    "a branch": lambda x: x.sin() if x.shape[0] > 50 else x.cos(),
    "isinstance": lambda x: x * 2 if isinstance(n := x.shape[0], int) and n > 50 else x.sin(),
    "type": lambda x: x * 2 if type(x.shape[0]) is int and x.shape[0] > 50 else x.sin(),
    "a loop": lambda x: sum(x[i : i + 32].sum() for i in range(0, x.shape[0], 32)),
    "a range that is kept": lambda x: x * range(0, x.shape[0], 32).stop,
    "a range from a size": lambda x: x * sum(i for i in range(x.shape[0], 200, 32)),
    "a range by a size": lambda x: x * sum(i for i in range(0, 200, x.shape[0])),
    "a range with a choice": lambda x: x * sum(i for i in range(0, len(x), 9 if x.ndim else 64)),
    "a range that may be empty": lambda x: x * sum(i for i in range(41, x.shape[0], 20)),
    "a range downwards": lambda x: x * sum(i for i in range(90, x.shape[0], -8)),
    "a float": lambda x: x / math.sqrt(x.shape[0]) * x.shape[0] ** -0.5,
    "NumPy": lambda x: x * float(numpy.log(numpy.prod(x.shape))),
    "a key": lambda x: x * {23: 2, 64: 3}.get(x.shape[0], 5),
    "text": lambda x: x * len(f"{x.shape[0]}") * len(str(x.shape)),
    "a tensor": lambda x: x * torch.tensor(x.shape[0]) * torch.tensor(x.shape).sum(),
    "bits": lambda x: x * (x.shape[0].bit_length() + (x.shape[0] >> 2) + abs(50 - x.shape[0])),
    "sizes returned": lambda x: (x.sin(), x.shape, {"half": x.shape[0] // 2}),
    "views returned": lambda x: (x[1:], x.exp()[::2].t(), x.sum(1).expand(3, -1)),
    "a cached function": lambda x: x * _doubled(x.shape[0]),
    "a caught error in a view": lambda x: _or_else(lambda: x.view(-1, 3) * 2, x),
    "a caught error in an op": lambda x: _or_else(lambda: x + torch.ones(31, 4), x),
    "a caught division": lambda x: _or_else(lambda: x * (12 // (x.shape[0] // 50)), x),
    "a division that comes to fail": lambda x: _or_else(lambda: x * (9 % (x.shape[0] - 31)), x),
    "the same size": lambda x: x * (2 + x.is_same_size(torch.ones(64, 4))),
    "a fill": lambda x: x * torch.full((4,), x.shape[0]),
    "a negative index": lambda x: x[-30:].sin().sum() + x[x.shape[0] // 2].sum(),
}


def _or_else(function, x):
    try:
        return function()
    except (RuntimeError, ZeroDivisionError):
        return x.sin()


@functools.cache
def _doubled(number):
    return 2 * number


@pytest.mark.parametrize("name", PYTHON)
def test_python_on_a_size_does_as_in_eager(name):
    same_at_all(PYTHON[name], [(n, 4) for n in (*LENGTHS, 1, 51, 50)])


RESIZING = {
    "nearest": lambda x: nn.functional.interpolate(x, scale_factor=2),
    "halved": lambda x: nn.functional.interpolate(x, scale_factor=0.5, mode="bicubic"),
    "to a size": lambda x: nn.functional.interpolate(x[..., ::2], x.shape[2:], mode="bilinear"),
}


@pytest.mark.parametrize("name", RESIZING)
def test_interpolation_leaves_the_sides_free(name, traces):
    same_at_all(RESIZING[name], [(2, 3, n + 6, 50 - n // 4) for n in LENGTHS])
    assert len(traces()) == 2


class InChunks(nn.Module):
    rows = 32

    def forward(self, x):
        total = 0
        for start in range(0, x.size(0) - 1, self.rows):
            total = total + x[start : start + self.rows].softmax(0).square().sum()
        return total


def test_a_loop_over_chunks_is_traced_once_for_each_number_of_turns(traces):
    same_at_all(InChunks(), [(n, 4) for n in (20, 21, 9, 31, 17, 50, 40, 61, 36, 12)])
    assert len(traces()) == 3
    same_at_all(InChunks(), [(n, 4) for n in (20, 21, 32, 33, 34, 64, 65, 66, 2, 1)])


def test_the_log_names_the_line_that_pins_a_size(traces, caplog):
    def function(x):
        return torch.stack([row.sin() for row in x])

    with pytest.warns(match="This call runs live"):
        fast = tracesplit.compile(function)
        for length in range(3, 12):
            fast(rand(length, 4))
    line = function.__code__.co_firstlineno + 1
    assert re.search(rf"x.shape\[0\] is pinned to 4 at .*calls.py:{line}", caplog.text)
    assert len(traces()) == 4


def test_len_leaves_a_size_free(traces):
    def function(x):
        y = x.sin()
        return y[torch.arange(len(x)), 0].sum() / len(y) * len([x, y]), len(x), type(len(y)) is int

    same_at_all(function, [(n, 4) for n in LENGTHS])
    assert len(traces()) == 2


def test_len_is_otherwise_the_built_in():
    def error_of(function):
        try:
            function()
        except TypeError as error:
            return str(error)

    def passed_on():
        return len, len.__name__, len is builtins.len

    def function(x):
        calls = [lambda: len(x.sum()), lambda: len(3), lambda: len(), lambda: len(x, x)]
        return x * len(x), [*map(error_of, calls)], passed_on(), len(x)

    same_at_all(function, [(n, 4) for n in LENGTHS[:3]])
    assert "len" not in globals()


def test_a_size_that_is_pinned_leaves_the_others_free(traces):
    shapes = [(2 + number % 2, n) for number, n in enumerate(LENGTHS)]
    same_at_all(lambda x: torch.stack([row.sin() for row in x]), shapes)
    assert len(traces()) == 3


def test_a_slice_of_a_larger_batch(traces):
    def outcome(run, x):
        part = x[:, : x.shape[1] // 2 + 1]
        return torch.autograd.grad(run(part), x)

    same_at_all(lambda x: x.reshape(-1).sin().sum(), [(3, n + 4) for n in LENGTHS], None, outcome)
    assert len(traces()) == 2


def test_integers_that_keep_changing_become_symbols(traces):
    class Packed(nn.Module):
        unused = 0

        def forward(self, x, longest, step=None):
            self.seen = self.position + longest
            return x[:, :longest].sin() * (self.position + 1), longest

    def story(wrap):
        model, seen = Packed(), []
        run = wrap(model)
        for step, longest in enumerate((5, 9, 3, 12, 7, 2)):
            model.position, model.seen, x = 3 * step + 2, None, rand(4, 16)
            result = run(x, longest, step=step)
            seen.append((result, backward(result, [x]), model.seen, model.position))
        assert type(model.position) is type(model.seen) is type(result[1]) is int
        return seen

    same_story(story, None, modes=["traced"])
    assert len(traces()) == 2


def gradient_penalty(run, x):
    (slope,) = torch.autograd.grad(run(x)[0], x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), x)


BACKWARDS = {
    "expanded": lambda run, x: torch.autograd.grad(run(x)[1].sum(), x),
    "transposed": lambda run, x: torch.autograd.grad(run(x)[1], x, torch.randn(x.shape[::-1]).t()),
    "with gaps": lambda run, x: torch.autograd.grad(run(x)[1], x, torch.randn(len(x), 16)[:, ::2]),
    "create_graph": gradient_penalty,
}


@BUDGETS
@pytest.mark.filterwarnings("ignore:tracesplit")
@pytest.mark.parametrize("name", BACKWARDS)
def test_another_backward_may_first_come_at_any_size(name, budget):
    norm = nn.LayerNorm(8)

    def function(x):
        y = norm(x.sin() @ norm.weight.diag()).softmax(0)
        return y.square().mean(), y * x.shape[0]

    def outcome(run, x):
        if len(x) in LENGTHS[:2]:
            return torch.autograd.grad(run(x)[0], x)
        grads = BACKWARDS[name](run, x)
        return grads if name != "create_graph" else grads[0].div(1e-3).round()

    same_at_all(function, [(n, 8) for n in LENGTHS], budget, outcome)


@BUDGETS
@pytest.mark.filterwarnings("ignore:tracesplit. Backward")
@pytest.mark.filterwarnings("error:tracesplit. Gradients")
def test_a_later_backward_has_the_strides_of_the_real_kernels(budget):
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Dropout())

    def outcome(run, x):
        loss = run(x).sum() if len(x) in (300, 400) else run(x).T.square().mean()
        return torch.autograd.grad(loss, list(model.parameters()))

    same_at_all(model, [(n, 16) for n in (300, 400, 500, 700, 310, 320)], budget, outcome)


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("antialias", [False, True])
def test_a_workspace_may_follow_one_side(antialias):
    def loss(x):
        return nn.functional.interpolate(x, (64, 64), mode="bicubic", antialias=antialias).sum()

    fast = tracesplit.compile(loss, budget="min")
    for sides in [(50, 200), (70, 330), (600, 20), (3000, 3), (3, 3000)]:
        assert step_peak(fast, rand(1, 1, *sides)) <= tracesplit.last_split(fast).peak_bytes


def test_saved_tensor_hooks_see_each_calls_sizes():
    def outcome(run, x):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            return torch.autograd.grad(run(x), x)

    same_at_all(Model(2), [(n, 32) for n in LENGTHS], "min", outcome)


def test_a_convolution_whose_estimate_does_not_fit_is_measured(traces):
    blocks = ([nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()] for _ in range(6))
    model = nn.Sequential(*(layer for block in blocks for layer in block))

    def loss(x):
        return model(x).square().mean()

    largest = torch.randn(2, 4, 52, 52)
    budget = int(1.1 * tracesplit.split(loss, (largest,), budget="min").peak_bytes)
    fast = tracesplit.compile(loss, budget=budget)
    for height, width in [(30, 41), (52, 52), (50, 50), (51, 51), (20, 52), (49, 47)]:
        model.zero_grad()
        assert step_peak(fast, torch.randn(2, 4, height, width)) <= budget
    assert len(traces()) == 2


@pytest.mark.parametrize("shift", [0, 1])
def test_chunks_keep_their_size_while_their_count_follows_the_length(shift, traces):
    head = nn.Linear(16, 2048, dtype=torch.float64).requires_grad_(False)

    def loss(x, labels):
        logits = head(x)[:, : x.shape[1] - shift].reshape(-1, 2048)
        return nn.functional.cross_entropy(logits, labels[:, shift:].reshape(-1))

    budget = 8 * 2048 * 150
    with forced_chunking(1):
        fast = tracesplit.compile(loss, budget=budget, exact=False)
        for length in (96, 100, 33, 64, 127, 3, 130, 129, 128, 17):
            x, labels, grads = rand(4, length, 16).double(), torch.randint(2048, (4, length)), []
            step = functools.partial(_gradient, grads, x, labels)
            assert peak_of(functools.partial(step, fast)) <= budget
            step(loss)
            assert distance(*grads) < 1e-12
            assert length < 64 or "for chunk in range(" in str(
                tracesplit.last_split(fast).forward_trace
            )
    assert len(traces()) <= 3


def _gradient(grads, x, labels, run):
    grads += torch.autograd.grad(run(x, labels), x)


@pytest.mark.slow
def test_new_sizes_leave_nothing_behind():
    fast = tracesplit.compile(Model(2), budget="1GiB")

    def objects_after(lengths):
        for length in lengths:
            fast(torch.randn(length, 32)).backward()
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(range(2000, 1800, -1))
    assert objects_after(range(2, 600)) - before < 2 * 600  # One bounded cache of layouts grows.
