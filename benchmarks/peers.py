"""The ways to run a workload's step that the benchmark compares."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

Loss = Callable[..., torch.Tensor]


@contextlib.contextmanager
def _checkpointing(blocks: list[nn.Module]) -> Iterator[None]:
    for block in blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    try:
        yield
    finally:
        for block in blocks:
            del block.forward


def checkpointed(loss: Loss, model: nn.Module, block_names: tuple[str, ...]) -> Loss:
    """`torch.utils.checkpoint` around each module of the named classes."""
    blocks = [module for module in model.modules() if type(module).__name__ in block_names]
    if not blocks:
        raise ValueError(f"The model has no module of a class in {block_names}.")

    def run(*args: Any, **kwargs: Any) -> torch.Tensor:
        with _checkpointing(blocks):
            return loss(*args, **kwargs)

    return run


def compiled(loss: Loss, backend: str, memory_budget: float, dynamic: bool | None = None) -> Loss:
    """`torch.compile` with its activation memory budget."""
    from torch._functorch import config

    def own(**batch: Any) -> torch.Tensor:
        return loss(**batch)

    # Dynamo caches by code object, and would hand one budget's graph to another.
    own.__code__ = own.__code__.replace(co_name=f"budget_{memory_budget}")
    fast = torch.compile(own, backend=backend, dynamic=dynamic)

    def run(**batch: Any) -> torch.Tensor:
        with config.patch(activation_memory_budget=memory_budget):
            return fast(**batch)

    return run
