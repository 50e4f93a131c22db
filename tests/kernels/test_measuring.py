import threading
import time

import pytest
import torch
from torch import nn

import tracesplit
from tests.oracles import rand, step_peak
from tests.timings import measuring, nothing_learnt, run_with_real_clock
from tracesplit.kernels.estimates import estimate
from tracesplit.kernels.facts import FACTS, Basis, Cost


@torch.library.custom_op("tests::slow", mutates_args=())
def slow(x: torch.Tensor) -> torch.Tensor:
    time.sleep(0.02)
    return torch.cat([x] * 16)[: len(x)].clone()


slow.register_fake(torch.empty_like)
slow.register_autograd(lambda ctx, grad: grad)


def test_an_ops_time_and_workspace_come_from_running_it(monkeypatch):
    monkeypatch.setattr(measuring, "_run", run_with_real_clock)
    x = rand(1024)
    tracesplit.split(lambda x: slow(x).sum(), (x,))
    facts = FACTS.recent.items()
    costs = [fact for key, fact in facts if isinstance(fact, Cost) and key[0] is Basis.RUN]
    cost = max(costs, key=lambda cost: cost.workspace)
    assert cost.time >= 0.02 and cost.workspace == 16 * x.nbytes


compiled_sine = tracesplit.compile(lambda x: x.sin())


@torch.library.custom_op("tests::sine", mutates_args=())
def sine(x: torch.Tensor) -> torch.Tensor:
    with torch.enable_grad():
        return compiled_sine(x.detach())


sine.register_fake(torch.empty_like)


@pytest.mark.filterwarnings("ignore:.*made with torch functions off")
def test_an_op_that_calls_a_compiled_function_can_be_measured():
    x, found = rand(8), []
    fast = tracesplit.compile(lambda x: x * sine(x.detach()))
    caller = threading.Thread(target=lambda: found.append(fast(x)), daemon=True)
    caller.start()
    caller.join(120)
    assert torch.equal(*found, x * x.sin())


@pytest.mark.filterwarnings("ignore:TF32")
@pytest.mark.only_on("cpu")  # oneDNN
def test_what_was_measured_with_one_library_is_not_trusted_with_another():
    conv, x = nn.Conv2d(8, 8, 7, padding=3), torch.randn(4, 8, 64, 64)
    with_onednn = tracesplit.split(conv, (x,))
    with torch.backends.mkldnn.flags(enabled=False):
        fast = tracesplit.compile(conv)
        peak = step_peak(fast, x)
    assert with_onednn.peak_bytes < peak <= tracesplit.last_split(fast).peak_bytes


def test_a_kernel_is_measured_on_the_offsets_that_the_program_computes():
    """On made-up offsets a grouped matmul would do next to nothing."""
    seen = set()

    @torch.library.custom_op("tests::grouped", mutates_args=())
    def grouped(x: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        seen.add((float(x[0]), *offsets.tolist()))
        return x.clone()

    grouped.register_fake(lambda x, offsets: torch.empty_like(x))
    x, counts = torch.full((8,), 3.0), torch.tensor([2, 5, 1])
    tracesplit.split(lambda x, counts: grouped(x * 2, counts.cumsum(0)), (x, counts))
    assert seen == {(6.0, 2, 7, 8)}


@pytest.mark.parametrize(
    "use",
    [
        lambda y, mask: y.index_put((mask,), torch.ones(()), accumulate=True),
        lambda y, mask: y.masked_scatter(mask, y.cos()),
    ],
    ids=["index_put", "masked_scatter"],
)
@pytest.mark.parametrize("is_computed", [False, True])
def test_a_mask_that_fills_up_later_stays_inside_the_plan(use, is_computed):
    def function(x, mask):
        return use(x.sin(), mask > 0 if is_computed else mask).sin().mean()

    fast, x = tracesplit.compile(function, budget="min"), rand(256, 256)
    for share in (0.01, 1.0):
        x.grad, mask = None, torch.rand(256, 256) < share
        assert step_peak(fast, x, mask) <= tracesplit.last_split(fast).peak_bytes


@pytest.mark.parametrize(
    "use",
    [
        lambda y: nn.functional.max_pool2d(y.view(16, 64, 64), 2),
        lambda y: y.index_put((y.argmax(0), torch.arange(64)), y[0], accumulate=True),
    ],
    ids=["pooling", "argmax"],
)
def test_an_op_is_measured_although_its_indices_follow_a_chunked_region(use, monkeypatch):
    measured, run = set(), measuring._run
    monkeypatch.setattr(measuring, "_run", lambda op, real: measured.add(op.name) or run(op, real))

    def function(x, head):
        return use(x * (x @ head).logsumexp(-1, keepdim=True)).sin().mean()

    fast = tracesplit.compile(function, budget=5 * 2**20, exact=False)
    assert step_peak(fast, rand(1024, 64), rand(64, 2048)) <= 5 * 2**20
    assert {"aten.max_pool2d_with_indices_backward.default", "aten.index_put.default"} & measured


def test_one_slow_measurement_does_not_decide_the_plan(monkeypatch):
    head, slowed = nn.Linear(512, 8192), []
    x, labels = torch.randn(2048, 512), torch.randint(8192, (2048,))

    def plan(spike):
        def run(op, real):
            is_slowed = "mm" in op.name and len(slowed) == spike
            slowed.extend([op] * ("mm" in op.name))
            cost = estimate(op)
            return cost._replace(time=cost.time * (30 if is_slowed else 1), layouts=True)

        slowed.clear()
        with nothing_learnt():
            monkeypatch.setattr(measuring, "_run", run)
            loss = lambda x: nn.functional.cross_entropy(head(x), labels)  # noqa: E731
            split = tracesplit.split(loss, (x,), budget="90MiB", exact=False)
        return split.peak_bytes, str(split.backward_trace)

    expected, count = plan(-1), len(slowed)
    assert count > 1 and [plan(spike) for spike in range(count)] == [expected] * count
