"""Peak, time and gradient agreement of several runners on one workload, measured in turn."""

import operator
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import nn

import tracesplit
from benchmarks import peers
from benchmarks.memory import peak_of


@dataclass
class Workload:
    model: nn.Module
    batch: dict[str, Any]
    blocks: tuple[str, ...]
    """The class names of the modules that per-block checkpointing wraps."""
    objective: Callable[[Any], torch.Tensor] = lambda output: output.loss
    keeps_checkpoints: bool = False
    """Whether tracesplit is given the model with its checkpoints."""

    def loss(self, **batch: Any) -> torch.Tensor:
        return self.objective(self.model(**batch))


@dataclass
class Row:
    name: str
    run: peers.Loss
    peak: int = 0
    first_call: float = 0.0
    error: float = 0.0
    """Relative L2 distance of the gradients from eager's."""
    split: tracesplit.Split | None = None
    budget: int | str | None = None
    times: list[float] = field(default_factory=list)


class Comparison:
    def __init__(self, workload: Workload, device: str) -> None:
        self.workload, self.device = workload, device
        self.rows: list[Row] = []
        self.expected: list[torch.Tensor] = []
        self.checked_steps = 1
        """The peak and the gradients of this many first steps are checked."""
        self.step(workload.loss)  # So that no runner pays for the process's first step.
        self.add("eager", workload.loss)

    def step(self, run: peers.Loss) -> float:
        torch.manual_seed(1)
        numpy.random.seed(1)
        start = time.perf_counter()
        run(**self.workload.batch).backward()
        if self.device != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter() - start

    def add(self, name: str, run: peers.Loss) -> Row:
        """Runs the first calls, and measures their peak."""
        row, seconds = Row(name, run), []
        for _ in range(self.checked_steps):
            self.workload.model.zero_grad()
            peak = peak_of(lambda: seconds.append(self.step(run)), self.device)
            row.peak, row.error = max(row.peak, peak), max(row.error, self.gradient_error())
        row.first_call = seconds[0]
        self.rows.append(row)
        return row

    def gradient_error(self) -> float:
        grads = [p.grad for p in self.workload.model.parameters() if p.grad is not None]
        self.expected = self.expected or grads
        if len(grads) != len(self.expected):
            return float("inf")
        if all(map(torch.equal, grads, self.expected)):
            return 0.0
        apart = sum((a - b).square().sum() for a, b in zip(grads, self.expected, strict=True))
        return float((apart / sum(b.square().sum() for b in self.expected)).sqrt())

    def add_tracesplit(self, name: str, budget: Any, **options: Any) -> None:
        workload, loss = self.workload, self.workload.loss
        if workload.keeps_checkpoints:
            loss = peers.checkpointed(loss, workload.model, workload.blocks)
        fast = tracesplit.compile(loss, budget=budget, **options)
        try:
            row = self.add(f"tracesplit, {name}", fast)
            row.split, row.budget = tracesplit.last_split(fast), budget
        except tracesplit.BudgetError as error:
            print(f"tracesplit, {name}: {error}")

    def time(self, rounds: int) -> None:
        for number in range(rounds):
            for row in self.rows[:: -1 if number % 2 else 1]:
                self.workload.model.zero_grad()
                row.times.append(self.step(row.run))

    def results(self) -> list[dict[str, Any]]:
        eager = self.rows[0]
        return [
            {
                "runner": row.name,
                "peak_bytes": row.peak,
                "peak": row.peak / eager.peak,
                "seconds": statistics.median(row.times),
                "time": statistics.median(row.times) / statistics.median(eager.times),
                "spread": [f(map(operator.truediv, row.times, eager.times)) for f in (min, max)],
                "first_call_seconds": row.first_call,
                "gradient_error": row.error,
                "budget": row.budget,
                "mode": row.split and row.split.mode,
                "predicted_peak_bytes": row.split and row.split.peak_bytes,
                "optimality_gap": row.split and row.split.optimality_gap,
                "frontier": row.split
                and row.name.endswith("min")
                and [(p.peak_bytes / eager.peak, p.relative_time) for p in row.split.frontier],
            }
            for row in self.rows
        ]
