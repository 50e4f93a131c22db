"""When `mode="auto"` runs a call live, and what it says.

Some programs pin a float with `float(scale)`, so that each value needs a new trace.
"""

import io
import json
import random
import warnings

import numpy
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tracesplit
from tests.live.steps import ROWS, WIDTH, Chain, assert_trains_inside, rows
from tests.oracles import assert_identical, forced_chunking, rand, same_story, step_peak

pytestmark = pytest.mark.filterwarnings("ignore:.*This call runs live")


def masked(x):
    return x * x[x > 0].mean()


def mode_of(fast):
    return tracesplit.last_split(fast).mode


def test_a_refused_program_is_traced_once_and_warns_once(traces):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fast = assert_trains_inside(0.6, lambda: Chain(masked), mode="auto")
    (message,) = (str(each.message) for each in caught)
    line = masked.__code__.co_firstlineno + 1
    assert "depends on the data" in message and f"test_auto.py:{line}" in message
    assert "A trace would" in message and "backend" not in message
    assert mode_of(fast) == "live" and len(traces()) == 1


def test_the_line_that_draws_from_numpy_is_named():
    with pytest.warns(match=r"numpy.random.*test_auto\.py:\d+"):
        tracesplit.compile(lambda x: x * numpy.random.rand())(rand(4))


def test_traced_mode_and_split_raise():
    with pytest.raises(tracesplit.TraceError, match="depends on the data"):
        tracesplit.compile(masked, mode="traced")(rand(8))
    with pytest.raises(tracesplit.TraceError, match="depends on the data"):
        tracesplit.split(masked, (rand(8),))


def test_a_trace_that_fails_leaves_no_effect_behind():
    def story(wrap):
        random.seed(0), numpy.random.seed(0)
        seen, norm, numbers = [], nn.BatchNorm1d(4), iter(range(9))

        def function(x):
            seen.append(len(seen))
            y = nn.functional.dropout(norm(x)) * numpy.random.rand()
            return masked(y) * random.random() * next(numbers)

        fast = wrap(function)
        return [fast(rand(8, 4)) for _ in range(3)], seen, [*norm.buffers()], next(numbers)

    same_story(story, None, modes=["auto"])


def test_an_error_that_eager_raises_too_does_not_end_tracing():
    fast = tracesplit.compile(Chain())
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fast(torch.randn(4, WIDTH + 1))
    fast(**rows())
    assert mode_of(fast) == "traced"


def test_a_value_that_keeps_changing_goes_live_within_ten_calls(traces):
    def function(x):
        return x / x.abs().max().item()

    fast = assert_trains_inside(0.6, lambda: Chain(function, depth=6), steps=10, mode="auto")
    assert mode_of(fast) == "live" and len(traces()) <= 5


def test_a_few_values_stay_traced(traces):
    fast = tracesplit.compile(lambda x, scale: x.sin() * float(scale))
    for scale in [0.8, 1.6, 2.4] * 3 + [3.2, 0.8]:
        fast(rand(8, WIDTH), scale)
        assert mode_of(fast) == "traced"
    assert len(traces()) == 4


def test_a_budget_that_only_a_trace_can_meet_stays_traced():
    head = nn.Linear(WIDTH, 2048).requires_grad_(False)

    def loss(x, scale):
        return head(x).logsumexp(-1).sum() * float(scale)

    budget = 4 * ROWS * 2048 * 3 // 4
    with forced_chunking(0):
        fast = tracesplit.compile(loss, budget=budget, exact=False)
        for number in range(8):
            assert step_peak(fast, rand(ROWS, WIDTH), 1 + number / 8) <= budget
            assert mode_of(fast) == "traced"


@pytest.mark.parametrize("keeper", ["a list", "checkpoint"])
def test_a_call_stays_traced_if_a_live_one_could_not_drop_enough(keeper):
    def function(x, scale):
        kept = []
        for _ in range(24):
            x = checkpoint(torch.sin, x, use_reentrant=False) if keeper == "checkpoint" else x.sin()
            kept.append(x if keeper == "a list" else None)
        return x.sum() * float(scale)

    budget = 14 * 4 * ROWS * WIDTH
    fast = tracesplit.compile(function, budget=budget)
    for number in range(7):
        assert step_peak(fast, rand(ROWS, WIDTH), 1 + number / 8) <= budget


def test_the_split_of_a_live_call_describes_the_step():
    fast = tracesplit.compile(Chain(masked), budget="50%")
    for _ in range(2):
        fast.zero_grad()
        peak = step_peak(fast, **rows())
    split = tracesplit.last_split(fast)
    assert peak <= split.peak_bytes <= 1.1 * peak
    assert split.min_peak_bytes <= split.peak_bytes <= split.eager_peak_bytes / 2
    assert split.saved_bytes == sum(value.nbytes for value in split.saved_values) > 0
    assert all(
        "test_auto.py" in value.source or "steps.py" in value.source for value in split.saved_values
    )
    assert split.frontier[0].relative_time > split.frontier[-1].relative_time
    assert 0 <= split.optimality_gap < 1 and "live" in repr(split)
    for attempt in (lambda: split.forward_trace, lambda: split.forward(**rows())):
        with pytest.raises(tracesplit.TraceError, match=r"ran live.*depends on the data"):
            attempt()
    report = split.report()
    facts = json.loads(json.dumps(report.to_dict()))
    assert sum(facts["at_peak"]["bytes_by_kind"].values()) == split.peak_bytes
    assert "depends on the data" in str(report) and "depends on the data" in report.html()


@pytest.mark.parametrize("mode", ["auto", "live"])
def test_verify_compares_a_live_call_and_puts_everything_back(mode):
    step = nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout())
    step.register_forward_hook(lambda module, args, y: masked(y) * random.random())
    model, x = Chain(step), torch.randn(ROWS, WIDTH)
    before = [t.clone() for t in model.buffers()], random.getstate(), torch.get_rng_state()
    fast = tracesplit.compile(model, budget="60%", mode=mode)
    result = tracesplit.verify(fast, x)
    assert result and any(name.endswith("weight.grad") for name in result.differences)
    assert result.measured_peak_bytes <= result.predicted_peak_bytes
    assert_identical(([*model.buffers()], random.getstate(), torch.get_rng_state()), before)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_verify_notices_a_rerun_that_differs():
    noise = numpy.random.default_rng(0)

    class Unsteady(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + noise.random())
        backward = staticmethod(lambda ctx, grad: grad)

    fast = tracesplit.compile(lambda x: Unsteady.apply(x).sin().sum(), recompute=[Unsteady])
    assert not tracesplit.verify(fast, rand(64, 64))


@pytest.mark.only_on("cpu")
def test_a_module_that_has_run_live_can_be_pickled():
    fast, file = tracesplit.compile(Chain(masked), budget="min", mode="live"), io.BytesIO()
    loss = fast(x := torch.randn(8, WIDTH))
    torch.save(fast, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert loaded(x) == loss and mode_of(loaded) == "live"


def test_unused_traces_of_a_checkpointed_program_settle_under_auto(traces):
    def function(x, scale):
        return checkpoint(lambda x: (x * float(scale)).sin().sin(), x, use_reentrant=False).sum()

    fast = tracesplit.compile(function, budget="auto", exact=False)
    with pytest.warns(match="traces keep going unused"):
        for step in range(8):
            fast(rand(64, 64), 1.5 + step).backward()
    assert len(traces()) == 4 and mode_of(fast) == "live"
