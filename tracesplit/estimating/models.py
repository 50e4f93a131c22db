"""A transformers model on the meta device, built from its config alone, with LoRA if wanted."""

import copy
import math
import os
from typing import Any

import torch
from torch import Tensor, nn

_BLOCK = 64
"""bitsandbytes keeps one float32 scale for this many weights."""


def read_config(name: str) -> Any:
    """No code from the model's repository runs."""
    import transformers

    if name.startswith((".", "/")) and not os.path.exists(name):
        raise ValueError("There is no such folder.")
    return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def _auto_class(config: Any) -> Any:
    import transformers as hf

    choices: list[tuple[Any, Any, bool]] = [
        (hf.AutoModelForSeq2SeqLM, hf.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, True),
        (
            hf.AutoModelForMaskedLM,
            hf.MODEL_FOR_MASKED_LM_MAPPING,
            not vars(config).get("is_decoder"),
        ),
        (hf.AutoModelForCausalLM, hf.MODEL_FOR_CAUSAL_LM_MAPPING, not config.is_encoder_decoder),
        (hf.AutoModelForImageTextToText, hf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, True),
    ]
    for auto, configs, is_suitable in choices:
        if is_suitable and type(config) in configs:
            return auto
    raise ValueError(f"A {config.model_type} model does not train on text alone. Use estimate().")


def build(config: Any, dtype: torch.dtype, lora: int | None, bits: int | None) -> nn.Module:
    """The config's own choices of kernels and of quantization are left out.

    So is layer drop, since the step that has to fit is the one that skips no layer.
    """
    import peft

    config, auto = copy.deepcopy(config), _auto_class(config)
    for each in (config, config.get_text_config()):
        each.use_cache = False
        vars(each).update({key: 0.0 for key in vars(each) if key.endswith("layerdrop")})
    vars(config).pop("quantization_config", None)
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
    """Returns the limit of a table of positions. Rotary positions that are computed have none."""
    config = model.config.get_text_config()
    count = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if not count or count < 0 or getattr(config, "rope_parameters", None):
        return math.inf
    tables = (e for e in model.modules() if isinstance(e, nn.Embedding) and len(e.weight) == count)
    # Where the table has a row for padding, as RoBERTa's does, the positions start after it.
    return count - max((e.padding_idx + 1 for e in tables if e.padding_idx is not None), default=0)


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
