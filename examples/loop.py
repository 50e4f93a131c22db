"""The training loop that the examples of live calls share."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

import tracesplit

COMPILE = functools.partial(tracesplit.compile, budget="60%")
STEPS = 5


@dataclass
class Run:
    model: nn.Module
    losses: list[float]

    def __str__(self) -> str:
        return f"Losses {self.losses}\n{tracesplit.last_split(self.model)}"


def train(model: nn.Module, loss: Callable[[], torch.Tensor]) -> Run:
    """`loss` takes a new batch at each call."""
    optimizer, losses = torch.optim.SGD(model.train().parameters(), lr=1e-4), []
    for _ in range(STEPS):
        value = loss()
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(value.item())
    return Run(model, losses)
