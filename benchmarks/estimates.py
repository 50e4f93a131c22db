"""`python -m benchmarks.estimates`: `estimate` beside the allocator, and beside published runs."""

import copy
import tempfile
from typing import NamedTuple

import peft
import torch
import transformers
from torch import nn

import tracesplit
from benchmarks.memory import peak_of, storage_bytes
from tracesplit.__main__ import main
from tracesplit.estimating.devices import CONTEXT
from tracesplit.estimating.plans import MARGIN
from tracesplit.kernels.availability import SPLITTING

_COMMON = {"vocab_size": 1024, "hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
ARCHITECTURES = {
    "llama": {"intermediate_size": 176, "num_key_value_heads": 2},
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 256},
    "gemma2": {"intermediate_size": 256, "head_dim": 16, "sliding_window": 64},
    "bert": {"intermediate_size": 256},
    "t5": {"d_ff": 256, "d_kv": 16, "num_decoder_layers": 3, "decoder_start_token_id": 0},
}


def small_model(name, has_lora, dtype):
    config = transformers.AutoConfig.for_model(
        name, use_cache=False, **_COMMON, **ARCHITECTURES[name]
    )
    kind = {"bert": "MaskedLM", "t5": "Seq2SeqLM"}.get(name, "CausalLM")
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(config, dtype=dtype)
    if has_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    return model.train()


def trained(model):
    return [each for each in model.parameters() if each.requires_grad]


def measured(model, batch, row):
    """The allocator's peak in the step that the row describes, with weights and state."""
    model = copy.deepcopy(model)
    # CUDA picks `foreach` by itself, but the stand-in has to be told.
    optimizer = torch.optim.AdamW(trained(model), foreach=model.device.type != "cpu")

    def by_hand(**batch):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step = tracesplit.train_step(model, optimizer, **row.options) if row.options else by_hand
    step(**batch)
    held = storage_bytes([*model.parameters(), *model.buffers(), *optimizer.state.values()])
    return held + peak_of(lambda: step(**batch))


def estimate_of(model, batch, memory, device):
    """It sees only a copy on the meta device."""
    copies = {id(p): nn.Parameter(p.to("meta"), p.requires_grad) for p in model.parameters()}
    hollow = copy.deepcopy(model, copies | {id(b): b.to("meta") for b in model.buffers()})
    batch = {key: each.cpu() for key, each in batch.items()}
    options = {"memory": memory, "device": device, "outputs": ["loss"]}
    return tracesplit.estimate(
        hollow, (), batch, optimizer=torch.optim.AdamW(trained(hollow)), **options
    )


def memory_for(row, device):
    """The least memory in which the row's plan counts as fitting, and room for the batch."""
    resident = row.weight_bytes + row.state_bytes
    room = (row.total_bytes - resident) / (1 - MARGIN) + 4096
    return resident + int(room if device == "cpu" else CONTEXT + room / (1 - SPLITTING))


def at_the_edge(model, index=1):
    """The eager row and another, each with its measured peak, where the other only just fits."""
    device = "cpu" if model.device.type == "cpu" else "cuda"
    batch = dict.fromkeys(("input_ids", "labels"), torch.randint(1024, (2, 128)))
    smallest = estimate_of(model, batch, 1, device).rows[index]
    estimate = estimate_of(model, batch, memory_for(smallest, device), device)
    rows = estimate.rows[0], estimate.rows[index]
    return estimate, [(row, measured(model, batch, row)) for row in rows]


def accuracy():
    print("| Model | AdamW: eager | exact | LoRA: eager | exact |\n|---|--:|--:|--:|--:|")
    for name in ARCHITECTURES:
        models = (small_model(name, has_lora, torch.float32) for has_lora in (False, True))
        ratios = (row.total_bytes / peak for each in models for row, peak in at_the_edge(each)[1])
        print(f"| {name} |", " | ".join(f"{each:.3f}" for each in ratios), "|", flush=True)


def llama(width, inner, layers, heads, groups, vocabulary, **more):
    return transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=groups,
        vocab_size=vocabulary,
        max_position_embeddings=2**20,
        **more,
    )


class Run(NamedTuple):
    """A published run in bfloat16 with AdamW. docs/estimates.md has the sources and the figures."""

    config: transformers.LlamaConfig
    rank: int | None
    rows: int
    tokens: int
    layers: str | None = None
    """The layers that have LoRA. peft's default is the queries and the values."""


TINY_LLAMA, LLAMA_8B = llama(2048, 5632, 22, 32, 4, 32000), llama(4096, 14336, 32, 32, 8, 128256)
PUBLISHED = {
    "Llama 3.2 3B": Run(llama(3072, 8192, 28, 24, 8, 128256, tie_word_embeddings=True), 32, 4, 768),
    "Llama 2 7B": Run(llama(4096, 11008, 32, 32, 32, 32000), 32, 2, 512),
    "Llama 3 8B": Run(LLAMA_8B, 32, 1, 512),
    "Mistral 7B": Run(llama(4096, 14336, 32, 32, 8, 32000), 32, 2, 512),
    "TinyLlama, all weights": Run(TINY_LLAMA, None, 4, 512),
    "TinyLlama": Run(TINY_LLAMA, 32, 8, 512, "all-linear"),
}


def published():
    for name, (config, rank, rows, tokens, layers) in PUBLISHED.items():
        config.use_cache, lora = False, peft.LoraConfig(r=rank or 1, target_modules=layers)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            model = peft.get_peft_model(model, lora) if rank else model
        batch = dict.fromkeys(("input_ids", "labels"), torch.ones(rows, tokens, dtype=torch.long))
        eager = estimate_of(model.train(), batch, "1TiB", "cuda").rows[0]
        print(f"{name}: {eager.total_bytes / 1e9:.1f} GB", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        LLAMA_8B.save_pretrained(folder)
        for memory in ("12GiB", "24GiB", "80GiB"):
            main(["estimate", folder, "--lora=32", "--bits=4", "--tokens=8192", "--memory", memory])


if __name__ == "__main__":
    accuracy()
    published()
