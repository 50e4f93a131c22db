"""State behind modules, arrays, files and iterators. Each program must give what eager gives."""

import functools
import gc
import gzip
import itertools
import pickle
import random
import statistics
import sys
import types

import pytest
import torch
from torch import nn

import tracesplit
from tests.oracles import assert_identical, rand, same_story

numpy = pytest.importorskip("numpy")

pytestmark = pytest.mark.filterwarnings("ignore:.*This call runs live")


def around(change, run):
    x = rand(3)
    before = run(x), run(x)
    change()
    return before, run(x), run(x)


def scaled(x, settings):
    settings.CALLS += 1
    return x * settings.SCALE


config = types.ModuleType("hidden_config")


class Configured:
    settings = config


def imported(x):
    import hidden_config as own

    return sum(x * own.SCALE for _ in range(2))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: scaled(x, config),
        lambda x: x * (lambda: config)().SCALE,
        lambda x: scaled(x, Configured.settings),
        imported,
    ],
    ids=["passed on", "returned", "on a class", "imported"],
)
def test_a_module_is_guarded_beyond_the_code_that_names_it(function, monkeypatch):
    monkeypatch.setitem(sys.modules, config.__name__, config)

    def story(wrap):
        config.SCALE, config.CALLS = 1.0, 0
        return around(lambda: setattr(config, "SCALE", 3.0), wrap(function)), config.CALLS

    same_story(story, None, ["traced"])


class Scaled(numpy.ndarray):
    pass


def ragged_array():
    groups = numpy.array([numpy.array([1, 2]), numpy.array([3])], dtype=object)
    return lambda: groups[0].fill(5), lambda x: x * int(groups[0][0])


def array_with_attributes():
    array = numpy.ones(2).view(Scaled)
    array.scale = 2
    return lambda: setattr(array, "scale", 3), lambda x: x * array.scale


def row_of_a_table():
    table = numpy.ones(2, [("scale", "f")])
    row = table[0]
    return lambda: table["scale"].fill(3), lambda x: x * float(row["scale"])


def stored_format():
    template, options = "{0.scale}", types.SimpleNamespace(scale=2)
    return lambda: setattr(options, "scale", 3), lambda x: x * int(template.format(options))


@pytest.mark.parametrize(
    "build", [ragged_array, array_with_attributes, row_of_a_table, stored_format]
)
def test_a_change_takes_one_further_trace(build, traces):
    change, function = build()
    fast, x = tracesplit.compile(function, mode="traced"), rand(3)
    for _ in range(2):
        for _ in range(3):
            assert_identical(fast(x), function(x))
        change()
    assert len(traces()) == 2


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("alias", [torch.as_tensor, lambda a: a, lambda a: a[:1]])
def test_a_stored_alias_follows_its_array(alias):
    def story(wrap):
        array, kept = numpy.ones(3, "f"), []

        def function(x):
            if not kept:
                kept.append(alias(array))
            return x * float(kept[0][0])

        return around(lambda: array.fill(3), wrap(function))

    same_story(story, None, ["auto"])


@pytest.mark.parametrize("opener", [lambda path, mode: path.open(mode), gzip.open])
def test_a_file_that_is_read_from_c(opener, tmp_path):
    def write(number):
        with opener(tmp_path / "scale", "wb") as file:
            pickle.dump(number, file)

    def function(x):
        with opener(tmp_path / "scale", "rb") as file:
            return x * pickle.load(file)

    def story(wrap):
        write(2)
        return around(lambda: write(3), wrap(function))

    same_story(story, None, ["auto"])


def test_a_file_that_is_open_for_reading(tmp_path):
    (tmp_path / "scales").write_text("1\n2\n3\n4\n")

    def story(wrap):
        with (tmp_path / "scales").open() as file:
            return around(list, wrap(lambda x: x * int(next(file))))

    same_story(story, None, ["auto"])


@pytest.mark.parametrize("is_partial", [False, True])
def test_an_iterator_that_is_bound_to_a_hook(is_partial):
    def story(wrap):
        layer, numbers = nn.Tanh(), itertools.count(1)

        def hook(module, args, result, turns=None if is_partial else numbers):
            return result * next(turns)

        layer.register_forward_hook(functools.partial(hook, turns=numbers) if is_partial else hook)
        return around(list, wrap(nn.Sequential(layer)))

    same_story(story, None, ["auto"])


def test_an_iterator_that_the_call_returns():
    def story(wrap):
        run = wrap(lambda x: (x * 2, zip("ab", "cd", strict=True)))
        return [list(run(rand(3))[1]) for _ in range(3)]

    same_story(story, None, ["auto"])


def test_a_draw_through_statistics():
    def story(wrap):
        random.seed(0)
        return around(list, wrap(lambda x: x * statistics.NormalDist().samples(1)[0]))

    same_story(story, None, ["auto"])


def test_a_stored_module_of_torch_does_not_keep_the_tracers_patches(traces):
    holder, before = types.SimpleNamespace(ops=torch._C._nn), dict(vars(torch._C._nn))

    def function(x):
        size = [2 * x.shape[-1]] * 2
        return holder.ops.upsample_bicubic2d(x, size, False, None)

    fast = tracesplit.compile(function, mode="traced")
    for side in (4, 5, 5, 5):
        x = rand(1, 2, side, side)
        assert_identical(fast(x), function(x))
    assert len(traces()) == 2
    assert vars(torch._C._nn) == before


@pytest.mark.only_on("cpu")
def test_a_stored_row_follows_its_structured_array():
    def story(wrap):
        table, kept = numpy.ones(2, [("scale", "f")]), []
        row = table[0]

        def function(x):
            if not kept:
                kept.append(row)
            return x * float(kept[0]["scale"])

        return around(lambda: table.fill(3), wrap(function))

    same_story(story, None, ["auto"])


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_closure_that_only_the_collector_can_find(is_frozen):
    def story(wrap):
        scale = [2]
        order = functools.cmp_to_key(lambda a, b: scale[0] * (a - b))
        run = wrap(lambda x: x * sorted([1, 3], key=order)[0])
        if is_frozen:  # As programs do before they fork their data loaders.
            gc.freeze()
        try:
            return around(lambda: scale.insert(0, -1), run)
        finally:
            gc.unfreeze()

    same_story(story, None, ["auto"])


def test_a_row_that_the_call_changes():
    def story(wrap):
        table = numpy.ones(2, [("scale", "f")])
        row = table[0]

        def function(x):
            row["scale"] = 1 + row["scale"] % 2
            return x * float(row["scale"])

        return around(list, wrap(function)), table.tolist()

    same_story(story, None, ["auto"])


def test_a_row_that_a_custom_backward_reads_late_is_refused():
    row = numpy.ones(1, [("scale", "f")])[0]

    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, grad: grad * float(row["scale"]))

    output = tracesplit.compile(lambda x: Scale.apply(x).sum())(rand(3))
    row["scale"] = 2
    with pytest.raises(tracesplit.TraceSplitError, match="changed after forward"):
        output.backward()
