"""The costs of ops for an estimate. Times always come from shapes, so that the answer is steady."""

import itertools
from collections.abc import Sequence

from tracesplit import costs, kernels
from tracesplit.ir import Op
from tracesplit.kernels.devices import CPU, devices_of
from tracesplit.kernels.estimates import closer_estimate, generous_workspace, only_copies
from tracesplit.kernels.facts import Cost
from tracesplit.kernels.measuring import footprint
from tracesplit.kernels.operands import should_be_real
from tracesplit.kernels.traits import traits_of

_MOST_MEASURED = 2**26


def guessed_costs(ops: Sequence[Op]) -> list[Cost]:
    return costs.estimated(ops, _cost)


def with_whole_nodes(priced: costs.PricedTrace) -> costs.PricedTrace:
    """Keeps what each autograd node reads and makes until the node's last op, as eager does.

    A node's formula is one C++ expression, whose temporaries are freed together. A formula with
    several statements frees some sooner, so this errs high. Gradients are added up afterwards.
    """
    tasks = list(priced.problem.tasks)
    nodes = (None if op.reuse else op.node for op in priced.joint.ops)
    for node, group in itertools.groupby(enumerate(nodes), key=lambda each: each[1]):
        *earlier, last = (index for index, _ in group)
        if node is not None:
            used = {each for i in earlier for each in (*tasks[i].reads, *tasks[i].writes)}
            used -= {old for i in earlier for old, _ in tasks[i].reuses}
            tasks[last] = tasks[last]._replace(reads=tuple(used.union(tasks[last].reads)))
    return priced.with_problem(tasks=tuple(tasks))


def _cost(op: Op) -> Cost:
    """Returns an estimate, but measures a small CPU op whose workspace no formula predicts."""
    cost, traits = closer_estimate(op), traits_of(op.target)
    if devices_of([op]) != (CPU,) or not traits.is_aten or only_copies(op) or should_be_real(op):
        return cost
    if footprint(op, {}) + (plenty := generous_workspace(op)) > _MOST_MEASURED:
        return cost._replace(workspace=plenty) if traits.is_convolution else cost
    kernels.measure([op], kernels.Operands([], {}), _MOST_MEASURED)
    return cost._replace(workspace=kernels.cost_of(op).workspace)
