"""The loop by hand, as the judge of `train_step`."""

import contextlib
import copy

import torch
from torch import nn

import tracesplit
from benchmarks.memory import peak_of, storage_bytes
from tests.oracles import assert_identical, rng_states

WAYS = {
    "after backward": (None, "ample"),
    "after backward, clipped": (0.05, "ample"),
    "in backward": (None, "tight"),
    "in a second backward": (0.05, "tight"),
}
"""The `max_grad_norm` and the budget that lead to each way."""


class Net(nn.Module):
    """Its weights outweigh its activations. Some of them are tied, frozen or unused."""

    def __init__(self, depth=24, width=96):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, width), nn.Linear(width, 50)
        self.head.weight = self.embedding.weight
        block = lambda: (nn.Linear(width, width), nn.GELU(), nn.Dropout(0.1))  # noqa: E731
        self.blocks = nn.ModuleList(nn.Sequential(*block()) for _ in range(depth))
        self.norm, self.unused = nn.BatchNorm1d(width), nn.Linear(4, 4)
        self.blocks[-1][0].bias.requires_grad_(False)

    def hidden(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            x = x + block(x)
        return self.norm(x)

    def forward(self, ids):
        logits = self.head(self.hidden(ids))
        return {"loss": nn.functional.cross_entropy(logits, ids.flip(0)), "logits": logits}


def grouped(kind, **settings):
    """Two groups, so that the optimizer's order of parameters is not the model's."""

    def make(model):
        vectors, matrices = ([p for p in model.parameters() if p.dim() == n] for n in (1, 2))
        return kind([{"params": vectors, "lr": 3e-3}, {"params": matrices}], lr=1e-3, **settings)

    return make


ADAMW = grouped(torch.optim.AdamW)


def batches(*rows):
    return [(torch.randint(50, (n,)),) for n in rows]


def by_hand(model, optimizer, max_norm, around=contextlib.nullcontext):
    def step(*args, **kwargs):
        with around():
            result = model(*args, **kwargs)
        (result if isinstance(result, torch.Tensor) else result["loss"]).backward()
        if max_norm is not None:
            step.grad_norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
        optimizer.zero_grad()
        return result

    step.grad_norm = None
    return step


def resident(model, optimizer):
    return storage_bytes([*model.parameters(), *model.buffers(), *optimizer.state.values()])


def budget_for(model, make, size, batch):
    """A tight budget has room for about half of the gradients."""
    own = copy.deepcopy(model)
    by_hand(own, optimizer := make(own), None)(*batch)
    share = {"tight": 0.6, "ample": 6}.get(size, size)
    return resident(own, optimizer) + int(share * storage_bytes(own.parameters()))


def way_of(step):
    return tracesplit.last_split(step).report().to_dict()["train_step"]["optimizer_runs"]


def state_of(model, optimizer, step, result):
    state = optimizer.state_dict()["state"]
    plain = lambda t: t.dequantize() if hasattr(t, "codes") else t  # noqa: E731
    state = {n: {k: plain(t) for k, t in own.items()} for n, own in state.items()}
    loss = result if isinstance(result, torch.Tensor) else result["loss"]
    seen = model.state_dict(), state, step.grad_norm, loss.detach(), rng_states()
    return copy.deepcopy(seen)


def assert_trains_as_by_hand(model, make, inputs, max_norm, budget, around=None, **options):
    """Every step gives the same bits, and stays within a budget in bytes. Returns the callable."""
    around, seen = around or contextlib.nullcontext, []
    for is_ours in (True, False):
        torch.manual_seed(1)
        own = copy.deepcopy(model)
        optimizer, states = make(own), []
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        if is_ours:
            step = ours = tracesplit.train_step(
                own, optimizer, max_grad_norm=max_norm, budget=budget, **options
            )
        else:
            step = by_hand(own, optimizer, max_norm, around)
        for batch in inputs:
            results, before = [], resident(own, optimizer)
            with around() if is_ours else contextlib.nullcontext():
                peak = peak_of(lambda: results.append(step(*batch)))  # noqa: B023
            if is_ours and isinstance(budget, int):
                assert before + peak <= budget
            scheduler.step()
            assert all(p.grad is None for p in own.parameters())
            states.append(state_of(own, optimizer, step, results.pop()))
        seen.append(states)
    assert_identical(*seen)
    return ours
