"""QLoRA with bitsandbytes and PEFT: `python -m examples.with_qlora`."""

import tempfile

import peft
import torch
import transformers as hf

from examples import loop, tiny


def quantized(model: hf.PreTrainedModel, bits: int = 4, **preparation: bool) -> peft.PeftModel:
    """Loads the model in 4 or 8 bits, and adds adapters."""
    four_bits = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    config = hf.BitsAndBytesConfig(load_in_8bit=bits == 8, load_in_4bit=bits == 4, **four_bits)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        base = type(model).from_pretrained(folder, quantization_config=config, device_map="cpu")
    base = peft.prepare_model_for_kbit_training(base, **preparation)
    lora = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.05)
    return peft.get_peft_model(base, lora).train()


def train(wrap=loop.COMPILE) -> loop.Run:
    model, batches = wrap(quantized(tiny.llama(layers=6))), iter(tiny.batches(loop.STEPS))

    def loss() -> torch.Tensor:
        return model(**next(batches)).loss

    return loop.train(model, loss)


if __name__ == "__main__":
    print(train())
