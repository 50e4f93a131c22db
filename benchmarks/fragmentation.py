"""`python -m benchmarks.fragmentation`: how often `budget="auto"` fails with a fixed reserve.

It runs on the simulated accelerator, whose allocator splits and caches blocks as CUDA's does.
"""

import itertools
import random
from unittest import mock

import torch
from torch import nn
from torch.nn import functional as F

import tracesplit
from benchmarks.memory import peak_of
from benchmarks.planning import apart
from tests import standin
from tracesplit.kernels.availability import Reserve

SCALE = 1024
"""The allocator's sizes are divided by this, since the model is small."""


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.Linear(32, 96)
        self.wide, self.narrow = nn.Linear(32, 176), nn.Linear(88, 32)

    def forward(self, x):
        heads = self.heads(F.rms_norm(x, [32])).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        return x + self.narrow(F.glu(self.wide(F.rms_norm(x, [32]))))


def small_transformer():
    """Returns a loss, its optimizer, and eager's peak on the longest batch."""
    model = nn.Sequential(nn.Embedding(256, 32), *(Gated() for _ in range(6)), nn.Linear(32, 256))

    def loss(ids):
        return F.cross_entropy(model(ids).flatten(0, 1), ids.flatten())

    eager = peak_of(lambda: torch.autograd.grad(loss(torch.randint(256, (8, 64))), model[0].weight))
    return loss, torch.optim.AdamW(model.parameters(), foreach=False), eager


def ragged_batches():
    rng = random.Random(0)
    return (torch.randint(256, (8, rng.randint(24, 64))) for _ in range(200))


def failed_steps(reserve, is_expandable, share_of_eager):
    torch.manual_seed(0)
    loss, optimizer, eager = small_transformer()
    fast, failed = tracesplit.compile(loss, budget="auto"), 0
    with (
        mock.patch.object(Reserve, "share", lambda *args, **kwargs: reserve),
        standin.caching(is_expandable, SCALE),
        standin.capacity(int(eager * share_of_eager)),
    ):
        for ids in ragged_batches():
            try:
                fast(ids).backward()
                optimizer.step()
            except (torch.OutOfMemoryError, tracesplit.BudgetError):
                failed += 1
            optimizer.zero_grad()
    return failed


def on_the_standin(*arguments):
    standin.load()
    with torch.device(standin.NAME, 0):
        return failed_steps(*arguments)


if __name__ == "__main__":
    for reserve, is_expandable in itertools.product((0.1, 0.2, 0.3), (False, True)):
        failed = sum(apart(on_the_standin, reserve, is_expandable, each) for each in (0.5, 0.75))
        segments = "expandable" if is_expandable else "fixed"
        print(f"a reserve of {reserve:.0%}, {segments} segments: {failed} of 400 steps failed")
