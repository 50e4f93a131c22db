import threading
import time

import torch

import tracesplit
from tests.oracles import rand
from tests.timings import measuring, run_with_real_clock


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
    cost = max(measuring._known.values(), key=lambda cost: cost.workspace)
    assert cost.time >= 0.02 and cost.workspace == 16 * x.nbytes


compiled_sine = tracesplit.compile(lambda x: x.sin())


@torch.library.custom_op("tests::sine", mutates_args=())
def sine(x: torch.Tensor) -> torch.Tensor:
    with torch.enable_grad():
        return compiled_sine(x.detach())


sine.register_fake(torch.empty_like)


def test_an_op_that_calls_a_compiled_function_can_be_measured():
    x, found = rand(8), []
    fast = tracesplit.compile(lambda x: x * sine(x.detach()))
    caller = threading.Thread(target=lambda: found.append(fast(x)), daemon=True)
    caller.start()
    caller.join(120)
    assert torch.equal(*found, x * x.sin())
