"""The model and the data that the examples share. Nothing is downloaded."""

import torch
import transformers as hf

WORDS = 256


def llama(layers: int = 3) -> hf.LlamaForCausalLM:
    torch.manual_seed(0)
    config = hf.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=32,
        intermediate_size=96,
        num_attention_heads=4,
        vocab_size=WORDS,
        attention_dropout=0.1,
        use_cache=False,
    )
    return hf.LlamaForCausalLM(config)


def texts(count: int, seed: int = 0) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(8, 48, (count,), generator=generator)
    return [torch.randint(3, WORDS, (length,), generator=generator) for length in lengths]


def collate(rows: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {
        "input_ids": ids,
        "attention_mask": (ids != 0).long(),
        "labels": ids.masked_fill(ids == 0, -100),
    }


def batches(count: int, seed: int = 0) -> torch.utils.data.DataLoader:
    return torch.utils.data.DataLoader(texts(4 * count, seed), batch_size=4, collate_fn=collate)
