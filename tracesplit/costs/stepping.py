"""Adds an optimizer to a step's problem: its workspace, and the gradients that it frees early."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping

from tracesplit.ir import Joint, Value
from tracesplit.ir.dataflow import dead_after, freed_after, hand_overs, producers
from tracesplit.ir.sizes import largest
from tracesplit.partitioner import Problem

_EARLY_STEP = 5e-5
"""The seconds by which a parameter's own hook and step are slower than its part of one step."""


def with_optimizer(problem: Problem, joint: Joint, number: Mapping[Value, int]) -> Problem:
    """The optimizer runs right after a backward op, so it becomes a part of that op's task."""
    stepping, tasks = joint.stepping, list(problem.tasks)
    assert stepping is not None
    early, indices = dict(stepping.early), hand_overs(joint)
    workspaces: dict[int, list[int]] = defaultdict(list)
    for slot in early:
        workspaces[max(indices[slot], 0)].append(early[slot])
    freed, reads = freed_after(joint, early), defaultdict(list)
    for value, index in freed.items():
        reads[index].append(number[value])

    own = producers(joint.backward).keys() - joint.boundary_values
    for index, dead in enumerate(dead_after(joint.backward)):
        after_backward = [stepping.after_backward] * (index == len(joint.backward) - 1)
        if wanted := workspaces[index] + after_backward:
            task, seconds = tasks[problem.boundary + index], _EARLY_STEP * len(workspaces[index])
            overwritten = dict(task.reuses)
            gone = (number[value] for value in dead if value in own)
            spare = sum(problem.sizes[each] for each in gone if each not in overwritten)
            known = {*task.reads, *task.writes}
            tasks[problem.boundary + index] = task._replace(
                reads=(*task.reads, *(each for each in reads[index] if each not in known)),
                workspace=largest(task.workspace, max(wanted) - (0 if problem.pools else spare)),
                time=task.time + seconds,
            )
    pools = (pool._replace(overhead=pool.overhead + stepping.overhead) for pool in problem.pools)
    return dataclasses.replace(
        problem,
        tasks=tuple(tasks),
        held=problem.held.difference(number[value] for value in freed),
        overhead=problem.overhead + stepping.overhead,
        pools=tuple(pools),
        backwards=stepping.backwards,
        first_workspaces=tuple(t.workspace for t in problem.tasks if stepping.backwards > 1),
    )
