"""A transformers model on the meta device, built from its config alone, with LoRA if wanted."""

import math
from typing import Any

import torch
from torch import Tensor, nn

_SPARE_POSITIONS = 2
"""Some tables have this many more rows than positions."""
_BLOCK = 64
"""bitsandbytes keeps one float32 scale for this many weights."""


def build(name: str, dtype: torch.dtype, lora: int | None, bits: int | None) -> nn.Module:
    """No code from the model's repository runs, and no kernel that its config names is loaded."""
    import peft
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    for each in (config, config.get_text_config()):
        each.use_cache = False
    vars(config).pop("quantization_config", None)
    auto: Any = transformers.AutoModelForCausalLM
    if config.is_encoder_decoder:
        auto = transformers.AutoModelForSeq2SeqLM
    elif type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", False
    ):
        auto = transformers.AutoModelForMaskedLM
    elif type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(
            f"A {config.model_type} model is no language model. Use tracesplit.estimate."
        )
    with torch.device("meta"):
        own_choices = {"attn_implementation": None, "experts_implementation": None}
        model = auto.from_config(config, dtype=dtype, trust_remote_code=False, **own_choices)
        if lora is not None:
            model = peft.get_peft_model(model, peft.LoraConfig(r=lora, target_modules="all-linear"))
        for layer in list(model.modules()) if bits else ():
            if isinstance(layer, peft.tuners.lora.Linear):
                layer.base_layer = Linear4bit(layer.base_layer)
    return model.train()


def most_tokens(model: Any) -> float:
    """Returns the limit that a learned table of positions sets. Rotary positions set none."""
    config = model.config.get_text_config()
    count, tokens = getattr(config, "max_position_embeddings", None), config.vocab_size
    tables = {each.num_embeddings for each in model.modules() if isinstance(each, nn.Embedding)}
    is_learned = count and any(0 <= rows - count <= _SPARE_POSITIONS for rows in tables - {tokens})
    return count if count and is_learned else math.inf


def batch(rows: int, tokens: int) -> dict[str, Tensor]:
    """The rows are full, so they need no attention mask."""
    ids = torch.ones(rows, tokens, dtype=torch.long, device="cpu")
    return {"input_ids": ids, "labels": ids}


class Linear4bit(nn.Module):
    """Takes the memory of bitsandbytes' layer, which unpacks its whole weight in each pass."""

    def __init__(self, plain: Any) -> None:
        super().__init__()
        shape = plain.weight.shape  # GPT-2's layers hold their weights transposed.
        outputs, inputs = shape if isinstance(plain, nn.Linear) else reversed(shape)
        self.bias = plain.bias
        self.weight = plain.weight.new_empty(0)  # Some models ask for its dtype.
        self.register_buffer("packed", torch.empty(outputs, -(-inputs // 2), dtype=torch.uint8))
        self.register_buffer("scales", torch.empty(-(-inputs * outputs // _BLOCK)))

    def forward(self, x: Tensor) -> Tensor:
        product = _Product4bit.apply(x, self.packed)
        return product if self.bias is None else product + self.bias


class _Product4bit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.inputs = x.shape[-1]
        return x @ _unpacked(packed, x.dtype, ctx.inputs).t()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ _unpacked(ctx.saved_tensors[0], grad.dtype, ctx.inputs), None


def _unpacked(packed: Tensor, dtype: torch.dtype, inputs: int) -> Tensor:
    return packed[..., None].expand(-1, -1, 2).to(dtype).flatten(1)[:, :inputs]
