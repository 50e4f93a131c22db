"""The examples' loops give the same losses with a compiled model as with the plain one."""

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState

import tracesplit
from benchmarks.memory import peak_of
from examples import tiny, with_accelerate, with_lightning, with_trainer
from tests.oracles import assert_identical, in_sweeps
from tests.stacks.trainers import measured

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore", "error:.*runs live")]

WRAPS = (lambda model: model, with_trainer.COMPILE)


@pytest.fixture(autouse=True)
def fresh_accelerate(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def assert_bounded(model, plain, loss=lambda model, batch: model(**batch).loss):
    """Measures one more step of each model, after the framework has prepared it."""
    batch, peaks = tiny.collate(tiny.texts(8)), []
    for each in (plain, model):
        each.train().zero_grad()
        peaks.append(peak_of(lambda each=each: loss(each, batch).backward()))
    assert tracesplit.last_split(model).mode == "traced" and peaks[1] <= 0.7 * peaks[0]


@pytest.mark.parametrize(
    "arguments", [{"bf16": True}, *in_sweeps([{"gradient_checkpointing": True}])], ids=str
)
def test_trainer_with_lora(tmp_path, arguments):
    without_checkpoints = arguments | {"gradient_checkpointing": False}
    _, eager = measured(with_trainer.trainer(tmp_path, WRAPS[0], **without_checkpoints))
    seen = []
    for number, wrap in enumerate(WRAPS):
        trainer = with_trainer.trainer(tmp_path / str(number), wrap, **arguments)
        history, peaks = measured(trainer)
        prompt = {"input_ids": torch.tensor([[5, 6, 7]]), "max_new_tokens": 8, "do_sample": False}
        trainer.model.save_pretrained(tmp_path / "final")
        stored = (tmp_path / "final" / "adapter_model.safetensors").read_bytes()
        seen.append((history, trainer.model.eval().generate(**prompt), stored))
    assert len(seen[0][0]) > 10
    assert_identical(seen[1], seen[0])
    split = tracesplit.last_split(trainer.model)
    assert split.mode == "traced" and split.peak_bytes <= 0.6 * split.eager_peak_bytes
    assert max(peaks) <= 0.7 * max(eager)

    resumed = with_trainer.trainer(tmp_path / "resumed", **arguments)
    history, peaks = measured(resumed, resume_from_checkpoint=str(tmp_path / "1" / "checkpoint-5"))
    assert history == seen[0][0] and max(peaks) <= 0.7 * max(eager)


def test_save_pretrained_writes_a_model_that_loads_without_tracesplit(tmp_path):
    model = tracesplit.compile(tiny.llama())
    model.save_pretrained(tmp_path)
    assert_identical(type(tiny.llama()).from_pretrained(tmp_path).state_dict(), model.state_dict())
    assert "tracesplit" not in (tmp_path / "config.json").read_text()


def test_accelerate():
    plain = with_accelerate.train(reference := tiny.llama())
    model = with_trainer.COMPILE(tiny.llama())
    assert with_accelerate.train(model) == plain and len(plain) == 20
    assert "bfloat16" in str(tracesplit.last_split(model).forward_trace)
    assert_bounded(model, reference)


def test_a_model_stays_compiled_when_accelerate_unwraps_it():
    accelerator = Accelerator(mixed_precision="bf16", cpu=True)
    model = accelerator.prepare(with_trainer.COMPILE(tiny.llama()))
    model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    assert "Split" in model(**tiny.collate(tiny.texts(4))).loss.grad_fn.name()
    assert_bounded(model, tiny.llama())


@pytest.mark.parametrize("compiles_task", [False, *in_sweeps([True])])
def test_lightning(tmp_path, traces, compiles_task):
    def task(wrap):
        if compiles_task:
            return wrap(with_lightning.Task(tiny.llama()))
        return with_lightning.Task(wrap(tiny.llama()))

    seen = []
    for wrap in WRAPS:
        first = task(wrap)
        trainer = with_lightning.fit(first)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        resumed = task(wrap)
        with_lightning.fit(resumed, epochs=3, checkpoint=tmp_path / "last.ckpt")
        seen.append((first.losses, resumed.losses, trainer.callback_metrics))
    assert (len(first.losses), len(resumed.losses)) == (20, 10)
    assert_identical(seen[1], seen[0])
    assert 2 <= len(traces()) <= 8  # One for each shape of batch.
    if compiles_task:
        assert_bounded(first, task(WRAPS[0]), lambda task, batch: task(batch))
    else:
        assert_bounded(first.model, tiny.llama())
