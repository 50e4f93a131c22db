"""Whole runs on batches whose sizes change at every step, with all tracing and planning."""

import argparse
import logging
import math
import random
import re
import time
from collections.abc import Callable, Iterator
from logging.handlers import BufferingHandler
from pydoc_data.topics import topics
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

import tracesplit
from benchmarks import peers, workloads
from benchmarks.memory import peak_of

Batch = dict[str, torch.Tensor]

_SAMPLES = 8
_IGNORED = -100


def paragraph_lengths() -> list[int]:
    """Words and marks in each paragraph of prose of the Python Language Reference."""
    paragraphs = {each for text in topics.values() for each in text.split("\n\n")}
    prose = (each for each in paragraphs if each[:1].isalpha() and each.endswith("."))
    return sorted(n for each in prose if (n := len(re.findall(r"\w+|[^\w\s]", each))) >= 8)


def _rows(lengths: list[int], config: Any) -> torch.Tensor:
    rows = [torch.randint(1, config.vocab_size, (length,)) for length in lengths]
    return pad_sequence(rows, batch_first=True)


def _text(rows: int) -> Callable[[Any, random.Random], Batch]:
    lengths = paragraph_lengths()

    def draw(config: Any, rng: random.Random) -> Batch:
        ids = labels = _rows(rng.choices(lengths, k=rows), config)
        if config.is_encoder_decoder:
            labels = _rows([n // 2 for n in rng.choices(lengths, k=rows)], config)
        labels = labels.masked_fill(labels == 0, _IGNORED)
        return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}

    return draw


def _images(config: Any, rng: random.Random) -> Batch:
    height, width = rng.randint(96, 224), rng.randint(96, 224)
    return {"pixel_values": torch.randn(4, 3, height, width), "labels": torch.randint(10, (4,))}


DRAWS = {
    "llama": _text(6),
    "distilgpt2": _text(2),
    "t5_small": _text(2),
    "llama_lora": _text(6),
    "resnet50": _images,
}


def padded(batch: Batch, batches: list[Batch]) -> Batch:
    """To the longest of all batches."""

    def grown(key: str) -> torch.Tensor:
        shape = map(max, zip(*(each[key].shape for each in batches), strict=True))
        whole = batch[key].new_full(tuple(shape), _IGNORED if key == "labels" else 0)
        whole[tuple(map(slice, batch[key].shape))] = batch[key]
        return whole

    return {key: grown(key) for key in batch}


class Run:
    def __init__(self, name: str, steps: int, small: bool, device: str) -> None:
        self.name, self.workload, self.device = name, workloads.build(name, small, device), device
        rng, model = random.Random(0), self.workload.model
        drawn = (DRAWS[name](model.config, rng) for _ in range(steps))
        self.batches = [{key: t.to(device) for key, t in batch.items()} for batch in drawn]
        self.longest = max(self.batches, key=lambda batch: sum(t.numel() for t in batch.values()))
        self.sample = range(steps - 1, -1, -max(steps // _SAMPLES, 1))
        self.checkpoint = peers.checkpointed(self.workload.loss, model, self.workload.blocks)

    def seconds(self, run: peers.Loss, batch: Batch) -> float:
        self.workload.model.zero_grad()
        torch.manual_seed(1)
        start = time.perf_counter()
        run(**batch).backward()
        if self.device != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter() - start

    def peak(self, run: peers.Loss, batch: Batch) -> int:
        self.workload.model.zero_grad()
        return peak_of(lambda: self.seconds(run, batch), self.device)

    def gradients(self) -> torch.Tensor:
        parameters = self.workload.model.parameters()
        return torch.cat([p.grad.flatten() for p in parameters if p.grad is not None])

    def whole(self, budget: int, exact: bool) -> Iterator[str]:
        loss = self.workload.loss
        fast = tracesplit.compile(loss, budget=budget, exact=exact)
        times: dict[Any, list[float]] = {loss: [], self.checkpoint: [], fast: []}
        logger, log, live = logging.getLogger("tracesplit"), BufferingHandler(10**6), 0
        logger.addHandler(log)
        logger.setLevel(logging.INFO)
        for number, batch in enumerate(self.batches):
            # The first to meet a size pays for oneDNN's choice of kernels, so they take turns.
            for run in [*times, *times][number % 3 :][:3]:
                times[run].append(self.seconds(run, batch))
            live += tracesplit.last_split(fast).mode == "live"
        logger.removeHandler(log)
        eager, steps = times.pop(loss), len(self.batches)
        yield f"eager: {sum(eager):.1f} s"
        for label, own in zip(("checkpoint", "tracesplit"), times.values(), strict=True):
            later = [
                sum(own[steps // 2 + i :: 4]) / sum(eager[steps // 2 + i :: 4]) for i in range(4)
            ]
            yield (
                f"{label}: whole run {sum(own) / sum(eager):.3f}, later steps "
                f"{sum(own[steps // 2 :]) / sum(eager[steps // 2 :]):.3f} "
                f"({min(later):.2f} to {max(later):.2f}), "
                f"slowest steps {' '.join(f'{t:.1f}' for t in sorted(own)[:-5:-1])} s"
            )
        traces = sum(record.getMessage().startswith("tracing") for record in log.buffer)
        yield f"tracesplit: {traces} traces, {live} live calls"
        peaks, errors = [], []
        for batch in (self.longest, *(self.batches[number] for number in self.sample[:3])):
            peaks.append(self.peak(fast, batch))
            actual, _, expected = self.gradients(), self.seconds(loss, batch), self.gradients()
            errors.append(float((actual - expected).norm() / expected.norm()))
        yield f"tracesplit: peak {max(peaks) / budget:.3f} of the budget, off by {max(errors):.0e}"

    def sampled(self, label: str, run: peers.Loss, prepare: Callable[[Batch], Batch]) -> str:
        first = self.seconds(run, prepare(self.longest))
        peak, own, eager = self.peak(run, prepare(self.longest)), 0.0, 0.0
        for number in self.sample:
            own += self.seconds(run, prepare(self.batches[number]))
            eager += self.seconds(self.workload.loss, self.batches[number])
        return f"{label}: steps {own / eager:.2f}, {peak / 2**20:.0f} MiB, first call {first:.0f} s"

    def lines(self, has_peers: bool) -> Iterator[str]:
        loss = self.workload.loss
        eager, checkpoint = (self.peak(run, self.longest) for run in (loss, self.checkpoint))
        exact = self.name not in workloads.WIDE_HEADS
        # Where parameter gradients set both floors, they differ by a few scalars.
        budget = math.ceil(checkpoint / 2**20) * 2**20 if exact else checkpoint // 10
        shapes = {tuple(t.shape for t in batch.values()) for batch in self.batches}
        yield (
            f"{len(shapes)} shapes. On the longest, eager takes {eager / 2**20:.0f} MiB and "
            f"checkpoint {checkpoint / 2**20:.0f}. The budget is {budget / 2**20:.0f}."
        )
        yield from self.whole(budget, exact)
        if not has_peers:
            return
        fixed = tracesplit.compile(loss, budget=int(1.1 * budget), exact=exact)
        yield self.sampled("padded", fixed, lambda batch: padded(batch, self.batches))
        torch.compiler.reset()
        yield self.sampled("aot_eager", peers.compiled(loss, "aot_eager", 0.5, dynamic=True), dict)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ragged", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: {', '.join(DRAWS)}")
    parser.add_argument("--steps", type=int, default=200, help="at least 8")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--small", action="store_true", help="tiny models, to try the benchmark")
    parser.add_argument("--no-peers", action="store_true", help="only eager and checkpoint")
    options = parser.parse_args()
    for name in options.names or DRAWS:
        print(f"**{name}**")
        for line in Run(name, options.steps, options.small, options.device).lines(
            not options.no_peers
        ):
            print(f"- {line}", flush=True)


if __name__ == "__main__":
    main()
