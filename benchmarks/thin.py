"""Python's share of a step, on a Llama with LoRA that is so thin that its kernels take no time."""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers as hf
from torch.nn import functional as F

import tracesplit
from benchmarks import peers
from benchmarks.memory import peak_of

VOCABULARY = 64


def thin_llama(layers: int = 32) -> Any:
    torch.manual_seed(0)
    config = hf.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=32,
        intermediate_size=86,
        num_attention_heads=2,
        vocab_size=VOCABULARY,
        use_cache=False,
    )
    model = hf.LlamaForCausalLM(config)
    return peft.inject_adapter_in_model(peft.LoraConfig(init_lora_weights=False), model).train()


def batch_of(length: int) -> dict[str, torch.Tensor]:
    """Two rows, of which the second is padded."""
    mask = torch.arange(length) < torch.tensor([[length], [length - 3]])
    return {"ids": torch.randint(VOCABULARY, (2, length)), "mask": mask}


def losses(model: Any) -> tuple[peers.Loss, peers.Loss]:
    """Returns a loss that can be traced, and one whose head picks its rows by a mask."""

    def whole(ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return model(ids, attention_mask=mask, labels=ids.masked_fill(~mask, -100)).loss

    def masked_head(ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        hidden = model.model(ids, attention_mask=mask).last_hidden_state
        return F.cross_entropy(model.lm_head(hidden[mask]), ids[mask])

    return whole, masked_head


def main(rounds: int) -> None:
    warnings.filterwarnings("ignore", message=".*runs live")
    model = thin_llama()
    whole, masked_head = losses(model)

    def step(run: peers.Loss, batch: dict[str, torch.Tensor]) -> float:
        model.zero_grad()
        start = time.perf_counter()
        run(**batch).backward()
        return time.perf_counter() - start

    longest = batch_of(48)
    budget = peak_of(lambda: step(masked_head, longest)) // 3
    runs: dict[str, Callable[..., torch.Tensor]] = {
        "eager": masked_head,
        "checkpoint": peers.checkpointed(masked_head, model, ("LlamaDecoderLayer",)),
        "traced whole": tracesplit.compile(whole, budget=budget),
        "untraceable head": tracesplit.compile(masked_head, budget=budget),
        'mode="live"': tracesplit.compile(masked_head, budget=budget, mode="live"),
        'mode="live", no limit': tracesplit.compile(masked_head, mode="live"),
    }
    first = [batch_of(length) for length in (40, 33, 48, 37, 44)]
    later = [batch_of(int(length)) for length in torch.randint(24, 49, (rounds,))]
    starts = {name: sum(step(run, batch) for batch in first) for name, run in runs.items()}
    times = [{name: step(run, batch) for name, run in runs.items()} for batch in later]
    eager = statistics.median(each["eager"] for each in times)
    print(f"Eager takes {eager * 1e3:.0f} ms.")
    for name, run in runs.items():
        low, median, high = statistics.quantiles(each[name] / each["eager"] for each in times)
        model.zero_grad()
        share = peak_of(lambda run=run: step(run, longest)) / budget
        print(
            f"{name}: {median:.2f} (quartiles {low:.2f} and {high:.2f}), "
            f"{share:.2f} of the budget, {starts[name]:.1f} s for the first five steps "
            f"({starts[name] / eager:.0f} eager steps)"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    main(parser.parse_args().rounds)
