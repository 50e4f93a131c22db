"""The default plan for a program that has checkpoints of its own, which is never worse."""

from collections.abc import Collection, Sequence

from tracesplit import partitioner
from tracesplit.costs import PricedTrace
from tracesplit.ir import Value
from tracesplit.ir.dataflow import readers
from tracesplit.partitioner import Caps, Plan
from tracesplit.partitioner.plan import Trial
from tracesplit.partitioner.policy import saving
from tracesplit.partitioner.search import NEARLY_FREE


def within_their_time(priced: PricedTrace, regions: Sequence[Collection[Value]]) -> Plan:
    """Returns the smallest plan as fast as the checkpoints, with reruns from their inputs."""
    joint, problem = priced.joint, priced.problem
    reading, safe = readers(joint.forward), set(joint.protected)
    inner, kept, reruns = set(), set(), 0.0
    position = {value: i for i, op in enumerate(joint.forward) for value in op.defines}
    for region in regions:
        indices = {position[value] for value in region if value in position}
        ops = {joint.forward[index] for index in indices}
        made = {value for op in ops for value in op.defines}
        inner |= {value for value in made if ops.issuperset(reading[value])}
        given = {value for op in ops for value in op.reads} - made
        kept |= given
        safe |= given
        reruns += sum(problem.tasks[index].time for index in indices)
    unsafe = set(joint.inputs) - safe
    tasks = zip(priced.ops, problem.tasks, strict=True)
    pinned = {id(task) for op, task in tasks if not unsafe.isdisjoint(op.reads)}
    problem = problem.pinning(lambda task: id(task) in pinned)

    numbers = [{priced.number[v] for v in each if v in priced.number} for each in (kept, inner)]
    theirs = Trial(
        problem, saving(problem, {*problem.first_backward_read, *numbers[0]} - numbers[1])
    )
    slowest = NEARLY_FREE * max(problem.base_time + reruns, theirs.plan.time)
    plans = (theirs.plan, *partitioner.coarse_plans(problem, Caps()))
    return min((plan for plan in plans if plan.time <= slowest), key=lambda plan: plan[:2])
