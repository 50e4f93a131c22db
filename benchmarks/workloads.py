"""The workloads: stock models with random weights, in training mode, with dropout on."""

from typing import Any

import torch
import transformers as hf
from torch import nn
from torch.utils._pytree import tree_map_only

from benchmarks import untraceable
from benchmarks.compare import Workload
from examples import inner_gradients


def _tokens(vocabulary: int, *shape: int) -> dict[str, Any]:
    ids = torch.randint(vocabulary, shape)
    return {"input_ids": ids, "labels": ids}


def llama(small: bool, vocabulary: int = 512) -> Workload:
    config = hf.LlamaConfig(
        num_hidden_layers=3 if small else 16,
        hidden_size=64 if small else 256,
        intermediate_size=172 if small else 688,
        num_attention_heads=4,
        vocab_size=vocabulary,
        use_cache=False,
    )
    batch = _tokens(vocabulary, 8, 64 if small else 512)
    return Workload(hf.LlamaForCausalLM(config), batch, ("LlamaDecoderLayer",))


def distilgpt2(small: bool, rows: int = 2) -> Workload:
    sizes = {"n_layer": 3, "n_embd": 48, "vocab_size": 256} if small else {"n_layer": 6}
    config = hf.GPT2Config(**sizes, use_cache=False, bos_token_id=0, eos_token_id=0)
    batch = _tokens(config.vocab_size, rows, 64 if small else 512)
    return Workload(hf.GPT2LMHeadModel(config), batch, ("GPT2Block",))


def distilbert(small: bool) -> Workload:
    sizes = {"n_layers": 3, "dim": 48, "hidden_dim": 192, "vocab_size": 256} if small else {}
    config, length = hf.DistilBertConfig(**sizes), 32 if small else 256
    lengths = torch.linspace(length // 2, length, 8).long()
    batch = {
        "input_ids": torch.randint(config.vocab_size, (8, length)),
        "attention_mask": (torch.arange(length) < lengths[:, None]).long(),
        "labels": torch.randint(2, (8,)),
    }
    return Workload(hf.DistilBertForSequenceClassification(config), batch, ("TransformerBlock",))


def _images(count: int, side: int) -> dict[str, Any]:
    return {
        "pixel_values": torch.randn(count, 3, side, side),
        "labels": torch.randint(10, (count,)),
    }


def resnet50(small: bool) -> Workload:
    sizes = {"depths": [2, 2], "hidden_sizes": [32, 64], "embedding_size": 8} if small else {}
    model = hf.ResNetForImageClassification(hf.ResNetConfig(**sizes, num_labels=1000))
    return Workload(model, _images(16, 64 if small else 224), ("ResNetBottleNeckLayer",))


def vit(small: bool) -> Workload:
    config = hf.ViTConfig(
        num_hidden_layers=3 if small else 12,
        hidden_size=48 if small else 192,
        intermediate_size=192 if small else 768,
        num_attention_heads=3,
        image_size=64 if small else 224,
        hidden_dropout_prob=0.1,
        num_labels=10,
    )
    batch = _images(32, config.image_size)
    return Workload(hf.ViTForImageClassification(config), batch, ("ViTLayer",))


def t5_small(small: bool) -> Workload:
    sizes = {"num_layers": 2, "d_model": 32, "d_kv": 8, "d_ff": 128, "vocab_size": 256}
    config = hf.T5Config(**(sizes if small else {}), decoder_start_token_id=0, use_cache=False)
    batch = {
        "input_ids": torch.randint(config.vocab_size, (4, 64 if small else 256)),
        "labels": torch.randint(config.vocab_size, (4, 16 if small else 64)),
    }
    return Workload(hf.T5ForConditionalGeneration(config), batch, ("T5Block",))


def unet(small: bool) -> Workload:
    from diffusers import UNet2DModel

    model = UNet2DModel(
        block_out_channels=(8, 16, 16) if small else (32, 64, 128),
        down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
        layers_per_block=1 if small else 2,
        norm_num_groups=4 if small else 16,
        dropout=0.1,
    )
    side = 32 if small else 64
    batch = {"sample": torch.randn(8, 3, side, side), "timestep": torch.randint(1000, (8,))}
    noise = torch.randn(8, 3, side, side)

    def objective(output: Any) -> torch.Tensor:
        return nn.functional.mse_loss(output.sample, noise.to(output.sample.device))

    return Workload(model, batch, ("ResnetBlock2D", "Attention"), objective)


def distilgpt2_8x512(small: bool) -> Workload:
    return distilgpt2(small, rows=8)


def llama_lora(small: bool) -> Workload:
    import peft

    workload = llama(small, vocabulary=32000)
    peft.inject_adapter_in_model(peft.LoraConfig(init_lora_weights=False), workload.model)
    return workload


def qlora(small: bool) -> Workload:
    from examples.with_qlora import quantized

    workload = llama(small)
    workload.model = quantized(workload.model, use_gradient_checkpointing=False)
    workload.batch = _tokens(512, 4, 64 if small else 256)
    return workload


def basic_unet(small: bool, rows: int = 3) -> Workload:
    from monai.networks.nets import BasicUNet

    side, features = (32, (4, 4, 8, 8, 8, 4)) if small else (64, (32, 32, 64, 128, 256, 32))
    labels = torch.randint(2, (rows, side, side, side))

    def objective(logits: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(logits, labels.to(logits.device))

    batch = {"x": torch.randn(rows, 1, side, side, side)}
    return Workload(BasicUNet(features=features), batch, ("TwoConv",), objective)


def one_volume(small: bool) -> Workload:
    return basic_unet(small, rows=1)


def pinn(small: bool) -> Workload:
    points = torch.rand(256 if small else 16384, 2, requires_grad=True)
    return Workload(
        inner_gradients.Burgers(width=128, depth=8), {"points": points}, ("Block",), _itself
    )


def gradient_penalty(small: bool) -> Workload:
    points = torch.randn(256 if small else 16384, 32, requires_grad=True)
    return Workload(
        inner_gradients.Penalty(width=256, depth=8), {"points": points}, ("Block",), _itself
    )


def _itself(loss: torch.Tensor) -> torch.Tensor:
    return loss


FLOORS = {each.__name__: each for each in (basic_unet, one_volume, pinn, gradient_penalty)}
UNTRACEABLE = untraceable.WORKLOADS
WIDE_HEADS = {each.__name__: each for each in (distilgpt2_8x512, llama_lora)}
QUANTIZED = {qlora.__name__: qlora}
WORKLOADS = {
    each.__name__: each for each in (llama, distilgpt2, distilbert, resnet50, vit, t5_small, unet)
}


def build(name: str, small: bool = False, device: torch.device | str = "cpu") -> Workload:
    torch.manual_seed(0)
    workload = (WORKLOADS | WIDE_HEADS | UNTRACEABLE | FLOORS | QUANTIZED)[name](small)
    workload.model.to(device).train()
    workload.batch = tree_map_only(torch.Tensor, lambda t: t.to(device), workload.batch)
    return workload
