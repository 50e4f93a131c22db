"""TRL's trainers: `python -m examples.with_trl sft`, or `lora`, `packing`, `dpo`, `grpo`."""

import sys
import tempfile

import datasets
import peft
import trl

import tracesplit
from examples import tiny

LAYERS = 4
SETTINGS = {"max_steps": 4, "learning_rate": 1e-2, "logging_steps": 1, "use_cpu": True}


def sft(model, folder: str, lora=None, **settings) -> trl.SFTTrainer:
    rows = datasets.Dataset.from_dict({"text": tiny.sentences(200)})
    config = trl.SFTConfig(folder, **SETTINGS | settings)
    return trl.SFTTrainer(
        model, config, train_dataset=rows, processing_class=tiny.tokenizer(), peft_config=lora
    )


def lora(model, folder: str, **settings) -> trl.SFTTrainer:
    return sft(model, folder, peft.LoraConfig(target_modules="all-linear"), **settings)


def packing(model, folder: str, **settings) -> trl.SFTTrainer:
    return sft(model, folder, packing=True, max_length=64, **settings)


def dpo(model, folder: str, **settings) -> trl.DPOTrainer:
    columns = ("prompt", "chosen", "rejected")
    rows = datasets.Dataset.from_dict({n: tiny.sentences(32, i) for i, n in enumerate(columns)})
    config = trl.DPOConfig(folder, **SETTINGS | settings)
    return trl.DPOTrainer(
        model, tiny.llama(LAYERS), config, train_dataset=rows, processing_class=tiny.tokenizer()
    )


def grpo(model, folder: str, **settings) -> trl.GRPOTrainer:
    def ones(completions, **_):
        return [float(text.count("1")) for text in completions]

    rows = datasets.Dataset.from_dict({"prompt": tiny.sentences(16)})
    config = trl.GRPOConfig(
        folder, num_generations=4, max_completion_length=8, **SETTINGS | settings
    )
    return trl.GRPOTrainer(model, ones, config, rows, processing_class=tiny.tokenizer())


TRAINERS = {each.__name__: each for each in (sft, lora, packing, dpo, grpo)}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        trainer = TRAINERS[sys.argv[1]](tiny.llama(LAYERS), folder)
        tracesplit.compile(trainer.model, budget="auto", inplace=True)
        trainer.train()
    print(tracesplit.last_split(trainer.model))
