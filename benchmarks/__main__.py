"""tracesplit beside eager, per-block checkpointing, torch.compile and hand-chunked losses."""

import argparse
import json
import pathlib

import torch

from benchmarks import workloads
from benchmarks.compare import Comparison
from benchmarks.presentation import picture, table
from benchmarks.suites import SUITES


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    known = workloads.WORKLOADS | workloads.WIDE_HEADS | workloads.UNTRACEABLE | workloads.FLOORS
    known |= workloads.QUANTIZED
    parser.add_argument("names", nargs="*", help=f"default: the suite's, of {', '.join(known)}")
    parser.add_argument("--suite", choices=SUITES, default="exact")
    parser.add_argument("--rounds", type=int, default=5, help="timed steps for each runner")
    parser.add_argument(
        "--ratios", type=float, nargs="*", default=[0.5], help="torch.compile's memory budgets"
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--small", action="store_true", help="tiny models, to try the benchmark")
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("build/benchmarks"))
    options = parser.parse_args()
    special = {
        "chunking": workloads.WIDE_HEADS,
        "quantized": workloads.QUANTIZED,
        "floors": workloads.FLOORS,
        "untraceable": workloads.UNTRACEABLE,
    }
    suite = special.get(options.suite, workloads.WORKLOADS)
    if unknown := set(options.names) - set(suite):
        parser.error(f"not in the suite {options.suite!r}: {', '.join(unknown)}")
    folder = options.out / options.suite
    folder.mkdir(parents=True, exist_ok=True)
    for name in options.names or suite:
        torch.compiler.reset()
        comparison = Comparison(
            workloads.build(name, options.small, options.device), options.device
        )
        SUITES[options.suite](comparison, options.ratios)
        comparison.time(options.rounds)
        rows = comparison.results()
        (folder / f"{name}.json").write_text(json.dumps(rows))
        print(table(name, rows), flush=True)
    paths = {name: folder / f"{name}.json" for name in suite}
    results = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    picture(results, folder / "frontiers.png")


if __name__ == "__main__":
    main()
