"""An accelerator's backward has a thread of its own, and its kernels are queued on streams."""

import subprocess
import sys
import time

import pytest
import torch
from torch import nn

import tracesplit
from tests.oracles import BUDGETS, assert_identical, mlp, rand, same_steps

pytestmark = pytest.mark.only_on("accelerator")


class TwoOutputs(nn.Module):
    """The hidden state depends on fewer parameters than the loss, as a cache of keys does."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        hidden = self.body(x).tanh()
        return self.head(hidden).square().mean(), hidden


@pytest.mark.parametrize(
    "objective",
    [lambda run, x: run(x)[0], lambda run, x: run(x)[0] + run(x)[1].square().mean()],
    ids=["the loss", "two calls"],
)
@pytest.mark.filterwarnings("ignore:tracesplit")
def test_a_thousand_steps_with_several_outputs(objective):
    model = TwoOutputs()
    fast = tracesplit.compile(model)
    for _ in range(1000):
        x, grads = torch.randn(16, 32), []
        for run in (fast, model):
            model.zero_grad()
            objective(run, x).backward()
            grads.append([parameter.grad.cpu() for parameter in model.parameters()])
        assert all(map(torch.equal, *grads))


def test_saved_tensors_outlast_a_device_thread_that_is_slow_to_start():
    model, x = TwoOutputs(), torch.randn(16, 32)
    expected = torch.autograd.grad(model(x)[0], [*model.parameters()])
    loss = tracesplit.compile(model)(x)[0]
    for link, _ in loss.grad_fn.next_functions[:-1]:
        link.register_prehook(lambda grads: time.sleep(0.2))
    loss.backward()
    assert_identical(tuple(parameter.grad for parameter in model.parameters()), expected)


@pytest.mark.filterwarnings("ignore:tracesplit")
def test_backward_waits_for_a_cotangent_that_comes_from_the_cpus_thread():
    model, x, grads = TwoOutputs(), torch.randn(16, 32), []

    def function(x):
        loss, hidden = model(x)
        return loss, hidden.cpu()

    for run in (tracesplit.compile(function), function):
        loss, hidden = run(x)
        other = hidden.square().mean()
        other.register_hook(lambda grad: time.sleep(0.2))
        grads.append(torch.autograd.grad([loss, other], [*model.parameters()]))
    assert_identical(*grads)


@BUDGETS
@pytest.mark.filterwarnings("ignore:tracesplit")
def test_a_cotangent_that_comes_late_through_another_device_still_counts(budget):
    model = TwoOutputs()
    fast = tracesplit.compile(model, budget=budget)
    for delay in (0.1, 0.0, 0.1):
        x, grads = torch.randn(16, 32), []
        for run in (fast, model):
            model.zero_grad()
            loss, hidden = run(x)
            other = hidden.cpu().square().mean()
            other.register_hook(lambda grad, delay=delay: time.sleep(delay))
            torch.autograd.backward([loss, other])
            grads.append([parameter.grad for parameter in model.parameters()])
        assert_identical(*grads)


@torch.library.custom_op("tests::on_stream", mutates_args=())
def on_stream(x: torch.Tensor) -> torch.Tensor:
    return x + torch.accelerator.current_stream().stream_id


on_stream.register_fake(torch.empty_like)


@pytest.mark.only_on("standin", "cuda")
def test_work_on_another_stream_is_refused(device):
    side = torch.Stream(device)

    def function(x):
        with side:
            return x.sin()

    with pytest.raises(tracesplit.TraceError, match=r"another stream.*test_threads_and_streams"):
        tracesplit.split(function, (rand(8),))
    assert torch.accelerator.current_stream() != side


@pytest.mark.only_on("standin", "cuda")
def test_a_live_call_reruns_nothing_that_ran_on_another_stream(device):
    side = torch.Stream(device)

    def function(x):
        own = torch.accelerator.current_stream()
        y = x.exp()
        side.wait_stream(own)
        with side:
            z = y.tanh()
        own.wait_stream(side)
        return z.sin().cos().sum()

    same_steps(function, rand(64, 64), budget="min", modes=["live"])
    fast = tracesplit.compile(function, saved_budget="min", mode="live")
    fast(rand(64, 64)).backward()
    reasons = {value.op: value.reason for value in tracesplit.last_split(fast).saved_values}
    assert "another stream" in reasons["aten.tanh.default"] and "aten.sin.default" not in reasons


@pytest.mark.only_on("standin", "cuda")
def test_a_whole_call_runs_on_its_callers_stream(device):
    with torch.Stream(device):
        same_steps(lambda x: x.sin() * on_stream(x.detach()), rand(8), budget=None)


WAITS = {
    "device": lambda stream, event: torch.accelerator.synchronize(),
    "stream": lambda stream, event: stream.synchronize(),
    "for a stream": lambda stream, event: torch.accelerator.current_stream().wait_stream(stream),
    "event": lambda stream, event: event.synchronize(),
    "for an event": lambda stream, event: event.wait(),
}


@pytest.mark.only_on("standin")
@pytest.mark.parametrize("name", WAITS)
@pytest.mark.parametrize("in_backward", [False, True])
def test_a_wait_is_repeated_on_every_call(device, name, in_backward):
    stream, event, wait = torch.Stream(device), torch.Event(device), WAITS[name]
    event.record(stream)

    class Waiting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return (in_backward or wait(stream, event), x.sin())[1]

        @staticmethod
        def backward(ctx, grad):
            return (in_backward and wait(stream, event), grad.cos())[1]

    fast = tracesplit.compile(lambda x: Waiting.apply(x))
    for _ in range(3):  # The later steps have a backward of their own, for the expanded cotangent.
        before = torch.ops.standin.synchronisations()
        fast(rand(8)).sum().backward()
    assert torch.ops.standin.synchronisations() == before + 1


@pytest.mark.only_on("standin")
def test_an_event_is_recorded_on_every_call_and_never_read(device):
    event = torch.Event(device)
    fast = tracesplit.compile(lambda x: (event.record(), x.sin())[1])
    for _ in range(2):
        before = torch.ops.standin.recorded_events()
        fast(rand(8))
    assert torch.ops.standin.recorded_events() == before + 1
    with pytest.raises(tracesplit.TraceError, match=r"query\(\)"):
        tracesplit.split(lambda x: x * event.query(), (rand(8),))


def test_a_copy_that_does_not_block_is_never_rerun_without_its_wait():
    def function(x):
        host = x.exp().to("cpu", non_blocking=True)
        torch.accelerator.synchronize()
        return host.sin().sum()

    split = tracesplit.split(function, (rand(64, 64),), recompute=["aten.*"])
    forward = str(split.forward_trace)
    assert forward.index("non_blocking") < forward.index("synchronize(") < forward.index("sin.")
    assert "non_blocking=True" not in str(split.backward_trace).replace("# ", "").split("cos")[0]


@BUDGETS
def test_a_model_with_a_part_on_the_cpu(budget, device):
    first, second = mlp(2), mlp(2).cpu()

    class Offloaded(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = first, second

        def forward(self, x):
            return self.second(self.first(x).cpu()).to(device).square().mean()

    same_steps(Offloaded(), rand(128, 64), budget=budget)


EXITS_AT_ONCE = """
import atexit, torch
atexit.register(lambda: print(len(tracesplit.compat.autograd_graph._callbacks)))
import tracesplit
from tests import standin
standin.load()
model = tracesplit.compile(torch.nn.Linear(8, 8).to("standin"), budget="auto", mode="live")
for _ in range(100):
    model(torch.ones(8, 8, device="standin")).sum().backward()
    if tracesplit.compat.autograd_graph._callbacks:
        print("held")
        break
"""


@pytest.mark.slow
@pytest.mark.only_on("standin")
def test_no_thread_holds_a_callback_when_python_shuts_down():
    done = subprocess.run([sys.executable, "-c", EXITS_AT_ONCE], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.split()[-1] == "0", done.stderr
