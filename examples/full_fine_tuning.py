"""Fine-tunes all weights of SmolLM2 with `train_step`, and compares them with the loop by hand.

Run `python -m examples.full_fine_tuning`. It downloads a model of 135M parameters.
"""

from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
import transformers

import tracesplit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUDGET = "1.9GiB"
STEPS = 20


def batches(steps: int) -> Iterator[dict[str, torch.Tensor]]:
    """Yields pairs of paragraphs from the Python Language Reference."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    paragraphs = [each for each in topics["compound"].split("\n\n") if each[:1].isalpha()]
    for start in range(0, 2 * steps, 2):
        texts = paragraphs[start : start + 2]
        batch = tokenizer(texts, padding=True, truncation=True, max_length=48, return_tensors="pt")
        yield {**batch, "labels": batch.input_ids.where(batch.attention_mask.bool(), -100)}


def prepared(steps: int) -> tuple[torch.nn.Module, torch.optim.Optimizer, object]:
    options = {"dtype": torch.float32, "use_cache": False}
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, **options).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)


def with_train_step(steps: int) -> torch.nn.Module:
    model, optimizer, scheduler = prepared(steps)
    step = tracesplit.train_step(model, optimizer, budget=BUDGET, max_grad_norm=1.0)
    for batch in batches(steps):
        loss = step(**batch).loss
        scheduler.step()
        print(f"loss {loss:.3f}, norm {step.grad_norm:.2f}, {tracesplit.last_split(step)}")
    return model


def by_hand(steps: int) -> torch.nn.Module:
    model, optimizer, scheduler = prepared(steps)
    for batch in batches(steps):
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return model


def has_same_weights(steps: int = STEPS) -> bool:
    return all(map(torch.equal, with_train_step(steps).parameters(), by_hand(steps).parameters()))


if __name__ == "__main__":
    print(f"The weights are {'identical' if has_same_weights() else 'DIFFERENT'}.")
