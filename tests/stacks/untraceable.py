"""Stock code that the tracer refuses. Each entry gives a model, a loss, and a maker of batches."""

import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

SMALL = {"hidden_size": 32, "intermediate_size": 96, "num_attention_heads": 2}
TEXT = SMALL | {"num_hidden_layers": 6, "num_key_value_heads": 2, "vocab_size": 64}


def own_loss(model, **batch):
    return model(**batch).loss


def tokens(rows=4, length=96):
    ids = torch.randint(10, 60, (rows, length + int(torch.randint(16, ()))))
    return {"input_ids": ids, "labels": ids}


def wav2vec2():
    config = hf.Wav2Vec2Config(
        **SMALL,
        num_hidden_layers=6,
        conv_dim=(16,) * 4,
        conv_stride=(5, 2, 2, 2),
        conv_kernel=(10, 3, 3, 3),
        num_conv_pos_embeddings=16,
        num_conv_pos_embedding_groups=2,
    )

    def batch():
        samples = 4000 + 40 * int(torch.randint(20, ()))
        labels = torch.randint(1, 32, (4, 12))
        labels[0, 8:] = -100
        return {"input_values": torch.randn(4, samples), "labels": labels}

    return hf.Wav2Vec2ForCTC(config), own_loss, batch


def whisper():
    sizes = {"layers": 4, "attention_heads": 2, "ffn_dim": 128}
    config = hf.WhisperConfig(
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
        decoder_start_token_id=1,
        d_model=32,
        vocab_size=64,
        num_mel_bins=16,
        max_source_positions=150,
        apply_spec_augment=True,
        mask_time_prob=0.2,
    )

    def batch():
        return {"input_features": torch.randn(4, 16, 300), "labels": tokens(4, 16)["labels"]}

    return hf.WhisperForConditionalGeneration(config), own_loss, batch


def qwen2_vl():
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}
    config = hf.Qwen2VLConfig(
        text_config=TEXT | {"rope_parameters": rope, "bos_token_id": 0, "eos_token_id": 0},
        vision_config={"depth": 3, "embed_dim": 32, "hidden_size": 32, "num_heads": 2}
        | {"patch_size": 4},
        image_token_id=3,
        video_token_id=4,
        vision_start_token_id=5,
        vision_end_token_id=6,
    )

    def batch():
        side = 2 * int(torch.randint(4, 7, ()))
        ids = tokens(2)["input_ids"]
        ids[:, 0], ids[:, 1 : 1 + side * side // 4] = 5, 3
        return {
            "input_ids": ids,
            "labels": ids,
            "mm_token_type_ids": (ids == 3).int(),
            "pixel_values": torch.randn(2 * side * side, 3 * 2 * 4 * 4),
            "image_grid_thw": torch.tensor([[1, side, side]] * 2),
        }

    return hf.Qwen2VLForConditionalGeneration(config), own_loss, batch


def smolvlm():
    config = hf.SmolVLMConfig(
        text_config=TEXT | {"model_type": "llama", "pad_token_id": 0},
        vision_config=SMALL | {"num_hidden_layers": 3, "image_size": 64, "patch_size": 8},
        image_token_id=3,
        pad_token_id=0,
    )

    def batch():
        ids = tokens(2)["input_ids"]
        ids[:, 1:17] = 3
        return {"input_ids": ids, "labels": ids, "pixel_values": torch.randn(2, 1, 3, 64, 64)}

    return hf.SmolVLMForConditionalGeneration(config), own_loss, batch


def eager_experts():
    config = hf.MixtralConfig(**TEXT, num_local_experts=4, experts_implementation="eager")
    return hf.MixtralForCausalLM(config), own_loss, tokens


def _detection():
    def objects():
        count = int(torch.randint(1, 5, ()))
        return {"class_labels": torch.randint(3, (count,)), "boxes": 0.2 + torch.rand(count, 4) / 4}

    return {"pixel_values": torch.randn(2, 3, 128, 128), "labels": [objects(), objects()]}


_BACKBONE = {"embedding_size": 8, "hidden_sizes": [16, 16, 32, 32], "depths": [2, 2, 2, 2]}
_DETECTOR = {"d_model": 32, "num_labels": 3, "num_queries": 20} | {
    f"{side}_{key}": n
    for side in ("encoder", "decoder")
    for key, n in {"attention_heads": 2, "ffn_dim": 64}.items()
}


def detr():
    backbone = hf.ResNetConfig(**_BACKBONE, out_features=["stage2"])
    config = hf.DetrConfig(
        **_DETECTOR, backbone_config=backbone, encoder_layers=3, decoder_layers=3
    )
    return hf.DetrForObjectDetection(config), own_loss, _detection


def rt_detr():
    config = hf.RTDetrConfig(
        **_DETECTOR,
        backbone_config=hf.RTDetrResNetConfig(**_BACKBONE, out_indices=[2, 3, 4]),
        encoder_in_channels=[16, 32, 32],
        encoder_hidden_dim=32,
        decoder_in_channels=[32] * 3,
        decoder_layers=2,
        num_denoising=8,
    )
    return hf.RTDetrForObjectDetection(config), own_loss, _detection


def _graph(kind, **options):
    from torch_geometric.nn import models

    def batch():
        nodes = 500 + int(torch.randint(100, ()))
        edges = torch.randint(nodes, (2, 3 * nodes))
        return {"x": torch.randn(nodes, 16), "edges": edges, "y": torch.randint(4, (nodes,))}

    model = getattr(models, kind)(16, 64, 8, 4, dropout=0.1, **options)
    return model, lambda model, x, edges, y: F.cross_entropy(model(x, edges), y), batch


def gcn():
    return _graph("GCN")


def gat():
    return _graph("GAT", heads=4)


def packed_lstm():
    def loss(model, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(model(packed)[0])[0].square().mean()

    def batch():
        return {"x": torch.randn(16, 32, 16), "lengths": torch.randint(6, 17, (32,))}

    return nn.LSTM(16, 32, 3, dropout=0.1), loss, batch


class Field(nn.Module):
    def __init__(self, depth):
        super().__init__()
        layers = [part for _ in range(depth) for part in (nn.Linear(32, 32), nn.Softplus())]
        self.net, self.nfe = nn.Sequential(*layers, nn.Linear(32, 32)), 0

    def forward(self, t, y):
        self.nfe += 1
        return self.net(y)


def _ode(solver, depth):
    import torchdiffeq

    def loss(model, y):
        times = torch.tensor([0.0, 2.0])
        return getattr(torchdiffeq, solver)(model, y, times, rtol=1e-5)[-1].square().mean()

    return Field(depth), loss, lambda: {"y": torch.randn(256, 32)}


def adaptive_ode():
    return _ode("odeint", 2)


def adjoint_ode():
    return _ode("odeint_adjoint", 12)


def meta_tensors():
    from monai.data import MetaTensor
    from monai.losses import DiceCELoss
    from monai.networks.nets import UNet

    def batch():
        image, label = torch.randn(2, 1, 64, 64), torch.randint(2, (2, 1, 64, 64))
        return {"x": MetaTensor(image, meta={"id": 1}), "y": MetaTensor(label)}

    model = UNet(2, 1, 2, (16, 16, 32), (1, 2), num_res_units=3)
    criterion = DiceCELoss(to_onehot_y=True, softmax=True)
    return model, lambda model, x, y: criterion(model(x), y), batch


def layer_drop():
    sizes = {"hidden_size": 32, "word_embed_proj_dim": 32, "ffn_dim": 128, "vocab_size": 64}
    config = hf.OPTConfig(**sizes, num_hidden_layers=8, num_attention_heads=2, layerdrop=0.3)

    def batch():
        return dict.fromkeys(("input_ids", "labels"), torch.randint(64, (4, 48)))

    config.use_cache = False
    return hf.OPTForCausalLM(config), own_loss, batch


def stored_item():
    def loss(model, x):
        value = model(x).square().mean()
        model.latest = value.item()
        return value

    layers = [part for _ in range(8) for part in (nn.Linear(32, 32), nn.GELU())]
    return nn.Sequential(*layers), loss, lambda: {"x": torch.randn(512, 32)}


PROGRAMS = {
    each.__name__: each
    for each in (
        *(wav2vec2, whisper, qwen2_vl, smolvlm, eager_experts, detr, rt_detr, gcn, gat),
        *(packed_lstm, adaptive_ode, adjoint_ode, meta_tensors, layer_drop, stored_item),
    )
}
