"""The cost of a loop, from the costs of the ops in it."""

from collections.abc import Callable

from tracesplit.ir import Op, Value
from tracesplit.ir.dataflow import dead_after
from tracesplit.ir.loops import Loop
from tracesplit.ir.sizes import largest
from tracesplit.ir.trees import leaves
from tracesplit.kernels import Cost


def loop_cost(loop: Loop, cost_of: Callable[[Op], Cost], size_of: Callable[[Value], int]) -> Cost:
    ops = loop.ops
    costs = {op: cost_of(op) for op in ops}
    live: dict[Value, int] = {}
    levels = []
    for op, dead in zip(ops, dead_after(ops, loop.results), strict=True):
        for old, _ in op.writes:
            del live[old]
        if op.reuse is not None:
            del live[op.reuse.value]
        live.update((value, size_of(value)) for value in op.defines)
        workspace = costs[op].workspace
        if costs[op].layouts is False and op.reuse is None:  # Its results are copied.
            workspace += sum(map(size_of, leaves(op.results, Value)))
        levels.append(sum(live.values()) + workspace)
        for value in dead:
            live.pop(value, None)
    repeats = {op: sweep.count for sweep in loop.sweeps for op in sweep.ops}
    time = sum(cost.time * repeats.get(op, 1) for op, cost in costs.items())
    made = sum(map(size_of, loop.results))
    return Cost(time, largest(*levels, made) - made, True)
