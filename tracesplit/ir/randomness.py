"""Runs random ops so that a rerun gets the numbers of the first run, and advances no generator."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from tracesplit import compat
from tracesplit.ir.nodes import Draw, Op, Variable

RNG = Variable("rng")

GENERATOR_STATE = 5056
"""Bytes of the tensor through which the CPU's default generator is read or set."""


# Recording a state and drawing from it must be one step for threads that share a generator.
_LOCK = compat.held_during_fork(threading.RLock())


def default_generator(device: torch.device) -> torch.Generator:
    if device.type in ("cpu", "meta"):
        return torch.default_generator
    if device.type == "mps":
        return compat.mps_generator()
    index = torch.accelerator.current_device_index() if device.index is None else device.index
    return torch.get_device_module(device).default_generators[index]


@functools.cache
def takes_generator(op: Callable[..., Any]) -> bool:
    if not isinstance(op, compat.OpOverload):
        return False
    return any(argument.name == "generator" for argument in compat.schema(op).arguments)


@contextmanager
def restored_after(generators: Sequence[torch.Generator]) -> Iterator[None]:
    states = [generator.clone_state() for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state.get_state())


@contextmanager
def preserved(generators: Sequence[torch.Generator]) -> Iterator[None]:
    """Undoes the draws made inside. Other threads' traces wait, so that theirs are not undone."""
    with _LOCK, restored_after(generators):
        yield


class Draws:
    """One call's generators, and the state that each of its random ops began from.

    States are kept as generators, which take no tensor memory.
    """

    __slots__ = ("generators", "states")

    def __init__(self, generators: Sequence[torch.Generator]) -> None:
        self.generators = generators
        self.states: dict[str, tuple[int, torch.Generator]] = {}


def draw(
    rng: Draws, key: str, slot: int, op: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Runs a random op for the first time, and records its generator's state under `key`."""
    generator = rng.generators[slot]
    if op is reseed or takes_generator(op):
        kwargs["generator"] = generator
    with _LOCK:
        rng.states[key] = slot, generator.clone_state()
        return op(*args, **kwargs)


def redraw(rng: Draws, key: str, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Reruns a random op from the state that `draw` recorded."""
    state = rng.states[key][1]
    if takes_generator(op):
        return op(*args, **kwargs, generator=state.clone_state())
    generator = default_generator(state.device)
    with preserved([generator]):
        generator.set_state(state.get_state())
        return op(*args, **kwargs)


def reseed(seed: int, generator: torch.Generator) -> None:
    generator.manual_seed(seed)


def keyed(op: Op, is_rerun: bool = False) -> Op:
    """Returns the op set to run through `draw`, or through `redraw`, if it is random."""
    if op.generator is None:
        return op
    key = op.defines[0].name if op.defines else f"{op.name}{id(op)}"
    return op.with_modes(draw=Draw(key, is_rerun))
