"""Programs that a tracer is apt to get wrong in silence. Each must give what eager gives.

A story takes `wrap`, which compiles or does nothing, and returns what it has seen.
"""

import array
import contextlib
import contextvars
import datetime
import decimal
import functools
import logging
import queue
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize
from torch.utils import dlpack
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tracesplit
from tests.oracles import (
    BUDGETS,
    assert_identical,
    backward,
    mlp,
    on_cpu_only,
    rand,
    same_story,
    step_peak,
)

numpy = pytest.importorskip("numpy")

pytestmark = pytest.mark.filterwarnings("ignore:.*This call runs live")

STORIES = []
BOTH = ("auto", "live")


def story(function):
    STORIES.append(function)
    return function


def story_on_cpu(function):
    STORIES.append(on_cpu_only(function))
    return function


def steps(run, model, between=lambda: None, rows=256):
    """`between` runs after each forward, before its backward."""
    seen = []
    for _ in range(3):
        model.zero_grad()
        output = run(torch.randn(rows, 64))
        between()
        backward(output)
        seen.append((output, [p.grad for p in model.parameters()]))
    return seen, list(model.buffers())


# Tensors are Python objects


@story
def attributes_of_arguments_and_outputs(wrap):
    def function(x):
        y = x.sin() * getattr(x, "weight", 1)
        y.note = x.sum()
        return y

    run, seen = wrap(function), []
    for weight in (None, 2, 3):
        x = rand(3)
        vars(x).update({"weight": weight} if weight else {})
        seen.append((y := run(x), y.note))
    return seen


@story
def a_function_and_a_checkpoint_see_the_real_parameter(wrap):
    def gain(weight):
        return weight.gain * (1 + isinstance(weight, nn.Parameter)) * (1 + (weight is own))

    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, weight: x * gain(weight))
        backward = staticmethod(lambda ctx, grad: (grad, None))

    def function(x):
        y = checkpoint(lambda x, weight: x * gain(weight), x, own, use_reentrant=False)
        return Scale.apply(y, own)

    own, run, seen = nn.Parameter(torch.ones(1)), wrap(function), []
    for own.gain in (1.0, 3.0):
        seen.append(run(rand(2)))
    return seen


@story
def versions_ids_and_inference_mode(wrap):
    table, first, second = torch.ones(2), rand(2), rand(2)
    gains = {id(first): 2, id(second): 5}
    run = wrap(lambda x, t: x * gains[id(x)] + (0 if t.is_inference() else 1 + t._version))
    with torch.inference_mode():
        frozen = torch.ones(2)
    return run(first, table), run(second, table), run(second, table.add_(1)), run(second, frozen)


@story_on_cpu
def tensors_made_from_an_argument_out_of_sight(wrap):
    with ThreadPoolExecutor(1) as pool:
        ways = [
            lambda x: x.as_subclass(torch.Tensor),
            lambda x: nn.Parameter(x, requires_grad=False),
            lambda x: dlpack.from_dlpack(dlpack.to_dlpack(x)),
            lambda x: pool.submit(torch.exp, x).result(),
        ]
        weight = rand(2)
        runs = [wrap(lambda x, way=way: weight * way(x)) for way in ways]
        return [run(torch.randn(2)) for run in runs for _ in range(3)]


# Python state. `tests/random_state.py` has many more paths.


@story
def patched_functions_of_torch_and_levels_of_loggers(wrap):
    logger, model = logging.getLogger("kinds"), nn.Sequential(nn.SiLU())
    run, x = wrap(lambda x: model(x).sin() * (1 + logger.isEnabledFor(logging.INFO))), rand(3)
    with pytest.MonkeyPatch.context() as patch:
        logger.setLevel(logging.ERROR)
        seen = [run(x)]
        logger.setLevel(logging.INFO)
        seen.append(run(x))
        patch.setattr(functional, "silu", lambda x, inplace: -x)
        seen.append(run(x))
        patch.setattr(torch.Tensor, "sin", torch.Tensor.cos, raising=False)
        return seen, run(x)


@story
def a_relative_import_and_a_global_that_was_absent(wrap):
    package, config = types.ModuleType("kinds"), types.ModuleType("kinds.config")
    package.__path__, package.config, config.gain = [], config, 1
    scope = {"__package__": "kinds", "__name__": "kinds.model"}
    text = "def f(x):\n from .config import gain\n return x * gain * globals().get('late', 1)"
    exec(text, scope)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "kinds", package)
        patch.setitem(sys.modules, "kinds.config", config)
        run, x = wrap(scope["f"]), rand(2)
        return run(x), setattr(config, "gain", 2), run(x), scope.update(late=3), run(x)


@story
def the_attributes_of_a_function_mode(wrap):
    class Shift(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return result + self.by if func is torch.tanh else result

    run, x, seen = wrap(lambda x: torch.tanh(x)), rand(2), []
    with Shift() as mode:
        for mode.by in (1, 2):
            seen.append(run(x))
    return seen


@story_on_cpu
def a_script_module_that_is_put_in_eval(wrap):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    with torch.jit.optimized_execution(False):
        script, model = torch.jit.script(nn.Dropout(0.5)), mlp(1)
        run = wrap(lambda x: script(model(x)))
        return steps(run, model), script.eval().training, steps(run, model)


@story
def a_context_variable(wrap):
    gain = contextvars.ContextVar("gain", default=1)
    run, x = wrap(lambda x: x * gain.get()), rand(2)
    return run(x), gain.set(2) and None, run(x)


@story
def stored_methods_that_are_written_in_c(wrap):
    gain, weights, table = contextvars.ContextVar("gain", default=1), numpy.ones(2), {"a": 1}
    numbers, messages = array.array("i", [1]), queue.SimpleQueue()
    cases = [
        (gain.get, lambda: gain.set(2)),
        (weights.sum, lambda: weights.fill(3)),
        (functools.partial(numbers.count, 1), lambda: numbers.append(1)),
        (functools.partial(types.MappingProxyType(table).get, "a"), lambda: table.update(a=2)),
        (messages.qsize, lambda: messages.put(1)),
    ]
    seen, x = [], rand(2)
    for read, change in cases:
        run = wrap(lambda x, read=read: x * float(read()))
        seen += run(x), change() and None, run(x)
    return seen


@story
def a_context_variable_that_the_call_sets_first(wrap):
    seen = []
    for setter in (lambda own: lambda: own.set(1), lambda own: functools.partial(own.set, 1)):
        change = setter(variable := contextvars.ContextVar("flag"))
        wrap(lambda x, change=change: change() and x * 2)(rand(2))
        seen.append(variable.get(0))
    return seen


def test_a_context_variable_that_c_sets_on_first_use_does_not_end_tracing():
    x = rand(2)
    fast = tracesplit.compile(lambda x: x * float(decimal.Decimal(1) / 4), mode="traced")
    assert_identical(contextvars.Context().run(fast, x), x * 0.25)


# Python effects


@story_on_cpu
def effects_on_arrays_and_queues(wrap):
    total, numbers, messages = numpy.zeros(2, "f"), array.array("i"), queue.SimpleQueue()
    effects = [
        lambda x: torch.from_numpy(total).add_(x.detach()),
        lambda x: numbers.append(1),
        lambda x: messages.put(x * 2),
    ]
    for effect in effects:
        run = wrap(lambda x, effect=effect: (effect(x), x.sin())[1])
        for _ in range(3):
            run(rand(2))
    return total.tolist(), list(numbers), [messages.get_nowait() for _ in range(messages.qsize())]


@story
def the_contexts_of_a_checkpoint(wrap):
    model, entered = mlp(2), []

    @contextlib.contextmanager
    def noted(name):
        entered.append(name)
        yield

    options = {"use_reentrant": False, "context_fn": lambda: (noted("first"), noted("again"))}
    return steps(wrap(lambda x: checkpoint(model, x, **options)), model), entered


@story
def a_cached_parametrization(wrap):
    model = nn.Sequential(parametrizations.spectral_norm(nn.Linear(64, 64)))
    run = wrap(model)
    with parametrize.cached():
        outputs = [run(torch.randn(2, 64)) for _ in range(2)]
        return outputs, type(model[0].weight), list(model.buffers())


# Kernel switches


@story_on_cpu
def onednn_is_switched_inside_and_around_each_pass(wrap):
    model = nn.Sequential(*(m for _ in range(4) for m in (nn.Conv2d(8, 8, 3, 1, 1), nn.SiLU())))
    off, same = functools.partial(torch.backends.mkldnn.flags, False), contextlib.nullcontext
    seen = []
    for inside, first, second in ((off, same, same), (same, off, same), (same, same, off)):

        def function(x, inside=inside):
            with inside():
                return model(x)

        model.zero_grad()
        with first():
            output = wrap(function)(torch.randn(4, 8, 24, 24))
        with second():
            backward(output)
        seen.append((output, [p.grad for p in model.parameters()]))
    return seen


@story_on_cpu
def attention_backends_and_threads(wrap):
    attention = torch.nn.attention
    run, seen = wrap(lambda q: functional.scaled_dot_product_attention(q, q, q).sin().sum()), []
    threads = torch.get_num_threads()
    for count, backend in ((1, "MATH"), (1, "FLASH_ATTENTION"), (2, "MATH")):
        torch.set_num_threads(count)
        with attention.sdpa_kernel(getattr(attention.SDPBackend, backend)):
            output = run(q := rand(2, 2, 160, 128))
        torch.set_num_threads(threads)
        seen.append((output, backward(output, [q])))
    return seen


@story
def a_switch_that_the_call_leaves_changed(wrap):
    run, seen = wrap(lambda x: (torch.use_deterministic_algorithms(True), x * 2)[1]), []
    for _ in range(2):
        seen.append((run(rand(2)), torch.are_deterministic_algorithms_enabled()))
        torch.use_deterministic_algorithms(False)
    return seen


# Inputs that change before backward


@story
def batch_norm_in_eval_and_then_in_training(wrap):
    model = nn.Sequential(*(m for _ in range(4) for m in (mlp(1), nn.BatchNorm1d(64), nn.SiLU())))
    run = wrap(model)
    return steps(lambda x: run.eval()(x) + run.train()(x + 1), model)


@story
def a_small_teacher_changes_before_backward(wrap):
    model, teacher = mlp(), nn.Linear(64, 64).requires_grad_(False)

    def change():
        teacher.weight.data.mul_(0.5), teacher.bias.add_(1)

    return steps(wrap(lambda x: model(teacher(x).sin()).square().mean()), model, change)


@story
def an_argument_from_inference_mode(wrap):
    model = mlp()
    run = wrap(lambda x: model((x + 1).sin()).sum())
    return steps(lambda x: run(torch.inference_mode()(torch.cos)(x)), model)


@story
def data_is_assigned_before_backward(wrap):
    """Eager has saved views of the weights, and the gain itself."""
    model, gain = mlp(), torch.rand(64)

    def assign():
        for tensor in (*model.parameters(), gain):
            tensor.data = tensor.data * 0.5

    return steps(wrap(lambda x: (model(x) * gain).sin().sum()), model, assign)


@story
def each_of_two_calls_changes_a_buffer_through_data(wrap):
    def assigns(x):
        gain.data = gain.data * 1.5
        return model(x) * gain

    def overwrites(x):
        gain.data.mul_(1.5)
        return model(x) * gain

    model, gain, runs = (
        mlp(1).requires_grad_(False),
        torch.rand(64),
        map(wrap, (assigns, overwrites)),
    )
    return [backward(run(x := rand(2, 64)) + run(x.sin()), [x]) for run in runs]


# Gradients


@story
def a_counter_that_only_a_custom_backward_reads(wrap):
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, grad: grad * state.calls)

    def function(x):
        state.calls += 1
        return Reverse.apply(x)

    state, run = types.SimpleNamespace(calls=0), wrap(function)
    return [backward(run(x := rand(2)), [x]) for _ in range(3)]


@story
def gradients_in_another_dtype(wrap):
    model = mlp(1).bfloat16()
    for parameter in model.parameters():
        parameter.grad_dtype = torch.float32
    return steps(wrap(lambda x: model(model(model(x.bfloat16())))), model, rows=8)


@story
def an_inner_gradient_with_a_hook_or_with_outside_history(wrap):
    def function(x, other):
        return torch.autograd.grad((x * other).sin().sum(), x, create_graph=True)[0].square().sum()

    run, plain, hooked = wrap(function), rand(3), rand(3)
    hooked.register_hook(lambda grad: grad * 3)
    return run(plain, rand(3)), run(plain, plain.exp()), run(hooked, rand(3))


# Undone calls


@torch.library.custom_op("kinds::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> torch.Tensor:
    return x * torch.rand_like(x)


jitter.register_fake(torch.empty_like)
jitter.register_autograd(lambda ctx, grad: grad)


@story
def a_custom_op_draws_before_a_branch(wrap):
    def function(x, flag):
        y = jitter(x)
        return y.exp() if flag else -y

    run = wrap(function)
    return [run(rand(4), torch.tensor(flag)) for flag in (True, False, True)]


@story_on_cpu
def a_handler_for_a_kernel_that_fails_on_its_data(wrap):
    def function(x):
        y = functional.dropout(x, 0.1)
        try:
            return torch.linalg.svdvals(y)
        except torch.linalg.LinAlgError:
            return y.nan_to_num().sum(0)

    run = wrap(function)
    return [run(rand(3, 3) * factor) for factor in (1, torch.nan, 1)]


# Tools


@story_on_cpu
def under_profilers_and_counters(wrap):
    model, seen = mlp(2), []
    tools = (
        lambda: torch.profiler.profile(with_stack=True),
        lambda: FlopCounterMode(display=False),
        pytest.importorskip("cProfile").Profile,
    )
    for tool in tools:
        with tool():
            seen.append(steps(wrap(model), model))
    seen.append(pytest.importorskip("profile").Profile().runcall(steps, wrap(model), model))
    return seen


@story
def a_parametrization_is_added_after_compile(wrap):
    model = wrap(nn.Linear(64, 64))
    before = steps(model, model)
    return before, steps(parametrizations.weight_norm(model), model)


@BUDGETS
@pytest.mark.filterwarnings("ignore:.*other switches")
@pytest.mark.parametrize("story", STORIES)
def test_story(story, budget):
    same_story(story, budget, BOTH)


@pytest.mark.parametrize("mode", BOTH)
def test_a_large_input_that_changes_unseen_raises(mode):
    def function(x):
        return sum((x + i).sin().mul(weight).sum() for i in range(8))

    weight, x = rand(1), torch.randn(8192)
    loss = tracesplit.compile(function, budget="min", mode=mode)(x)
    x.data[4000] += 1
    with pytest.raises(tracesplit.TraceSplitError, match=r"\.data or NumPy"):
        loss.backward()


@pytest.mark.parametrize(
    "ask", [torch.autograd.grad, lambda y, x: (y.backward(inputs=[x]), x.grad)]
)
def test_the_gradient_at_an_output_that_feeds_another_is_refused_by_a_trace(ask):
    def story(wrap):
        weight = rand(3)
        hidden, loss = wrap(lambda x: (y := x.sin(), y @ weight))(rand(3))
        return ask(loss + hidden.sum(), hidden)

    same_story(story, None, ["live"])
    with pytest.raises(tracesplit.TraceSplitError, match="other outputs are computed"):
        story(tracesplit.compile)


def test_state_that_a_custom_backward_reads_late_is_refused_by_a_trace():
    def story(wrap):
        class Reverse(torch.autograd.Function):
            strength = 1.0
            forward = staticmethod(lambda ctx, x: x * 1)
            backward = staticmethod(lambda ctx, grad: grad * Reverse.strength)

        output = wrap(lambda x: Reverse.apply(x))(x := rand(3))
        Reverse.strength = -2.0
        return backward(output, [x])

    same_story(story, None, ["live"])
    with pytest.raises(tracesplit.TraceSplitError, match="strength"):
        story(tracesplit.compile)


@pytest.mark.only_on("cpu")  # Elsewhere eager's own check is an assertion on the device.
@pytest.mark.parametrize("mode", BOTH)
@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_out_of_range_raises(mode, label):
    run = tracesplit.compile(lambda x, y: x * functional.one_hot(y, 3), mode=mode)
    run(rand(3), torch.tensor([2]))
    with pytest.raises(RuntimeError, match="Class values"):
        run(rand(3), torch.tensor([label]))


@pytest.mark.parametrize("mode", BOTH)
@pytest.mark.filterwarnings("ignore:(Anomaly|Error detected)")
def test_anomaly_mode_finds_a_nan_that_a_later_op_hides(mode):
    run = tracesplit.compile(lambda x: (x.relu().sqrt() * 0).sum(), mode=mode)
    run(x := torch.zeros(2, requires_grad=True)).backward()
    with torch.autograd.detect_anomaly(), pytest.raises(RuntimeError, match=r"Sqrt.*nan"):
        run(x).backward()


def test_the_work_of_another_thread_is_neither_blamed_nor_undone():
    model, ready, draws = mlp(1), threading.Lock(), []
    model.beats = 0

    def work():
        with ready:
            model.beats += 1
            draws.append(numpy.random.rand())
            done.release()

    def function(x):
        ready.release(), done.acquire()
        return model(x)

    done, thread = threading.Lock(), threading.Thread(target=work)
    ready.acquire(), done.acquire(), thread.start()
    tracesplit.compile(function, mode="traced")(torch.randn(2, 64))
    thread.join()
    assert model.beats == 1 and numpy.random.rand() != draws[0]


def _packed(x):
    return nn.utils.rnn.pack_padded_sequence(x, torch.tensor([2, 1]))


def _counted(run, x):
    with FlopCounterMode(display=False):
        return run(x)


LAYER = nn.Sequential(nn.Linear(2, 2))
CAUSES = {
    "moves or casts a module": lambda x: LAYER.to(x.device, x.dtype)(x),
    "PackedSequence": _packed,
    "numpy.random": lambda x: x * numpy.random.rand(),
    "reads the clock": lambda x: x * datetime.datetime.now().second,
    "file system": lambda x: x * len(sys.modules["os"].listdir(".")),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_a_refusal_names_its_cause_and_the_users_line(cause):
    with pytest.raises(tracesplit.TraceError, match=rf"{cause}.*test_kinds\.py:\d+"):
        tracesplit.compile(CAUSES[cause], mode="traced")(rand(2, 2))


def test_a_refusal_names_a_flop_counter():
    with pytest.raises(tracesplit.TraceError, match="FlopCounterMode"):
        _counted(tracesplit.compile(mlp(1), mode="traced"), rand(2, 64))


def test_a_counter_of_evaluations_causes_no_retrace(traces):
    class Field(nn.Linear):
        nfe = 0

        def forward(self, t, y):
            self.nfe += 1
            return super().forward(y).tanh()

    odeint, field = pytest.importorskip("torchdiffeq").odeint, Field(2, 2)
    field.nfe, times = 0, torch.linspace(0, 1, 3)
    run = tracesplit.compile(lambda y: odeint(field, y, times, method="rk4"), mode="traced")
    for _ in range(4):
        run(rand(3, 2))
    assert field.nfe == 4 * 8 and len(traces()) == 1


def test_data_on_a_model_is_never_walked():
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (2 if hasattr(self, "gain") else 1)

    model, x = Model(2, 2), rand(2)
    model.dataset = [[i] for i in range(200_000)]  # More than a trace may reach.
    assert_identical(tracesplit.compile(model, mode="traced")(x), model(x))


def test_past_its_limits_a_call_runs_live(monkeypatch):
    monkeypatch.setattr("tracesplit.tracer.recording.recorder.MAX_OPS_BEFORE_LIVE", 20)
    data, x = [[i] for i in range(200_000)], rand(2)
    for function in (lambda x: sum([x] * 30), lambda x: x * len(data)):
        assert_identical((run := tracesplit.compile(function))(x), function(x))
        assert tracesplit.last_split(run).mode == "live"
    assert tracesplit.split(lambda x: sum([x] * 30), (x,)).mode == "traced"


def test_a_guard_is_worked_out_inside_an_exact_budget():
    def function(x):
        logits = head(x)
        assert torch.isfinite(logits).all()
        return logits.log_softmax(-1)[:, 0].sum()

    head, x = nn.Linear(8, 1024), torch.randn(256, 8)
    budget = tracesplit.split(function, (x,), budget="min").peak_bytes
    assert step_peak(tracesplit.compile(function, budget=budget), x) <= budget
