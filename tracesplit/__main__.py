"""The command line: `tracesplit estimate MODEL`, or `python -m tracesplit estimate MODEL`."""

import argparse
import dataclasses
import importlib.util
import json
import logging
import pkgutil
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from tracesplit.api.estimates import estimate_call
from tracesplit.estimating import Context, Estimate, models
from tracesplit.ir.loader import no_collections
from tracesplit.options import parse_size
from tracesplit.tracer import Call

_TOKENS, _LEAST_MEMORY = 2048, 1024
_OPTIMIZERS = {
    "adamw": "torch.optim:AdamW",
    "adam": "torch.optim:Adam",
    "adafactor": "torch.optim:Adafactor",
    "sgd": "torch.optim:SGD",
    "adamw8bit": "bitsandbytes.optim:AdamW8bit",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> Any:
        self.exit(2, f"tracesplit: {message}\n")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number.")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="tracesplit")
    summary = "Estimates whether a training step of a transformers model fits on a GPU."
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("estimate", help=summary, description=summary).add_argument
    add("model", help="a name on the Hugging Face Hub, or a folder with a config.json")
    add("--memory", default="24GiB", help="the GPU's memory (default: %(default)s)")
    add("--tokens", type=_count, help=f"the length of each row (default: up to {_TOKENS})")
    add("--batch", type=_count, default=1, help="the number of rows (default: %(default)s)")
    add("--lora", type=_count, metavar="RANK", help="train LoRA on all linear layers")
    add("--bits", type=int, choices=[4], help="quantize the frozen layers, as QLoRA does")
    add("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    add("--optimizer", type=str.lower, default="adamw", choices=_OPTIMIZERS)
    add("--json", action="store_true", help="print the same as JSON")
    return parser


def _estimate(given: argparse.Namespace) -> Estimate:
    memory = parse_size("--memory", given.memory)
    if memory < _LEAST_MEMORY:
        raise ValueError(
            f"--memory {given.memory} is only {memory} bytes. Add a unit, as in 24GiB."
        )
    if given.bits and not given.lora:
        raise ValueError("Weights in 4 bits are frozen, so --bits needs --lora.")
    if not all(map(importlib.util.find_spec, ("transformers", "peft"))):
        raise ValueError(
            "This command needs transformers and peft: pip install 'tracesplit[estimate]'"
        )
    config = models.read_config(given.model)
    model = models.build(config, getattr(torch, given.dtype), given.lora, given.bits)
    most = models.most_tokens(model)
    tokens = given.tokens or int(min(_TOKENS, most))
    if tokens > most:
        raise ValueError(f"It has only {most:,} positions, so it cannot take {tokens:,} tokens.")
    call = Call((), models.batch(given.batch, tokens), model)
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = pkgutil.resolve_name(_OPTIMIZERS[given.optimizer])(trained)
    context = Context(tokens, "input_ids.shape[1]", most)
    estimate = estimate_call(call, memory, "cuda", optimizer, {"outputs": ["loss"]}, context)
    step = f"The batch is {given.batch} by {tokens:,} tokens, in {given.dtype}."
    step += f" {type(optimizer).__name__} trains {sum(map(torch.numel, trained)):,} weights."
    if hasattr(config, "quantization_config"):
        step += " The checkpoint's own quantization is left out."
    return dataclasses.replace(estimate, assumptions=(step, *estimate.assumptions))


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 if it has answered, whether or not the model fits."""
    given = _parser().parse_args(arguments)
    logging.disable(logging.WARNING)  # Libraries warn about this machine, which will not train.
    try:
        with warnings.catch_warnings(action="ignore"), no_collections():
            estimate = _estimate(given)
    except Exception as error:  # A config can make a model's code raise anything.
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        print(f"tracesplit: Cannot estimate {given.model}: {cause}", file=sys.stderr)
        return 1
    finally:
        logging.disable(logging.NOTSET)
    print(json.dumps(estimate.to_dict(), indent=2) if given.json else estimate)
    return 0


if __name__ == "__main__":
    sys.exit(main())
