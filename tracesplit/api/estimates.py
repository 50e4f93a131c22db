"""`estimate`: whether a step would fit on a device that this machine need not have."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from tracesplit.api.functions import plain_call
from tracesplit.estimating import Context, Estimate, Question, Target, estimated
from tracesplit.options import Options, parse_size
from tracesplit.tracer import Call
from tracesplit.training import check_arguments

_OPTIONS = ("outputs", "save", "recompute", "offload", "max_grad_norm")


def estimate(
    target: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    memory: int | str,
    device: torch.device | str = "cuda",
    optimizer: Optimizer | None = None,
    **options: Any,
) -> Estimate:
    """Estimates a training step of `target(*args, **kwargs)` on a device with this much `memory`.

    The step is only traced, so the target may be on the meta device, and no GPU is needed. With an
    `optimizer`, the step is that of `train_step`. The options are `outputs`, `save`, `recompute`,
    `offload` and `max_grad_norm`.
    """
    call = plain_call(target, args, kwargs)
    return estimate_call(
        call, parse_size("memory", "" if memory is None else memory), device, optimizer, options
    )


def estimate_call(
    call: Call,
    memory: int,
    device: torch.device | str,
    optimizer: Optimizer | None,
    given: dict[str, Any],
    context: Context | None = None,
) -> Estimate:
    for name in given.keys() - set(_OPTIONS):
        raise TypeError(f"estimate has no option {name}. It takes {', '.join(_OPTIONS)}.")
    own = dict(given)
    max_norm = own.pop("max_grad_norm", None)
    if optimizer is not None or max_norm is not None:
        check_arguments(optimizer, max_norm)
    options, target = Options.parse(own), Target.of(device, memory)
    clips = max_norm is not None
    return estimated(Question(call, target, optimizer, clips, options, given, context))
