"""What each of two ranks checks. `test_distributed.py` starts it through torchrun."""

import contextlib
import functools
import re
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import tracesplit
from benchmarks.memory import allocations, peak_of
from examples import distributed, tiny
from tests.oracles import assert_identical, mlp
from tests.timings import seeded_times


def eager(target, **options):
    return target


def same_losses(build, compile=tracesplit.compile):
    shards_data = build is not distributed.tensor
    expected = distributed.train(build(eager), shards_data)
    model = build(compile)
    assert distributed.train(model, shards_data) == expected
    return model


def batch():
    return tiny.collate(tiny.texts(8))


def step_peak(model):
    """The least of several steps: the profiler misses what gloo's own threads happen to free."""
    inputs, peaks = batch(), []
    for _ in range(5):
        model.zero_grad()
        peaks.append(peak_of(lambda: model(**inputs).loss.backward()))
    return min(peaks[1:])


class Log(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(str(op))
        return op(*args, **(kwargs or {}))


def ddp():
    model = same_losses(distributed.ddp)
    with pytest.raises(TypeError, match="Compile first"):
        tracesplit.compile(model)
    optimizer = torch.optim.SGD(model.parameters())
    model.zero_grad()
    with pytest.raises(TypeError, match="does not support DistributedDataParallel"):
        tracesplit.train_step(model, optimizer)
    with pytest.raises(TypeError, match="does not support DistributedDataParallel"):
        tracesplit.train_step(lambda: model(**batch()), optimizer)()
    peak = step_peak(model)  # DDP's buckets exist before the step.
    assert peak <= 0.6 * tracesplit.last_split(model.module).eager_peak_bytes

    def hook(state, bucket):
        log.names.append("reduce")
        return allreduce_hook(state, bucket)

    log = Log()
    model.register_comm_hook(None, hook)
    loss = model(**batch()).loss
    with log:
        loss.backward()
    assert "aten.mm.default" in log.names[log.names.index("reduce") :]

    assert_identical(*(accumulating(compile) for compile in (tracesplit.compile, eager)))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.left, self.right, self.unused = (mlp(2, 32) for _ in range(4))

    def forward(self, x, goes_left):
        x = self.trunk(x)
        return (self.left if goes_left else self.right)(x).square().mean(), self.unused(x)


def accumulating(compile):
    """With `no_sync`, and with parameters that one rank or both leave unused."""
    torch.manual_seed(0)
    model = DistributedDataParallel(compile(Branching(), budget="min"), find_unused_parameters=True)
    torch.manual_seed(dist.get_rank())
    for step in range(6):
        with contextlib.nullcontext() if step % 2 else model.no_sync():
            model(torch.randn(64, 32), step % 3 == dist.get_rank())[0].backward()
    return [parameter.grad for parameter in model.parameters()]


def shared(layers=4):
    """Blocks under one Budget, which holds for the whole step of each rank."""
    for mode in ("traced", "live"):
        build = functools.partial(distributed.fsdp, layers=layers)
        limit = step_peak(plain := build(eager)) * 2 // 3
        model = build(functools.partial(tracesplit.compile, mode=mode), limit)
        inputs = batch()
        for _ in range(3):
            model.zero_grad()
            peak = peak_of(lambda m=model, i=inputs: m(**i).loss.backward())
            assert peak <= limit, (mode, peak, limit)
        assert step_peak(model) > 0.5 * limit
        seen = [
            (torch.manual_seed(0), m.zero_grad(), distributed.train(m, True))
            for m in (model, plain)
        ]
        assert seen[0][2] == seen[1][2]


def shared_by_twelve():
    shared(layers=12)


def with_saved_budgets(compile):
    def each(part, budget, inplace=False):
        is_block = hasattr(part, "mlp")
        return compile(part, saved_budget="25%", inplace=inplace) if is_block else part

    return distributed.fsdp(each)


def fsdp():
    model, plain = same_losses(with_saved_budgets), distributed.fsdp(eager)
    peaks = [step_peak(each) for each in (model, plain)]
    splits = [tracesplit.last_split(layer) for layer in model.model.layers]
    limits = [split.report().to_dict()["saved_budget_bytes"] for split in splits]
    inputs = batch()
    held = [allocations(lambda m=each: m(**inputs).loss)[0][-1] for each in (model, plain)]
    # Eager's blocks hold four times the limit, so each must hold three times the limit less.
    assert held[1] - held[0] >= 0.95 * 3 * sum(limits)
    assert peaks[0] <= peaks[1] - sum(limits)


def tensor():
    def compile(model, budget):  # The ranks run different plans.
        return tracesplit.compile(model, budget=budget if dist.get_rank() else "min", mode="traced")

    model = same_losses(distributed.tensor, compile)
    peak, split = step_peak(model), tracesplit.last_split(model)
    assert peak <= split.report().to_dict()["budget_bytes"]
    code = f"{split.forward_trace}{split.backward_trace}"
    own = re.findall(r"_c10d_functional\.\w+", code)
    both = [None, None]
    dist.all_gather_object(both, (own, code))
    assert own and both[0][0] == both[1][0] and both[0][1] != both[1][1]

    sharded_loss()


def live():
    """Each of the three with live calls. The ranks drop different values."""

    def compile(model, inplace=False, **limits):
        limits = limits if dist.get_rank() else dict.fromkeys(limits, "min")
        return tracesplit.compile(model, mode="live", inplace=inplace, **limits)

    for build in (distributed.ddp, with_saved_budgets, distributed.tensor):
        model, plain = same_losses(build, compile), build(eager)
        assert step_peak(model) <= 0.8 * step_peak(plain)


def sharded_loss():
    mesh, seen = init_device_mesh("cpu", (2,)), []
    for compile in (eager, tracesplit.compile):
        torch.manual_seed(0)
        head = parallelize_module(nn.Linear(8, 64), mesh, ColwiseParallel(use_local_output=False))
        function = compile(lambda x, y, head=head: nn.functional.cross_entropy(head(x), y))
        with loss_parallel():
            function(torch.randn(32, 8), torch.randint(64, (32,))).backward()
        seen.append(head.weight.grad.to_local())
    assert_identical(*seen)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    with seeded_times(dist.get_rank()):
        globals()[sys.argv[1]]()
    dist.barrier()
    dist.destroy_process_group()
