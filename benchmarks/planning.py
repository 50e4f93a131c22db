"""What tracing and planning cost. Each figure comes from a process of its own.

python -m benchmarks.planning [length | first-call | steadiness | host-memory | live-length
    | new-sizes | large | steady-plans]
"""

import contextlib
import gc
import itertools
import multiprocessing
import os
import random
import resource
import statistics
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

import tracesplit

MIB = 2**20


def apart(function: Callable[..., Any], *args: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, args)


def resident() -> int:
    with open("/proc/self/statm") as status:
        return int(status.read().split()[1]) * resource.getpagesize()


def most_resident() -> int:
    """Since the process began, or since `reset_most_resident`."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024


def reset_most_resident() -> None:
    with open("/proc/self/clear_refs", "w") as control:
        control.write("5")


def simulation(steps: int) -> tuple[Callable[..., torch.Tensor], dict[str, Any]]:
    stiffness = torch.nn.Parameter(torch.rand(4096))

    def run(x: torch.Tensor) -> torch.Tensor:
        v = torch.zeros_like(x)
        for _ in range(steps):
            v = v + 0.01 * (x.roll(1) - x - stiffness * x.sin())
            x = x + 0.01 * v
        return x.square().mean()

    return run, {"x": torch.randn(4096)}


def meta_llama(layers: int) -> tuple[torch.nn.Module, dict[str, Any]]:
    """With 32 layers it has 8B parameters."""
    import transformers as hf

    config = hf.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=4096,
        intermediate_size=14336,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
        use_cache=False,
    )
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(config).bfloat16()
    ids = torch.randint(config.vocab_size, (1, 4096))
    return model, {"input_ids": ids, "labels": ids}


def _plan(build: Callable[[int], Any], size: int, budget: str | None) -> tuple[float, int, int]:
    target, batch = build(size)
    before, start = resident(), time.perf_counter()
    tracesplit.split(target, (), batch, device="cpu", budget=budget)
    return time.perf_counter() - start, before, most_resident()


def length() -> None:
    for build, size in ((simulation, 200), (meta_llama, 32)):
        for budget in (None, "min"):
            short, long = (apart(_plan, build, n, budget) for n in (size, 10 * size))
            print(
                f"{build.__name__} at {budget}: {size} in {short[0]:.1f} s, {10 * size} in "
                f"{long[0]:.1f} s ({long[0] / short[0]:.1f}x), which raises the process from "
                f"{long[1] // MIB} to {long[2] // MIB} MiB"
            )


def _chunked_8b(budget: str) -> float:
    import peft

    model, batch = meta_llama(32)
    with torch.device("meta"):
        model = peft.inject_adapter_in_model(peft.LoraConfig(r=16), model)
    start = time.perf_counter()
    with contextlib.suppress(tracesplit.BudgetError):
        tracesplit.split(
            model, (), batch, device="cpu", budget=budget, exact=False, outputs=["loss"]
        )
    return time.perf_counter() - start


def _below_the_floor(budget: int | str) -> tuple[float, int]:
    from benchmarks import workloads

    workload = workloads.build("llama_lora")
    ids, start = workload.batch["input_ids"][:1], time.perf_counter()
    try:
        split = tracesplit.split(
            workload.loss, (), {"input_ids": ids, "labels": ids}, budget=budget
        )
    except tracesplit.BudgetError:
        return time.perf_counter() - start, 0
    return time.perf_counter() - start, split.peak_bytes


def large() -> None:
    for budget in ("8GiB", "2GiB", "min"):
        print(f"8B with LoRA and exact=False at {budget}: {apart(_chunked_8b, budget):.1f} s")
    planned, least = apart(_below_the_floor, "min")
    refused, _ = apart(_below_the_floor, int(0.97 * least))
    print(f'A Llama with LoRA is planned at "min" in {planned:.1f} s, refused in {refused:.1f} s')


def _chosen_plan(is_disturbed: bool) -> tuple[float, int]:
    """The step time of a chunked plan over eager's, and its peak. Only planning is disturbed."""
    from benchmarks import workloads

    workload = workloads.build("llama_lora")
    batch = {name: each[:2] for name, each in workload.batch.items()}
    fast = tracesplit.compile(workload.loss, budget="64MiB", exact=False)

    def seconds(run: Callable[..., torch.Tensor]) -> float:
        workload.model.zero_grad()
        start = time.perf_counter()
        run(**batch).backward()
        return time.perf_counter() - start

    with subprocess.Popen([sys.executable, "-c", f"while {is_disturbed}: pass"]) as busy:
        try:
            seconds(fast)
        finally:
            busy.kill()
    ours, eager = zip(*((seconds(fast), seconds(workload.loss)) for _ in range(5)), strict=True)
    return min(ours) / min(eager), tracesplit.last_split(fast).peak_bytes


def steady_plans() -> None:
    runs = [apart(_chosen_plan, number == 0) for number in range(10)]
    print("Time and MiB, the first beside a busy core:", *(f"{t:.2f} {n // MIB};" for t, n in runs))
    print(f"The slowest plan takes {max(runs)[0] / min(runs)[0] - 1:.0%} longer than the fastest")


def _first_call(name: str, budget: str | None) -> tuple[float, float, float]:
    from benchmarks import workloads

    workload = workloads.build(name)

    def seconds(run: Callable[..., torch.Tensor]) -> float:
        workload.model.zero_grad()
        start = time.perf_counter()
        run(**workload.batch).backward()
        return time.perf_counter() - start

    fast = tracesplit.compile(workload.loss, budget=budget)
    eager = min(seconds(workload.loss) for _ in range(2))
    return eager, seconds(fast), seconds(fast)


def first_call() -> None:
    from benchmarks import workloads

    for name in workloads.WORKLOADS:
        for budget in (None, "min"):
            eager, first, later = apart(_first_call, name, budget)
            print(
                f"{name} at {budget}: first call {first:.1f} s, later {later:.1f} s, eager "
                f"{eager:.1f} s: two steps and {first - 2 * later:+.1f} s"
            )


def _smallest_peaks(name: str) -> list[int]:
    from benchmarks import workloads
    from tests.timings import seeded_times

    if name == "simulation":
        target, batch = simulation(80)
    else:
        workload = workloads.build(name, small=True)
        target, batch = workload.loss, workload.batch
    peaks = []
    for seed in range(20):
        with seeded_times(seed):
            peaks.append(tracesplit.split(target, (), batch, budget="min").peak_bytes)
    return peaks


def steadiness() -> None:
    from benchmarks import workloads

    for name in ("simulation", *workloads.WORKLOADS):
        peaks = apart(_smallest_peaks, name)
        print(
            f'{name}: "min" varies by {max(peaks) / min(peaks) - 1:.1%} over 20 seeds of op times'
        )


def _kept_by_a_trace(in_python: bool) -> int:
    """In Python's objects, or in the process. An earlier trace has paid for imports."""
    splits = []
    for layers in (1, 30):
        model, batch = meta_llama(layers)
        gc.collect()
        if in_python and layers > 1:
            tracemalloc.start()
        before = resident()
        splits.append(tracesplit.split(model, (), batch, device="cpu", budget="min"))
    gc.collect()
    return tracemalloc.get_traced_memory()[0] if in_python else resident() - before


def _left_by_planning() -> int:
    from benchmarks import workloads

    workload = workloads.build("distilgpt2")
    before = resident()
    split = tracesplit.split(workload.loss, (), workload.batch, budget="min", exact=False)
    gc.collect()
    return resident() - before if split else 0


def _raised_by_steps(runner: str) -> tuple[int, int]:
    """The allocator's peak, and how far three steps raise the process."""
    from benchmarks import peers, workloads
    from benchmarks.memory import peak_of

    workload = workloads.build("vit")
    run = peers.checkpointed(workload.loss, workload.model, workload.blocks)
    if runner == "tracesplit":
        run = tracesplit.compile(workload.loss, budget="min")

    def step() -> None:
        workload.model.zero_grad()
        run(**workload.batch).backward()

    before = resident()
    reset_most_resident()
    for _ in range(3):
        step()
    raised = most_resident() - before
    workload.model.zero_grad()
    return peak_of(step), raised


def host_memory() -> None:
    objects, process = (apart(_kept_by_a_trace, flag) / MIB for flag in (True, False))
    print(
        f"A 30-layer Llama's trace keeps {objects:.1f} MiB, and leaves {process:.0f} MiB resident"
    )
    print(f"Planning distilgpt2 with exact=False leaves {apart(_left_by_planning) // MIB} MiB")
    for threshold, runner in itertools.product((None, "65536"), ("checkpoint", "tracesplit")):
        with mock.patch.dict(
            os.environ, {"MALLOC_MMAP_THRESHOLD_": threshold} if threshold else {}
        ):
            peak, raised = apart(_raised_by_steps, runner)
        print(
            f"vit, {runner}, mmap threshold {threshold or 'by default'}: a peak of {peak // MIB} "
            f"MiB raises the process by {raised // MIB} MiB"
        )


def _live_loop(steps: int, budget: str) -> tuple[int, float, float, int]:
    """The ops of forward, the seconds of a later step and of eager's, and Python's most bytes."""
    run, batch = simulation(steps)
    fast = tracesplit.compile(run, budget=budget, mode="live")

    def seconds(function: Callable[..., torch.Tensor]) -> float:
        start = time.perf_counter()
        function(**batch).backward()
        return time.perf_counter() - start

    times = [min([seconds(function) for _ in range(4)]) for function in (fast, run)]
    ops = tracesplit.last_split(fast).report().to_dict()["memory"]["plan"]["forward_ops"]
    tracemalloc.start()
    seconds(tracesplit.compile(run, budget=budget, mode="live"))
    return ops, times[0], times[1], tracemalloc.get_traced_memory()[1]


def live_length() -> None:
    for budget, steps in itertools.product(("1GiB", "25%"), (222, 2222)):
        ops, live, eager, host = apart(_live_loop, steps, budget)
        print(
            f"live at {budget}: {ops} ops in forward, each {1e6 * live / ops:.0f} µs for the step "
            f"(eager {1e6 * eager / ops:.0f}) and {host / ops / 1024:.1f} KiB of Python objects"
        )


def _llama_on(small: bool) -> Callable[[int, int], float]:
    """Gives the seconds of the forward of a step with these rows and this length."""
    from benchmarks import workloads

    fast = tracesplit.compile(workloads.build("llama", small).loss, budget="1GiB", mode="traced")

    def step(rows: int, length: int) -> float:
        ids = torch.randint(512, (rows, length))
        start = time.perf_counter()
        loss = fast(input_ids=ids, labels=ids)
        seconds = time.perf_counter() - start
        loss.backward()
        return seconds

    step(2, 40), step(3, 50), step(4, 30)
    return step


def _first_time_at_a_size() -> float:
    step = _llama_on(small=False)
    sizes = itertools.product((2, 3), range(4, 28))
    return statistics.median(step(*size) - step(*size) for size in sizes)


def _over_many_sizes() -> list[int]:
    step, sizes = _llama_on(small=True), list(itertools.product(range(2, 22), range(3, 103)))
    random.Random(0).shuffle(sizes)
    return [(step(*size), resident())[1] for size in sizes][199::200]


def new_sizes() -> None:
    print(f"a new size adds {1e3 * apart(_first_time_at_a_size):.2f} ms to forward")
    with mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="65536"):
        print("MiB resident after each 200 sizes:", *(n // MIB for n in apart(_over_many_sizes)))


PARTS = {
    "length": length,
    "large": large,
    "steady-plans": steady_plans,
    "first-call": first_call,
    "steadiness": steadiness,
    "host-memory": host_memory,
    "live-length": live_length,
    "new-sizes": new_sizes,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
