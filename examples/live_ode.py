"""A neural ODE with torchdiffeq's adaptive solver: `python -m examples.live_ode`.

The solver reads its error at each step, and takes as many steps as that asks for.
"""

import torch
from torch import nn
from torchdiffeq import odeint

from examples import loop


class Flow(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.field = nn.Sequential(nn.Linear(16, 64), nn.Softplus(), nn.Linear(64, 16))

    def forward(self, start: torch.Tensor) -> torch.Tensor:
        return odeint(lambda t, y: self.field(y), start, torch.tensor([0.0, 4.0]), rtol=1e-5)[-1]


def train(wrap=loop.COMPILE) -> loop.Run:
    torch.manual_seed(0)
    model = wrap(Flow())
    return loop.train(model, lambda: model(torch.randn(256, 16)).square().mean())


if __name__ == "__main__":
    print(train())
