"""The costs of ops whose sizes are formulas, from measurements at one size.

A workspace is exact at that size, and scaled at others. Some kernels change their algorithm with
the size. They get a generous estimate, and a further symbol through which a call can give its own
measurement.
"""

import math
from collections.abc import Callable, Sequence

import torch

from tracesplit.ir import Layout, Op
from tracesplit.ir.operators import family, is_pointwise
from tracesplit.ir.resizing import Resizer
from tracesplit.ir.sizes import Size, largest, opaque
from tracesplit.kernels import Cost
from tracesplit.kernels.estimates import attention_tiles, generous_workspace, is_steady
from tracesplit.kernels.measuring import costs_of

Costs = Callable[[Sequence[Op]], list[Cost]]

UNMEASURED = -1
_SLACK = 64
"""Bytes for each thread, which a reduction takes once it is large enough to be parallel."""


class Formulas:
    def __init__(self, settled: Resizer) -> None:
        """`settled` gives the ops at the sizes at which they were measured."""
        self.settled = settled
        self.erratic: dict[object, Op] = {}
        """The workspace of each is a symbol, after the trace's own."""

    def upper(self, ops: Sequence[Op]) -> list[Cost]:
        return self._costs(self._most, ops)

    def likely(self, ops: Sequence[Op]) -> list[Cost]:
        """For eager's peak, of which a share must not come out too large."""
        return self._costs(_scaled_by_largest, ops)

    def _costs(self, workspace: Callable[..., int], ops: Sequence[Op]) -> list[Cost]:
        keys = [(op.work, op.modes.settings) for op in ops]
        distinct = dict(zip(keys, ops, strict=True))
        measured = costs_of(self.settled(list(distinct.values())))
        known = {
            key: self._general(op, cost, workspace)
            for (key, op), cost in zip(distinct.items(), measured, strict=True)
        }
        return [known[key] for key in keys]

    def _general(self, op: Op, cost: Cost, workspace: Callable[..., int]) -> Cost:
        counts = sorted({n for each in _layouts(op) if type(n := each.numel) is Size}, reverse=True)
        if not counts:
            return cost
        nbytes, values = cost.workspace, self.settled.values
        if (elsewhere := workspace(op, nbytes, counts)) != nbytes:
            symbols = "".join(f"s{number}, " for number in range(len(values)))
            nbytes = opaque(f"({nbytes} if ({symbols}) == {values} else {elsewhere})", nbytes)
        # Other kernels may lay their results out otherwise at another size, which is then checked.
        is_plain = is_pointwise(op) or family(op).endswith("mm") or "." not in op.name
        return Cost(cost.time, nbytes, cost.layouts if is_plain else cost.layouts and None)

    def _most(self, op: Op, measured: int, counts: Sequence[int]) -> int:
        scaled = largest(measured, *(-(-measured * n // self.settled(n)) for n in counts))
        if is_steady(op):
            slack = 0 if is_pointwise(op) else _SLACK * torch.get_num_threads()
            return scaled + attention_tiles(op) + slack
        self.erratic.setdefault(key := (op.work, op.modes.settings), op)
        own = f"s{len(self.settled.values) + list(self.erratic).index(key)}"
        if "convolution" not in op.name:  # Theirs is known. Others may follow a single side.
            scaled = largest(scaled, *(self._by_sides(measured, each) for each in _layouts(op)))
        estimate = largest(scaled, generous_workspace(op))
        return opaque(f"({estimate} if {own} == {UNMEASURED} else {own})", measured)

    def _by_sides(self, measured: int, layout: Layout) -> int:
        """Scaled as if no side had shrunk."""
        then = self.settled(layout.shape)
        return -(-measured * math.prod(map(largest, layout.shape, then)) // (math.prod(then) or 1))


def _layouts(op: Op) -> list[Layout]:
    return [view.layout for view in op.operands] + [value.layout for value in op.defines]


def _scaled_by_largest(op: Op, measured: int, counts: Sequence[int]) -> int:
    return measured * counts[0] // int(counts[0])
