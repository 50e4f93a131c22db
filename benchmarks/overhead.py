"""The cost of a call: five pointwise ops on 8 elements, forward and backward, against eager."""

import statistics
import timeit

import torch

import tracesplit


def function(x: torch.Tensor) -> torch.Tensor:
    return ((x * 2).sin() + x).cos().exp()


def main() -> None:
    x, cotangent = torch.randn(8, requires_grad=True), torch.ones(8)
    peers = {
        "eager": function,
        "tracesplit": tracesplit.compile(function),
        "aot_eager": torch.compile(function, backend="aot_eager"),
    }
    times: dict[str, list[float]] = {name: [] for name in peers}
    for _ in range(21):
        for name, run in peers.items():
            times[name].append(
                timeit.timeit(lambda run=run: run(x).backward(cotangent), number=300)
            )
    for name, seconds in times.items():
        ratios = [a / b for a, b in zip(seconds, times["eager"], strict=True)]
        low, median, high = statistics.quantiles(ratios)
        print(
            f"{name}: {median:.2f}x eager (quartiles {low:.2f} and {high:.2f}), "
            f"{statistics.median(seconds) / 300 * 1e6:.0f} us"
        )


if __name__ == "__main__":
    main()
