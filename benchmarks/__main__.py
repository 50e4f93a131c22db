"""The seven workloads against eager, per-block checkpointing and torch.compile."""

import argparse
import json
import pathlib

import torch

from benchmarks import workloads
from benchmarks.compare import compare
from benchmarks.presentation import picture, table


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"default: all of {', '.join(workloads.WORKLOADS)}"
    )
    parser.add_argument("--rounds", type=int, default=5, help="timed steps for each runner")
    parser.add_argument("--aot", type=float, nargs="*", default=[0.5], help="aot_eager's budgets")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--small", action="store_true", help="tiny models, to try the benchmark")
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("build/benchmarks"))
    options = parser.parse_args()
    if unknown := set(options.names) - set(workloads.WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}")
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.names or workloads.WORKLOADS:
        torch.compiler.reset()
        workload = workloads.build(name, options.small, options.device)
        rows = compare(workload, options.device, options.rounds, options.aot)
        (options.out / f"{name}.json").write_text(json.dumps(rows))
        print(table(name, rows), flush=True)
    paths = {name: options.out / f"{name}.json" for name in workloads.WORKLOADS}
    results = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    picture(results, options.out / "frontiers.png")


if __name__ == "__main__":
    main()
