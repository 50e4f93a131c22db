"""Three models of plain torch, for a benchmark that needs no other library and takes a minute."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from benchmarks import peers
from benchmarks.compare import Comparison, Workload


class Block(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def _workloads(scale: int) -> Iterator[tuple[str, nn.Module, tuple[int, ...], str]]:
    width = 64 * scale
    layers = (nn.TransformerEncoderLayer(width, 4, 4 * width) for _ in range(8))
    yield "transformer", nn.Sequential(*layers), (width, 8, width), "TransformerEncoderLayer"
    channels = 8 * scale
    blocks = (
        Block(nn.Conv2d(channels, channels, 3, padding=1), nn.BatchNorm2d(channels), nn.ReLU())
        for _ in range(12)
    )
    yield "convnet", nn.Sequential(*blocks), (16 * scale, channels, 32, 32), "Block"
    blocks = (Block(nn.Linear(width, width), nn.GELU(), nn.Dropout(0.1)) for _ in range(12))
    yield "mlp", nn.Sequential(*blocks), (32 * width, width), "Block"


def results(device: str, rounds: int = 5) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each model's name with a row of `Comparison.results`."""
    for name, model, shape, block in _workloads(8 if device == "cuda" else 1):
        batch = {"input": torch.randn(shape, device=device)}
        workload = Workload(model.to(device), batch, (block,), lambda y: y.square().mean())
        comparison = Comparison(workload, device)
        comparison.add("checkpoint", peers.checkpointed(workload.loss, model, workload.blocks))
        comparison.add_tracesplit("two thirds", comparison.rows[0].peak * 2 // 3)
        comparison.add_tracesplit("min", "min")
        comparison.time(rounds)
        yield from ((name, row) for row in comparison.results()[1:])
