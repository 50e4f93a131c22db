"""The costs of ops whose sizes are formulas, from measurements at one size.

A workspace is exact at the measured size, and scaled at others. A kernel with a size-dependent
workspace, which may change its algorithm as the size changes, gets a generous estimate. Unless a
workspace is only copies of operands, it also gets a symbol of its own. A later call can measure the
op at its own sizes, and give the result as that symbol's value.
"""

import math
from collections.abc import Callable, Sequence

import torch

from tracesplit.ir import Layout, Op, Resizer, Size
from tracesplit.ir.sizes import largest, opaque
from tracesplit.kernels import Cost
from tracesplit.kernels.estimates import attention_buffers, generous_workspace, only_copies
from tracesplit.kernels.measuring import costs_of
from tracesplit.kernels.traits import traits_of

Costs = Callable[[Sequence[Op]], list[Cost]]

UNMEASURED = -1
"""The value of a workspace's symbol that selects its estimate. -2 selects twice the estimate."""
_SLACK = 64
"""The bytes for each thread that a reduction takes once it is large enough to be parallel."""


class CostFormulas:
    def __init__(self, settled: Resizer) -> None:
        """`settled` converts an op to the sizes at which it was measured."""
        self.settled = settled
        self.estimated: dict[object, Op] = {}
        """The ops whose workspace has a symbol. These symbols follow the trace's own."""

    def upper(self, ops: Sequence[Op]) -> list[Cost]:
        """Returns costs whose workspaces are meant as upper bounds at every size."""
        return self._costs(self._most, ops)

    def likely(self, ops: Sequence[Op]) -> list[Cost]:
        """Returns costs with no margin. A budget that is a share of eager's peak needs those."""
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
        """Returns the measured cost, with the formula from `workspace` for other sizes."""
        counts = sorted({n for each in _layouts(op) if type(n := each.numel) is Size}, reverse=True)
        if not counts:
            return cost
        nbytes, values = cost.workspace, self.settled.values
        if (elsewhere := workspace(op, nbytes, counts)) != nbytes:
            symbols = "".join(f"s{number}, " for number in range(len(values)))
            nbytes = opaque(f"({nbytes} if ({symbols}) == {values} else {elsewhere})", nbytes)
        # Other kernels may lay their results out otherwise at another size, which is then checked.
        traits = traits_of(op.target)
        is_plain = traits.is_pointwise or traits.is_matmul or traits.overload is None
        return Cost(cost.time, nbytes, cost.layouts if is_plain else cost.layouts and None)

    def _most(self, op: Op, measured: int, counts: Sequence[int]) -> int:
        scaled = largest(measured, *(-(-measured * n // self.settled(n)) for n in counts))
        traits = traits_of(op.target)
        slack = 0 if traits.is_pointwise else _SLACK * torch.get_num_threads()
        if only_copies(op):
            return scaled + slack
        if traits.has_proportional_workspace:
            estimate = scaled + attention_buffers(op) + slack
        else:  # A convolution's growth is known. Other workspaces may follow one dimension.
            layouts = [] if traits.is_convolution else _layouts(op)
            by_sides = (self._by_sides(measured, each) for each in layouts)
            estimate = largest(scaled, *by_sides, generous_workspace(op))
        self.estimated.setdefault(key := (op.work, op.modes.settings), op)
        own = f"s{len(self.settled.values) + list(self.estimated).index(key)}"
        return opaque(f"(-{own} * ({estimate}) if {own} < 0 else {own})", measured)

    def _by_sides(self, measured: int, layout: Layout) -> int:
        """Returns the measured workspace, scaled by the growth of each dimension that has grown."""
        then = self.settled(layout.shape)
        return -(-measured * math.prod(map(largest, layout.shape, then)) // (math.prod(then) or 1))


def _layouts(op: Op) -> list[Layout]:
    return [view.layout for view in op.operands] + [value.layout for value in op.defines]


def _scaled_by_largest(op: Op, measured: int, counts: Sequence[int]) -> int:
    return measured * counts[0] // int(counts[0])
