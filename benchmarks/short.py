"""A benchmark of a few minutes for a new device. It downloads nothing, and needs only torch."""

import importlib.util
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from benchmarks import peers
from benchmarks.compare import Comparison, Workload


class Block(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def _plain_models(scale: int) -> Iterator[tuple[str, nn.Module, tuple[int, ...], str]]:
    width = 64 * scale
    layers = (nn.TransformerEncoderLayer(width, 4, 4 * width) for _ in range(8))
    yield "transformer", nn.Sequential(*layers), (width, 8, width), "TransformerEncoderLayer"
    channels = 8 * scale
    blocks = (
        Block(nn.Conv2d(channels, channels, 3, padding=1), nn.BatchNorm2d(channels), nn.ReLU())
        for _ in range(12)
    )
    yield "convnet", nn.Sequential(*blocks), (16 * scale, channels, 32, 32), "Block"
    blocks = (Block(nn.Linear(width, width), nn.GELU(), nn.Dropout(0.1)) for _ in range(12))
    yield "mlp", nn.Sequential(*blocks), (32 * width, width), "Block"


def _llama_with_lora(scale: int) -> tuple[nn.Module, dict[str, torch.Tensor]]:
    """Its rows are padded, to a length that is no multiple of 8."""
    import peft
    import transformers as hf

    widths = {"hidden_size": 128 * scale, "intermediate_size": 344 * scale}
    heads = {"num_attention_heads": 2 * scale, "num_key_value_heads": scale}
    config = hf.LlamaConfig(num_hidden_layers=4, vocab_size=512, use_cache=False, **widths, **heads)
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    ids = torch.randint(512, (4, 64 * scale - 3))
    mask = torch.arange(ids.shape[1]) < torch.tensor([[1], [0.5], [0.9], [0.7]]) * ids.shape[1]
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}
    return peft.get_peft_model(hf.LlamaForCausalLM(config), lora).train(), batch


def _workloads(device: str) -> Iterator[tuple[str, Workload]]:
    scale = 8 if device == "cuda" else 1
    if all(map(importlib.util.find_spec, ("peft", "transformers"))):
        model, batch = _llama_with_lora(scale)
        model.forward = torch.autocast(device, torch.bfloat16)(model.forward)
        batch = {name: tensor.to(device) for name, tensor in batch.items()}
        yield "llama with LoRA", Workload(model.to(device), batch, ("LlamaDecoderLayer",))
    for name, model, shape, block in _plain_models(scale):
        batch = {"input": torch.randn(shape, device=device)}
        yield name, Workload(model.to(device), batch, (block,), lambda y: y.square().mean())


def offloading(device: str, rounds: int = 5) -> list[dict[str, Any]]:
    """Returns the rows of eager, of checkpoints alone and on the host, and of tracesplit."""
    width, length = (1024, 4096) if device == "cuda" else (64, 256)
    layers = (
        nn.TransformerEncoderLayer(width, 8, 4 * width, 0.0, batch_first=True) for _ in range(32)
    )
    model = nn.Sequential(*layers).to(device).requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.requires_grad_("norm" in name)  # As under LoRA, the gradients are small.
    batch = {"input": torch.randn(1, length, width, device=device)}
    workload = Workload(model, batch, ("TransformerEncoderLayer",), lambda y: y.square().mean())
    comparison = Comparison(workload, device)
    by_block = peers.checkpointed(workload.loss, model, workload.blocks)
    comparison.add("checkpoint", by_block)

    def on_cpu(**batch: Any) -> torch.Tensor:
        with torch.autograd.graph.save_on_cpu(pin_memory=device == "cuda"):
            return by_block(**batch)

    theirs = comparison.add("checkpoint with save_on_cpu", on_cpu).peak
    comparison.add_tracesplit("with offload, at that peak", theirs, offload="16GiB")
    comparison.add_tracesplit("with offload, min", "min", offload="16GiB")
    comparison.add_tracesplit("min", "min")
    comparison.time(rounds)
    return comparison.results()


def results(device: str, rounds: int = 5) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Yields each model's name, with the rows of `checkpoint` and then of tracesplit."""
    for name, workload in _workloads(device):
        comparison = Comparison(workload, device)
        by_block = peers.checkpointed(workload.loss, workload.model, workload.blocks)
        theirs = comparison.add("checkpoint", by_block).peak
        comparison.add_tracesplit("at checkpoint's peak", theirs)
        comparison.add_tracesplit("min", "min")
        comparison.time(rounds)
        rows = comparison.results()[1:]
        for row in rows:
            row["limit_bytes"] = row["predicted_peak_bytes"] if row["budget"] == "min" else theirs
        yield name, rows
