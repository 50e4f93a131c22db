"""`python -m tests.device_check cuda`: the core tests and a short benchmark, as one table."""

import collections
import sys

import pytest
import torch

from benchmarks import short

_TOLERANCE = 1e-4
"""Of gradients in the benchmark, whose larger kernels need not be deterministic even in eager."""


class Tally:
    def __init__(self):
        self.counts = collections.defaultdict(collections.Counter)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.counts[report.nodeid.split("::")[0].split("/")[1]][report.outcome] += 1


def pytest_rows(device, options):
    tally = Tally()
    status = pytest.main(["--device", device, "--tb=short", *options], plugins=[tally])
    for folder, counts in tally.counts.items():
        result = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        yield f"tests/{folder}", result, not counts["failed"]
    yield "pytest", f"exit status {int(status)}", not status


def benchmark_rows(device):
    for name, row in short.results(device):
        error, limit = row["gradient_error"], row["predicted_peak_bytes"]
        agreement = f"off by {error:.0e}" if error else "identical"
        result = f"peak {row['peak']:.2f}, time {row['time']:.2f} of eager's, gradients {agreement}"
        is_inside = limit is None or row["peak_bytes"] <= limit
        yield f"{name}: {row['runner']}", result, is_inside and error <= _TOLERANCE


def main(device, *options):
    """`options` go to pytest."""
    rows = list(pytest_rows(device, options))
    if device != "mps":  # It has no peak to measure.
        rows += benchmark_rows(device)
    name = torch.cuda.get_device_name() if device == "cuda" else device
    print(f"\n| {name}, torch {torch.__version__} | Result | |\n|---|---|---|")
    for check, result, is_good in rows:
        print(f"| {check} | {result} | {'ok' if is_good else 'FAILED'} |")
    return not all(is_good for *_, is_good in rows)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
