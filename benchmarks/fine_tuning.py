"""TRL's SFT with LoRA on SmolLM2-135M-Instruct and ragged text, beside TRL's own defaults.

Each runner has a trainer of its own, and they take each batch in turn. The allocator watches the
first batches, which include the longest, and all tracing. The clock watches the rest.
"""

import argparse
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
_WATCHED = 3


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


def watched(name: str, trainer: trl.SFTTrainer, batches: list[Any]) -> int:
    seconds: list[float] = []
    peaks = []
    for batch in batches:
        trainer.model.zero_grad()
        peaks.append(peak_of(lambda batch=batch: seconds.append(step(trainer, batch))))
    print(
        f"{name}: peak {max(peaks) / 2**20:.0f} MiB, first steps",
        *(f"{s:.0f} s" for s in seconds),
        flush=True,
    )
    return max(peaks)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fine_tuning", description=__doc__)
    parser.add_argument("--steps", type=int, default=8, help="timed steps")
    parser.add_argument("--rows", type=int, default=4)
    options = parser.parse_args()
    texts = random.Random(0).sample(paragraphs(), options.rows * (options.steps + _WATCHED))
    runners = {"TRL's defaults": trainer_for(texts, options.rows)}
    batches = list(runners["TRL's defaults"].get_train_dataloader())
    longest = max(batches, key=lambda batch: batch["input_ids"].numel())
    batches = [longest, *(batch for batch in batches if batch is not longest)]
    print("lengths:", [batch["input_ids"].shape[1] for batch in batches])
    theirs = watched("TRL's defaults", runners["TRL's defaults"], batches[:_WATCHED])
    runners["no checkpointing"] = trainer_for(texts, options.rows, gradient_checkpointing=False)
    watched("no checkpointing", runners["no checkpointing"], batches[:_WATCHED])
    for name, budget in (("at their peak", theirs), ("at half of it", theirs // 2)):
        trainer = trainer_for(texts, options.rows)
        for each in (budget, "min"):
            tracesplit.compile(trainer.model, budget=each, inplace=True)
            try:
                watched(f"tracesplit {name}, budget={each}", trainer, batches[:_WATCHED])
            except tracesplit.BudgetError as error:
                print(f"tracesplit {name}: {error}")
            else:
                runners[f"tracesplit {name}, budget={each}"] = trainer
                break
    times: dict[str, list[float]] = {name: [] for name in runners}
    for batch in batches[_WATCHED:]:
        for name, trainer in runners.items():
            trainer.model.zero_grad()
            times[name].append(step(trainer, batch))
    expected = [p.grad for p in runners["TRL's defaults"].model.parameters() if p.requires_grad]
    for name, trainer in runners.items():
        ratios = [a / b for a, b in zip(times[name], times["TRL's defaults"], strict=True)]
        grads = [p.grad for p in trainer.model.parameters() if p.requires_grad]
        is_same = all(map(torch.equal, grads, expected))
        print(
            f"{name}: {sum(times[name]):.1f} s, median {statistics.median(ratios):.2f} of TRL's "
            f"({min(ratios):.2f} to {max(ratios):.2f}), identical: {is_same}"
        )


if __name__ == "__main__":
    main()
