"""What a call, a checksum and a shared budget cost, each against a peer that is timed in turn."""

import statistics
import timeit
from collections.abc import Callable

import torch

import tracesplit
from benchmarks.memory import peak_of
from tracesplit.kernels.checksums import Checksum


def compare(title: str, peers: dict[str, Callable[[], object]], number: int) -> None:
    times: dict[str, list[float]] = {name: [] for name in peers}
    for _ in range(21):
        for name, run in peers.items():
            times[name].append(timeit.timeit(run, number=number) / number)
    print(title)
    first = next(iter(times.values()))
    for name, seconds in times.items():
        low, median, high = statistics.quantiles(a / b for a, b in zip(seconds, first, strict=True))
        milliseconds = statistics.median(seconds) * 1e3
        print(f"  {name}: {median:.2f} (quartiles {low:.2f} and {high:.2f}), {milliseconds:.3f} ms")


def function(x: torch.Tensor) -> torch.Tensor:
    return ((x * 2).sin() + x).cos().exp()


def tiny_call() -> None:
    x, cotangent = torch.randn(8, requires_grad=True), torch.ones(8)
    runs = {
        "eager": function,
        "tracesplit": tracesplit.compile(function),
        "aot_eager": torch.compile(function, backend="aot_eager"),
    }
    peers = {name: lambda run=run: run(x).backward(cotangent) for name, run in runs.items()}
    compare("Five pointwise ops on 8 elements, forward and backward", peers, 300)


def checksum() -> None:
    x = torch.randn(2**24)
    peers = {"one copy": x.clone, "both checksums": lambda: Checksum(x).differs(x)}
    compare("An input of 64 MiB that only reruns read", peers, 1)


def shared_budget() -> None:
    blocks = [torch.nn.TransformerEncoderLayer(256, 4, 1024) for _ in range(12)]
    model, x = torch.nn.Sequential(*blocks), torch.randn(128, 8, 256)

    def step(run: torch.nn.Module) -> None:
        run(x).square().mean().backward()
        model.zero_grad()

    shared = tracesplit.Budget(limit := peak_of(lambda: step(model)) // 3)
    runs = {
        "whole": tracesplit.compile(model, budget=limit),
        "blocks": torch.nn.Sequential(*(tracesplit.compile(b, budget=shared) for b in blocks)),
    }
    peers = {name: lambda run=run: step(run) for name, run in runs.items()}
    for name, run in peers.items():
        print(f"{name}: the first steps take", *(f"{peak_of(run) / limit:.2f}" for _ in range(3)))
    compare("Twelve blocks in a third of eager's peak", peers, 1)


if __name__ == "__main__":
    tiny_call()
    checksum()
    shared_budget()
