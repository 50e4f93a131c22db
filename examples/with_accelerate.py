"""Accelerate, with accumulation, clipping and bf16: `python -m examples.with_accelerate`."""

import torch
from accelerate import Accelerator

import tracesplit
from examples import tiny


def train(model: torch.nn.Module) -> list[float]:
    accelerator = Accelerator(gradient_accumulation_steps=2, mixed_precision="bf16", cpu=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    model, optimizer, batches = accelerator.prepare(model, optimizer, tiny.batches(20))
    losses = []
    for batch in batches:
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    model = tracesplit.compile(tiny.llama(), budget="60%")
    print(train(model), tracesplit.last_split(model))
