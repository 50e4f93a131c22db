import array
import collections
import dataclasses
import functools
import operator
import os
import random
import sys
import threading
import time
import types

import pytest
import torch
from torch import nn

import tracesplit
from tests.oracles import BUDGETS, assert_identical, backward, mlp, on_cpu_only, rand, same_story

np = pytest.importorskip("numpy")

SCALE = 2.0
settings = types.ModuleType("settings")


def helper(x):
    return x * SCALE * settings.gain


@BUDGETS
def test_arguments_that_python_can_tell_apart(budget):
    def story(wrap):
        run, x = wrap(lambda x, n: (1 / (x * n), x.long() * n, repr(n))), rand(3)
        return [run(x, n) for n in (1, 1.0, True, 0.0, -0.0, np.float32(2), 1)]

    same_story(story, budget)


@BUDGETS
def test_a_change_to_anything_that_was_read_takes_effect(budget, monkeypatch):
    def story(wrap):
        class Config:
            shared = 1.0

        monkeypatch.setitem(globals(), "SCALE", 2.0)
        settings.gain, config, shift, model = 1.0, Config(), 0.0, mlp(2)
        config.options, config.layer1, array = {"terms": [1.0]}, 2.0, np.ones(1)

        def function(x):
            y = helper(model(x)) * config.shared + shift + config.options["terms"][-1]
            return (y * getattr(config, f"layer{x.dim() - 1}") * float(array[0])).sin()

        def set_shift():
            nonlocal shift
            shift = 1.0

        hooks = []
        changes = [
            lambda: None,
            lambda: globals().update(SCALE=3.0),
            lambda: setattr(settings, "gain", 0.5),
            lambda: setattr(Config, "shared", 2.0),
            lambda: setattr(config, "shared", 3.0),
            lambda: setattr(config, "layer1", 3.0),
            lambda: config.options["terms"].append(4.0),
            lambda: array.fill(2),
            set_shift,
            model.eval,
            lambda: setattr(model[1], "approximate", "tanh"),
            lambda: model[0].weight.requires_grad_(False),
            lambda: setattr(model[0], "bias", nn.Parameter(torch.ones(64))),
            lambda: model.__setitem__(4, nn.Tanh()),
            lambda: hooks.append(model[0].register_forward_hook(lambda m, a, y: y * 2)),
            lambda: hooks.pop().remove(),
            lambda: setattr(model[3].weight, "data", model[3].weight.data.t()),
            lambda: setattr(model[4], "forward", torch.sin),
        ]
        run, x, seen = wrap(function), torch.randn(4, 64), []
        for change in changes:
            change()
            model.zero_grad()
            backward(output := run(x))
            seen.append((output, [p.grad for p in model.parameters()]))
        return seen

    same_story(story, budget)


def test_state_that_is_never_read_causes_no_retrace_and_the_log_names_what_does(traces):
    model, x = mlp(1), torch.randn(4, 64)
    model.history, fast = [], tracesplit.compile(model)
    for step in range(3):
        model.history.append(step)
        fast(x)
    model[2].p = 0.5
    fast(x)
    assert len(traces()) == 2 and "2.p changed" in traces()[1]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.calls = nn.Linear(4, 4), 0

    def forward(self, x, log):
        self.calls += 1
        y = self.linear(x)
        self.penalty = y.square().mean()
        log["hidden"] = [y]
        del log["stale"]
        return y.sin().sum()


@BUDGETS
def test_effects_happen_on_every_call_with_real_tensors(budget, traces):
    def story(wrap):
        model, seen = Counting(), []
        run = wrap(model)
        for _ in range(6):
            log = {"stale": 1}
            (run(torch.randn(2, 4), log) + model.penalty).backward()
            assert type(model.penalty) is type(log["hidden"][0]) is torch.Tensor
            seen.append((model.calls, log, model.linear.weight.grad.clone()))
        return seen

    same_story(story, budget)
    assert len(traces()) == 2  # The second call finds a `penalty` that the first did not.


def test_a_counter_that_is_read_takes_effect():
    def story(wrap):
        step = 0

        def function(x):
            nonlocal step
            step += 1
            return x * step

        run = wrap(function)
        return [run(rand(2)) for _ in range(3)], step

    same_story(story, None)


def test_no_fake_tensor_stays_in_a_cache():
    @functools.lru_cache
    def table(n):
        return torch.arange(n) * 2.0

    fast, x = tracesplit.compile(lambda x: x * table(3)), rand(3)
    assert_identical(fast(x), x * table(3))
    assert type(table(3)) is torch.Tensor


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    value: torch.Tensor
    tag: str


@BUDGETS
def test_containers_come_back_as_their_own_types(budget):
    def function(pair, table, record):
        total = sum(i * tensor for i, tensor in enumerate(table.values())) + record.value
        made = Record(total.sin(), record.tag + "!")
        return Pair(pair.right, pair.left.exp()), collections.OrderedDict(r=made), total.max(0)

    def story(wrap):
        run, a, b, seen = wrap(function), rand(3), rand(3), []
        for table in ({"a": a, "b": b}, {"b": b, "a": a}):
            pair, ordered, best = run(Pair(a, b), table, Record(a * b, "t"))
            assert type(ordered["r"]) is Record and pair.left is b
            seen.append((pair, ordered["r"].value, ordered["r"].tag, best))
        return seen

    same_story(story, budget)


class Bare(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return NotImplemented


def hooks_inside(x):
    y = x * 2
    y.register_hook(lambda grad: grad * 2)
    return y


def swallows_the_error(x):
    try:
        return x[x > 0]
    except RuntimeError:
        return x


def forks_the_generator(x):
    with torch.random.fork_rng():
        return x * torch.rand(1)


numbers, numpy_generator = iter(range(9)), np.random.default_rng(0)

UNTRACEABLE = {
    "depends on the data": lambda x: x[x > 0],
    "nonzero": swallows_the_error,
    "outside torch": lambda x: x * float(x.detach().numpy().sum()),
    "gradient hook": hooks_inside,
    "Python's `random`": lambda x: x * random.uniform(0, 1),
    "numpy.random": lambda x: x * np.random.rand(),
    "numpy": lambda x: x * numpy_generator.random(),
    "clock": lambda x: x * time.time(),
    "iterator": lambda x: x * next(numbers),
    "sparse": lambda x: x.to_sparse(),
    "backward itself": lambda x: x.sum().backward(),
    "generator": forks_the_generator,
    "subclass": lambda x: x.as_subclass(Bare),
}


@pytest.mark.parametrize("name", [on_cpu_only(n) if n == "sparse" else n for n in UNTRACEABLE])
def test_what_cannot_be_traced_raises(name):
    x = rand(4)
    state = torch.get_rng_state(), random.getstate()
    with pytest.raises(tracesplit.TraceError, match=None if name == "nonzero" else name):
        tracesplit.compile(UNTRACEABLE[name], mode="traced")(x)
    assert_identical((torch.get_rng_state(), random.getstate()), state)


def test_a_trace_error_names_the_users_line():
    with pytest.raises(tracesplit.TraceError, match=r"test_python_state\.py:\d+"):
        tracesplit.compile(hooks_inside, mode="traced")(rand(4))


def test_mutating_inputs_that_overlap_raises_and_changes_nothing():
    fast, data = tracesplit.compile(lambda a, b: a.add_(1) * b, mode="traced"), torch.zeros(8)
    fast(data[:4], data[4:])
    with pytest.raises(tracesplit.TraceError, match="share memory"):
        fast(data[:4], data[2:6])
    assert data.tolist() == [1] * 4 + [0] * 4


@pytest.mark.parametrize(
    "function", [lambda x: x @ torch.ones(3), lambda x: x[9], lambda x: x.add_(1), lambda x: {}[1]]
)
def test_an_error_that_eager_raises_keeps_its_type(function):
    errors = []
    for run in (function, tracesplit.compile(function)):
        with pytest.raises((RuntimeError, LookupError)) as caught:
            run(rand(4))
        errors.append(caught.type)
    assert errors[0] is errors[1]


@pytest.mark.only_on("cpu")  # A default device is a mode.
def test_an_interrupt_while_tracing_leaves_nothing_behind():
    model = Counting()

    def function(x):
        model(x, {"stale": 1})
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tracesplit.compile(function)(rand(2, 4))
    assert model.calls == 0 and not hasattr(model, "penalty") and sys.getprofile() is None
    assert torch._C._len_torch_dispatch_stack() == torch._C._len_torch_function_stack() == 0
    assert type(model(rand(2, 4), {"stale": 1})) is torch.Tensor


def test_limits(monkeypatch):
    fast, cycle, deep = tracesplit.compile(lambda x, extra: x * 2, mode="traced"), [], []
    cycle.append(cycle)
    for _ in range(5000):
        deep = [deep]
    for extra, message in ((cycle, "contains itself"), (deep, "nested")):
        with pytest.raises(tracesplit.TraceError, match=message):
            fast(rand(2), extra)
    monkeypatch.setattr("tracesplit.tracer.recording.recorder.MAX_OPS", 50)

    def endless(x):
        while True:
            x = x + 1

    with pytest.raises(tracesplit.TraceError, match="more than 50 ops"):
        tracesplit.compile(endless, mode="traced")(rand(2))


def test_state_behind_indirect_reads_is_guarded(monkeypatch):
    table, local, numbers = {"a": 1.0}, threading.local(), array.array("f", [1.0])
    get, view, getter = table.get, types.MappingProxyType(table), operator.attrgetter("hidden")
    holder, name = types.SimpleNamespace(), "ga" + "in".lower()
    readers = [
        lambda x: x * float(os.getenv("TRACESPLIT_TEST_GAIN")),
        lambda x: x * local.scale,
        lambda x: x * get("a"),
        lambda x: x * view["a"],
        lambda x: x * numbers[0],
        lambda x: x * getter(holder),
        lambda x: x * getattr(settings, name),
    ]
    compiled, x = [tracesplit.compile(reader) for reader in readers], rand(2)
    for value in (1.0, 2.0):
        monkeypatch.setenv("TRACESPLIT_TEST_GAIN", str(value))
        local.scale = table["a"] = numbers[0] = holder.hidden = settings.gain = value
        assert_identical([fast(x) for fast in compiled], [x * value] * len(readers))


def test_a_cached_random_tensor_is_refused():
    noise = functools.lru_cache(lambda n: torch.randn(n))
    with pytest.raises(tracesplit.TraceError, match="caches a tensor"):
        tracesplit.compile(lambda x: x * noise(3), mode="traced")(rand(3))


def test_python_can_format_a_value_and_catch_a_failed_factorisation():
    def function(x):
        try:
            y = torch.linalg.cholesky(x).sum()
        except torch.linalg.LinAlgError:
            y = x.square().sum()
        return y, f"{y:.2f}"

    def story(wrap):
        run = wrap(function)
        return [run((torch.eye(2) * sign).requires_grad_()) for sign in (1, -1, 1)]

    same_story(story, None)


def test_an_empty_container_is_watched_for_items_and_for_attributes():
    settings, x = collections.OrderedDict(), rand(3)
    fast = tracesplit.compile(lambda x: x * getattr(settings, "gain", 1) * settings.get("scale", 1))
    assert torch.equal(fast(x), x)
    settings.gain = 2
    assert torch.equal(fast(x), x * 2)
    del settings.gain
    settings["scale"] = 4
    assert torch.equal(fast(x), x * 4)
