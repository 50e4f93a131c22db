"""Turns an op's `Modes` into wrappers, which the printer and the interpreter put around it."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from tracesplit import compat
from tracesplit.ir.layouts import Layout
from tracesplit.ir.nodes import Op, Value
from tracesplit.ir.primitives import conformed
from tracesplit.ir.randomness import RNG, draw, redraw
from tracesplit.ir.trees import map_leaves


def expanded(op: Op) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Returns the function to call for an op, and its positional arguments.

    Each wrapper takes its own arguments, then the function that it wraps, then that function's
    arguments.
    """
    target, args = op.target, op.args
    for wrapper, *own in _wrappers(op):
        target, args = wrapper, (*own, target, *args)
    return target, args


def _wrappers(op: Op) -> Iterator[tuple[Any, ...]]:
    """Yields each wrapper with its own arguments, from the innermost to the outermost."""
    modes = op.modes
    if modes.draw is not None:  # Innermost, since it must see if the op itself takes a generator.
        key, is_rerun = modes.draw
        yield (redraw, RNG, key) if is_rerun else (draw, RNG, key, op.generator)
    if modes.grad_enabled:
        yield (with_grad_mode,)
    if modes.default_dtype is not None:
        yield with_default_dtype, modes.default_dtype
    if modes.settings:
        yield with_settings, modes.settings
    if modes.autocast:
        yield with_autocast, modes.autocast
    if modes.awaited:
        yield (awaited,)
    if modes.catches_failure:
        yield (failure,)
    if modes.expects is not None:
        yield expect, *modes.expects
    if modes.checks_layouts:
        yield conforming, map_leaves(lambda value: value.layout, op.results, Value)


_COPY_WARNING = (
    "tracesplit: Gradients may round differently from eager's. At these sizes a kernel's result "
    'has other strides than were traced, and is copied. mode="live" avoids that.'
)


def conforming(layouts: Any, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls an op, and copies any result whose strides differ from the traced ones."""
    return _conform(op(*args, **kwargs), layouts)


def _conform(result: Any, layout: Any) -> Any:
    if type(layout) is Layout:
        held = conformed(result, layout)
        if held is not result and not Layout.of(result).addresses_like(layout):
            warnings.warn(_COPY_WARNING, stacklevel=4)
        return held
    if layout is None:
        return result
    return [_conform(*pair) for pair in zip(result, layout, strict=True)]


def with_grad_mode(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch.enable_grad():
        return op(*args, **kwargs)


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype | None) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype or previous)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


def with_default_dtype(
    dtype: torch.dtype, op: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with default_dtype(dtype):
        return op(*args, **kwargs)


@contextlib.contextmanager
def settings(flags: Iterable[tuple[str, Any]]) -> Iterator[None]:
    """Sets the backend flags that are named, such as oneDNN's, for the length of the block."""
    with contextlib.ExitStack() as undo:
        for name, value in flags:
            get, put = compat.SETTINGS[name]
            if (before := get()) != value:
                undo.callback(put, before)
                put(value)
        yield


def with_settings(
    flags: Iterable[tuple[str, Any]], op: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with settings(flags):
        return op(*args, **kwargs)


def with_autocast(
    casts: Iterable[tuple[str, torch.dtype]], op: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with contextlib.ExitStack() as stack:
        for kind, dtype in casts:
            stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
        return op(*args, **kwargs)


def with_numeric_flags(
    flags: tuple[Any, ...], op: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Calls the op under a result of `compat.numeric_flags`."""
    if flags == compat.numeric_flags(len(flags) <= len(compat.SETTINGS)):
        return op(*args, **kwargs)
    with default_dtype(flags[0]), settings(zip(compat.SETTINGS, flags[1:], strict=False)):
        return op(*args, **kwargs)


def set_numeric_flags(flags: tuple[Any, ...]) -> None:
    """Applies a result of `compat.numeric_flags`, and does not undo that."""
    torch.set_default_dtype(flags[0])
    for (get, put), value in zip(compat.SETTINGS.values(), flags[1:], strict=True):
        if get() != value:
            put(value)


def awaited(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs a collective to its end, so that its operands can be freed or overwritten."""
    result = op(*args, **kwargs)
    for tensor in result if isinstance(result, list) else [result]:
        compat.wait_for_collective(tensor)
    return result


class Diverged(Exception):
    """Raised when a tensor's value leads the program down another branch than the traced one."""

    def __init__(self, index: int, actual: str) -> None:
        self.index = index
        self.actual = actual


def expect(index: int, expected: str, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Raises `Diverged` unless the op returns what it did when traced.

    The comparison is of reprs, which tells -0.0 from 0.0.
    """
    actual = repr(op(*args, **kwargs))
    if actual != expected:
        raise Diverged(index, actual)


def failure(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """Runs a linear algebra check, and returns the message of its error, or "" if it passes."""
    try:
        op(*args, **kwargs)
    except torch.linalg.LinAlgError as error:
        return str(error)
    return ""
