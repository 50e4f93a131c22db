"""Prices a joint trace: each op becomes a task of the partitioner, and each value a storage."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tracesplit.costs.formulas import Costs
from tracesplit.costs.stepping import with_optimizer
from tracesplit.ir import Joint, Op, Resizer, Value, dataflow, leaves, primitives, surely_at_most
from tracesplit.ir.dataflow import dead_after
from tracesplit.ir.loops import Loop, unrolled
from tracesplit.ir.randomness import GENERATOR_STATE, takes_generator
from tracesplit.ir.sizes import largest
from tracesplit.kernels import Cost, devices_of, size_on
from tracesplit.kernels.checksums import SMALL, WORKSPACE, checking_time
from tracesplit.kernels.devices import CPU
from tracesplit.kernels.estimates import copy_time, estimate
from tracesplit.kernels.measuring import costs_of
from tracesplit.partitioner import Packing, Pool, Problem, Task


@dataclass(frozen=True, eq=False)
class PricedTrace:
    joint: Joint
    problem: Problem
    ops: tuple[Op, ...]
    """The op of each task, by the task's number."""
    costs: tuple[Cost, ...]
    values: tuple[Value, ...]
    """The value of each storage, by the storage's number."""
    number: dict[Value, int]

    def with_problem(self, **changes: Any) -> "PricedTrace":
        return dataclasses.replace(self, problem=dataclasses.replace(self.problem, **changes))

    def reads_unsaved_inputs(self) -> bool:
        """Whether backward itself reads an input that eager's would not."""
        problem = self.problem
        return any(task.reads_unsaved for task in problem.tasks[problem.boundary : problem.length])


def all_ops(joint: Joint) -> tuple[Op, ...]:
    """Returns the trace's ops, and then those that pack and unpack its saved values."""
    return (*joint.ops, *(op for form in joint.forms for op in (form.pack, form.unpack)))


def _costs(ops: Sequence[Op], devices: Collection[torch.device], of_kernels: Costs) -> list[Cost]:
    inner = list(unrolled(ops))
    costs = dict(zip(inner, of_kernels(inner), strict=True))
    if CPU not in devices:  # An op on the CPU takes no workspace from an accelerator.
        on_host = [op for op in inner if devices_of([op]) == (CPU,)]
        costs |= {op: costs[op]._replace(workspace=0) for op in on_host}
    size_of = functools.partial(size_on, devices=devices)
    for op, cost in costs.items():
        if cost.layouts is False and op.reuse is None:  # The results are then copied.
            copies = sum(map(size_of, leaves(op.results, Value)))
            costs[op] = cost._replace(workspace=cost.workspace + copies)
    return [
        _loop_cost(op.target, costs.__getitem__, size_of)
        if isinstance(op.target, Loop)
        else costs[op]
        for op in ops
    ]


def estimated(ops: Sequence[Op], cost_of: Callable[[Op], Cost] = estimate) -> list[Cost]:
    """Returns each op's cost, and asks only once for ops that do the same work."""
    by_work = {work: cost_of(op) for work, op in {op.work: op for op in ops}.items()}
    return [by_work[op.work] for op in ops]


def price(
    joint: Joint, persistent: Mapping[torch.device, int] | None = None, of_kernels: Costs = costs_of
) -> PricedTrace:
    """`persistent` is each device's persistent workspace, and `of_kernels` gives ops' costs."""
    devices, ops = devices_of(joint.ops), all_ops(joint)
    values = tuple(dict.fromkeys(value for op in ops for value in op.defines))
    number = {value: i for i, value in enumerate(values)}
    at_start, when_read = joint.unpacked or ((), ())
    copies = {value: i for i, value in enumerate(when_read, len(values))}
    values += when_read
    costs = tuple(_costs(ops, devices, of_kernels))
    unsaved = set(joint.inputs) - joint.protected
    checksummed = {
        value
        for value in (*joint.inputs, *joint.outputs)
        if not surely_at_most(value.nbytes, SMALL)
    }
    large = unsaved & checksummed

    def numbers(items: Collection[Value]) -> tuple[int, ...]:
        return tuple([number[value] for value in items if value in number])

    def task(op: Op, cost: Cost, nominal: Cost) -> Task:
        reuses, copy = [], 0.0
        if op.writes:
            reuses = [(number[old], number[new]) for old, new in op.writes if old in number]
            copy = max(copy_time(old.nbytes, old.layout.device) for old, _ in op.writes)
        if op.reuse is not None:
            reuses.append((number[op.reuse.value], number[op.results]))
        workspace = cost.workspace
        if op.generator is not None and CPU in devices and not takes_generator(op.target):
            workspace += GENERATOR_STATE
        checks = (checking_time(v.nbytes, v.layout.device) for v in op.reads if v in large)
        check = 0.0 if op.pinned else sum(checks)
        return Task(
            reads=numbers(op.reads),
            writes=numbers(op.defines),
            time=cost.time + check,
            workspace=workspace,
            rerunnable=not op.pinned,
            reuses=tuple(reuses),
            copy_time=copy,
            reads_unsaved=not unsaved.isdisjoint(op.reads),
            nominal_time=nominal.time + check,
            check_time=check,
            unpacks=tuple(copies[value] for value in op.reads if value in copies) if copies else (),
        )

    def pool(device: torch.device) -> Pool:
        is_shared = len(devices) > 1
        overhead = sum(size_on(value, [device]) for value in joint.literals)
        overhead += joint.scalar_bytes if device == CPU else (persistent or {}).get(device, 0)
        if device != CPU and any(value.layout.device == device for value in checksummed):
            overhead += WORKSPACE
        return Pool(
            frozenset(i for i, v in enumerate(values) if is_shared and v.layout.device == device),
            frozenset(i for i, op in enumerate(ops) if is_shared and device in devices_of([op])),
            sum(size_on(value, [device]) for value in (*joint.cotangents, *at_start)),
            overhead,
        )

    pools = tuple(map(pool, devices))
    problem = Problem(
        sizes=tuple(size_on(value, devices) for value in values),
        tasks=tuple(map(task, ops, costs, _costs(ops, devices, estimated))),
        boundary=len(joint.forward),
        held=frozenset(numbers((*joint.outputs, *joint.gradient_values, *joint.reserve))),
        volatile=frozenset(numbers(set(joint.outputs) - joint.protected)),
        reserved=frozenset(numbers(joint.reserve)),
        incoming=sum(pool.incoming for pool in pools),
        overhead=sum(pool.overhead for pool in pools),
        packings=_packings(joint, number),
        host_limit=joint.host_limit,
        has_unpack_hooks=bool(copies),
        pools=pools if len(pools) > 1 else (),
    )
    if joint.stepping is not None:
        problem = with_optimizer(problem, joint, number)
    return PricedTrace(joint, problem, ops, costs, values, number)


def _packings(joint: Joint, number: Mapping[Value, int]) -> tuple[Packing, ...]:
    """Returns the packed forms. Their tasks to pack and unpack follow the trace's, in pairs."""
    if not joint.forms:
        return ()
    readers = dataflow.readers(joint.ops)
    position = {op: i for i, op in enumerate(all_ops(joint))}
    first = len(joint.forward) + len(joint.backward)
    return tuple(
        Packing(
            number[form.value],
            number[form.packed],
            first + 2 * i,
            first + 2 * i + 1,
            form.serves
            and frozenset(position[op] for op in readers[form.value] if form.serves(op)),
            form.packed.nbytes if form.is_on_host else 0,
        )
        for i, form in enumerate(joint.forms)
    )


def priced_as_eager(
    joint: Joint, persistent: Mapping[torch.device, int], of_kernels: Costs = costs_of
) -> PricedTrace:
    """Prices the trace without its copies of mutated inputs, which eager changes in place."""
    priced, inputs = price(joint, persistent, of_kernels), set(joint.inputs)
    sizes, copies = list(priced.problem.sizes), set()
    for op in joint.forward:
        if op.target is primitives.copy_storage and op.reads[0] in inputs:
            copies.add(op.results)
        copies.update(new for old, new in op.writes if old in copies)
    for value in copies:
        sizes[priced.number[value]] = 0
    return priced.with_problem(sizes=tuple(sizes))


def resized(priced: PricedTrace, resizer: Resizer) -> PricedTrace:
    """Returns the trace at concrete sizes. Each op's time is scaled as its estimate changes."""
    priced = resizer(priced)
    nominal = _costs(priced.ops, devices_of(priced.joint.ops), estimated)
    tasks = (
        _rescaled(task, cost.time) for task, cost in zip(priced.problem.tasks, nominal, strict=True)
    )
    return priced.with_problem(tasks=tuple(tasks))


def _rescaled(task: Task, nominal: float) -> Task:
    check = task.check_time
    time = (task.time - check) * nominal / (((task.nominal_time or 0) - check) or 1)
    return task._replace(time=time + check, nominal_time=nominal + check)


def resumed(priced: PricedTrace, available: Collection[Value]) -> PricedTrace:
    """Returns the problem that is left once forward has run and has kept only `available`."""
    joint, problem, number = priced.joint, priced.problem, priced.number
    gone = set(joint.inputs).difference(available)
    left = frozenset(number[value] for value in available if value in number)
    outputs = {number[value] for value in joint.outputs if value not in available}

    def incoming(before: int, storages: Collection[int]) -> int:
        """Adds the outputs that backward is not given. The caller holds those, like cotangents."""
        return before + sum(problem.sizes[storage] for storage in storages)

    tasks = tuple(
        task if gone.isdisjoint(op.reads) else task._replace(rerunnable=False)
        for op, task in zip(priced.ops, problem.tasks, strict=True)
    )
    pools = (p._replace(incoming=incoming(p.incoming, outputs & p.storages)) for p in problem.pools)
    return priced.with_problem(
        tasks=tasks,
        resumed=left,
        held=problem.held - outputs,
        volatile=frozenset(),
        incoming=incoming(problem.incoming, outputs),
        pools=tuple(pools),
    )


def _loop_cost(loop: Loop, cost_of: Callable[[Op], Cost], size_of: Callable[[Value], int]) -> Cost:
    """Returns the loop's time, and as its workspace the peak beyond its own results."""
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
        levels.append(sum(live.values()) + costs[op].workspace)
        for value in dead:
            live.pop(value, None)
    repeats = {op: sweep.count for sweep in loop.sweeps for op in sweep.ops}
    time = sum(cost.time * repeats.get(op, 1) for op, cost in costs.items())
    made = sum(map(size_of, loop.results))
    return Cost(time, largest(*levels, made) - made, True)
