"""A joint trace as the partitioner's problem, with the way back from numbers to ops and values."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass

import torch

from tracesplit.costs.loops import loop_cost
from tracesplit.ir import Joint, Op, Value, dataflow, primitives
from tracesplit.ir.loops import Loop
from tracesplit.ir.randomness import takes_generator
from tracesplit.kernels import Cost, cost_of, device_of, size_on
from tracesplit.kernels.estimates import copy_time
from tracesplit.partitioner import Packing, Problem, Task

_GENERATOR_STATE = 5056
"""Bytes of the tensor through which a rerun sets the default CPU generator."""


@dataclass(frozen=True, eq=False)
class PricedTrace:
    joint: Joint
    problem: Problem
    ops: tuple[Op, ...]
    """By task number."""
    costs: tuple[Cost, ...]
    values: tuple[Value, ...]
    """By storage number."""
    number: dict[Value, int]

    def with_problem(self, problem: Problem) -> "PricedTrace":
        return dataclasses.replace(self, problem=problem)

    def reads_unsaved_inputs(self) -> bool:
        """Whether backward itself reads an input that eager's would not."""
        problem = self.problem
        return any(task.reads_unsaved for task in problem.tasks[problem.boundary : problem.length])


def all_ops(joint: Joint) -> tuple[Op, ...]:
    return (*joint.ops, *(op for form in joint.forms for op in (form.pack, form.unpack)))


def _cost(op: Op, device: torch.device) -> Cost:
    if isinstance(op.target, Loop):
        return loop_cost(
            op.target, lambda each: cost_of(each, device), lambda v: size_on(v, device)
        )
    return cost_of(op, device)


def price(joint: Joint) -> PricedTrace:
    device, ops = device_of(joint), all_ops(joint)
    values = tuple(dict.fromkeys(value for op in ops for value in op.defines))
    number = {value: i for i, value in enumerate(values)}
    costs = tuple(_cost(op, device) for op in ops)
    unsaved = set(joint.inputs) - joint.protected

    def numbers(items: Collection[Value]) -> tuple[int, ...]:
        return tuple(number[value] for value in items if value in number)

    def task(op: Op, cost: Cost) -> Task:
        reuses = [(old, new) for old, new in op.writes if old in number]
        if op.reuse is not None:
            reuses.append((op.reuse.value, op.results))
        sets_default = op.generator is not None and not takes_generator(op.target)
        return Task(
            reads=numbers(op.reads),
            writes=numbers(op.defines),
            time=cost.time,
            workspace=cost.workspace + _GENERATOR_STATE * (sets_default and device.type == "cpu"),
            rerunnable=not op.pinned,
            reuses=tuple((number[old], number[new]) for old, new in reuses),
            copy_time=max((copy_time(old.nbytes, device) for old, _ in op.writes), default=0.0),
            reads_unsaved=not unsaved.isdisjoint(op.reads),
        )

    readers, position = dataflow.readers(joint.ops), {op: i for i, op in enumerate(ops)}
    first = len(joint.forward) + len(joint.backward)
    packings = tuple(
        Packing(
            number[form.value],
            number[form.packed],
            first + 2 * i,
            first + 2 * i + 1,
            form.serves
            and frozenset(position[op] for op in readers[form.value] if form.serves(op)),
        )
        for i, form in enumerate(joint.forms)
    )
    problem = Problem(
        sizes=tuple(size_on(value, device) for value in values),
        tasks=tuple(map(task, ops, costs)),
        boundary=len(joint.forward),
        held=frozenset(numbers((*joint.outputs, *joint.gradient_values, *joint.reserve))),
        volatile=frozenset(numbers(set(joint.outputs) - joint.protected)),
        reserved=frozenset(numbers(joint.reserve)),
        incoming=sum(size_on(value, device) for value in joint.cotangents),
        overhead=joint.overhead if device.type == "cpu" else 0,
        packings=packings,
    )
    return PricedTrace(joint, problem, ops, costs, values, number)


def priced_as_eager(joint: Joint) -> PricedTrace:
    """Eager changes inputs where they are, so the trace's copies of them take no room."""
    priced, inputs = price(joint), set(joint.inputs)
    sizes, copies = list(priced.problem.sizes), set()
    for op in joint.forward:
        if op.target is primitives.copy_storage and op.reads[0] in inputs:
            copies.add(op.results)
        copies.update(new for old, new in op.writes if old in copies)
    for value in copies:
        sizes[priced.number[value]] = 0
    return priced.with_problem(dataclasses.replace(priced.problem, sizes=tuple(sizes)))


def resumed(priced: PricedTrace, available: Collection[Value]) -> PricedTrace:
    """The problem that is left once forward has run, and has kept only `available`."""
    joint, problem, number = priced.joint, priced.problem, priced.number
    gone = set(joint.inputs).difference(available)
    left = frozenset(number[value] for value in available if value in number)
    outputs = {value for value in joint.outputs if value not in available}
    tasks = tuple(
        task if gone.isdisjoint(op.reads) else task._replace(rerunnable=False)
        for op, task in zip(priced.ops, problem.tasks, strict=True)
    )
    return priced.with_problem(
        dataclasses.replace(
            problem,
            tasks=tasks,
            resumed=left,
            held=problem.held - {number[value] for value in outputs},
            volatile=frozenset(),
            incoming=problem.incoming + sum(problem.sizes[number[value]] for value in outputs),
        )
    )
