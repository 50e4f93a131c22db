"""`python -m tests.device_check cuda [PART ...]`: a short benchmark and the core tests.

The parts run in turn, the most telling first, and each prints its table when it ends. Each has a
process of its own, so that a device-side assert ends only that part.
"""

import collections
import importlib.util
import os
import pathlib
import subprocess
import sys
import tempfile
from xml.etree import ElementTree

TESTS = pathlib.Path(__file__).parent
PARTS = {
    "workloads": None,
    "offloading": None,
    "attention": ["accelerator/test_attention.py"],
    "accelerator": ["accelerator", f"--ignore={TESTS}/accelerator/test_attention.py"],
    "runtime": ["api", "runtime", "kernels", "compat", "reconstructor", "ir", "costs"],
    "sizes": ["sizes", "test_generated.py"],
    "live": ["live"],
    "budgets": ["budget", "planner"],
    "training": ["training"],
    "estimates": ["estimating"],
    "rewrites": ["rewrites"],
    "tracer": ["tracer"],
}
_TOLERANCE = 5e-2
"""Of gradients on a GPU, whose bfloat16 attention is not deterministic even in eager."""


def rows_of_tests(device, paths):
    workers = ["-n", str(min(os.cpu_count(), 8))] if importlib.util.find_spec("xdist") else []
    paths = [path if path.startswith("-") else TESTS / path for path in paths]
    counts = collections.defaultdict(collections.Counter)
    with tempfile.NamedTemporaryFile() as report:
        options = ["-q", "--tb=short", f"--device={device}", f"--junitxml={report.name}", *workers]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        done = subprocess.run([sys.executable, "-m", "pytest", *options, *paths], env=environment)
        for case in ElementTree.parse(report).iter("testcase") if done.returncode >= 0 else ():
            outcome = next((each.tag for each in case), "passed")
            counts[case.get("classname")][outcome] += 1
    for name, own in counts.items():
        result = ", ".join(f"{count} {outcome}" for outcome, count in own.items())
        yield name, result, own.keys() <= {"passed", "skipped"}
    yield "pytest", f"exit status {done.returncode}", not done.returncode


def workload_rows(device):
    from benchmarks import short
    from tests import standin

    if device == standin.NAME:
        standin.load()
    for name, rows in short.results(device):
        theirs, *ours = rows
        for row in ours:
            error, is_inside = row["gradient_error"], row["peak_bytes"] <= row["limit_bytes"]
            peak, time = (row[figure] / theirs[figure] for figure in ("peak", "time"))
            result = f"{row['mode']}, peak {peak:.2f} and time {time:.2f} of checkpoint's, "
            result += f"gradients off by {error:.0e}" if error else "gradients identical"
            is_right = error <= (_TOLERANCE if device == "cuda" else 0)
            yield (
                f"{name}: {row['runner']}",
                result,
                is_inside and is_right and row["mode"] == "traced",
            )


def offloading_rows(device):
    from benchmarks import short
    from tests import standin

    if device == standin.NAME:
        standin.load()
    rows = short.offloading(device)
    for row in rows:
        result = f"peak {row['peak']:.3f} and time {row['time']:.2f} of eager's"
        is_inside = not isinstance(row["budget"], int) or row["peak_bytes"] <= row["budget"]
        is_right = row["gradient_error"] <= (_TOLERANCE if device == "cuda" else 0)
        yield row["runner"], result, is_inside and is_right and len(rows) == 6


def run_part(device, part):
    """Prints the part's table, and returns whether all of it passed."""
    measure = workload_rows if part == "workloads" else offloading_rows
    rows = list(rows_of_tests(device, PARTS[part]) if PARTS[part] else measure(device))
    print(f"\n| {part} on {device} | Result | |\n|---|---|---|")
    for check, result, is_good in rows:
        print(f"| {check} | {result} | {'ok' if is_good else 'FAILED'} |", flush=True)
    return all(is_good for *_, is_good in rows)


def main(device, *parts):
    if unknown := set(parts) - PARTS.keys():
        return f"There is no part {unknown.pop()}. The parts are {', '.join(PARTS)}."
    if len(parts) == 1:
        return not run_part(device, parts[0])
    parts = parts or [part for part in PARTS if PARTS[part] or device != "mps"]  # MPS has no peak.
    command = [sys.executable, "-m", "tests.device_check", device]
    failed = [part for part in parts if subprocess.run([*command, part]).returncode]
    return f"These parts failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
