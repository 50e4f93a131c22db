"""TRL and sentence-transformers: the same losses, inside a budget that eager would pass."""

import datasets
import peft
import pytest
import torch
import transformers as hf
import trl
from accelerate.state import AcceleratorState

import tracesplit
from examples import tiny, with_sentence_transformers, with_trl
from tests.stacks.trainers import measured

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore", "error:tracesplit")]


@pytest.fixture(autouse=True)
def fresh_accelerate(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    monkeypatch.setattr("trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE", tiny.WORDS)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(
    ("name", "inplace"),
    [
        ("sft", False),
        pytest.param("lora", False, marks=pytest.mark.sweep),
        pytest.param("lora", True, marks=pytest.mark.sweep),
        ("packing", True),
        pytest.param("dpo", False, marks=pytest.mark.sweep),
        ("grpo", True),
    ],
)
def test_trl(name, inplace, tmp_path):
    def build(model, **settings):
        settings |= {} if name == "sft" else {"bf16": False}  # Most CPUs are slow at it.
        return with_trl.TRAINERS[name](model, str(tmp_path), save_strategy="no", **settings)

    fresh = lambda: tiny.llama(with_trl.LAYERS)  # noqa: E731
    expected, eager = measured(build(fresh(), gradient_checkpointing=False))
    budget = max(eager) // 2
    # DPO runs its reference model between the passes, outside the call.
    limits = {"budget": budget, "saved_budget": budget // 2 if name == "dpo" else None}
    if inplace:
        trainer = build(fresh())
        model = tracesplit.compile(trainer.model, **limits, inplace=True)
    else:
        trainer = build(model := tracesplit.compile(fresh(), **limits))
    actual, peaks = measured(trainer)
    assert actual == expected and max(peaks) <= budget
    assert ("bfloat16" in str(tracesplit.last_split(model).forward_trace)) == (name == "sft")


def test_trl_cannot_train_on_one_byte(tmp_path):
    with pytest.raises(tracesplit.BudgetError):
        with_trl.sft(tracesplit.compile(tiny.llama(1), budget=1), str(tmp_path)).train()


def test_a_trainer_that_looks_for_a_batch_size_finds_one(tmp_path):
    model, rows = tiny.llama(1), list(torch.randint(3, tiny.WORDS, (8, 32)))
    budget = tracesplit.split(model, (), tiny.collate(rows[:3]), budget="min").peak_bytes * 11 // 10
    settings = {"per_device_train_batch_size": 4, "max_steps": 1, "auto_find_batch_size": True}
    arguments = hf.TrainingArguments(str(tmp_path), use_cpu=True, **settings)
    trainer = hf.Trainer(tracesplit.compile(model, budget=budget), arguments, tiny.collate, rows)
    _, peaks = measured(trainer)
    assert trainer._train_batch_size == 3 and max(peaks) <= budget
    assert tracesplit.last_split(trainer.model).peak_bytes <= budget


def test_sentence_transformers(tmp_path):
    def build():
        model = with_sentence_transformers.encoder(str(tmp_path))
        return with_sentence_transformers.trainer(model, str(tmp_path))

    expected, eager = measured(build())
    trainer, limit = build(), max(eager) // 3
    tracesplit.compile(trainer.model, budget=tracesplit.Budget(limit), inplace=True)
    actual, peaks = measured(trainer)
    torch.testing.assert_close(*([row[0] for row in rows if row[0]] for rows in (actual, expected)))
    assert max(peaks) <= limit and tracesplit.last_split(trainer.model).mode == "traced"


def test_dpo_with_lora_and_default_settings_keeps_its_trace(tmp_path, traces):
    """Each step turns checkpointing off and on again, which adds a hook to the embedding."""

    def build():
        columns = ("prompt", "chosen", "rejected")
        rows = datasets.Dataset.from_dict({c: tiny.sentences(32, i) for i, c in enumerate(columns)})
        config = trl.DPOConfig(tmp_path, max_steps=6, use_cpu=True, bf16=False, logging_steps=1)
        words, lora = tiny.tokenizer(), peft.LoraConfig()
        return trl.DPOTrainer(
            tiny.llama(1),
            None,
            config,
            train_dataset=rows,
            processing_class=words,
            peft_config=lora,
        )

    model = tracesplit.compile((trainer := build()).model, budget="auto", inplace=True)
    assert measured(trainer)[0] == measured(build())[0]
    assert tracesplit.last_split(model).mode == "traced" and len(traces()) <= 3
