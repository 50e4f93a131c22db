"""Trains a GPT on Python's own documentation: eagerly, with checkpointing and with tracesplit.

python -m examples.demo                         # a small GPT on bytes, with no download
python -m examples.demo distilbert/distilgpt2   # a model from the Hugging Face Hub, or a folder
"""

import argparse
import copy
import statistics
import time
from pydoc_data.topics import topics

import torch
import transformers as hf
from torch import nn
from tqdm import tqdm

import tracesplit
from benchmarks.memory import peak_of
from benchmarks.peers import checkpointed

LENGTH = 256


def load(name: str | None) -> tuple[nn.Module, torch.Tensor]:
    text = "\n".join(topics.values())
    if name is None:
        config = hf.GPT2Config(
            vocab_size=256, n_positions=LENGTH, n_embd=128, n_layer=6, n_head=4, eos_token_id=0
        )
        config.bos_token_id = 0
        return hf.GPT2LMHeadModel(config), torch.tensor(list(text.encode()))
    tokens = hf.AutoTokenizer.from_pretrained(name)(text).input_ids
    return hf.AutoModelForCausalLM.from_pretrained(name), torch.tensor(tokens)


def train(label, model, wrap, batches, learning_rate):
    """Returns the largest peak, the median step time, the last loss and the last gradients."""
    run = wrap(lambda ids: model(ids, labels=ids, use_cache=False).loss, model)
    optimizer = torch.optim.AdamW(model.train().parameters(), learning_rate)
    torch.manual_seed(0)
    peaks, times, losses = [], [], []

    def step(ids: torch.Tensor) -> None:
        start = time.perf_counter()
        loss = run(ids)
        loss.backward()
        times.append(time.perf_counter() - start)
        losses.append(loss.item())

    progress = tqdm(batches, desc=f"{label:<10}")
    for ids in progress:
        optimizer.zero_grad()
        peaks.append(peak_of(lambda ids=ids: step(ids)))
        optimizer.step()
        progress.set_postfix(loss=f"{losses[-1]:.3f}")
    return max(peaks), statistics.median(times), losses[-1], [p.grad for p in model.parameters()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", help="a causal language model's name or folder")
    parser.add_argument("--steps", type=int, help="default: 15, or 5 for a named model")
    options = parser.parse_args()
    hf.logging.set_verbosity_error()
    torch.manual_seed(0)
    model, tokens = load(options.model)
    steps, rows, rate = (5, 4, 5e-5) if options.model else (15, 8, 1e-3)
    starts = torch.randint(len(tokens) - LENGTH, (options.steps or steps, rows, 1))
    batches = list(tokens[starts + torch.arange(LENGTH)])
    layers = max((m for m in model.modules() if isinstance(m, nn.ModuleList)), key=len)
    blocks, results = (type(layers[0]).__name__,), {}
    runners = {
        "eager": lambda loss, _: loss,
        "checkpoint": lambda loss, own: checkpointed(loss, own, blocks),
        "tracesplit": lambda loss, _: tracesplit.compile(loss, budget=results["checkpoint"][0]),
    }
    for label, wrap in runners.items():
        results[label] = train(label, copy.deepcopy(model), wrap, batches, rate)

    print("\ntracesplit's budget is checkpoint's peak.\n")
    print(f"{'':<12}{'peak':>10}{'step':>9}{'loss':>8}  gradients at the last step")
    for label, (peak, seconds, loss, grads) in results.items():
        apart = max((a - b).abs().max() for a, b in zip(grads, results["eager"][3], strict=True))
        verdict = f"differ from eager's by {apart:.1e}" if apart else "identical to eager's"
        print(f"{label:<12}{peak / 2**20:>6.0f} MiB{seconds:>7.2f} s{loss:>8.3f}  {verdict}")


if __name__ == "__main__":
    main()
