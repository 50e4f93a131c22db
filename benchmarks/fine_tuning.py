"""TRL's SFT with LoRA on SmolLM2-135M-Instruct and ragged text, beside TRL's own defaults.

Each runner has a trainer of its own, and they take each batch in turn. The times include all
tracing. The allocator watches one more step, on the longest batch.
"""

import argparse
import itertools
import random
import statistics
import tempfile
import time
from pydoc_data.topics import topics
from typing import Any

import datasets
import peft
import torch
import trl

import tracesplit
from benchmarks.memory import peak_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULTS = "TRL's defaults"


def paragraphs() -> list[str]:
    """The prose of the Python Language Reference."""
    found = sorted({each for text in topics.values() for each in text.split("\n\n")})
    return [" ".join(each.split()) for each in found if each[:1].isalpha() and len(each) > 150]


def trainer_for(texts: list[str], rows: int, **settings: Any) -> trl.SFTTrainer:
    torch.manual_seed(0)
    config = trl.SFTConfig(
        tempfile.mkdtemp(),
        per_device_train_batch_size=rows,
        max_length=256,
        bf16=False,
        use_cpu=True,
        model_init_kwargs={"dtype": torch.float32},
        **settings,
    )
    rows_of_text = datasets.Dataset.from_dict({"text": texts})
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    trainer = trl.SFTTrainer(MODEL, config, train_dataset=rows_of_text, peft_config=lora)
    if config.gradient_checkpointing:
        trainer.model.gradient_checkpointing_enable({"use_reentrant": False})
    trainer.current_gradient_accumulation_steps = 1
    return trainer


def step(trainer: trl.SFTTrainer, batch: dict[str, Any]) -> float:
    start = time.perf_counter()
    trainer.training_step(trainer.model, dict(batch))
    return time.perf_counter() - start


def peak_on(trainer: trl.SFTTrainer, batch: dict[str, Any]) -> int:
    trainer.model.zero_grad()
    return peak_of(lambda: step(trainer, batch))


def overtaken_at(ours: list[float], theirs: list[float]) -> int | None:
    """Returns the step from which our total time stays below theirs."""
    leads = itertools.accumulate(b - a for a, b in zip(ours, theirs, strict=True))
    behind = max((number for number, lead in enumerate(leads, 1) if lead < 0), default=0)
    return behind + 1 if behind < len(ours) else None


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fine_tuning", description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument("--only-their-peak", action="store_true", help="run two trainers, not four")
    options = parser.parse_args()
    texts = random.Random(0).sample(paragraphs(), options.rows * options.steps)
    runners = {DEFAULTS: trainer_for(texts, options.rows)}
    batches = list(runners[DEFAULTS].get_train_dataloader())
    longest = max(batches, key=lambda batch: batch["input_ids"].numel())
    print("lengths:", [batch["input_ids"].shape[1] for batch in batches])
    theirs = peak_on(runners[DEFAULTS], longest)
    budgets = {"tracesplit at their peak": theirs}
    if not options.only_their_peak:
        runners["no checkpointing"] = trainer_for(texts, options.rows, gradient_checkpointing=False)
        budgets["tracesplit at half of it"] = theirs // 2
    for name, budget in budgets.items():
        runners[name] = trainer_for(texts, options.rows)
        tracesplit.compile(runners[name].model, budget=budget, inplace=True)
    times: dict[str, list[float]] = {name: [] for name in runners}
    for batch in batches:
        for name, trainer in runners.items():
            trainer.model.zero_grad()
            times[name].append(step(trainer, batch))
    peaks = {name: peak_on(trainer, longest) for name, trainer in runners.items()}
    expected = [p.grad for p in runners[DEFAULTS].model.parameters() if p.requires_grad]
    for name, trainer in runners.items():
        ratios = [a / b for a, b in zip(times[name], times[DEFAULTS], strict=True)]
        grads = [p.grad for p in trainer.model.parameters() if p.requires_grad]
        low, median, high = statistics.quantiles(ratios)
        print(
            f"{name}: {peaks[name] / 2**20:.0f} MiB, {sum(times[name]):.0f} s in all, median "
            f"{median:.2f} of TRL's ({low:.2f} to {high:.2f}), ahead from step "
            f"{overtaken_at(times[name], times[DEFAULTS])}, identical: "
            f"{all(map(torch.equal, grads, expected))}. Seconds:",
            *(f"{each:.1f}" for each in times[name]),
        )


if __name__ == "__main__":
    main()
