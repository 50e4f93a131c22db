"""The transformers Trainer with PEFT's LoRA: `python -m examples.with_trainer`."""

import functools
import tempfile

import peft
import transformers as hf

import tracesplit
from examples import tiny

COMPILE = functools.partial(tracesplit.compile, budget="60%")


def trainer(folder: str, wrap=COMPILE, **arguments) -> hf.Trainer:
    lora = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, target_modules="all-linear")
    model = wrap(peft.get_peft_model(tiny.llama(), lora))
    settings = hf.TrainingArguments(
        folder,
        max_steps=10,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=1e-2,
        max_grad_norm=0.1,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=5,
        save_steps=5,
        use_cpu=True,
        **arguments,
    )
    return hf.Trainer(model, settings, tiny.collate, tiny.texts(80), tiny.texts(8, seed=1))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        job = trainer(folder, bf16=True)
        job.train()
    print(tracesplit.last_split(job.model))
