"""Thirty-odd transformers architectures: bit-identical, inside 60% of eager's measured peak."""

import random
import re

import pytest
import torch
import transformers as hf

import tracesplit
from benchmarks.memory import peak_of
from tests.oracles import assert_identical, brief_search, empty_caches, in_sweeps

pytestmark = pytest.mark.slow

WINDOW = 24
SIZES = {
    "sliding_window": WINDOW,
    **dict.fromkeys(("hidden_size", "d_model", "embedding_size"), 32),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "d_ff", "moe_intermediate_size"), 64),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "shared_expert_intermediate_size"), 64),
    **dict.fromkeys(("num_hidden_layers", "encoder_layers", "decoder_layers"), 3),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 2),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("num_local_experts", "num_experts"), 4),
    **dict.fromkeys(("pad_token_id", "decoder_start_token_id"), 0),
    **dict.fromkeys(("bos_token_id", "eos_token_id"), 1),
    **{"head_dim": 16, "d_kv": 16, "vocab_size": 64, "num_experts_per_tok": 2},
    **{"image_size": 64, "patch_size": 8, "use_cache": False, "num_decoder_layers": 3},
}
STAGES = {"num_hidden_layers": None, "hidden_size": None, "patch_size": 4, "depths": [2, 2]}
AUDIO = {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (8, 3), "mask_time_prob": 0.0}


def text():
    ids = torch.randint(2, 64, (4, 64))
    return {"input_ids": ids, "labels": ids}


def images():
    return {"pixel_values": torch.randn(8, 3, 64, 64), "labels": torch.randint(2, (8,))}


def waves():
    return {"input_values": torch.randn(4, 800), "labels": torch.randint(2, (4,))}


def spectra():
    return {"input_features": torch.randn(4, 80, 128), "labels": torch.randint(2, 64, (4, 16))}


FAMILIES = [
    (hf.AutoModelForCausalLM, text, "llama mistral qwen2 qwen3 gemma gemma2 phi gpt2 gpt_neox"),
    (hf.AutoModelForCausalLM, text, "opt bloom olmo2 starcoder2 mixtral qwen3_moe olmoe"),
    (hf.AutoModelForMaskedLM, text, "bert roberta albert electra deberta-v2 mpnet"),
    (hf.AutoModelForSeq2SeqLM, text, "t5 bart pegasus marian"),
    (hf.AutoModelForImageClassification, images, "vit beit dinov2 convnext swin"),
    (hf.AutoModelForAudioClassification, waves, "wav2vec2 hubert"),
    (hf.AutoModelForSpeechSeq2Seq, spectra, "whisper"),
]
EXTRA = {
    "opt": {"word_embed_proj_dim": 32},
    "marian": {"decoder_vocab_size": 64},
    "convnext": STAGES | {"hidden_sizes": [16, 32], "num_stages": 2},
    "swin": STAGES | {"embed_dim": 16, "num_heads": [2, 2], "window_size": 4},
    "wav2vec2": AUDIO | {"num_conv_pos_embeddings": 16},
    "hubert": AUDIO | {"num_conv_pos_embeddings": 16},
    "whisper": {"max_source_positions": 64},
}
CASES = {name: (auto, batch) for auto, batch, names in FAMILIES for name in names.split()}


def small_config(name):
    default = hf.AutoConfig.for_model(name)
    stored, wanted = default.to_dict(), {}
    for key, value in (SIZES | EXTRA.get(name, {})).items():
        key = default.attribute_map.get(key, key)
        if key in stored and value is not None:
            wanted[key] = value
    return hf.AutoConfig.for_model(name, **{"decoder_start_token_id": 0} | wanted)


def _step(model, run, batch):
    torch.manual_seed(1)
    model.zero_grad()
    held = []
    peak = peak_of(lambda: (held.append(run(**batch)), held[0].loss.backward()))
    grads = [p.grad for p in model.parameters()]
    return peak, (held[0].loss, held[0].logits, grads, torch.get_rng_state())


ONE_OF_EACH_KIND = "llama gemma2 gpt2 opt bloom mixtral bert deberta-v2 t5 bart vit convnext swin"
ONE_OF_EACH_KIND += " wav2vec2 whisper"


@pytest.mark.parametrize("name", in_sweeps(CASES, but=ONE_OF_EACH_KIND.split()))
def test_architecture(name):
    auto, make_batch = CASES[name]
    model, batch = auto.from_config(small_config(name)).train(), make_batch()
    eager_peak, expected = _step(model, model, batch)
    budget = int(0.6 * eager_peak)
    empty_caches()
    peak, actual = _step(model, tracesplit.compile(model, budget=budget, mode="traced"), batch)
    assert_identical(actual, expected)
    assert peak <= budget


PINNING = {"swin"}
# Whisper draws two labels, and shifts them through a slice of one. Later lengths are free again.
PINS = {"whisper": ["labels.shape[1] is pinned to 2"]}
IN_EVERY_RUN = {"mistral", "dinov2"}


def _resized(name, batch, rng):
    """A part of the batch. Text gets padding, and lengths on both sides of the sliding window."""
    rows = rng.choice((1, 2, 3, 4, 4))
    batch = {key: tensor[:rows] for key, tensor in batch.items()}
    if "input_ids" in batch:
        length = rng.choice((rows + 1, WINDOW, 32, *(rng.randint(2, 64) for _ in range(6))))
        ids, mask = batch["input_ids"][:, :length].clone(), torch.ones(rows, length).long()
        mask[1:, length // 2 :] = 0
        is_pair = CASES[name][0] is hf.AutoModelForSeq2SeqLM
        labels = batch["labels"][:, : rng.randint(2, 64) if is_pair else length].clone()
        return {"input_ids": ids, "attention_mask": mask, "labels": labels}
    if "input_values" in batch:
        batch["input_values"] = batch["input_values"][:, : rng.randint(400, 800)].clone()
    if "input_features" in batch:
        batch["labels"] = batch["labels"][:, : rng.randint(2, 16)].clone()
    if name in ("convnext", "swin", "dinov2"):
        height, width = rng.randint(40, 64), rng.randint(40, 64)
        batch["pixel_values"] = batch["pixel_values"][..., :height, :width].clone()
    return batch


@pytest.mark.parametrize("name", in_sweeps(CASES, but=IN_EVERY_RUN))
def test_architecture_at_ten_sizes(name, traces, caplog):
    auto, make_batch = CASES[name]
    model, rng = auto.from_config(small_config(name)).train(), random.Random(0)
    batches = [_resized(name, make_batch(), rng) for _ in range(10)]
    peaks, expected = zip(*(_step(model, model, batch) for batch in batches), strict=True)
    empty_caches()
    budget = int(0.8 * max(peaks))
    fast = tracesplit.compile(model, budget=budget, mode="traced")
    for batch, wanted in zip(batches, expected, strict=True):
        with brief_search():
            peak, actual = _step(model, fast, batch)
        assert_identical(actual, wanted)
        assert peak <= budget
    pins = re.findall(r"\S+ is pinned to \d+|cannot be symbolic", caplog.text)
    if name in PINNING:
        assert pins
    else:
        assert pins == PINS.get(name, [])
        assert len(traces()) < 8
