"""torch's global switches, which decide the ops that a program runs, and their workspace."""

from typing import Any

import torch

from tracesplit import _torch

_NAMES = (
    "the default dtype",
    "autocast",
    "the default device, or another function mode,",
    "vmap",
    "the choice of attention kernels",
    "a switch of torch.backends, or the number of threads,",
    "anomaly mode",
)


def ambient() -> tuple[Any, ...]:
    return (
        torch.get_default_dtype(),
        _autocast() if _torch.any_autocast() else None,
        _function_modes() if _torch.function_mode_count() else None,
        _torch.vmap_levels() if _torch.transforms_active() else (),
        _torch.attention_switches(),
        _torch.settings(),
        checks_for_nan(),
    )


def first_change(before: tuple[Any, ...], after: tuple[Any, ...]) -> str:
    """The name of a switch that differs, if one does."""
    return next((name for name, a, b in zip(_NAMES, before, after, strict=True) if a != b), "")


def checks_for_nan() -> bool:
    return torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()


def _autocast() -> tuple[Any, ...]:
    kinds = [kind for kind in _torch.autocast_device_types() if torch.is_autocast_enabled(kind)]
    return torch.is_autocast_cache_enabled(), [(k, torch.get_autocast_dtype(k)) for k in kinds]


def _function_modes() -> list[Any]:
    return [(type(mode), getattr(mode, "device", None)) for mode in _torch.function_modes()]
