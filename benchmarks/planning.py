"""Time and memory to trace and plan a Llama of 8B parameters on the meta device."""

import resource
import sys
import time

import torch
import transformers as hf

import tracesplit


def plan(layers: int) -> tuple[float, tracesplit.Split]:
    config = hf.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=4096,
        intermediate_size=14336,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
        use_cache=False,
    )
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(config).bfloat16()
    ids = torch.randint(config.vocab_size, (1, 4096))
    start = time.perf_counter()
    split = tracesplit.split(model, (ids,), {"labels": ids}, device="cpu", budget="min")
    return time.perf_counter() - start, split


def main() -> None:
    for layers in map(int, sys.argv[1:] or (32, 320)):
        seconds, split = plan(layers)
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"{layers} layers: {seconds:.1f} s, process at most {resident:.2f} GiB, {split}")


if __name__ == "__main__":
    main()
