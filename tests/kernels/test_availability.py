import psutil
import pytest
import torch

import tracesplit
from tests.oracles import mlp, step_peak
from tracesplit.kernels import availability
from tracesplit.kernels.devices import CPU

pytestmark = pytest.mark.only_on("cpu")

VERSIONS = {
    "0::/jobs/mine": ("jobs", "memory.max", "memory.current", "inactive_file"),
    "7:memory:/mine": (
        *("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ),
}


@pytest.fixture(params=VERSIONS)
def leave(request, tmp_path, monkeypatch):
    """A function that leaves so many bytes in the parent of the process's cgroup."""
    folder, limit, use, cache = VERSIONS[request.param]
    (tmp_path / "membership").write_text(f"3:cpu,cpuacct:/other\n{request.param}\n")
    monkeypatch.setattr(availability, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(availability, "_CGROUPS", tmp_path)
    (tmp_path / folder / "mine").mkdir(parents=True)
    (tmp_path / folder / "mine" / limit).write_text("max\n")
    (tmp_path / folder / use).write_text("5000\n")
    (tmp_path / folder / "memory.stat").write_text(f"anon 7\n{cache} 1000\n")
    return lambda nbytes: (tmp_path / folder / limit).write_text(f"{nbytes + 4000}\n")


def test_the_tighter_of_the_cgroup_and_the_machine_counts(leave):
    leave(12345)
    assert availability.available_bytes(CPU) == 12345
    leave(2**60)
    assert 0 < availability.available_bytes(CPU) < psutil.virtual_memory().total


def test_auto_takes_half_of_what_is_available(leave):
    model, x = mlp(12), torch.randn(1024, 64)
    leave(eager := step_peak(model, x))
    fast = tracesplit.compile(model, budget="auto")
    peaks = [(model.zero_grad(), step_peak(fast, x))[1] for _ in range(3)]
    assert max(peaks) <= eager / 2 and peaks[-1] > eager / 3
    leave(1000)
    with pytest.raises(tracesplit.BudgetError, match="free memory"):
        fast(x)
