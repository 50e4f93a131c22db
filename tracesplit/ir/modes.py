"""An op's modes, as the wrappers that the printer and the interpreter put around its target."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from tracesplit import _torch
from tracesplit.ir.layouts import Layout
from tracesplit.ir.nodes import Op, Value
from tracesplit.ir.primitives import conformed
from tracesplit.ir.randomness import RNG, draw, redraw
from tracesplit.ir.trees import map_leaves


def expanded(op: Op) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The function to call, and its positional arguments.

    Each wrapper takes its own arguments, then the function that it wraps, then that one's.
    """
    target, args = op.target, op.args
    for wrapper, *own in _wrappers(op):
        target, args = wrapper, (*own, target, *args)
    return target, args


def _wrappers(op: Op) -> Iterator[tuple[Any, ...]]:
    """From the innermost to the outermost."""
    modes = op.modes
    if modes.draw is not None:  # First, since it looks at the op to see if that takes a generator.
        key, is_rerun = modes.draw
        yield (redraw, RNG, key) if is_rerun else (draw, RNG, key, op.generator)
    if modes.grad_enabled:
        yield (with_grad_mode,)
    if modes.default_dtype is not None:
        yield with_default_dtype, modes.default_dtype
    if modes.settings:
        yield with_settings, modes.settings
    if modes.awaited:
        yield (awaited,)
    if modes.catches_failure:
        yield (failure,)
    if modes.expects is not None:
        yield expect, *modes.expects
    if modes.checks_layouts:
        yield conforming, map_leaves(lambda value: value.layout, op.results, Value)


_RELAID = (
    "tracesplit: Gradients may round differently from eager's. At these sizes a kernel's result "
    'has other strides than were traced, and is copied. mode="live" avoids that.'
)


def conforming(layouts: Any, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls an op whose result layouts were not confirmed, and holds it to the traced ones."""

    def conform(result: Any, layout: Any) -> Any:
        if isinstance(layout, Layout):
            held = conformed(result, layout)
            if held is not result and not Layout.of(result).addresses_like(layout):
                warnings.warn(_RELAID, stacklevel=4)
            return held
        if layout is None:
            return result
        return [conform(*pair) for pair in zip(result, layout, strict=True)]

    return conform(op(*args, **kwargs), layouts)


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
def settings(switches: Iterable[tuple[str, Any]]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for name, value in switches:
            get, put = _torch.SETTINGS[name]
            if (before := get()) != value:
                undo.callback(put, before)
                put(value)
        yield


def with_settings(
    switches: Iterable[tuple[str, Any]], op: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with settings(switches):
        return op(*args, **kwargs)


@contextlib.contextmanager
def with_switches(switches: tuple[Any, ...]) -> Iterator[None]:
    """Takes what `_torch.numeric_switches` gave."""
    dtype, *values = switches
    if switches == _torch.numeric_switches(len(values) < len(_torch.SETTINGS)):
        yield
        return
    with default_dtype(dtype), settings(zip(_torch.SETTINGS, values, strict=False)):
        yield


def set_switches(switches: tuple[Any, ...]) -> None:
    """As `with_switches`, but for good."""
    torch.set_default_dtype(switches[0])
    for (get, put), value in zip(_torch.SETTINGS.values(), switches[1:], strict=True):
        if get() != value:
            put(value)


def awaited(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs a collective to its end, so that its operands can be freed or overwritten."""
    result = op(*args, **kwargs)
    for tensor in result if isinstance(result, list) else [result]:
        _torch.wait_for_collective(tensor)
    return result


class Diverged(Exception):
    """A tensor's value leads the program down another branch than the traced one."""

    def __init__(self, index: int, actual: str) -> None:
        self.index = index
        self.actual = actual


def expect(index: int, expected: str, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Guards on a value that Python read. Reprs are compared, which tells -0.0 from 0.0."""
    actual = repr(op(*args, **kwargs))
    if actual != expected:
        raise Diverged(index, actual)


def failure(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """The message of the error that a linear algebra check raises, which Python may catch."""
    try:
        op(*args, **kwargs)
    except torch.linalg.LinAlgError as error:
        return str(error)
    return ""
