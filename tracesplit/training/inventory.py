"""Counts what a `train_step` holds for good, and what its optimizer takes for a moment."""

import collections
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tracesplit import compat, progress, tracer
from tracesplit.kernels.devices import CPU, rounded
from tracesplit.limits import Limit
from tracesplit.options import Options, Training, Way
from tracesplit.planner import planning, shrunk
from tracesplit.tracer import Call
from tracesplit.training import optimizers
from tracesplit.training.sizes import OptimizerSizes, bytes_by_device, settings_of, state_of

_BATCH = 0.01
"""The share of the parameters and the state that small gradients may take while they wait."""
_COPIES_OF_A_NORM = 4


class Inventory(NamedTuple):
    training: Training
    parameters: list[Tensor]
    """The optimizer's parameters, in the order of the model's `parameters()`."""
    devices: list[torch.device]
    allocated: int
    """The part of the parameters' and the state's bytes that exists already."""
    can_split: bool
    """Whether the optimizer may be called for some parameters at a time."""
    why_late: str
    """The reason why the optimizer must wait for the end of backward, or an empty string."""


def signature(optimizer: Optimizer, weights: Sequence[Any]) -> tuple[Any, ...]:
    """Returns something quick to compare, which changes whenever the inventory may have."""
    parameters = optimizers.parameters_of(optimizer)
    with compat.no_torch_function():
        kinds: list[Any] = [
            (id(p), p.requires_grad, p.dtype, p.device, p.shape) for p in parameters
        ]
        has_hooks = any(any(compat.gradient_hooks(each)) for each in parameters)
    kinds += (id(p) for each in weights if isinstance(each, nn.Module) for p in each.parameters())
    settings = [*map(settings_of, optimizer.param_groups)]
    state = id(optimizer.state), len(optimizer.state)
    return kinds, settings, state, has_hooks, compat.has_own_step(optimizer), _is_distributed()


def take(weights: Sequence[Any], sizes: OptimizerSizes) -> Inventory:
    """`weights` are the modules and parameters that the target reaches."""
    optimizer, target = sizes.optimizer, sizes.target
    own = dict.fromkeys(optimizers.parameters_of(optimizer))
    ordered = dict.fromkeys([*tensors_of(weights), *own])
    held = bytes_by_device(ordered, target)
    devices = [device for device in held if device != CPU] or [CPU]

    existing, coming = (
        bytes_by_device(state_of(optimizer), target),
        collections.Counter[torch.device](),
    )
    trained = {
        each: sizes.of(each, group)
        for group in optimizer.param_groups
        for each in group["params"]
        if each.requires_grad
    }
    for parameter, size in trained.items():
        coming[target or parameter.device] += 0 if optimizer.state.get(parameter) else size.state
    fullest = max(devices, key=lambda device: held[device] + existing[device] + coming[device])
    parameters, state = held[fullest], existing[fullest] + coming[fullest]

    counted = [size for each, size in trained.items() if (target or each.device) in devices]
    whole = sum(size.alone for size in counted if size.is_summed)
    whole += max((size.among_others for size in counted if not size.is_summed), default=0)
    can_split = optimizers.is_separable(optimizer) and not any(size.draws for size in counted)
    why_late = _why_late(optimizer, can_split, sizes.clips)
    early_way = Way.IN_SECOND_BACKWARD if sizes.clips else Way.IN_BACKWARD
    training = Training(
        parameters,
        state,
        workspaces={id(each): size.alone for each, size in trained.items()},
        eager_workspace=whole,
        least_workspace=max((size.alone for size in counted), default=0) if can_split else whole,
        norms=sizes.clips * _COPIES_OF_A_NORM * (len(trained) + 2) * rounded(8, fullest),
        batch=int(_BATCH * (parameters + state)),
        early_way=None if why_late else early_way,
    )
    in_order = [each for each in ordered if each in own]
    allocated = parameters + existing[fullest]
    return Inventory(training, in_order, devices, allocated, can_split, why_late)


def tensors_of(weights: Sequence[Any]) -> list[Tensor]:
    modules = [each for each in weights if isinstance(each, nn.Module)]
    inner = (tensor for each in modules for tensor in (*each.parameters(), *each.buffers()))
    return [*inner, *(each for each in weights if isinstance(each, Tensor))]


def weights_of(call: Call, is_like_cuda: bool = False) -> Sequence[nn.Module | Tensor]:
    """Returns the outermost modules and the loose parameters that the call reaches."""
    if isinstance(call.function, nn.Module):
        return [call.function]
    with planning(progress.TRACING):
        shrink = functools.partial(shrunk, Options(budget=Limit()))
        weights = tracer.dry_run(call, tracer.DryRun(), shrink, is_like_cuda, CPU).weights
    modules = [each for each in weights if isinstance(each, nn.Module)]
    inner = {id(e) for each in modules for e in (*each.children(), *each.parameters(recurse=False))}
    return [each for each in weights if id(each) not in inner]


def _why_late(optimizer: Optimizer, can_split: bool, clips: bool) -> str:
    if not can_split:
        return f"this {type(optimizer).__name__} is not known to treat each parameter alone"
    if _is_distributed():
        return "in a distributed run, other ranks' gradients may still be added"
    if clips and any(any(compat.gradient_hooks(p)) for p in optimizers.parameters_of(optimizer)):
        return "clipping would take a second backward, in which the gradient hooks would fire again"
    return ""


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
