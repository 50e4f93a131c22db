"""The model and the data that the examples share. Nothing is downloaded."""

import tokenizers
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


def tokenizer() -> hf.PreTrainedTokenizerFast:
    """It knows the words "w3" to "w255"."""
    names = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(3, WORDS))]
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({n: i for i, n in enumerate(names)}, "<pad>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def sentences(count: int, seed: int = 0) -> list[str]:
    return [" ".join(f"w{word}" for word in row.tolist()) + " " for row in texts(count, seed)]
