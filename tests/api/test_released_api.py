"""Every public name and option, used exactly as commit 72dc7c2 offered it.

Code written for that release must keep working, so change the library and not these tests. Later
releases may add names, options and keys: nothing here asserts that a list is complete. Plans depend
on op times, so nothing here depends on which plan wins.
"""

import collections
import copy
import dataclasses
import html
import inspect
import json
import logging
import pickle
import re
import types
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import tracesplit
from tests.oracles import assert_identical, mlp, rand

pytestmark = pytest.mark.only_on("cpu")

aten = torch.ops.aten

COLLECTIONS = pytest.mark.parametrize("collection", [list, tuple, set, frozenset])
LIMITS = pytest.mark.parametrize("option", ["budget", "saved_budget"])
DEFAULTS = {
    "budget": None,
    "saved_budget": None,
    "save": (),
    "recompute": (),
    "exact": True,
    "outputs": None,
    "executor": "torch",
}


def wave(x, scale=2.0):
    return (x.sin().cos() * scale).sum()


@tracesplit.compile(budget="min")
def decorated_wave(x):
    return wave(x)


def product(x, weight):
    return x @ weight


def positives(x):
    """The shape of what it selects depends on the data."""
    y = x.sin().cos()
    return y[y > 0.8].exp().sum()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(collections.OrderedDict(fc=nn.Linear(8, 8), act=nn.Tanh()))
        self.head = nn.Linear(8, 8)

    def forward(self, x, scale=1.0):
        return (self.head(self.body(x)) * scale).sin().sum()


class Methods:
    factor = 3.0

    @tracesplit.compile
    def bare(self, x):
        return wave(x, self.factor)

    @tracesplit.compile(budget="min")
    def with_options(self, x):
        return wave(x, self.factor)

    @tracesplit.compile
    @staticmethod
    def over_static(x):
        return wave(x, 3.0)

    @staticmethod
    @tracesplit.compile
    def under_static(x):
        return wave(x, 3.0)

    @tracesplit.compile(budget="min")
    @classmethod
    def over_class(cls, x):
        return wave(x, cls.factor)

    @classmethod
    @tracesplit.compile(budget="min")
    def under_class(cls, x):
        return wave(x, cls.factor)

    def plain(self, x):
        return wave(x, self.factor)

    def __call__(self, x):
        return wave(x, self.factor)


class TupleResult(NamedTuple):
    loss: torch.Tensor
    logits: torch.Tensor


@dataclasses.dataclass
class DataclassResult:
    loss: torch.Tensor
    logits: torch.Tensor


def step(function, *args, **kwargs):
    """The output, and the gradients of the tensor arguments and of a module's parameters."""
    sources = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor)]
    sources += function.parameters() if isinstance(function, nn.Module) else []
    torch.manual_seed(1)
    output = function(*args, **kwargs)
    return output, torch.autograd.grad(output.sum(), sources)


def assert_splits_like_eager(fast, plain, *args, **kwargs):
    assert_identical(step(fast, *args, **kwargs), step(plain, *args, **kwargs))
    assert isinstance(tracesplit.last_split(fast), tracesplit.Split)


def facts(compiled):
    return tracesplit.last_split(compiled).report().to_dict()


def node_names(tensor):
    names, nodes = set(), [tensor.grad_fn]
    while nodes:
        if (node := nodes.pop()) is not None:
            names.add(node.name())
            nodes += [following for following, _ in node.next_functions]
    return names


@pytest.fixture
def split():
    return tracesplit.split(Net(), (rand(4, 8),), budget="1MiB", save=["body"])


@pytest.fixture
def dynamo():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


# The package


def test_the_released_names_are_exported():
    classes = {"Gradients", "Report", "SavedValue", "Split", "Verification"}
    errors = {"BudgetError", "TraceError", "TraceSplitError"}
    functions = {"compile", "last_split", "split", "verify"}
    assert set(tracesplit.__all__) >= classes | errors | functions
    for name in classes | errors | functions:
        assert getattr(tracesplit, name).__name__ == name
        assert isinstance(getattr(tracesplit, name), type) == (name not in functions)


def test_the_version_is_a_dotted_string():
    numbers = re.match(r"(\d+)\.(\d+)\.(\d+)", tracesplit.__version__).groups()
    assert tuple(map(int, numbers)) >= (0, 1, 0)


# compile


@pytest.mark.parametrize(
    "spelling",
    [
        pytest.param(tracesplit.compile, id="bare"),
        pytest.param(lambda target: tracesplit.compile(target, budget="min"), id="options"),
        pytest.param(lambda target: tracesplit.compile(target, **DEFAULTS), id="defaults"),
        pytest.param(lambda target: tracesplit.compile()(target), id="empty decorator"),
        pytest.param(lambda target: tracesplit.compile(budget="min")(target), id="decorator"),
        pytest.param(lambda target: tracesplit.compile(tracesplit.compile(target)), id="twice"),
    ],
)
@pytest.mark.parametrize("is_module", [False, True])
def test_every_spelling_of_compile_gives_eagers_step(spelling, is_module):
    plain = Net() if is_module else wave
    assert_splits_like_eager(spelling(plain), plain, rand(4, 8))


@pytest.mark.parametrize(
    "name", ["bare", "with_options", "over_static", "under_static", "over_class", "under_class"]
)
def test_methods_can_be_decorated(name):
    assert_splits_like_eager(getattr(Methods(), name), Methods().plain, rand(4, 8))


@pytest.mark.parametrize("plain", [Methods().plain, Methods(), lambda x: wave(x), torch.sin])
def test_any_callable_can_be_compiled(plain):
    assert_splits_like_eager(tracesplit.compile(plain), plain, rand(4, 8))


def test_a_compiled_call_takes_arguments_by_position_and_by_name():
    x = rand(4, 8)
    for plain in (wave, Net()):
        fast = tracesplit.compile(plain)
        assert_splits_like_eager(fast, plain, x, 3.0)
        assert_splits_like_eager(fast, plain, x, scale=4.0)
        assert_splits_like_eager(fast, plain, scale=rand(8), x=x)


def test_dropout_draws_what_eager_draws():
    model = mlp(depth=2, width=8, dropout=0.5)
    assert_splits_like_eager(tracesplit.compile(model, budget="min"), model, rand(4, 8))


def test_a_compiled_function_looks_like_the_original():
    fast = tracesplit.compile(positives)
    assert (fast.__name__, fast.__doc__) == (positives.__name__, positives.__doc__)
    assert fast.__wrapped__ is positives
    assert inspect.signature(fast) == inspect.signature(positives)
    assert repr(fast) == f"tracesplit.compile({positives!r})"


def test_a_compiled_module_shares_all_but_forward_with_the_original():
    net = Net()
    fast = tracesplit.compile(net)
    assert isinstance(fast, Net) and type(fast).__name__ == "Net"
    assert inspect.signature(fast.forward) == inspect.signature(net.forward)
    assert_identical(fast.state_dict(), net.state_dict())
    fast.eval().note = 3
    assert fast.head is net.head and net.note == 3 and not net.training
    assert "SplitBackward" not in node_names(net(rand(4, 8)))


def test_a_compiled_module_runs_its_own_hooks_and_those_of_its_submodules():
    net = Net()
    net.register_forward_hook(lambda module, args, output: output * 2)
    net.body.register_forward_hook(lambda module, args, output: output + 1)
    assert_splits_like_eager(tracesplit.compile(net), net, rand(4, 8))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda fast: pickle.loads(pickle.dumps(fast))])
def test_a_copy_keeps_the_options_and_starts_with_no_traces(clone):
    net, x = Net(), rand(4, 8)
    fast = tracesplit.compile(net, budget="1MiB")
    fast(x)
    other = clone(fast)
    assert tracesplit.last_split(other) is None and other.head.weight is not net.head.weight
    assert_splits_like_eager(other, net, x)
    assert facts(other)["budget_bytes"] == 2**20


def test_a_decorated_function_is_pickled_by_name():
    assert pickle.loads(pickle.dumps(decorated_wave)) is decorated_wave


@pytest.mark.parametrize("target", ["min", 1000, Net])
def test_a_target_that_is_no_function_or_module_is_a_type_error(target):
    for function in (tracesplit.compile, tracesplit.split):
        with pytest.raises(TypeError):
            function(target)


def test_the_output_comes_from_a_node_named_split_backward():
    assert tracesplit.compile(wave)(rand(4, 8)).grad_fn.name() == "SplitBackward"


def test_saved_tensor_hooks_see_what_the_plan_saves():
    net, x, packed = Net(), rand(4, 8), []
    fast = tracesplit.compile(net, save=["body"])
    fast(x)

    def pack(tensor):
        packed.append(tensor.shape)
        return tensor.detach().clone()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        actual = step(fast, x)
    assert_identical(actual, step(net, x))
    assert len(packed) >= len(tracesplit.last_split(fast).saved_values) > 0


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_with_gradients_off_the_call_is_plain(mode):
    fast, x = tracesplit.compile(wave, budget=1), rand(4, 8)
    with mode():
        assert_identical(fast(x), wave(x))
    assert tracesplit.last_split(fast) is None


@pytest.mark.parametrize(("value", "is_split"), [("1", False), ("0", True), ("", True)])
def test_tracesplit_disable_is_read_at_each_call(monkeypatch, value, is_split):
    fast, x = tracesplit.compile(wave), rand(4, 8)
    monkeypatch.setenv("TRACESPLIT_DISABLE", value)
    assert_identical(step(fast, x), step(wave, x))
    assert (tracesplit.last_split(fast) is not None) == is_split
    monkeypatch.delenv("TRACESPLIT_DISABLE")
    assert_splits_like_eager(fast, wave, x)


def test_each_trace_is_logged_with_its_name_and_cause(caplog):
    caplog.set_level(logging.INFO, logger="tracesplit")
    fast = tracesplit.compile(wave)
    for rows in (4, 4, 5):
        fast(rand(rows, 8))
    tracesplit.compile(Net())(rand(4, 8))
    first, second, third = (
        message
        for name, level, message in caplog.record_tuples
        if (name, level) == ("tracesplit", logging.INFO) and message.startswith("tracing ")
    )
    assert first == "tracing wave: it is the first call"
    assert re.match(r"tracing wave: .*\bx\b", second)
    assert third == "tracing Net.forward: it is the first call"


# Options


@LIMITS
@pytest.mark.parametrize(
    ("spelling", "nbytes"),
    [
        (None, None),
        (70_000, 70_000),
        ("70000", 70_000),
        ("70000B", 70_000),
        ("70kB", 70_000),
        ("800 MB", 8 * 10**8),
        ("2.GB", 2 * 10**9),
        ("1tb", 10**12),
        ("64KIB", 2**16),
        (" .5 mib ", 2**19),
        ("1.5GiB", 3 * 2**29),
        ("1TiB", 2**40),
    ],
)
def test_a_limit_can_be_a_size(option, spelling, nbytes):
    fast = tracesplit.compile(wave, **{option: spelling})
    assert_splits_like_eager(fast, wave, rand(4, 8))
    assert facts(fast)[f"{option}_bytes"] == nbytes


@pytest.mark.parametrize(("option", "limited"), [("budget", "peak"), ("saved_budget", "saved")])
@pytest.mark.parametrize(("spelling", "share"), [("100%", 1), ("112.5%", 1.125), ("200 %", 2)])
def test_a_limit_can_be_a_share_of_eagers(option, limited, spelling, share):
    fast = tracesplit.compile(wave, **{option: spelling})
    assert_splits_like_eager(fast, wave, rand(4, 8))
    found = facts(fast)
    assert found[f"{option}_bytes"] == int(share * found[f"eager_{limited}_bytes"])
    assert found[f"{limited}_bytes"] <= found[f"{option}_bytes"]


@pytest.mark.parametrize("spelling", ["min", " MIN "])
def test_a_budget_of_min_takes_the_smallest_peak(spelling):
    split = tracesplit.split(Net(), (rand(4, 8),), budget=spelling)
    assert split.peak_bytes == split.min_peak_bytes <= split.eager_peak_bytes


@pytest.mark.parametrize("spelling", [0, "0", "0%", "min"])
def test_a_saved_budget_can_be_nothing(spelling):
    fast = tracesplit.compile(wave, saved_budget=spelling)
    assert_splits_like_eager(fast, wave, rand(4, 8))
    assert tracesplit.last_split(fast).saved_bytes == 0 < facts(fast)["eager_saved_bytes"]


def test_both_limits_can_be_given():
    fast = tracesplit.compile(wave, budget="1MB", saved_budget="40%")
    assert_splits_like_eager(fast, wave, rand(4, 8))
    found = facts(fast)
    assert found["peak_bytes"] <= found["budget_bytes"] == 10**6
    assert found["saved_bytes"] <= 0.4 * found["eager_saved_bytes"]


TANH = pytest.mark.parametrize(
    "entry",
    [aten.tanh, aten.tanh.default, "aten.tanh", "aten.tanh.default", "body.act", "*.act", "body"],
    ids=repr,
)


def holds_tanh(split):
    return any(value.op == "aten.tanh.default" for value in split.saved_values)


@TANH
def test_save_names_what_is_never_rerun(entry):
    net = Net()
    fast = tracesplit.compile(net, saved_budget="min", save=[entry])
    assert_splits_like_eager(fast, net, rand(4, 8))
    assert holds_tanh(tracesplit.last_split(fast))


@TANH
def test_recompute_names_what_is_never_held(entry):
    net = Net()
    fast = tracesplit.compile(net, budget="1MiB", recompute=[entry])
    assert_splits_like_eager(fast, net, rand(4, 8))
    assert not holds_tanh(tracesplit.last_split(fast))


@COLLECTIONS
def test_save_wins_over_recompute(collection):
    options = {"save": collection(["*.act"]), "recompute": collection(["body", aten.sin])}
    assert holds_tanh(tracesplit.split(Net(), (rand(4, 8),), **options))


@pytest.mark.parametrize("nothing", [None, []])
def test_save_and_recompute_can_be_empty(nothing):
    fast = tracesplit.compile(wave, save=nothing, recompute=nothing)
    assert_splits_like_eager(fast, wave, rand(4, 8))


@pytest.mark.parametrize("pattern", ["body", "net.body"])
def test_a_path_may_start_with_the_variable_that_holds_the_model(pattern):
    net = Net()
    assert not holds_tanh(tracesplit.split(lambda x: net(x), (rand(4, 8),), recompute=[pattern]))


@pytest.mark.parametrize("option", ["save", "recompute", "outputs"])
def test_a_name_that_matches_nothing_is_a_value_error_at_the_first_call(option):
    fast = tracesplit.compile(lambda x: {"loss": wave(x)}, **{option: ["missing"]})
    with pytest.raises(ValueError, match="missing"):
        fast(rand(4, 8))


@COLLECTIONS
@pytest.mark.parametrize("kind", [dict, TupleResult, DataclassResult, types.SimpleNamespace])
def test_outputs_leaves_the_other_fields_none(kind, collection):
    def both(x):
        return kind(loss=wave(x), logits=x.exp())

    x = rand(4, 8)
    result = tracesplit.compile(both, outputs=collection(["loss"]))(x)
    assert type(result) is kind
    loss, logits = result.values() if kind is dict else (result.loss, result.logits)
    assert logits is None
    assert_identical((loss, torch.autograd.grad(loss, x)), step(wave, x))


@pytest.mark.parametrize("executor", ["torch", "inductor"])
def test_without_exact_either_executor_is_close_to_eager(executor):
    args = rand(4, 8), rand(8, 8)
    fast = tracesplit.compile(product, exact=False, executor=executor)
    torch.testing.assert_close(step(fast, *args), step(product, *args))
    assert tracesplit.verify(fast, *args)


@pytest.mark.parametrize(
    ("error", "options"),
    [
        *((TypeError, {"budget": bad}) for bad in (0.5, True, [1])),
        *((ValueError, {"budget": bad}) for bad in (0, -1, "0%", "0.5", "1,5GB", "1XB", "lots")),
        (TypeError, {"saved_budget": 0.5}),
        (ValueError, {"saved_budget": -1}),
        (TypeError, {"save": "body"}),
        (TypeError, {"recompute": [3]}),
        (TypeError, {"exact": "no"}),
        (TypeError, {"outputs": "loss"}),
        (ValueError, {"outputs": []}),
        (ValueError, {"executor": "abacus"}),
        (ValueError, {"executor": "inductor"}),
        (TypeError, {"budgte": "min"}),
    ],
    ids=repr,
)
def test_a_bad_option_is_refused_where_it_is_given(error, options):
    (name,) = options
    with pytest.raises(error, match=name):
        tracesplit.compile(wave, **options)
    with pytest.raises(error, match=name):
        tracesplit.compile(**options)
    with pytest.raises(error, match=name):
        tracesplit.split(wave, (rand(4, 8),), **options)


# split and last_split


@pytest.mark.parametrize(
    "spelling",
    [
        lambda x: tracesplit.split(wave, (x,)),
        lambda x: tracesplit.split(wave, [x]),
        lambda x: tracesplit.split(wave, (x,), None),
        lambda x: tracesplit.split(wave, (x,), {}, device="cpu"),
        lambda x: tracesplit.split(wave, args=(x,), budget="min"),
        lambda x: tracesplit.split(target=wave, args=(x,), kwargs=None, device=None, **DEFAULTS),
        lambda x: tracesplit.split(tracesplit.compile(wave), (x,)),
    ],
)
def test_every_spelling_of_split_gives_eagers_passes(spelling):
    x = rand(4, 8)
    split = spelling(x)
    output, saved = split.forward(x)
    gradients = split.backward(saved, torch.ones(()))
    expected, expected_gradients = step(wave, x)
    assert isinstance(split, tracesplit.Split)
    assert_identical((output, gradients.args), (expected.detach(), expected_gradients))
    assert x.grad is None


def test_split_takes_keyword_arguments_in_any_mapping_and_needs_no_arguments():
    x = rand(4, 8)
    (expected,) = step(wave, x)[1]
    for kwargs in ({"x": x}, types.MappingProxyType({"x": x})):
        split = tracesplit.split(wave, kwargs=kwargs)
        gradients = split.backward(split.forward(x=x)[1], torch.ones(()))
        assert_identical(gradients.kwargs, {"x": expected})
    split = tracesplit.split(lambda: wave(x))
    assert_identical(split.backward(split.forward()[1], torch.ones(())).captured, {"x": expected})


def test_split_refuses_arguments_that_are_not_a_tuple_and_a_dict():
    with pytest.raises(TypeError, match="args"):
        tracesplit.split(wave, rand(4, 8))
    with pytest.raises(TypeError, match="kwargs"):
        tracesplit.split(wave, (), [rand(4, 8)])


def test_split_runs_nothing():
    model, x = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout()), rand(4, 8)
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    tracesplit.split(model, (x,))
    assert_identical((model.state_dict(), torch.get_rng_state()), before)


def test_split_adds_its_options_to_those_of_a_compiled_target():
    fast = tracesplit.compile(wave, budget="1MB", saved_budget="2MB")
    found = tracesplit.split(fast, (rand(4, 8),), budget="3MB").report().to_dict()
    assert (found["budget_bytes"], found["saved_budget_bytes"]) == (3 * 10**6, 2 * 10**6)


@pytest.mark.parametrize("device", ["cpu", torch.device("cpu")], ids=repr)
def test_a_model_on_the_meta_device_is_planned_and_cannot_be_run(device):
    x = rand(4, 8)
    with torch.device("meta"):
        ghost = Net()
    planned, real = tracesplit.split(ghost, (x,), device=device), tracesplit.split(Net(), (x,))
    key = "eager_saved_bytes"
    assert planned.report().to_dict()[key] == real.report().to_dict()[key] > 0
    with pytest.raises(tracesplit.TraceError, match="meta"):
        planned.forward(x)


def test_last_split_is_that_of_the_latest_call():
    net = Net()
    fast = tracesplit.compile(net)
    assert tracesplit.last_split(fast) is None
    for x in (rand(4, 8), rand(5, 8)):
        fast(x)
        split = tracesplit.last_split(fast)
        assert split is tracesplit.last_split(compiled=fast) is tracesplit.last_split(fast.forward)
        assert_identical(split.forward(x)[0], net(x).detach())


def test_the_split_of_a_decorated_method_takes_self_first():
    methods, x = Methods(), rand(4, 8)
    expected = methods.bare(x)
    assert_identical(tracesplit.last_split(methods.bare).forward(methods, x)[0], expected.detach())


def test_last_split_and_verify_need_something_compiled():
    with pytest.raises(TypeError):
        tracesplit.last_split(wave)
    with pytest.raises(TypeError):
        tracesplit.verify(Net(), rand(4, 8))


# Split


def test_gradients_are_shaped_like_the_call_and_name_the_parameters():
    net, x, scale = Net(), rand(4, 8), rand(8)
    split = tracesplit.split(net, (x,), {"scale": scale})
    gradients = split.backward(saved=split.forward(x, scale=scale)[1], cotangents=torch.ones(()))
    of_x, of_scale, *of_parameters = step(net, x, scale=scale)[1]
    assert isinstance(gradients, tracesplit.Gradients) and isinstance(gradients, tuple)
    args, kwargs, captured = gradients
    assert args is gradients.args and kwargs is gradients.kwargs and captured is gradients.captured
    assert_identical((args, kwargs), ((of_x,), {"scale": of_scale}))
    names = [name for name, _ in net.named_parameters()]
    assert captured.keys() == set(names)
    assert_identical([captured[name] for name in names], of_parameters)


def test_none_stands_for_an_unused_output_and_for_no_gradient():
    def pair(x, constant, number):
        return wave(x * constant, number), x.exp()

    args = rand(4, 8), torch.randn(8), 3.0
    split = tracesplit.split(pair, args)
    gradients = split.backward(split.forward(*args)[1], (torch.ones(()), None))
    (expected,) = torch.autograd.grad(pair(*args)[0], args[0])
    assert_identical(gradients.args, (expected, None, None))


def test_saved_is_a_pytree_that_can_be_copied():
    net, x = Net(), rand(4, 8)
    split = tracesplit.split(net, (x,), save=["body"])
    _, saved = split.forward(x)
    assert saved.activations.keys() == {value.name for value in split.saved_values}
    assert_identical(saved.inputs["x"].detach(), x.detach())
    assert_identical(saved.inputs["head.weight"].detach(), net.head.weight.detach())
    leaves, spec = pytree.tree_flatten(saved)
    named = [*saved.activations.values(), *saved.inputs.values()]
    assert list(map(id, leaves)) == list(map(id, named))
    copied = pytree.tree_unflatten([leaf.detach().clone() for leaf in leaves], spec)
    assert_identical(split.backward(copied, torch.ones(())).args, step(net, x)[1][:1])


def test_backward_names_a_saved_leaf_of_the_wrong_shape(split):
    _, saved = split.forward(rand(4, 8))
    name = split.saved_values[0].name
    saved.activations[name] = torch.zeros(3)
    with pytest.raises(ValueError, match=name):
        split.backward(saved, torch.ones(()))


def test_the_traces_print_as_python(split):
    forward, backward = str(split.forward_trace), str(split.backward_trace)
    for text in (forward, backward):
        compile(text, "<trace>", "exec")
    assert "tanh" in forward and "test_released_api.py" in forward
    assert "tanh_backward" in backward and "tanh_backward" not in forward


def test_a_split_gives_its_predictions(split):
    sizes = split.peak_bytes, split.eager_peak_bytes, split.min_peak_bytes, split.saved_bytes
    assert all(isinstance(size, int) and size > 0 for size in sizes)
    assert split.min_peak_bytes <= split.peak_bytes <= 2**20
    assert split.saved_bytes <= split.peak_bytes
    assert isinstance(split.optimality_gap, float) and 0 <= split.optimality_gap <= 1
    assert re.match(r"Split\(peak .+ of eager's .+, saved .+, time [\d.]+x", repr(split))


def test_the_frontier_runs_from_the_smallest_plan_to_the_fastest(split):
    assert isinstance(split.frontier, tuple)
    peaks = [plan.peak_bytes for plan in split.frontier]
    times = [plan.relative_time for plan in split.frontier]
    assert peaks == sorted(peaks) and peaks[0] == split.min_peak_bytes
    assert times == sorted(times, reverse=True) and times[-1] > 0


def test_saved_values_describe_what_forward_holds(split):
    values, held = split.saved_values, split.forward(rand(4, 8))[1].activations
    assert isinstance(values, tuple) and sum(each.nbytes for each in values) == split.saved_bytes
    (value,) = (each for each in values if each.op == "aten.tanh.default")
    assert isinstance(value, tracesplit.SavedValue)
    assert (value.shape, value.dtype, value.nbytes) == ((4, 8), torch.float32, 128)
    assert held[value.name].shape == value.shape
    assert value.module == "body.act" and "test_released_api.py" in value.source
    assert "save=" in value.reason


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (tracesplit.Gradients, {"args": (None,), "kwargs": {}, "captured": {"weight": None}}),
        (
            tracesplit.SavedValue,
            {"name": "t0", "shape": (2,), "dtype": torch.float32, "nbytes": 8}
            | {"op": "aten.sin.default", "module": "body", "source": "a.py:1", "reason": "read"},
        ),
        (
            tracesplit.Verification,
            {"ok": True, "differences": {}, "measured_peak_bytes": 1, "predicted_peak_bytes": 2},
        ),
    ],
)
def test_records_can_be_built_by_position_and_by_name(kind, fields):
    record = kind(*fields.values())
    assert record == kind(**fields) == pickle.loads(pickle.dumps(record))
    as_dict = record._asdict() if kind is tracesplit.Gradients else dataclasses.asdict(record)
    assert as_dict.items() >= fields.items()


# Report


def test_a_report_is_text_a_page_and_a_notebook_cell(split):
    report = split.report()
    assert isinstance(report, tracesplit.Report)
    assert str(report) == repr(report) and "body.act" in str(report)
    assert len(str(report).splitlines()) <= 60
    assert report.html().lower().startswith("<!doctype html>") and "body.act" in report.html()
    assert report._repr_html_().startswith("<iframe")
    assert html.escape(report.html()) in report._repr_html_()


def test_to_dict_is_a_copy_that_is_ready_for_json(split):
    report = split.report()
    before = json.loads(json.dumps(report.to_dict()))
    report.to_dict()["saved_values"].clear()
    assert report.to_dict() == before


def test_to_dict_repeats_what_the_split_says(split):
    found = split.report().to_dict()
    for key in ("peak_bytes", "eager_peak_bytes", "min_peak_bytes", "saved_bytes"):
        assert found[key] == getattr(split, key)
    for key in ("forward_trace", "backward_trace"):
        assert found[key] == str(getattr(split, key))
    for row, plan in zip(found["frontier"], split.frontier, strict=True):
        assert (row["peak_bytes"], row["relative_time"]) == (plan.peak_bytes, plan.relative_time)
    for row, value in zip(found["saved_values"], split.saved_values, strict=True):
        assert (row["shape"], row["dtype"]) == (list(value.shape), "float32")
        for key in ("name", "nbytes", "op", "module", "source", "reason"):
            assert row[key] == getattr(value, key)
    assert (found["budget_bytes"], found["saved_budget_bytes"]) == (2**20, None)
    assert min(found["eager_saved_bytes"], found["seconds"], found["relative_time"]) > 0


def test_to_dict_explains_the_peak(split):
    found, place = split.report().to_dict(), {"op", "module", "source"}
    assert found["min_peak"].keys() >= place | {"relative_time"}
    at_peak = found["at_peak"]
    assert at_peak.keys() >= place and at_peak["pass"] in ("forward", "backward")
    assert sum(at_peak["bytes_by_kind"].values()) == split.peak_bytes
    assert at_peak["values"]
    for value in at_peak["values"]:
        assert value.keys() >= place | {"name", "shape", "dtype", "nbytes"}
        assert value["kind"] in at_peak["bytes_by_kind"]
    for name, peak in (("plan", split.peak_bytes), ("eager", split.eager_peak_bytes)):
        memory = found["memory"][name]
        assert max(memory["bytes"]) == peak and memory["seconds"] == sorted(memory["seconds"])
        assert 0 < memory["forward_ops"] < len(memory["bytes"]) == len(memory["seconds"])


# verify


def test_verify_compares_a_step_and_changes_nothing():
    net, x, scale = Net(), rand(4, 8), rand(8)
    net.body.extend([nn.BatchNorm1d(8), nn.Dropout()])
    fast = tracesplit.compile(net, budget="min")
    before = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    result = tracesplit.verify(fast, x, scale=scale)
    assert isinstance(result, tracesplit.Verification) and result and result.ok is True
    names = {"output", "x.grad", "scale.grad", "head.bias.grad", "body.2.running_mean"}
    assert result.differences.keys() >= names | {"generator 0"}
    assert not any(result.differences.values())
    assert result.predicted_peak_bytes == tracesplit.last_split(fast).peak_bytes
    assert isinstance(result.measured_peak_bytes, int) and result.measured_peak_bytes > 0
    assert str(result).startswith("ok: identical to eager")
    assert_identical((net.state_dict(), torch.get_rng_state()), before)
    assert x.grad is None and net.head.bias.grad is None


def test_verify_takes_functions_and_methods_and_passes_on_any_keyword():
    x = rand(4, 8)
    assert tracesplit.verify(decorated_wave, x)
    assert tracesplit.verify(Methods().with_options, x=x)
    assert tracesplit.verify(tracesplit.compile(lambda compiled: wave(compiled)), compiled=x)


def test_a_failed_verification_is_false_and_names_the_largest_difference():
    result = tracesplit.Verification(False, {"output": 0.1, "x.grad": 0.5}, 1, 2)
    assert not result and str(result).startswith("MISMATCH") and "x.grad" in str(result)


def test_verify_refuses_to_compare_eager_with_itself(monkeypatch):
    monkeypatch.setenv("TRACESPLIT_DISABLE", "1")
    with pytest.raises(tracesplit.TraceSplitError, match="TRACESPLIT_DISABLE"):
        tracesplit.verify(tracesplit.compile(wave), rand(4, 8))


# Errors


def test_the_errors_share_a_base_that_is_a_runtime_error():
    assert issubclass(tracesplit.TraceSplitError, RuntimeError)
    assert issubclass(tracesplit.TraceError, tracesplit.TraceSplitError)
    assert issubclass(tracesplit.BudgetError, tracesplit.TraceSplitError)
    assert not issubclass(tracesplit.BudgetError, tracesplit.TraceError)


def test_a_budget_error_gives_the_smallest_budget_that_works():
    net, x = Net(), rand(4, 8)
    with pytest.raises(tracesplit.BudgetError, match="No plan fits budget=") as caught:
        tracesplit.compile(net, budget=1)(x)
    error = caught.value
    assert error.op.startswith("aten.") and "test_released_api.py" in error.source
    fast = tracesplit.compile(net, budget=error.min_peak_bytes)
    assert_splits_like_eager(fast, net, x)
    assert tracesplit.last_split(fast).peak_bytes <= error.min_peak_bytes


def test_a_saved_budget_can_be_refused():
    with pytest.raises(tracesplit.BudgetError, match="No plan fits saved_budget="):
        tracesplit.split(Net(), (rand(4, 8),), saved_budget=0, save=["body"])


def test_a_budget_error_can_be_built_pickled_and_added_to():
    by_position = tracesplit.BudgetError("No.", 7, "mm", "a.py:1")
    by_name = tracesplit.BudgetError(message="No.", min_peak_bytes=7, op="mm", source="a.py:1")
    for error, message in (
        (by_name, "No."),
        (pickle.loads(pickle.dumps(by_position)), "No."),
        (by_position.adding("Try more."), "No. Try more."),
    ):
        assert type(error) is tracesplit.BudgetError and str(error) == message
        assert (error.min_peak_bytes, error.op, error.source) == (7, "mm", "a.py:1")


def test_splitting_an_untraceable_program_is_a_trace_error():
    with pytest.raises(tracesplit.TraceError, match="depends on the data"):
        tracesplit.split(positives, (rand(4, 8),))


def test_arguments_that_do_not_fit_a_split_are_a_trace_error(split):
    with pytest.raises(tracesplit.TraceError):
        split.forward(rand(4, 8, dtype=torch.float64))


def test_changing_a_saved_input_is_a_tracesplit_error():
    x = rand(4, 8)
    split = tracesplit.split(wave, (x,))
    _, saved = split.forward(x)
    x.detach().add_(1)
    with pytest.raises(tracesplit.TraceSplitError, match="inplace"):
        split.backward(saved, torch.ones(()))


def test_an_error_that_eager_raises_keeps_its_type():
    with pytest.raises(IndexError):
        tracesplit.compile(lambda x: x.sum(5))(rand(4, 8))


# The Dynamo backend


@pytest.mark.usefixtures("dynamo")
@pytest.mark.parametrize(
    "options",
    [None, {"saved_budget": "25%"}, {"budget": "min", "exact": True, "executor": "torch"}],
    ids=repr,
)
def test_dynamo_finds_the_backend_by_name(options):
    fast, x = torch.compile(positives, backend="tracesplit", options=options), rand(4, 8)
    assert_identical(step(fast, x), step(positives, x))
    assert "SplitBackward" in node_names(fast(x))


@pytest.mark.usefixtures("dynamo")
def test_the_backend_applies_a_budget_to_each_graph():
    with pytest.raises(tracesplit.BudgetError):
        torch.compile(wave, backend="tracesplit", options={"budget": 1})(rand(4, 8))


@pytest.mark.usefixtures("dynamo")
@pytest.mark.parametrize("option", ["save", "recompute", "outputs"])
def test_the_backend_refuses_options_that_name_parts_of_the_call(option):
    with pytest.raises(RuntimeError, match=f"ValueError: {option}"):
        torch.compile(wave, backend="tracesplit", options={option: ["body"]})(rand(4, 8))
