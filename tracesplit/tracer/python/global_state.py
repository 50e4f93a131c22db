"""The global state of torch that decides which ops a program runs, and their workspace."""

from typing import Any, NamedTuple

import torch

from tracesplit import compat

PRIORITIES = "the order of attention kernels"
_NAMES = (
    "the default dtype",
    "autocast",
    "the default device, or another function mode,",
    "vmap",
    "the choice of attention kernels",
    "a switch of torch.backends, or the number of threads,",
    "anomaly mode",
    PRIORITIES,
    "the use of saved-tensor hooks",
)


class GlobalState(NamedTuple):
    """A trace serves only calls that find the same state."""

    default_dtype: torch.dtype
    autocast: tuple[Any, ...] | None
    function_modes: list[Any] | None
    vmap: tuple[Any, ...] | None
    """The levels of the enclosing vmaps, or None under any other transform."""
    attention: tuple[Any, ...]
    backend_flags: tuple[Any, ...]
    checks_for_nan: bool
    attention_priorities: list[int]
    has_unpack_hooks: bool


def global_state() -> GlobalState:
    return GlobalState(
        torch.get_default_dtype(),
        _autocast() if compat.any_autocast() else None,
        _function_modes() if compat.function_mode_count() else None,
        compat.vmap_levels() if compat.transforms_active() else (),
        compat.attention_flags(),
        compat.settings(),
        checks_for_nan(),
        compat.attention_priorities(),
        compat.has_unpack_hooks(),
    )


def first_change(before: tuple[Any, ...], after: tuple[Any, ...]) -> str:
    """Returns the name of the first field in which two `GlobalState`s differ, or ""."""
    return next((name for name, a, b in zip(_NAMES, before, after, strict=True) if a != b), "")


def checks_for_nan() -> bool:
    return torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()


def _autocast() -> tuple[Any, ...]:
    kinds = [kind for kind in compat.autocast_device_types() if torch.is_autocast_enabled(kind)]
    return torch.is_autocast_cache_enabled(), [(k, torch.get_autocast_dtype(k)) for k in kinds]


def _function_modes() -> list[Any]:
    return [(type(mode), getattr(mode, "device", None)) for mode in compat.function_modes()]
