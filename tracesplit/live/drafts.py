"""An op on its way into the IR: noted before its kernel runs, and finished with its results."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tracesplit.ir import Layout, Op, Value, primitives
from tracesplit.ir.nodes import Draw
from tracesplit.ir.randomness import default_generator, draw
from tracesplit.kernels import op_table
from tracesplit.kernels.needs import Need
from tracesplit.live.habits import Habits
from tracesplit.live.log import Cell
from tracesplit.live.recorder import Recorder

_RESIZED = "it resized its result"


class Draft:
    def __init__(
        self, recorder: Recorder, habits: Habits, need: Need, call: Any, written: list[Tensor]
    ) -> None:
        func, args, kwargs = call
        self.habits = habits
        self.run: Callable[[], Any] = functools.partial(func, *args, **kwargs)
        self.reads: dict[Value, Cell] = {}
        self.written = [(tensor, Layout.of(tensor)) for tensor in written]
        if habits.fills:  # It reads only a shape, so its operand need not be there for a rerun.
            fill = op_table.FILLS[op_table.short_name(func)]
            fill = op_table.bind(func, args, kwargs)[fill] if isinstance(fill, str) else fill
            self.op = Op(primitives.filled, (fill,), origin=recorder.origin)
            return
        generator = None
        if is_random := habits.may_draw and op_table.is_random(func, args, kwargs):
            kwargs = dict(kwargs)
            generator = kwargs.pop("generator", None)
            if args and isinstance(args[-1], torch.Generator):
                *args, generator = args
        whole = _covered(recorder, written[0]) if habits.overwrites else None
        self.op, self.reads = recorder.draft(func, args, kwargs, need.op.operands, whole)
        if habits.needs_grad_mode:
            self.op = self.op.with_modes(grad_enabled=torch.is_grad_enabled())
        if is_random:
            slot = len(recorder.generators)
            recorder.generators.append(generator or default_generator(need.device))
            self.op = self.op.replace(generator=slot).with_modes(draw=Draw(str(slot), True))
            self.run = functools.partial(draw, recorder.rng, str(slot), slot, func, *args, **kwargs)

    def finish(self, results: Any, writes: list[tuple[Value, Value]]) -> str:
        """Gives the reason why the op must not be rerun, if one has come up."""
        op = self.op
        op.results, op.writes = results, tuple(writes)
        if op.target is primitives.filled:
            shape, stride, dtype, device, *_ = results.layout
            op.args = shape, stride, op.args[0], dtype, device
            return ""
        if self.written and any(Layout.of(tensor) != layout for tensor, layout in self.written):
            return _RESIZED
        return (
            op_table.why_pinned(op, is_forward=True)
            if self.habits.may_be_pinned and op.defines
            else ""
        )


def _covered(recorder: Recorder, tensor: Tensor) -> Cell | None:
    """The cell of which the tensor has every byte."""
    cell, layout = recorder.store.cell_of(tensor.untyped_storage()), Layout.of(tensor)
    return cell if cell and layout.is_dense and layout.span == cell.value.nbytes else None
