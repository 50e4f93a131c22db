"""A full fine-tune on short sequences, where weights, gradients and state are most of the peak.

Run `python -m benchmarks.whole_step`. With `process`, it measures how far ragged steps raise the
process instead, which needs glibc's defaults.
"""

import argparse
import copy
import pathlib
import statistics
import subprocess
import sys
import time

import psutil
import torch
import transformers

import tracesplit
from benchmarks.memory import peak_of, storage_bytes

MIB = 2**20
TARGETS = {"AdamW": 3.3, "Adafactor": 1.4}
"""The budget for each optimizer, as a multiple of the weights' memory."""
ROUNDS = 9


def llama(layers=16, width=512, vocabulary=4096):
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_attention_heads=width // 64,
        vocab_size=vocabulary,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def by_hand(model, kind, max_norm):
    optimizer = kind(model.parameters(), lr=1e-4)

    def step(ids):
        model(ids, labels=ids).loss.backward()
        if max_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
        optimizer.zero_grad()

    return step, [optimizer]


def with_hooks(model, kind, max_norm):
    """`checkpoint` on each block, and one optimizer for each parameter. It cannot clip."""
    model.activation_checkpointing_enable()
    optimizers = {each: kind([each], lr=1e-4) for each in model.parameters()}

    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for each in optimizers:
        each.register_post_accumulate_grad_hook(step)
    return lambda ids: model(ids, labels=ids).loss.backward(), list(optimizers.values())


def with_tracesplit(model, kind, max_norm):
    optimizer = kind(model.parameters(), lr=1e-4)
    budget = int(TARGETS[kind.__name__] * storage_bytes(model.parameters()))
    step = tracesplit.train_step(model, optimizer, budget=budget, max_grad_norm=max_norm)
    return lambda ids: step(ids, labels=ids), [optimizer]


def seconds_of(step, ids):
    start = time.perf_counter()
    step(ids)
    return time.perf_counter() - start


def rows_for(kind, max_norm):
    original, ids = llama(), torch.randint(4096, (2, 64))
    runners = {"By hand": by_hand, "`checkpoint` with hooks": with_hooks}
    runners = {"`train_step`": with_tracesplit, **runners}
    runners.pop("`checkpoint` with hooks" if max_norm else "", None)
    weights, models, steps, peaks, first = storage_bytes(original.parameters()), {}, {}, {}, {}
    for name, runner in runners.items():
        models[name] = copy.deepcopy(original)
        steps[name], optimizers = runner(models[name], kind, max_norm)
        start = time.perf_counter()
        peaks[name] = weights + peak_of(lambda: steps[name](ids))  # noqa: B023
        first[name] = time.perf_counter() - start
        state = storage_bytes(each.state for each in optimizers)
        peaks[name] = max(peaks[name], weights + state + peak_of(lambda: steps[name](ids)))  # noqa: B023
    rounds = [{name: seconds_of(step, ids) for name, step in steps.items()} for _ in range(ROUNDS)]
    for name in reversed(runners):
        low, median, high = statistics.quantiles(each[name] / each["By hand"] for each in rounds)
        is_same = all(map(torch.equal, models[name].parameters(), models["By hand"].parameters()))
        yield (
            f"| {kind.__name__}{', clipped' * bool(max_norm)} | {name} "
            f"| {peaks[name] / weights:.2f} | {median:.2f} ({low:.2f}–{high:.2f}) "  # noqa: RUF001
            f"| {first[name]:.1f} s | {'identical' if is_same else 'DIFFERENT'} |"
        )


def process_growth(mode, budget):
    """Returns the most bytes by which ten ragged steps raise the process, and later steps' time."""
    torch.manual_seed(0)
    model = llama(12, 512, 4096)
    model(torch.zeros(1, 8, dtype=torch.long)).logits.sum().backward()
    model.zero_grad()
    fast = tracesplit.compile(model, budget=budget, mode=mode)
    before, seconds = psutil.Process().memory_info().rss, []
    for length in (200, 256, 180, 231, 256, 140, 247, 219, 252, 238):
        ids = torch.randint(4096, (4, length))
        seconds.append(seconds_of(lambda ids: fast(ids, labels=ids).loss.backward(), ids))
        model.zero_grad()
    # `ru_maxrss` would also count the process that started this one.
    peak = pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return 1024 * int(peak) - before, sum(seconds[3:])


def in_own_process(mode, budget, trims=True):
    code = (
        "from benchmarks.whole_step import process_growth;"
        "from tracesplit.kernels import host_memory;"
        f"host_memory._SMALLEST *= {1 if trims else 2**20};"
        f"print(*process_growth({mode!r}, {budget}))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    return [*map(float, done.stdout.split())]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", default="steps", choices=["steps", "process"])
    if parser.parse_args().part == "process":
        print("| Mode | Budget | Growth | Without trimming | Time |\n|---|--:|--:|--:|--:|")
        for mode in ("traced", "live"):
            (ours, slow), (theirs, fast) = (in_own_process(mode, 300 * MIB, t) for t in (1, 0))
            growth = f"{ours / MIB:.0f} MiB | {theirs / MIB:.0f} MiB"
            print(f"| {mode} | 300 MiB | {growth} | {slow / fast:.2f} |", flush=True)
        return
    print("| Optimizer | Runner | Peak | Time | First step | Weights |\n|---|---|--:|---|--:|---|")
    for kind in (torch.optim.AdamW, torch.optim.Adafactor):
        for max_norm in (None, 1.0):
            print(*rows_for(kind, max_norm), sep="\n", flush=True)


if __name__ == "__main__":
    main()
