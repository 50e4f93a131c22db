"""The memory of an optimizer's state and temporaries, also before its first step.

A copy of the optimizer steps small stand-ins for the parameters, and what that allocates is scaled
up to the real shapes. No formula for any one optimizer is needed.
"""

import collections
import contextlib
import functools
import math
import warnings
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tracesplit import compat
from tracesplit.ir.randomness import default_generator, preserved
from tracesplit.kernels.devices import CPU, has_statistics, rounded, step_peak
from tracesplit.kernels.storages import parts_of
from tracesplit.training.optimizers import is_separable

_MOST_ELEMENTS = 8192
"""A stand-in has at most this many elements. 8-bit optimizers leave under 4,096 in float32."""
_STEPS = 7
"""RAdam takes another path, with more temporaries, from its sixth step on."""
_TOGETHER = 3


class ParameterSizes(NamedTuple):
    """What the optimizer allocates for one parameter."""

    state: int
    alone: int
    """The temporaries while it is stepped alone."""
    among_others: int
    """The temporaries while it is stepped with others. A loop may still hold the previous one's."""
    is_summed: bool
    """Whether the temporaries of all parameters exist at once, as with `foreach`."""
    draws: bool = False
    """Whether the step draws random numbers, so that the order of the parameters matters."""


class _Trial(NamedTuple):
    state: list[tuple[torch.Size, int]]
    """The shape and the bytes of each tensor that a parameter has for itself."""
    workspace: int
    draws: bool


def bytes_by_device(
    tensors: Iterable[Any], target: torch.device | None = None
) -> collections.Counter[torch.device]:
    """Counts each storage once, and looks inside subclasses such as quantized weights.

    With a `target`, all tensors count as being there, and so do those on the meta device.
    """
    with compat.no_torch_function():
        given = [each for each in tensors if isinstance(each, Tensor)]
        parts = parts_of(given) + [
            e for e in given if target and e.is_meta and not compat.is_wrapper_subclass(e)
        ]
        storages = {each.untyped_storage(): target or each.device for each in parts}
    total = collections.Counter[torch.device]()
    for storage, device in storages.items():
        total[device] += rounded(storage.nbytes(), device)
    return total


class OptimizerSizes:
    def __init__(
        self, optimizer: Optimizer, clips: bool, target: torch.device | None = None
    ) -> None:
        """With a `target`, the sizes are for that device, although the trials run on the CPU."""
        self.optimizer, self.clips, self.target = optimizer, clips, target
        self.trials: dict[Any, tuple[_Trial, _Trial] | None] = {}

    def of(self, parameter: Tensor, group: dict[str, Any]) -> ParameterSizes:
        shape = _small_shape(parameter.shape)
        device = CPU if parameter.is_meta or self.target else parameter.device
        if self.target not in (None, CPU) and group.get("foreach", False) is None:
            # torch's default on an accelerator. Adafactor has none, to save memory.
            is_default = (
                not group.get("fused") and type(self.optimizer) is not torch.optim.Adafactor
            )
            group = group | {"foreach": is_default}
        key = settings_of(group), shape, parameter.dtype, device
        if key not in self.trials:
            run = functools.partial(self._try, group, shape, parameter.dtype, device)
            # The CPU's allocations are read with a profiler, and a thread can have only one.
            with ThreadPoolExecutor(1, "tracesplit-measure") as other:
                self.trials[key] = other.submit(run).result() if compat.is_profiling() else run()
        if (trials := self.trials[key]) is None:  # Most optimizers take no more than Adam does.
            twice = 2 * rounded(parameter.nbytes, device)
            return ParameterSizes(twice, twice, twice * 3 // 2, is_summed=False)
        (one, several), growth = trials, parameter.numel() / max(math.prod(shape), 1)
        state = (n * _growth(own, shape, parameter.shape) for own, n in several.state)
        is_summed = several.workspace > (_TOGETHER - 0.5) * one.workspace
        alone, together = (math.ceil(each.workspace * growth) for each in trials)
        nbytes = sum(rounded(math.ceil(each), self.target or device) for each in state)
        return ParameterSizes(nbytes, alone, alone if is_summed else together, is_summed, one.draws)

    def _try(self, group: dict[str, Any], *like: Any) -> tuple[_Trial, _Trial] | None:
        """Returns None if the optimizer cannot step stand-ins."""
        generators = [*map(default_generator, {CPU, like[-1]})]
        with (
            contextlib.suppress(Exception),
            preserved(generators),
            compat.no_autocast(),
            warnings.catch_warnings(action="ignore"),
        ):
            return self._trial(group, 1, *like), self._trial(group, _TOGETHER, *like)
        return None

    def _trial(
        self, group: dict[str, Any], count: int, shape: Sequence[int], dtype: Any, device: Any
    ) -> _Trial:
        weights = [
            nn.Parameter(torch.ones(shape, dtype=dtype, device=device)) for _ in range(count)
        ]
        for each in weights:
            each.grad = torch.ones_like(each)
        copy, workspace = _copy_of(self.optimizer, group | {"params": weights}), 0
        before = default_generator(device).get_state()
        for _ in range(_STEPS):
            had = _state_bytes(copy, device)
            with step_peak([device]) as peak:
                if self.clips:
                    nn.utils.clip_grad_norm_(weights, 1.0)
                compat.step_without_hooks(copy)
            workspace = max(workspace, peak[0] - (_state_bytes(copy, device) - had))
        if not has_statistics(device):
            workspace = 2 * count * weights[0].nbytes
        first, last = (parts_of(_tensors_of(copy.state[weights[i]])) for i in (0, -1))
        shared = {each.untyped_storage() for each in first}
        own = [t for t in last if t.device == device and t.untyped_storage() not in shared]
        draws = not torch.equal(before, default_generator(device).get_state())
        return _Trial([(each.shape, each.nbytes) for each in own], workspace, draws)


def settings_of(group: dict[str, Any]) -> tuple[Any, ...]:
    """Returns the hyperparameters that can change what a step allocates."""
    return tuple(
        (name, bool(value))
        for name, value in group.items()
        if isinstance(value, bool | int | float | None) and "lr" not in name
    )


def state_of(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for each in optimizer.state.values() for tensor in _tensors_of(each)]


def _tensors_of(state: Any) -> list[Tensor]:
    return [each for each in compat.pytree.tree_leaves(state) if isinstance(each, Tensor)]


def _state_bytes(optimizer: Optimizer, device: torch.device) -> int:
    return bytes_by_device(state_of(optimizer))[device]


def _copy_of(optimizer: Optimizer, group: dict[str, Any]) -> Optimizer:
    """An unknown optimizer is built anew, since its attributes may lead to the real parameters."""
    if not is_separable(optimizer):
        return type(optimizer)([group])  # type: ignore[call-arg]
    copy = object.__new__(type(optimizer))
    vars(copy).update(vars(optimizer), state=collections.defaultdict(dict), param_groups=[group])
    return copy


def _small_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Shrinks the longest sides to powers of two, so that most parameters share a stand-in."""
    small = list(shape)
    while math.prod(small) > _MOST_ELEMENTS:
        longest = small.index(max(small))
        small[longest] = 2 ** ((small[longest] - 1).bit_length() - 1)
    return tuple(small)


def _growth(state: Sequence[int], small: Sequence[int], real: Sequence[int]) -> float:
    """Returns by how much a tensor of the state grows with its parameter. It may lack a side."""
    if math.prod(state) == 1:
        return 1
    sides = zip(state if len(state) == len(small) else small, small, real, strict=True)
    return math.prod(large / max(side, 1) for own, side, large in sides if own > 1 or side == 1)
