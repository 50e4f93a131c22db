"""QLoRA with bitsandbytes and PEFT: `python -m examples.live_qlora`.

The 4-bit matmul is a custom Function, which runs again only because `recompute` names it.
"""

import functools
import tempfile

import peft
import torch
import transformers as hf
from bitsandbytes.autograd._functions import MatMul4Bit

from examples import loop, tiny

COMPILE = functools.partial(loop.COMPILE, recompute=[MatMul4Bit])


def train(wrap=COMPILE) -> loop.Run:
    four_bits = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    with tempfile.TemporaryDirectory() as folder:
        tiny.llama(layers=6).save_pretrained(folder)
        base = hf.AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=four_bits, device_map="cpu"
        )
    model = wrap(peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear")))
    batches = iter(tiny.batches(loop.STEPS))

    def loss() -> torch.Tensor:
        return model(**next(batches)).loss

    return loop.train(model, loss)


if __name__ == "__main__":
    print(train())
