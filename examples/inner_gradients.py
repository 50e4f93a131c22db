"""Losses with gradients inside them: `python -m examples.inner_gradients`.

The call to `autograd.grad` belongs inside the compiled function. Its ops are then planned with the
rest, where `checkpoint` would have to keep all that they read.
"""

import math

import torch
from torch import Tensor, nn

import tracesplit


class Block(nn.Sequential):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(nn.Linear(inputs, outputs), nn.Tanh())


def network(inputs: int, width: int = 64, depth: int = 6) -> nn.Module:
    hidden = (Block(width, width) for _ in range(depth - 1))
    return nn.Sequential(Block(inputs, width), *hidden, nn.Linear(width, 1))


def slope(y: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


class Burgers(nn.Module):
    """A physics-informed network: the residual of Burgers' equation at points (x, t)."""

    def __init__(self, **sizes: int) -> None:
        super().__init__()
        self.field = network(2, **sizes)

    def forward(self, points: Tensor) -> Tensor:
        u = self.field(points)[:, 0]
        u_x, u_t = slope(u, points).unbind(1)
        u_xx = slope(u_x, points)[:, 0]
        return (u_t + u * u_x - 0.01 / math.pi * u_xx).square().mean()


class Penalty(nn.Module):
    """A Wasserstein critic's gradient penalty, at points between real and generated ones."""

    def __init__(self, features: int = 32, **sizes: int) -> None:
        super().__init__()
        self.critic = network(features, **sizes)

    def forward(self, points: Tensor) -> Tensor:
        return (slope(self.critic(points), points).norm(dim=1) - 1).square().mean()


if __name__ == "__main__":
    for model, features in ((Burgers(), 2), (Penalty(), 32)):
        fast = tracesplit.compile(model, budget="50%")
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(10):
            optimizer.zero_grad()
            fast(torch.rand(2048, features, requires_grad=True)).backward()
            optimizer.step()
        print(type(model).__name__, tracesplit.last_split(fast))
