"""The sentences of an estimate, and its line of code."""

import json

from torch import nn

from tracesplit.estimating.devices import CONTEXT, Target
from tracesplit.estimating.plans import MARGIN
from tracesplit.estimating.results import Row
from tracesplit.kernels.availability import SPLITTING
from tracesplit.limits import format_bytes

OTHER_PATH = "Beyond {:,} tokens the model takes another path. Ask with more --tokens to see it."
CONVOLUTIONS = "A convolution's workspace is as large as its tensors. cuDNN may take more."


def spelled(nbytes: int, room: int) -> str | int:
    """Rounds down to whole GiB or MiB, if that loses at most a hundredth of `room`."""
    for unit, name in ((2**30, "GiB"), (2**20, "MiB")):
        if nbytes >= unit and nbytes % unit <= room / 100:
            return f"{nbytes // unit}{name}"
    return nbytes


def code(row: Row, target: object, optimizer: object) -> str:
    name = "model" if isinstance(target, nn.Module) else getattr(target, "__name__", "")
    name = name if name.isidentifier() else "function"
    options = "".join(f", {key}={_literal(value)}" for key, value in (row.options or {}).items())
    if optimizer is not None:
        return f"step = tracesplit.train_step({name}, optimizer{options})"
    return f"{name} = tracesplit.compile({name}{options})"


def _literal(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, type):
        return value.__name__
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


def assumptions(target: Target, budget: int, host: int, clips: bool) -> tuple[str, ...]:
    everywhere = (
        f"A step fits only if its activations and gradients could grow by {MARGIN:.0%}.",
        "Sizes are at the peak, when few gradients may exist. Activations include temporaries.",
        "Times come from the ops' shapes, and leave out the optimizer's own time.",
        f"Eager runs without checkpoints. Gradients are {'clipped' if clips else 'not clipped'}.",
    )
    share = f"The total may be {format_bytes(max(budget, 0))} of {format_bytes(target.memory)}."
    if not target.is_cuda:
        return f"{share} Nothing is offloaded.", *everywhere
    return (
        f"{share} CUDA itself takes {format_bytes(CONTEXT)}.",
        f"Of the memory beside the weights and state, {SPLITTING:.0%} is kept for fragmentation.",
        "The GPU has fused attention, as from Ampere on. "
        f"The host has {format_bytes(host)} for offloading.",
        *everywhere,
    )
