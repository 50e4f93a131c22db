"""Workloads that cannot be traced whole: stock models with random weights, in training mode."""

import tempfile

import torch
import transformers as hf
from torch import nn

from benchmarks.compare import Workload
from benchmarks.raw_kernels import Gate, Norm, Rotation


def wav2vec2(small: bool) -> Workload:
    """With SpecAugment, which draws from NumPy, and without layer drop, so that steps are equal."""
    config = hf.Wav2Vec2Config(
        num_hidden_layers=3 if small else 12,
        hidden_size=32 if small else 256,
        intermediate_size=128 if small else 1024,
        num_attention_heads=4,
        conv_dim=(16 if small else 128,) * 7,
        layerdrop=0.0,
    )
    model = hf.Wav2Vec2ForCTC(config)
    model.freeze_feature_encoder()
    batch = {
        "input_values": torch.randn(8, 16000 * (1 if small else 6)),
        "labels": torch.randint(1, config.vocab_size, (8, 8 if small else 60)),
    }
    return Workload(model, batch, ("Wav2Vec2EncoderLayer",))


def gat(small: bool) -> Workload:
    from torch_geometric.nn.models import GAT

    nodes = 500 if small else 20000
    batch = {"x": torch.randn(nodes, 64), "edge_index": torch.randint(nodes, (2, 5 * nodes))}
    labels = torch.randint(10, (nodes,))

    def objective(logits: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(logits, labels.to(logits.device))

    return Workload(GAT(64, 128, 8, 10, heads=4, dropout=0.1), batch, ("GATConv",), objective)


def eager_experts(small: bool) -> Workload:
    config = hf.MixtralConfig(
        num_hidden_layers=3 if small else 8,
        hidden_size=64 if small else 256,
        intermediate_size=128 if small else 512,
        num_attention_heads=4,
        num_key_value_heads=4,
        num_local_experts=4,
        vocab_size=512,
        use_cache=False,
        experts_implementation="eager",
    )
    ids = torch.randint(512, (8, 64 if small else 512))
    batch = {"input_ids": ids, "labels": ids}
    return Workload(hf.MixtralForCausalLM(config), batch, ("MixtralDecoderLayer",))


def detr(small: bool) -> Workload:
    sizes = [16, 16, 32] if small else [64, 128, 256]
    backbone = hf.ResNetConfig(
        embedding_size=sizes[0], hidden_sizes=sizes, depths=[2, 2, 2], out_features=["stage3"]
    )
    width, layers, side = (32, 2, 96) if small else (128, 6, 320)
    config = hf.DetrConfig(
        backbone_config=backbone,
        d_model=width,
        encoder_ffn_dim=8 * width,
        decoder_ffn_dim=8 * width,
        encoder_layers=layers,
        decoder_layers=layers,
        num_labels=20,
    )
    labels = [
        {"class_labels": torch.randint(20, (count,)), "boxes": 0.2 + torch.rand(count, 4) / 4}
        for count in (3, 7, 1, 5)
    ]
    batch = {"pixel_values": torch.randn(4, 3, side, side), "labels": labels}
    blocks = "ResNetBottleNeckLayer", "DetrEncoderLayer", "DetrDecoderLayer"
    return Workload(hf.DetrForObjectDetection(config), batch, blocks)


def qwen2_5_vl(small: bool) -> Workload:
    width, layers, side = (64, 2, 8) if small else (256, 8, 24)
    sections = [each * width // 64 for each in (2, 3, 3)]
    text = {
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 512,
        "rope_parameters": {"rope_type": "default", "mrope_section": sections, "rope_theta": 1e4},
        "bos_token_id": 0,
        "eos_token_id": 0,
        "use_cache": False,
    }
    vision = {
        "depth": layers,
        "hidden_size": width // 2,
        "intermediate_size": 2 * width,
        "out_hidden_size": width,
        "num_heads": 4,
        "fullatt_block_indexes": [layers - 1],
    }
    config = hf.Qwen2_5_VLConfig(
        text_config=text,
        vision_config=vision,
        image_token_id=3,
        video_token_id=4,
        vision_start_token_id=5,
        vision_end_token_id=6,
    )
    ids = torch.randint(10, 512, (4, 16 * side))
    ids[:, 0], ids[:, 1 : 1 + side * side // 4] = 5, 3
    batch = {
        "input_ids": ids,
        "labels": ids,
        "mm_token_type_ids": (ids == 3).int(),
        "pixel_values": torch.randn(4 * side * side, 3 * 2 * 14 * 14),
        "image_grid_thw": torch.tensor([[1, side, side]] * 4),
    }
    blocks = "Qwen2_5_VLVisionBlock", "Qwen2_5_VLDecoderLayer"
    return Workload(hf.Qwen2_5_VLForConditionalGeneration(config), batch, blocks)


def trl_masked_head(small: bool) -> Workload:
    """TRL's head picks its rows by a mask where it has Triton. This takes that branch."""
    import trl.trainer.utils

    from benchmarks.workloads import llama
    from examples import with_trl

    trl.trainer.utils._use_triton = lambda device: True
    workload = llama(small, vocabulary=4096)
    trainer = with_trl.lora(workload.model, tempfile.mkdtemp(), activation_checkpointing=False)
    ids = workload.batch["input_ids"][:4]
    mask = torch.arange(ids.shape[1]) < torch.tensor([[1], [0.5], [0.9], [0.7]]) * ids.shape[1]
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}
    return Workload(trainer.model, batch | {"fused_lm_head": True}, workload.blocks)


class RawBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.gate = nn.Linear(width, 4 * width), nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = Norm.apply(x)
        return x + self.down(Gate.apply(Rotation.apply(self.up(normed)), self.gate(normed)))


def raw_kernels(small: bool) -> Workload:
    """Only the program's own checkpoints allow these kernels to be rerun."""
    width = 32 if small else 256
    model = nn.Sequential(nn.Linear(width, width), *(RawBlock(width) for _ in range(12)))
    batch = {"input": torch.randn(16 * width, width)}
    return Workload(
        model, batch, ("RawBlock",), lambda y: y.square().mean(), keeps_checkpoints=True
    )


WORKLOADS = {
    each.__name__: each
    for each in (wav2vec2, detr, qwen2_5_vl, eager_experts, gat, trl_masked_head, raw_kernels)
}
