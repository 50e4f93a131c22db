"""Checks that eager makes and that torch skips under a dispatch mode, written as ops."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from tracesplit import compat


def check_classes(tensor: Tensor, num_classes: int = -1) -> None:
    """Checks that the arguments of `one_hot` are in range."""
    if tensor.dtype is torch.long and tensor.numel() and not compat.is_transformed(tensor):
        compat.assert_async(tensor.min() >= 0, "Class values must be non-negative.")
        if num_classes != -1:
            message = "Class values must be smaller than num_classes."
            compat.assert_async(tensor.max() < num_classes, message)


@contextlib.contextmanager
def checking_for_nan(nodes: Iterable[Any]) -> Iterator[None]:
    """Makes these autograd nodes check their results, as anomaly mode would."""
    with contextlib.ExitStack() as hooks:
        for node in nodes:
            hooks.enter_context(node.register_hook(functools.partial(_no_nan, node.name())))
        yield


def _no_nan(name: str, gradients: tuple[Tensor | None, ...], _: Any) -> None:
    for number, gradient in enumerate(gradients):
        if gradient is not None:
            message = f"Function '{name}' returned nan values in its {number}th output."
            compat.assert_async((gradient == gradient).all(), message)
