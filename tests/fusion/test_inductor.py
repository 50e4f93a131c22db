"""Inductor behind tracesplit."""

import itertools
import os
import subprocess
import sys

import pytest
import torch
from torch.nn import functional as F

import tracesplit
from benchmarks import workloads
from benchmarks.memory import peak_of
from tests import random_programs, random_sizes
from tests.oracles import mlp, rand, step_peak

pytestmark = pytest.mark.slow


def fused(target, **options):
    return tracesplit.compile(target, exact=False, executor="inductor", **options)


@pytest.fixture
def always_fusing(monkeypatch):
    """Timing must not decide whether a test fuses anything."""
    monkeypatch.setattr("tracesplit.fusion._COLD_CACHE", 1e6)
    monkeypatch.setattr("tracesplit.rewrites.chunking._SMALLEST", 2**60)


@pytest.fixture
def uncompiled(monkeypatch, always_fusing):
    """Segments run as the functions that Inductor would get."""

    def inductor(function, layouts, sizes):
        count = len(sizes)
        return lambda *row: function(row[:count], row[count:]), lambda values: True

    monkeypatch.setattr("tracesplit.compat.inductor", inductor)
    monkeypatch.setattr("tracesplit.fusion.segments._kernels", {})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("uncompiled")
@pytest.mark.sweep
def test_segments_of_random_programs_compute_what_their_ops_do():
    codes = [random_programs.check_inexact(seed, executor="inductor") for seed in range(150)]
    assert sum("fused_" in code for code in codes) > 30


@pytest.mark.usefixtures("uncompiled")
def test_a_changing_float_stays_outside_the_kernels(traces):
    def function(x, w):
        for _ in range(3):
            x = (x.sin().mul(2).tanh() * w).cos().add(1).sin() / (1 + w)
        return x.sum()

    fast, x = fused(function, budget="70%"), rand(256, 256)
    for w in (0.3, 0.7, 0.1, 0.9):
        torch.testing.assert_close(*(torch.autograd.grad(f(x, w), x) for f in (fast, function)))
    assert len(traces()) == 2 and "fused_" in str(tracesplit.last_split(fast).forward_trace)


@pytest.mark.usefixtures("always_fusing")
def test_equal_layers_share_their_kernels_and_keep_eagers_random_numbers():
    def function(x, scale):
        for _ in range(4):
            left, right = (x * scale).sin().mul_(2).chunk(2, -1)
            x = F.dropout(torch.cat([right * left, left - right], -1).t().tanh().t() / 2, 0.1)
        return x.square().mean()

    args, fast = (rand(1024, 512), rand(512)), fused(function, budget="70%")
    peak = step_peak(fast, *args)
    split = tracesplit.last_split(fast)
    assert peak <= split.peak_bytes
    result = tracesplit.verify(fast, *args)
    assert result and result.differences["generator 0"] == 0
    calls = [
        word for word in str(split.forward_trace).replace("(", " ").split() if "fused_" in word
    ]
    assert len(calls) > len(set(calls)) > 0


@pytest.mark.usefixtures("always_fusing")
@pytest.mark.parametrize("name", ["llama", pytest.param("resnet50", marks=pytest.mark.sweep)])
def test_fused_models_keep_their_budgets(name, monkeypatch):
    monkeypatch.setattr("tracesplit.fusion._MOST_KERNELS", 5)
    workload = workloads.build(name, small=True)
    budget = peak_of(lambda: workload.loss(**workload.batch).backward()) // 2
    workload.model.zero_grad()
    fast = fused(workload.loss, budget=budget)
    assert peak_of(lambda: fast(**workload.batch).backward()) <= budget
    result = tracesplit.verify(fast, **workload.batch)
    assert result, str(result)
    assert "fused_" in str(tracesplit.last_split(fast).backward_trace) + str(
        tracesplit.last_split(fast).forward_trace
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("uncompiled")
def test_segments_compute_what_their_ops_do_at_any_size():
    codes = [code for seed in range(16) for code in random_sizes.check(seed, executor="inductor")]
    assert sum("fused_" in code and "(sizes" in code for code in codes) > 10


@pytest.mark.usefixtures("always_fusing")
def test_kernels_are_not_compiled_again_for_each_size(monkeypatch, traces):
    monkeypatch.setattr("tracesplit.fusion._MOST_KERNELS", 3)
    monkeypatch.setattr("tracesplit.fusion.segments._kernels", kernels := {})
    loss, counts = workloads.build("llama", small=True).loss, []
    fast = fused(loss, budget="90%")
    for shape in [(4, 40), (6, 64), (5, 50), (3, 61), (7, 33)]:
        ids = torch.randint(512, shape)
        peak = step_peak(fast, input_ids=ids, labels=ids)
        split = tracesplit.last_split(fast)
        assert peak <= split.peak_bytes
        assert "fused_" in f"{split.forward_trace}{split.backward_trace}"
        assert tracesplit.verify(fast, input_ids=ids, labels=ids)
        counts.append(len(kernels))
    assert len(traces()) == 2 and counts[1] == counts[-1]


@pytest.mark.usefixtures("always_fusing")
def test_a_fused_cast_still_rounds():
    def function(x):
        return (x * 3 - (x * 3).bfloat16().float().detach()).square().sum()

    fast = fused(function, budget="1GiB")
    assert tracesplit.verify(fast, rand(256, 256))
    assert "fused_" in str(tracesplit.last_split(fast).forward_trace)


@pytest.fixture
def always_onednn(monkeypatch, always_fusing):
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("oneDNN's matmul is offered on x86 only")
    monkeypatch.setattr("tracesplit.fusion._CLEAR_WIN", 1e6)
    monkeypatch.setattr("tracesplit.fusion._MOST_KERNELS", 0)


def uses_onednn(fast):
    split = tracesplit.last_split(fast)
    return "onednn_matmul" in f"{split.forward_trace}{split.backward_trace}"


MATMULS = {
    "plain": lambda x, w, b: x @ w,
    "linear": lambda x, w, b: F.linear(x, w, b),
    "transposed": lambda x, w, b: x.t() @ w.t(),
    "offset": lambda x, w, b: x[3:] @ w[5:].t(),
    "strided": lambda x, w, b: x[:, ::2] @ w[::2],
    "broadcast": lambda x, w, b: x @ b.expand(64, 64),
    "scaled": lambda x, w, b: torch.addmm(b, x, w, beta=0.5, alpha=2),
    "full bias": lambda x, w, b: torch.addmm(x, x, w),
    "strided bias": lambda x, w, b: F.linear(x, w, x[:, 0]),
    "broadcast bias": lambda x, w, b: F.linear(x, w, b[:1].expand(64)),
    "column bias": lambda x, w, b: torch.addmm(b[:, None], x, w),
}


@pytest.mark.usefixtures("always_onednn")
@pytest.mark.parametrize("name", MATMULS)
def test_matmuls_of_any_layout_agree_with_eager(name):
    def function(x, w, b):
        return MATMULS[name](x, w, b).sin().sum() + b.expand(2**17, 64).exp().detach().mean()

    fast = fused(function, budget="1GiB")  # The second term raises the peak, which leaves room.
    result = tracesplit.verify(fast, rand(64, 64), rand(64, 64), rand(64))
    assert result, str(result)
    assert uses_onednn(fast) == (name != "strided")


@pytest.mark.usefixtures("always_onednn")
@pytest.mark.parametrize("share", [0.4, 0.6, 1.0])
def test_a_matmuls_copies_stay_under_the_peak(share):
    model, x = mlp(16), torch.randn(2**14, 64)
    budget = int(share * step_peak(lambda x: model(x).mean(), x))
    model.zero_grad()
    fast = fused(lambda x: model(x).mean(), budget=budget)
    assert step_peak(fast, x) <= tracesplit.last_split(fast).peak_bytes <= budget
    assert uses_onednn(fast)


class Largest(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        ctx.save_for_backward(y, largest := y.amax(1, keepdim=True))
        return largest

    @staticmethod
    def backward(ctx, grad):
        y, largest = ctx.saved_tensors
        return grad * (y - largest == 0)


GROUPS = torch.arange(256) % 16
PICKS = {
    "amax": lambda y: y.amax(1),
    "max": lambda y: y.max(),
    "median": lambda y: y.median(),
    "norm": lambda y: torch.linalg.vector_norm(y, torch.inf, dim=1),
    "scatter": lambda y: y.new_zeros(16, 64).scatter_reduce(
        0, GROUPS[:, None].expand(-1, 64), y, "amax", include_self=False
    ),
    "index": lambda y: y.new_zeros(16, 64).index_reduce(0, GROUPS, y, "amin", include_self=False),
    "segment": lambda y: torch.segment_reduce(y, "max", lengths=GROUPS[:16] * 0 + 16, unsafe=True),
    "cdist": lambda y: torch.cdist(y, torch.zeros(2, 64), p=torch.inf),
    "difference": Largest.apply,
    "absmax": lambda y: (y / y.detach().abs().amax(1, keepdim=True)).clamp(-1, 1).exp(),
    "threshold": lambda y: (y - y.detach().topk(2).values[:, 1:]).relu().exp(),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("always_onednn")
@pytest.mark.parametrize("name", PICKS)
def test_ties_survive_a_rerun_that_rounds_differently(name, monkeypatch):
    def rounds_anew(x, weight, bias):
        """Like a kernel whose first run and rerun disagree in the last bits."""
        return F.linear(x, weight, bias) * (1 + next(runs) % 5 * 2**-22)

    def function(x, weights):
        return sum(PICKS[name](x @ weight).square().mean() for weight in weights)

    runs = itertools.count()
    monkeypatch.setattr("tracesplit.compat.onednn_linear", rounds_anew)
    monkeypatch.setattr("tracesplit.fusion.matmuls._BUFFERS", -(2**30))
    fast = fused(function, recompute=["aten.mm"])
    result = tracesplit.verify(fast, torch.randn(256, 32), [rand(32, 64) for _ in range(4)])
    assert result and uses_onednn(fast), str(result)


def test_inductor_needs_exact_false():
    with pytest.raises(ValueError, match="exact=False"):
        tracesplit.compile(executor="inductor")
    with pytest.raises(ValueError, match="'triton'"):
        tracesplit.compile(executor="triton", exact=False)


def test_a_missing_compiler_is_named():
    code = (
        "import torch, tracesplit\n"
        "x = torch.ones(3, requires_grad=True)\n"
        "tracesplit.compile(torch.sin, exact=False, executor='inductor')(x)"
    )
    env = os.environ | {"CXX": "no-such-compiler"}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert "needs a C++ compiler" in done.stderr.splitlines()[-1]
