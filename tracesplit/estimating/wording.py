"""The sentences of an estimate, and its line of code."""

import json

from tracesplit.estimating.devices import CONTEXT, Target
from tracesplit.estimating.plans import MARGIN
from tracesplit.estimating.results import Row
from tracesplit.kernels.availability import SPLITTING
from tracesplit.limits import format_bytes


def spelled(nbytes: int, room: int) -> str | int:
    """Rounds down to whole GiB or MiB, if that loses at most a hundredth of `room`."""
    for unit, name in ((2**30, "GiB"), (2**20, "MiB")):
        if nbytes >= unit and nbytes % unit <= room / 100:
            return f"{nbytes // unit}{name}"
    return nbytes


def code(row: Row, has_optimizer: bool) -> str:
    options = "".join(f", {name}={_literal(value)}" for name, value in (row.options or {}).items())
    if has_optimizer:
        return f"step = tracesplit.train_step(model, optimizer{options})"
    return f"model = tracesplit.compile(model{options})"


def _literal(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, type):
        return value.__name__
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


def assumptions(target: Target, budget: int, host: int, clips: bool) -> tuple[str, ...]:
    everywhere = (
        "Sizes are those at the step's peak, when only some gradients exist.",
        f"A step fits if it leaves {MARGIN:.0%} of what its activations may take.",
        "Times come from the ops' shapes, and leave out the optimizer's own.",
        f"Eager has no checkpoints. Gradients are {'clipped' if clips else 'not clipped'}.",
    )
    if not target.is_cuda:
        return f"Tensors may take all {format_bytes(budget)}. Nothing is offloaded.", *everywhere
    return (
        f"Tensors may take {format_bytes(max(budget, 0))} of {format_bytes(target.memory)}. CUDA "
        f"takes {format_bytes(CONTEXT)}, and fragmentation {SPLITTING:.0%} of what the weights and "
        "state leave.",
        "The GPU has fused attention, as from Ampere on. "
        f"The host has {format_bytes(host)} for offloading.",
        *everywhere,
    )
