"""Checks that eager makes, and that torch leaves out while a dispatch mode is on."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tracesplit import _torch

ONE_HOT = torch.nn.functional.one_hot


def check_classes(tensor: Tensor, num_classes: int = -1) -> None:
    """Takes the arguments of `one_hot`."""
    if tensor.dtype is torch.long and tensor.numel() and not _torch.is_transformed(tensor):
        _torch.assert_async(tensor.min() >= 0, "Class values must be non-negative.")
        if num_classes != -1:
            message = "Class values must be smaller than num_classes."
            _torch.assert_async(tensor.max() < num_classes, message)


def check_for_nan(nodes: Iterable[Any]) -> list[Any]:
    """Anomaly mode, for these nodes of autograd. Gives the handles of its hooks."""
    return [node.register_hook(functools.partial(_no_nan, node.name())) for node in nodes]


def _no_nan(name: str, gradients: tuple[Tensor | None, ...], _: Any) -> None:
    for number, gradient in enumerate(gradients):
        if gradient is not None:
            message = f"Function '{name}' returned nan values in its {number}th output."
            _torch.assert_async((gradient == gradient).all(), message)
