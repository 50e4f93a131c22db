import gc
import threading
import warnings
import weakref

import pytest
import torch
from torch import nn

import tracesplit
from benchmarks.memory import allocations, peak_of
from tests.oracles import BUDGETS, assert_identical, mlp, rand, same_story


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_accumulating_takes_no_more_memory_than_eager():
    model, x = mlp(12, 256), torch.randn(4, 256)
    peaks = []
    for run in (model, tracesplit.compile(model)):
        run(x).square().sum().backward()
        peaks.append(peak_of(lambda run=run: run(x).square().sum().backward()))
    # Before 2.13 autograd holds the cotangent of a Function until its backward returns.
    assert peaks[1] <= peaks[0] + x.nbytes * (torch.__version__ < "2.13")


@BUDGETS
def test_a_late_layers_hook_fires_before_an_early_layers_backward(budget):
    from torch.utils._python_dispatch import TorchDispatchMode

    model, events = mlp(), []

    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            events.append(str(op))
            return op(*args, **(kwargs or {}))

    model[15].weight.register_hook(lambda _: events.append("hook"))
    loss = tracesplit.compile(model, budget=budget)(torch.randn(64, 64)).square().sum()
    with Log():
        loss.backward()
    assert events.count("hook") == 1
    assert sum("gelu_backward" in event for event in events[events.index("hook") :]) == 5


@BUDGETS
def test_an_optimizer_in_backward_does_not_disturb_reruns(budget):
    def story(wrap):
        model = mlp()
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(lambda p: (p.data.sub_(p.grad), None)[1])
        wrap(model)(torch.randn(256, 64)).square().mean().backward()
        return [p.grad for p in model.parameters()]

    same_story(story, budget)


@BUDGETS
@pytest.mark.parametrize("used", [[0], [1], [2], [0, 2], [0, 1, 2]])
@pytest.mark.filterwarnings("ignore:tracesplit")
def test_any_subset_of_outputs(budget, used):
    def story(wrap):
        a, b, c, fired = rand(64, 64), rand(64, 64), rand(64, 64), []

        def function(a, b, c):
            shared = nn.functional.dropout(a.sin(), 0.5)
            return shared.square().sum(), nn.functional.dropout(shared * b).exp(), (c + 1).log()

        c.register_hook(lambda grad: fired.append(grad))
        run, seen = wrap(function), []
        for _ in range(2):
            outputs = run(a, b, c)
            sum(outputs[i].sum() for i in used).backward()
            seen.append([None if t.grad is None else t.grad.clone() for t in (a, b, c)])
        return seen, fired

    same_story(story, budget)


def test_another_subset_warns_once_and_then_has_its_own_plan():
    model, x = mlp(), torch.randn(512, 64)
    fast = tracesplit.compile(lambda x: ((y := model(x)).sum(), y), budget="min")
    with pytest.warns(UserWarning, match="other outputs"):
        fast(x)[1].backward(torch.ones(512, 64))
    model.zero_grad()
    with warnings.catch_warnings(action="error"):
        peak = peak_of(lambda: fast(x)[1].backward(torch.ones(512, 64)))
    assert peak <= tracesplit.last_split(fast).peak_bytes


@BUDGETS
def test_cotangent_layouts_input_subsets_and_retain_graph(budget):
    def story(wrap):
        model, x = mlp(3), rand(64, 64)
        y, seen = wrap(model)(x), []
        for cotangent in (torch.randn(64, 64).t(), torch.randn(64).expand(64, 64), x.detach()):
            for inputs in ([x], [model[6].weight], [model[0].bias, model[3].weight]):
                seen.append(torch.autograd.grad(y, inputs, cotangent, retain_graph=True))
        y.sum().backward()
        with pytest.raises(RuntimeError, match="second time"):
            y.sum().backward()
        return seen, x.grad

    same_story(story, budget)


@BUDGETS
@pytest.mark.filterwarnings("ignore:tracesplit")
def test_independent_outputs_run_backward_one_after_the_other(budget):
    def story(wrap):
        x = rand(8)
        first, second = wrap(lambda x: (x.exp().sin().sum(), (x + 1).cos().sum()))(x)
        first.backward()
        second.backward()
        return x.grad

    same_story(story, budget)


@BUDGETS
def test_higher_orders_and_batched_cotangents(budget):
    # Later versions refuse a third derivative of batch norm, in eager too.
    norm = nn.BatchNorm1d(8) if torch.__version__ < "2.14" else nn.Identity()
    model = nn.Sequential(mlp(2, 8), norm, nn.ReLU(), nn.Linear(8, 2)).double()
    fast, x = tracesplit.compile(model, budget=budget), rand(32, 8, dtype=torch.double)

    def derivatives(run):
        torch.manual_seed(1)
        y, batch = run(x), torch.randn(3, 32, 2, dtype=torch.double)
        rows = torch.autograd.grad(y, x, batch, retain_graph=True, is_grads_batched=True)
        mapped = torch.vmap(lambda v: torch.autograd.grad(y, x, v, retain_graph=True))(batch)
        (first,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        weights = [model[0][0].weight, x]
        second = torch.autograd.grad(first.square().sum(), weights, create_graph=True)
        return rows, mapped, first, second, torch.autograd.grad(second[1].sin().sum(), x)

    with pytest.warns(UserWarning, match="does not apply") as caught:
        actual = derivatives(fast)
    assert len([w for w in caught if "tracesplit" in str(w.message)]) == 1
    torch.testing.assert_close(actual, derivatives(model))


def test_function_transforms_are_right_and_warn_once():
    def function(x):
        return x.sin().cumsum(0).square().sum()

    fast, x = tracesplit.compile(function), torch.randn(4)
    transforms = (
        torch.func.grad,
        torch.func.jacrev,
        lambda f: lambda x: torch.func.jvp(f, (x,), (x,)),
    )
    with pytest.warns(UserWarning, match="does not apply") as caught:
        assert_identical(*([transform(f)(x) for transform in transforms] for f in (fast, function)))
    assert len([w for w in caught if "tracesplit" in str(w.message)]) == 1


@BUDGETS
def test_a_changed_saved_tensor_raises(budget):
    fast, x = tracesplit.compile(lambda x: x.sin().sum(), budget=budget), rand(512) + 0
    loss = fast(x)
    x.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_an_input_that_eager_would_not_save_is_used_only_under_a_limit():
    def function(x):
        return sum((x + i).sin().sum() for i in range(6))

    leaf = rand(8192)  # A small one would be copied.
    x = leaf + 0
    free, tight = tracesplit.compile(function)(x), tracesplit.compile(function, budget="min")(x)
    x.zero_()
    assert_identical(
        *(torch.autograd.grad(y, leaf, retain_graph=True) for y in (free, function(leaf)))
    )
    with pytest.raises(tracesplit.TraceSplitError, match="Eager would not have saved"):
        tight.backward()


@BUDGETS
def test_save_on_cpu(budget):
    def story(wrap):
        model, x = mlp(), torch.randn(64, 64).t()
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            output = wrap(model)(x)
        output.square().sum().backward()
        return [p.grad for p in model.parameters()]

    same_story(story, budget)


@BUDGETS
def test_saved_tensor_hooks_see_what_is_saved(budget):
    def story(wrap):
        model, x, seen = mlp(), torch.randn(64, 64), []

        def pack(tensor):
            seen.append(tensor.shape)
            return tensor.clone()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            output = wrap(model)(x)
        output.square().sum().backward()
        return bool(seen), [p.grad for p in model.parameters()]

    same_story(story, budget)


@BUDGETS
@pytest.mark.usefixtures("no_collector")
def test_dropping_the_outputs_frees_everything(budget):
    model = mlp()
    fast = tracesplit.compile(lambda x: ((y := model(x)).sum(), y.exp()), budget=budget)
    x = rand(64, 64)
    reference = weakref.ref(x)
    fast(x)
    del x
    assert reference() is None

    def partial():
        torch.autograd.grad(fast(rand(64, 64))[0], model[15].weight)

    assert allocations(partial)[0][-1] == 0


@pytest.mark.usefixtures("no_collector")
def test_a_thousand_steps_leave_memory_flat():
    model, x = mlp(2), torch.randn(16, 64)
    fast = tracesplit.compile(model, budget="min")

    def steps(count):
        for _ in range(count):
            fast(x).square().sum().backward()
        model.zero_grad()

    steps(5)
    objects = len(gc.get_objects())
    assert allocations(lambda: steps(1000))[0][-1] == 0
    assert len(gc.get_objects()) - objects < 100


def test_threads_share_one_callable():
    model, results = mlp(dropout=0), {}
    fast = tracesplit.compile(model, budget="min")
    inputs = [rand(16 + i % 2, 64) for i in range(6)]

    def gradient(run, x):
        return torch.autograd.grad(run(x).square().sum(), x)

    def work(i):
        results[i] = [gradient(fast, inputs[i]) for _ in range(5)][-1]

    threads = [threading.Thread(target=work, args=(i,)) for i in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_identical([results[i] for i in range(6)], [gradient(model, x) for x in inputs])


def test_the_cache_evicts_and_warns_once(monkeypatch, traces):
    monkeypatch.setattr("tracesplit.dispatch.trace_cache.MAX_TRACES", 4)
    fast = tracesplit.compile(lambda x, step: x * float(step), mode="traced")
    with pytest.warns(UserWarning, match="step changed") as caught:
        for step in [*range(20), 19, 0]:
            fast(rand(2), step / 2)
    assert len(caught) == 1 and len(traces()) == 21


def test_watching_the_gradient_of_an_output_that_feeds_another_raises():
    loss, hidden = tracesplit.compile(lambda x: ((h := x.sin()).exp().sum(), h))(rand(4))
    hidden.retain_grad()
    with pytest.raises(tracesplit.TraceSplitError, match="retain_grad"):
        loss.backward()


def test_a_compiled_module_inside_other_compiled_code():
    class Named(nn.Module):
        def forward(self, x):
            return (x * getattr(self, f"gain{x.dim()}")).sin()

    def story(wrap):
        module, x, seen = Named(), rand(4), []
        inner = wrap(module)
        outers = (
            wrap(lambda x: inner(x).sum()),
            torch.compile(lambda x: inner(x * 2).sum(), backend="eager"),
        )
        for gain in (1.0, 2.0):
            module.gain1 = gain
            seen += [torch.autograd.grad(outer(x), x) for outer in outers]
        return seen

    same_story(story, None)


def test_another_number_of_threads_is_planned_anew(traces):
    """Kernels take workspace for each thread."""
    fast, threads = tracesplit.compile(torch.sin), torch.get_num_threads()
    fast(rand(3))
    torch.set_num_threads(threads + 1)
    try:
        fast(rand(3))
    finally:
        torch.set_num_threads(threads)
    assert len(traces()) == 2 and "threads" in traces()[1]


@pytest.mark.filterwarnings("error")
def test_another_subset_that_fits_does_not_warn():
    model, x = mlp(), torch.randn(512, 64)
    fast = tracesplit.compile(lambda x: ((y := model(x)).sum(), y), budget=2**26)
    assert peak_of(lambda: fast(x)[1].backward(torch.ones(512, 64))) <= 2**26
