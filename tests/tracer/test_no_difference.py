"""What a trace could miss: its own types, files, C, classes, other threads and `ctx`."""

import builtins
import collections
import contextlib
import csv
import decimal
import enum
import functools
import importlib
import io
import os
import pickle
import random
import shutil
import sqlite3
import sys
import threading
import time
import types

import numpy
import pytest
import torch
from torch import nn

import tracesplit
from tests.oracles import assert_identical, rand, same_story

GOES_LIVE = pytest.mark.filterwarnings("ignore:.*This call runs live")
NUMBERS, BY_TYPE = (int, float), {torch.Tensor: True, int: True}

TYPE_TESTS = {
    "is": lambda h, x: type(h) is torch.Tensor,
    "==": lambda h, x: type(h) == torch.Tensor,  # noqa: E721
    "in": lambda h, x: type(h) in (torch.Tensor, nn.Parameter),
    "two types": lambda h, x: type(h) is type(x),
    "name": lambda h, x: type(h).__name__ == "Tensor" and str(type(h)) == str(torch.Tensor),
    "__class__": lambda h, x: h.__class__ is torch.Tensor,
    "key": lambda h, x: BY_TYPE.get(type(h)) and BY_TYPE.get(type(h.shape[0])),
    "map": lambda h, x: set(map(type, [h, x])) == {torch.Tensor},
    "size": lambda h, x: type(h.shape[0]) in NUMBERS,
    "SymInt": lambda h, x: not isinstance(h.shape[0], torch.SymInt),
    "classes": lambda h, x: isinstance(int, type) and type(int) is type and type(nn.Tanh) == type,  # noqa: E721
    "new class": lambda h, x: type("Made", (), {}).__module__ == __name__,
}


@pytest.mark.parametrize("name", TYPE_TESTS)
def test_types_are_eagers_and_the_call_stays_traced(name, traces):
    fast = tracesplit.compile(lambda x: x * (2 if TYPE_TESTS[name](x.sin(), x) else 3))
    for rows in (5, 10, 20):
        x = rand(rows)
        assert_identical(fast(x), x * 2)
    assert len(traces()) == 2 and "type" not in globals()


@GOES_LIVE
@pytest.mark.parametrize(
    "test",
    [lambda h, kind=type: kind(h) is torch.Tensor, lambda h: builtins.type(h) is torch.Tensor],
)
def test_type_by_another_name(test):
    x = rand(3)
    assert_identical(tracesplit.compile(lambda x: x * (2 if test(x.sin()) else 3))(x), x * 2)


def _appended(path, h):
    with open(path, "a") as file:
        csv.writer(file).writerow(["step"])


def _inserted(path, h):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("pragma user_version = 1")


def _raw(path, h):
    with io.FileIO(path, "a") as file:
        file.write(b"step")


WRITES = {
    "torch.save": lambda path, h: torch.save(h.detach().cpu(), path),
    "torch.save of a number": lambda path, h: torch.save(1, path),
    "pickle": lambda path, h: path.write_bytes(pickle.dumps(h.detach().cpu().tolist())),
    "open": _appended,
    "pathlib": lambda path, h: path.write_text("step"),
    "touch": lambda path, h: path.touch(),
    "numpy": lambda path, h: numpy.ones(2).tofile(path),
    "shutil": lambda path, h: shutil.copy(__file__, path),
    "os": lambda path, h: os.symlink(__file__, path),
    "sqlite3": _inserted,
    "FileIO": _raw,
}


@GOES_LIVE
@pytest.mark.parametrize("name", WRITES)
def test_each_call_writes_its_file(name, tmp_path):
    def story(wrap):
        path, seen = tmp_path / "file", []
        run = wrap(lambda x: (WRITES[name](path, h := x.sin()), h)[1])
        for _ in range(3):
            run(rand(3))
            seen.append(torch.load(path) if "save" in name else path.read_bytes())
            path.unlink()
        return seen

    same_story(story, None, ["auto"])


@GOES_LIVE
@pytest.mark.parametrize("write", [lambda f: f.write("a"), lambda f: print("a", file=f)])
@pytest.mark.parametrize("is_in_memory", [False, True])
def test_each_call_writes_to_a_file_that_is_open(write, is_in_memory, tmp_path):
    def story(wrap):
        with io.StringIO() if is_in_memory else open(tmp_path / "log", "w+") as file:
            run = wrap(lambda x: (write(file), x * 2)[1])
            return [run(rand(3)) for _ in range(3)], file.tell()

    same_story(story, None, ["auto"])


def test_printing_stays_traced(capsys):
    tracesplit.compile(lambda x: (print("a"), sys.stderr.write("b"), x * 2)[2])(rand(3))
    assert capsys.readouterr() == ("a\n", "b")


def compared_namespaces():
    now, base = (types.SimpleNamespace(inner=types.SimpleNamespace(k=0)) for _ in range(2))
    return lambda: setattr(now.inner, "k", 1), lambda: now == base


def formatted_namespace():
    holder = types.SimpleNamespace(options=types.SimpleNamespace(k=1))
    return lambda: setattr(holder.options, "k", 100), lambda: len(f"{holder.options}")


def string_buffer():
    text = io.StringIO()
    return lambda: text.write("abc"), lambda: len(text.getvalue())


def lock():
    held = threading.Lock()
    return held.acquire, lambda: held.locked()


def precision():
    decimal.getcontext().prec = 28
    return lambda: setattr(decimal.getcontext(), "prec", 1), lambda: float(1 / decimal.Decimal(3))


def draw_in_a_partial():
    random.seed(0)
    return list, functools.partial(random.random)


def draws_in_an_iterator():
    source = random.Random(0)
    return list, lambda: next(iter(source.random, 2))


def clock_in_a_partial():
    clock, moments = functools.partial(time.perf_counter_ns), [0]
    return lambda: moments.insert(
        0, clock()
    ), lambda: 0 < moments[0] < clock() < moments[0] + 10**12


def private_attribute_of_an_enum():
    member = enum.Enum("Mode", "ON").ON
    member._weight = 1
    return lambda: setattr(member, "_weight", 2), lambda: member._weight


def later_attribute_of_a_number():
    number = type("Number", (float,), {})(2)
    return lambda: setattr(number, "weight", 2), lambda: getattr(number, "weight", 1)


def class_attribute_of_an_enum():
    member = enum.Enum("Mode", "ON").ON
    type(member).weight = 1
    return lambda: setattr(type(member), "weight", 2), lambda: member.weight


def class_attribute_of_torch():
    kind = torch.distributions.Distribution
    kind.set_default_validate_args(False)
    return (
        lambda: kind.set_default_validate_args(True),
        lambda: torch.distributions.Normal(0.0, 1.0)._validate_args,
    )


def start_of_a_count():
    class Counter:
        count = 1

    def read():
        counter = Counter()
        counter.count += 1
        return sum(vars(counter).values())

    return lambda: setattr(Counter, "count", 5), read


@GOES_LIVE
@pytest.mark.parametrize(
    "build",
    [
        *(compared_namespaces, formatted_namespace, string_buffer, lock, precision),
        *(draw_in_a_partial, draws_in_an_iterator, clock_in_a_partial),
        *(private_attribute_of_an_enum, later_attribute_of_a_number, class_attribute_of_an_enum),
        *(class_attribute_of_torch, start_of_a_count),
    ],
)
def test_state_that_no_line_of_python_reads(build):
    def story(wrap):
        with decimal.localcontext():
            change, read = build()
            run, x = wrap(lambda x: x * read()), rand(3)
            before = run(x), run(x)
            change()
            after = run(x)
            assert not torch.equal(after, before[1])
            return before, after

    same_story(story, None, ["auto"])


def test_a_namespace_that_is_only_passed_on_is_guarded_by_name(traces):
    options = types.SimpleNamespace(scale=2, note="")
    fast = tracesplit.compile(lambda x: (lambda own: x * (own.scale == 2))(options))
    for options.note in "abc":
        fast(rand(3))
    assert len(traces()) == 1


def _weighted(x, settings):
    return x * settings.WEIGHT


def _imports_and_passes_on(x):
    import installed_settings as own

    return _weighted(x, own)


@pytest.mark.parametrize(
    "function",
    [lambda x: _weighted(x, installed), _imports_and_passes_on],  # noqa: F821
)
def test_an_installed_module_is_guarded_where_it_is_passed(function, tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "installed_settings.py").write_text("WEIGHT = 1.0\n")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, "installed_settings", raising=False)
    settings = importlib.import_module("installed_settings")
    monkeypatch.setitem(globals(), "installed", settings)
    fast, x = tracesplit.compile(function), rand(3)
    for settings.WEIGHT in (0.0, 0.5):
        assert_identical(fast(x), x * settings.WEIGHT)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, read):
        ctx.read = read
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad * (ctx.read() if callable(ctx.read) else ctx.read), None


@GOES_LIVE
@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("hand", [lambda t: t, lambda t: t[0], lambda t: lambda: t])
def test_a_buffer_on_a_ctx_that_a_second_call_changes(hand, exact):
    def gradient(wrap):
        weight, largest = torch.ones((), requires_grad=True), torch.zeros(1)
        run = wrap(lambda x: Scale.apply(weight * x, hand(largest.copy_(x.max()))).sum())
        return torch.autograd.grad(run(torch.ones(2)) + run(torch.full((2,), 3.0)), weight)

    assert_identical(gradient(tracesplit.compile(exact=exact)), gradient(lambda run: run))


@GOES_LIVE
@pytest.mark.parametrize("kind", ["private", "closure"])
def test_a_backward_that_counts_its_runs_on_its_ctx(kind):
    class Runs:
        _count = 0

        def __call__(self):
            self._count += 1
            return self._count

    def closure():
        runs = []
        return lambda: runs.append(1) or len(runs)

    def story(wrap):
        x = rand(3)
        loss = wrap(lambda: Scale.apply(x, Runs() if kind == "private" else closure()).sum())()
        return [torch.autograd.grad(loss, x, retain_graph=True) for _ in range(3)]

    same_story(story, None, ["auto"])


@pytest.mark.parametrize("has_own_weight", [False, True])
def test_the_gradient_of_an_inner_output_is_never_taken_for_unused(has_own_weight):
    x, weight = rand(3), rand(3) if has_own_weight else 2
    fast = tracesplit.compile(lambda: ((h := x.sin()), (h * weight).sum()))
    for ask in (
        lambda h, loss: torch.autograd.grad(loss, h, allow_unused=True),
        lambda h, loss: loss.backward(inputs=[h]),
    ):
        with pytest.raises(tracesplit.TraceSplitError, match="output"):
            ask(*fast())


@GOES_LIVE
def test_what_another_thread_adds_to_a_container_during_tracing_stays_its_own():
    log, stop = collections.deque([0]), threading.Event()

    def work():
        while not stop.wait(0.001):
            log.append(log[-1] + 1)

    def function(x):
        time.sleep(0.05)
        return x * (log[0] + 2)

    (thread := threading.Thread(target=work)).start()
    try:
        fast = tracesplit.compile(function)
        for _ in range(3):
            x = rand(3)
            assert_identical(fast(x), x * 2)
    finally:
        stop.set(), thread.join()
    assert list(log) == list(range(len(log)))


@GOES_LIVE
def test_a_lock_is_taken_by_each_call():
    lock, held = threading.Lock(), []

    class Probe(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            held.extend([lock.locked()] * (op is torch.ops.aten.sin.default))
            return op(*args, **kwargs or {})

    def function(x):
        with lock:
            return x.sin()

    fast, x = tracesplit.compile(function), rand(3)
    fast(x), fast(x)
    with Probe():
        fast(x)
    assert held == [True] and not lock.locked()


@GOES_LIVE
@pytest.mark.parametrize("budget", [None, "min", tracesplit.Budget("1GiB")])
@pytest.mark.parametrize("kind", [list, dict])
@pytest.mark.parametrize("depth", [0, 5000], ids=["cyclic", "deep"])
def test_an_argument_or_result_that_is_cyclic_or_deep(depth, kind, budget):
    x = rand(3)
    nested = inner = [None] if kind is list else {0: None}
    inner[0] = inner
    for _ in range(depth):
        nested = [nested] if kind is list else {0: nested}
    fast = tracesplit.compile(lambda x, nested: (x.sin().sum(), nested), budget=budget)
    for _ in range(2):
        loss, returned = fast(x, nested)
        assert returned is nested
        assert_identical(torch.autograd.grad(loss, x)[0], x.cos().detach())


@pytest.mark.filterwarnings("ignore:.*This call runs live")
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_that_draws_anew_in_backward(is_reentrant):
    def story(wrap):
        def block(x):
            return torch.nn.functional.dropout(x.sin())

        options = {"use_reentrant": is_reentrant, "preserve_rng_state": False}
        run = wrap(lambda x: torch.utils.checkpoint.checkpoint(block, x, **options).square().sum())
        run(x := rand(8, 8)).backward()
        return x.grad

    same_story(story, None, ["auto"])


def test_a_tensor_that_leaves_a_reentrant_checkpoint_sideways_has_no_gradient():
    def story(wrap):
        first, second, side = nn.Linear(8, 8), nn.Linear(8, 8), {}

        def block(x):
            side["whole"] = y = second(x)
            side["loss"] = y.square().mean()
            return y, {"part": y[0]}

        def function(x):
            y, nested = torch.utils.checkpoint.checkpoint(block, first(x), use_reentrant=True)
            return y.mean() + side["loss"] + nested["part"].sum() + side["whole"].sin().sum()

        loss, stored = wrap(function)(torch.randn(6, 8)), dict(side)
        loss.backward()
        return second.weight.grad, first.weight.grad, stored

    same_story(story, "min")


@GOES_LIVE
def test_the_grad_mode_under_a_reentrant_checkpoint():
    def story(wrap):
        def block(x):
            return x.sin() * (2 if torch.is_grad_enabled() else 3)

        run = wrap(lambda x: torch.utils.checkpoint.checkpoint(block, x, use_reentrant=True).sum())
        (loss := run(x := rand(4))).backward()
        return loss, x.grad

    same_story(story, None, ["auto"])


@pytest.mark.parametrize("budget", [None, "min"])
@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_the_hooks_of_parameters_fire_in_eagers_order(register, budget):
    def story(wrap):
        blocks = [(nn.Linear(16, 16), nn.LayerNorm(16), nn.Conv1d(4, 4, 1)) for _ in range(3)]
        model, order = nn.Sequential(*(layer for block in blocks for layer in block)), []
        for name, weight in model.named_parameters():
            getattr(weight, register)(lambda _, name=name: order.append(name))
        wrap(model)(torch.randn(64, 4, 16)).square().mean().backward()
        return order

    same_story(story, budget)


def test_hooks_that_come_after_forward_have_eagers_order_after_one_warning():
    def orders(wrap):
        model, seen = nn.Sequential(*(nn.Linear(16, 16) for _ in range(4))), []
        fast = wrap(model)
        for rows in (640, 600, 700):
            loss, order = fast(torch.randn(rows, 16)).square().mean(), []
            with contextlib.ExitStack() as hooks:
                for name, weight in model.named_parameters():
                    hooks.enter_context(
                        weight.register_hook(lambda _, n=name, o=order: o.append(n))
                    )
                loss.backward()
            seen.append(order)
        return seen[1:]

    with pytest.warns(match="registered after forward") as warned:
        assert orders(tracesplit.compile) == orders(lambda model: model)
    assert len(warned) == 1


@GOES_LIVE
@pytest.mark.only_on("cpu")
def test_an_array_shows_what_an_op_has_written_to_its_tensor():
    def story(wrap):
        tensor = torch.from_numpy(array := numpy.ones(4, "float32"))
        run = wrap(lambda x: (x * tensor.add_(1).clone()).sum() / float(array.max()))
        return [run(rand(4)) for _ in range(3)]

    same_story(story, None, ["auto"])


@pytest.mark.parametrize("ask", ["get_ident", "current_thread"])
def test_each_thread_finds_its_own_entry(ask):
    def story(wrap):
        def function(x):
            own = threading.get_ident() if ask == "get_ident" else threading.current_thread().ident
            return x * scales[own]

        def step(scale):
            scales[threading.get_ident()] = scale
            seen.append(run(x))

        run, x, scales, seen = wrap(function), rand(4), {}, []
        ready, thread = threading.Event(), threading.Thread(target=lambda: ready.wait() and step(3))
        thread.start()
        scales[thread.ident] = 3
        step(2)
        ready.set()
        thread.join()
        return seen

    same_story(story, None, ["auto"])


@GOES_LIVE
def test_a_caught_error_names_sizes_and_no_symbols():
    def story(wrap):
        def function(x):
            try:
                return x.select(0, 100), ""
            except IndexError as error:
                return x.sin(), str(error)

        run = wrap(function)
        return [run(rand(n, 2)) for n in (5, 7, 9)]

    same_story(story, None, ["auto"])


def adds_in_place(x, layer, side):
    side["total"] += layer(x).mean()


def turns_gradients_on(x, layer, side):
    with torch.enable_grad():
        side["total"] = side["total"] + layer.weight.square().sum()


@GOES_LIVE
@pytest.mark.parametrize("extra", [adds_in_place, turns_gradients_on, "hook"])
def test_two_reentrant_checkpoints_that_share_state(extra):
    def story(wrap):
        layer, side = nn.Linear(8, 8), {}

        def block(x):
            if callable(extra):
                extra(x, layer, side)
            return layer(x).sin()

        def function(x):
            side["total"] = x.new_zeros(())
            for _ in range(2):
                x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=True)
            return x.sum() + side["total"].clone()

        if extra == "hook":
            layer.weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
        wrap(function)(rand(6, 8)).backward()
        return layer.weight.grad

    same_story(story, None, ["auto"])
