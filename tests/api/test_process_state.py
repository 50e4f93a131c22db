"""A call leaves the process, and other threads, as they would be without it."""

import contextlib
import gc
import inspect
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import tracesplit
from tests.oracles import assert_identical, mlp, rand
from tracesplit.tracer.python.code import Owner, owner_of

pytestmark = pytest.mark.only_on("cpu")


def process_state():
    places = torch.Tensor, torch.UntypedStorage, torch.SymInt, torch.autograd.Function.__mro__[1]
    return {
        "grad": torch.is_grad_enabled(),
        "functions": torch._C._get_torch_function_state(),
        "modes": (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()),
        "in a mode": torch.utils._python_dispatch.is_in_torch_dispatch_mode(),
        "keys": repr(torch._C._dispatch_tls_local_exclude_set()),
        "more keys": repr(torch._C._dispatch_tls_local_include_set()),
        "hooks": (sys.getprofile(), torch._C._autograd._top_saved_tensors_default_hooks(True)),
        "threads": torch.autograd.is_multithreading_enabled(),
        "profiler": torch.autograd._profiler_enabled(),
        "collector": gc.isenabled(),
        "classes": [dict(vars(place)) for place in places],
        "modules": (torch.get_rng_state, torch.overrides.has_torch_function),
        "closure": inspect.getclosurevars(torch.autograd.graph.disable_saved_tensors_hooks),
        "shims": {"getattr", "hasattr"} & vars(torch.nn.modules.module).keys(),
    }


class Interrupter:
    """Raises at one line of ours or of contextlib, as Ctrl-C can."""

    def __init__(self, target=None):
        self.target, self.counts = target, {}

    def __call__(self, frame, event, arg):
        name = frame.f_code.co_filename
        if owner_of(name) is not Owner.TRACESPLIT and not name.endswith("contextlib.py"):
            return None
        is_block = (
            frame.f_code.co_name in ("__enter__", "__exit__") or "undo" in frame.f_code.co_name
        )
        if event in ("call", "line") and (is_block or frame.f_code.co_flags & 0x20):
            caller = frame.f_back.f_code, frame.f_back.f_lasti
            place = (frame.f_code, frame.f_lineno, caller if is_block else None)
            self.counts[place] = self.counts.get(place, 0) + 1
            if place == self.target:
                self.target = None
                raise KeyboardInterrupt
        return self

    def run(self, function):
        with contextlib.suppress(KeyboardInterrupt):
            sys.settrace(self)
            try:
                function()
            finally:
                sys.settrace(None)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("mode", ["traced", "live"])
def test_an_interrupt_at_the_edge_of_a_block_leaves_torch_as_it_was(mode):
    model, x = mlp(1, 8, dropout=0.0), rand(4, 8)

    def first_call():
        return tracesplit.compile(model, budget="min", mode=mode)(x)

    first_call()
    (survey := Interrupter()).run(first_call)
    places = [place for place in survey.counts if place[2] is not None]
    assert len(places) > 20
    before = process_state()
    gc.freeze()  # Each interrupt is followed by a collection.
    try:
        for place in places[:: 1 + len(places) // 150]:
            Interrupter(place).run(first_call)
            gc.collect()
            assert process_state() == before, place
    finally:
        gc.unfreeze()
    assert_identical(first_call(), model(x))


def during_a_live_call(function, on_other_thread=True):
    def program(x):
        with ThreadPoolExecutor(1) as pool:
            results.append(pool.submit(function).result() if on_other_thread else function())
        return x.sin()

    results = []
    tracesplit.compile(program, budget="min", mode="live")(rand(3))
    return results[0]


def test_another_thread_sees_torchs_own_methods():
    def methods():
        names = ("data_ptr", "numpy", "register_hook", "apply_")
        own = torch.UntypedStorage.resize_, torch.nn.functional.one_hot
        return [getattr(torch.Tensor, name) for name in names], own

    assert during_a_live_call(methods) == methods()


def test_another_thread_still_compiles_and_this_one_does_not():
    graphs = []

    def compiled(function):
        return torch.compile(function, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)

    x, own = torch.ones(3), compiled(lambda x: x.cos())
    other = compiled(torch.func.grad(lambda x: x.sin().sum()))
    assert_identical(during_a_live_call(lambda: own(x), on_other_thread=False), x.cos())
    assert not graphs
    assert_identical(during_a_live_call(lambda: other(x)), x.cos())
    assert len(graphs) == 1


@pytest.mark.parametrize("on_other_thread", [False, True])
@pytest.mark.parametrize(("owner", "name"), [(torch.Tensor, "numpy"), (torch, "get_rng_state")])
def test_a_patch_that_another_library_makes_meanwhile_stays(owner, name, on_other_thread):
    calls, x = [], torch.ones(2)

    def patch():
        original = getattr(owner, name)
        setattr(owner, name, lambda *args: calls.append(1) or original(*args))

    with mock.patch.object(owner, name, getattr(owner, name)):
        during_a_live_call(patch, on_other_thread)
        during_a_live_call(list)
        assert len(x.numpy() if name == "numpy" else torch.get_rng_state()) and calls == [1]


def test_live_calls_on_two_threads_end_in_any_order():
    before, began, may_end = process_state(), threading.Event(), threading.Event()
    slow = tracesplit.compile(lambda x: (began.set(), may_end.wait(), x.sin())[2], mode="live")
    with ThreadPoolExecutor(1) as pool:
        future = []
        during_a_live_call(
            lambda: (future.append(pool.submit(slow, rand(3))), began.wait()), on_other_thread=False
        )
        may_end.set()
        future[0].result()
    assert process_state() == before


LONG_GRAPH = """
import threading, torch, tracesplit
def steps(x, count):
    for _ in range(count):
        x = x.sin() + x
    return x
def main():
    x, fast = torch.ones(3, requires_grad=True), tracesplit.compile(steps, mode="live")
    for calls in (1, 300):
        y = x
        for _ in range(calls):
            y = fast(y, 3000 // calls)
        assert y.equal(steps(x, 3000))
        y.sum().backward()
        del y
    print("freed")
threading.stack_size(2**19)
threading.Thread(target=main).start()
"""


@pytest.mark.slow
def test_a_long_live_graph_is_freed_on_a_small_stack():
    done = subprocess.run([sys.executable, "-c", LONG_GRAPH], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "freed\n"), done.stderr
