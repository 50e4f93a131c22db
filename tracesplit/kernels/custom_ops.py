"""Learns by trial what a custom op's schema does not say: whether it is pure, and works by rows.

A *pure* op changes no operand, draws no random numbers, joins no collective and gives the same bits
twice. It may be rerun. If it also treats the rows of its first operand independently, as a
quantized matmul does, it may be chunked. What is learnt holds for the op at all sizes.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tracesplit import compat
from tracesplit.ir import Layout, Op, Size, View, leaves
from tracesplit.ir.modes import with_autocast
from tracesplit.ir.nodes import signature
from tracesplit.ir.randomness import default_generator, restored_after
from tracesplit.ir.trees import map_arguments
from tracesplit.kernels.checksums import Checksum, differing
from tracesplit.kernels.devices import CPU
from tracesplit.kernels.facts import FACTS, Key
from tracesplit.kernels.traits import traits_of

_FEW_ROWS, _SHARE_OF_ROWS = 9, 32
"""A trial takes a 32nd of the op's rows along one dimension, and at least 9."""
_POSITIONAL = "arange linspace *pad* roll tril triu conv*"
"""A kernel that calls one of these may treat a row by its place, in a way that few rows hide."""


def kind_of(op: Op) -> Key:
    """Returns a key for all calls of the op that differ only in their sizes."""

    def outline(item: View | Size) -> Any:
        if isinstance(item, View):
            return item.layout.dtype, item.layout.device, *(n == 1 for n in item.layout.shape)
        return None

    args, kwargs = map_arguments(outline, op.args, op.kwargs, (View, Size))  # type: ignore[arg-type]
    return signature(Op(op.target, args, kwargs)), op.modes.autocast


def purity(op: Op) -> bool | None:
    """Returns whether the op is pure, or None if it may be and has not been tried."""
    is_candidate = traits_of(op.target).may_be_pure and bool(op.operands)
    return is_candidate and FACTS.get(("is pure", kind_of(op)))


def note_purity(op: Op, is_pure: bool) -> None:
    FACTS.put(("is pure", kind_of(op)), is_pure)


def operands_with_rows(op: Op) -> Sequence[bool]:
    """Returns for each operand whether its rows lead to the results' rows, or nothing."""
    return FACTS.get(("rows", kind_of(op))) or ()


class _Refusing(compat.DispatchMode):
    """Raises for a collective, which the other ranks would not join, and for the named ops."""

    def __init__(self, names: str) -> None:
        super().__init__()
        self.names = names

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if traits_of(op).is_collective or traits_of(op).matches(self.names):
            raise RuntimeError(f"The kernel calls {op}.")
        return op(*args, **(kwargs or {}))


def _call(op: Op, tensors: Sequence[Tensor], refused: str = "") -> list[Tensor]:
    """Runs the op with these tensors for its operands."""
    given = iter(tensors)
    args, kwargs = map_arguments(lambda view: next(given), op.args, op.kwargs, View)
    run = functools.partial(compat.call_below_modes, op.target, tensors, args, kwargs)  # type: ignore[arg-type]
    with compat.dispatch_mode(_Refusing(refused)):
        return leaves(with_autocast(op.modes.autocast, run), Tensor)


def _is_repeatable(op: Op, operands: Sequence[Tensor]) -> bool:
    """Runs the op twice, and returns whether it has behaved as a pure op does."""

    def run() -> list[Tensor]:
        results = _call(op, operands)
        # Attention kernels leave their dropout's seed uninitialised when they do not use it.
        has_floats = any(each.is_floating_point() for each in results)
        return [t for t in results if t.is_floating_point() or t.numel() > 2 * has_floats]

    generators = [*map(default_generator, {CPU, *(each.device for each in operands)})]
    with restored_after(generators):
        states = [each.clone_state() for each in generators]
        before = [Checksum(each) for each in operands]
        before += [Checksum(each) for each in run()]
        if any(differing([*zip(before, (*operands, *run()), strict=True)])):
            return False
        pairs = zip(states, generators, strict=True)
        return all(torch.equal(old.get_state(), new.get_state()) for old, new in pairs)


def examine(op: Op, tensors: Sequence[Tensor]) -> None:
    """Runs the op on these operands, and notes whether it is pure."""
    note_purity(op, _is_repeatable(op, tensors))


def examine_rows(op: Op, inputs: Sequence[Tensor | None]) -> None:
    """Tries the op on a few random rows, and notes if it is pure and treats them independently.

    `inputs` has each operand that is an input of the call. The rows are all dimensions of the first
    operand but the last. Other operands with as many rows go with them, unless they are inputs.
    """
    if FACTS.get(key := ("rows", kind_of(op))) is not None:
        return
    FACTS.put(key, ())
    layouts = [view.layout for view in op.operands]
    rows = layouts[0].shape[:-1]
    others = zip(layouts[1:], inputs[1:], strict=True)
    has_rows = [True, *(own.shape[: len(rows)] == rows and real is None for own, real in others)]
    if not rows or not _is_safe_on_fewer_rows(op, rows, has_rows):
        return
    most = max(int(math.prod(rows)) // _SHARE_OF_ROWS, _FEW_ROWS)
    generators = {each.device: torch.Generator(each.device).manual_seed(0) for each in layouts}

    def made_up(layout: Layout, real: Tensor | None, by_rows: bool, dim: int) -> Tensor:
        """Only packed weights are real. A float might be zero so far, and hide that rows mix."""
        if real is not None and not by_rows and not layout.is_float:
            return real
        few = (min(n, most) if d == dim else 1 for d, n in enumerate(rows))
        shape = (*few, *layout.shape[len(rows) :]) if by_rows else layout.shape
        tensor = torch.empty(shape, dtype=layout.dtype, device=layout.device)
        fill = tensor.normal_ if layout.is_float else tensor.random_
        return fill(generator=generators[layout.device])

    for dim in [dim for dim, n in enumerate(rows) if n > 1]:
        tensors = [made_up(*each, dim) for each in zip(layouts, inputs, has_rows, strict=True)]
        if not _is_repeatable(op, tensors) or not _is_independent(op, tensors, has_rows, dim):
            return
    if math.prod(rows) > 1:
        FACTS.put(key, has_rows)
        note_purity(op, True)


def _is_safe_on_fewer_rows(op: Op, rows: tuple[int, ...], has_rows: Sequence[bool]) -> bool:
    """Offsets, indices or a count of the rows could make the kernel read out of bounds."""
    results = [value.layout.shape for value in op.defines]
    widths = {shape[-1] for shape in (op.operands[0].layout.shape, *results) if shape}
    numbers = set(leaves((op.args, tuple(op.kwargs.values())), int))
    if Size in map(type, numbers) or {*rows, math.prod(rows)} & numbers - widths - {1}:
        return False
    for (shape, _, dtype, *_), own in zip((v.layout for v in op.operands), has_rows, strict=True):
        if dtype in (torch.int32, torch.int64) and (own or len(shape) < 2):
            return False
    return all(shape[: len(rows)] == rows for shape in results)


def _is_independent(op: Op, tensors: list[Tensor], has_rows: Sequence[bool], dim: int) -> bool:
    """Returns whether a row's result depends on no other row, nor on its place or their number."""

    def after(change: Callable[[Tensor], Tensor]) -> list[Tensor]:
        pairs = zip(tensors, has_rows, strict=True)
        return _call(
            op, [change(each).contiguous() if own else each for each, own in pairs], _POSITIONAL
        )

    def first(tensor: Tensor) -> Tensor:
        return tensor.narrow(dim, 0, 1)

    def last(tensor: Tensor) -> Tensor:
        return tensor.narrow(dim, -1, 1)

    def beside_outliers(tensor: Tensor, row: Callable[[Tensor], Tensor]) -> Tensor:
        row(changed := tensor * -50).copy_(row(tensor))
        return changed

    def flipped(tensor: Tensor) -> Tensor:
        return tensor.flip(dim)

    whole = after(lambda tensor: tensor)
    for row in (first, last):
        others = after(lambda tensor, row=row: beside_outliers(tensor, row))  # type: ignore[misc]
        if not all(map(torch.equal, map(row, others), map(row, whole))):
            return False
    return all(_are_close(after(change), map(change, whole)) for change in (flipped, last))


def _are_close(actual: Iterable[Tensor], expected: Iterable[Tensor]) -> bool:
    def is_close(a: Tensor, b: Tensor) -> bool:
        error = 16 * torch.finfo(a.dtype).eps if a.is_floating_point() else 0
        a, b = a.cpu().double(), b.cpu().double()
        return a.shape == b.shape and bool((a - b).norm() <= error * b.norm() and b.any())

    return all(map(is_close, actual, expected))
