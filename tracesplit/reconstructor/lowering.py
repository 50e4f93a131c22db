"""Turns a schedule's tasks back into ops, and divides them between forward and backward."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tracesplit.costs import PricedTrace
from tracesplit.ir import Op, Trace, Value, Variable, leaves, map_leaves, primitives
from tracesplit.ir.checker import check
from tracesplit.ir.dataflow import hand_overs, producers
from tracesplit.ir.inplace import in_place
from tracesplit.ir.loops import Loop, Sweep
from tracesplit.ir.nodes import rebased
from tracesplit.ir.operators import is_pointwise
from tracesplit.ir.randomness import RNG, keyed
from tracesplit.kernels import Cost, cost_of
from tracesplit.kernels.host_memory import trim_if_grown
from tracesplit.partitioner import Schedule, simulate
from tracesplit.reconstructor.saved import Saved, environment, proxify

GRADS = Variable("grads")

_CHECKS_FOR_EACH_PEAK = 12
"""The process's size is checked this often while the ops allocate as much as the plan's peak."""


@dataclass(frozen=True, eq=False)
class Passes:
    """The two passes of one plan, and what passes between them."""

    forward: Trace
    """Takes the inputs, and returns the outputs' storages, the saved values and the reserve."""
    backward: Trace
    """Takes the saved values and cotangents, and yields whenever final gradients are in `grads`."""
    spec: Saved
    """The saved pytree, with the joint trace's values as leaves."""
    saved: tuple[Value, ...]
    """The leaves of `spec`, in the order in which the traces pass them."""
    stages: tuple[tuple[int, ...], ...]
    """The inputs whose gradients are final at each yield."""
    starts: tuple[Op, ...]
    """The first op that was written for each position of the schedule."""
    reruns: frozenset[Op]
    plain: Trace
    """The backward before any of its ops were fused."""
    variants: dict[Any, Trace] = dataclasses.field(default_factory=dict)
    """The cache of `careful_backward` and `lazy`."""

    @functools.cached_property
    def heeds_settings(self) -> bool:
        """Whether backend flags can change backward: a rerun's values, or a result's layout."""
        kernels = (op for op in self.plain.ops if leaves(op.results, Value))
        return bool(self.reruns) or not all(map(is_pointwise, kernels))

    def lazy(self, backward: Trace) -> Trace:
        if backward not in self.variants:
            self.variants[backward] = unpacking_lazily(backward)
        return self.variants[backward]

    def careful_backward(self, old: tuple[Value, ...], settings: tuple[Any, ...]) -> Trace:
        """Returns a backward for when backend flags or saved inputs have changed since forward.

        Its reruns use forward's `settings`, and read copies in place of the saved values in `old`.
        The caller passes those copies after the saved values.
        """
        if (old, settings) not in self.variants:
            copies = {v: Value(f"{v.name}__old", v.layout, v.nbytes) for v in old}

            def careful(op: Op) -> Op:
                if op in self.reruns:
                    own = tuple(dict((*settings, *op.modes.settings)).items())
                    return op.reading(copies).with_modes(settings=own)
                is_kernel = leaves(op.results, Value) and not isinstance(op.target, Loop)
                return op.with_modes(checks_layouts=True) if settings and is_kernel else op

            parameters = dict(self.plain.parameters)
            parameters["saved"] += tuple(copies.values())
            ops = tuple(map(careful, self.plain.ops))
            trace = dataclasses.replace(self.plain, parameters=parameters, ops=ops)
            self.variants[old, settings] = trace
        return self.variants[old, settings]


def unpacking_lazily(backward: Trace) -> Trace:
    """Returns a backward that takes its saved values packed, and unpacks each before it is read."""
    saved = backward.parameters["saved"]
    packed = {value: Value(f"{value.name}__saved", value.layout, value.nbytes) for value in saved}
    parameters, ops = {**backward.parameters, "saved": tuple(packed.values())}, []
    for op in backward.ops:
        if due := {value: packed.pop(value).whole for value in op.reads if value in packed}:
            ops.append(Op(primitives.hand_over, (primitives.UNPACK, *due.values())))
            ops += (Op(primitives.unpacked, (due[v],), results=v, origin=op.origin) for v in due)
        ops.append(op)
    return check(dataclasses.replace(backward, parameters=parameters, ops=tuple(ops)))


def reconstruct(
    priced: PricedTrace,
    schedule: Schedule,
    labels: Mapping[Value, str],
    symbols: tuple[str, ...] = (),
    trims: bool = False,
) -> Passes:
    """Writes both passes. `labels` names the saved inputs, and `symbols` describes the symbols.

    With `trims`, the passes give freed memory back to the system if the process grows too much.
    """
    joint = priced.joint
    writer = _Writer(priced, schedule, trims)
    forward = writer.ops(range(schedule.boundary))
    at_boundary = dict(writer.env)

    wanted = _read_before_made(priced, schedule)
    spec = Saved(
        activations={value.name: value for value in priced.number if value in wanted},
        inputs={labels.get(value, value.name): value for value in joint.inputs if value in wanted},
    )
    writer.env = environment(spec, proxify(spec))
    saved, proxies = tuple(writer.env), tuple(writer.env.values())
    backward, stages = writer.backward(schedule.boundary)

    returns = (
        joint.outputs,
        tuple(at_boundary.get(value, value) for value in saved),
        joint.reserve,
    )
    parameters = {"saved": proxies, "cotangents": joint.cotangents}
    forward_trace = Trace(
        "forward", {"inputs": joint.inputs}, (RNG,), tuple(forward), returns, symbols
    )
    backward_trace = Trace("backward", parameters, (RNG, GRADS), tuple(backward), (), symbols)
    if priced.problem.resumed is None:
        check(forward_trace)
    starts, reruns = tuple(writer.starts), frozenset(writer.reruns)
    check(backward_trace)
    return Passes(
        forward_trace, backward_trace, spec, saved, stages, starts, reruns, backward_trace
    )


def written(priced: PricedTrace, schedule: Schedule) -> tuple[Op, ...]:
    """Returns a schedule as one sequence of ops, for use as the body of a loop."""
    ops = _Writer(priced, schedule).ops(range(len(schedule.order)))
    # Inside a loop, an op with `reuse` always overwrites that operand, even if it is read later.
    return tuple(op.replace(reuse=None) for op in ops)


def _read_before_made(priced: PricedTrace, schedule: Schedule) -> set[Value]:
    """Returns the values that backward reads without computing them, which forward must save."""
    made = set(priced.joint.cotangents)
    wanted: set[Value] = set()
    for index in schedule.order[schedule.boundary :]:
        op = priced.ops[index]
        wanted.update(value for value in op.reads if value not in made)
        made.update(op.defines)
    return wanted


class _Writer:
    """Writes out tasks. Each run of an op after the first defines values of its own."""

    def __init__(self, priced: PricedTrace, schedule: Schedule, trims: bool = False) -> None:
        self.priced = priced
        self.order = schedule.order
        simulation = simulate(priced.problem, schedule)
        self.reused = simulation.reused
        self.between_checks = int(simulation.peak) / _CHECKS_FOR_EACH_PEAK if trims else math.inf
        self.allocated = 0
        self.starts: list[Op] = []
        self.reruns: list[Op] = []
        self.loops: dict[Loop, Loop] = {}
        self.env: dict[Value, Value] = {}
        self.runs: dict[Value, int] = {}
        if priced.problem.resumed is not None:
            self.runs = dict.fromkeys(producers(priced.joint.forward), 1)

    def ops(self, positions: range) -> list[Op]:
        return [op for position in positions for op in self.task(position)]

    def backward(self, boundary: int) -> tuple[list[Op], tuple[tuple[int, ...], ...]]:
        """Returns backward's ops with their hand-overs, and the gradients of each hand-over."""
        joint, due = self.priced.joint, defaultdict(list)
        for slot, index in hand_overs(joint).items():
            due[index].append(slot)

        def handing_over(index: int) -> Iterator[Op]:
            for slot in due.get(index, ()):
                views = (rebased(view, self.env) for view in joint.gradients[slot])
                yield Op(primitives.hand_over, (slot, *views))

        ops = list(handing_over(-1))
        for position in range(boundary, len(self.order)):
            ops += self.task(position)
            if (index := self.order[position] - len(joint.forward)) >= 0:
                ops += handing_over(index)
        return ops, tuple(tuple(due[index]) for index in sorted(due))

    def is_reused(self, position: int, value: Value) -> bool:
        return (position, self.priced.number.get(value)) in self.reused

    def task(self, position: int) -> list[Op]:
        index, env = self.order[position], self.env
        op, ops = self.priced.ops[index], []
        is_rerun = bool(op.defines) and op.defines[0] in self.runs
        renamed = {value: env[value] for value in op.reads if value in env}
        if op.reuse is not None and self.is_reused(position, op.reuse.value):
            op = in_place(op)
        op = keyed(op, is_rerun)
        if isinstance(op.target, Loop):
            op = op.replace(target=self.loop(op.target))
        op = _with_layout_check(op, self.priced.costs[index])

        for old, new in op.writes:
            if not self.is_reused(position, old):
                source = renamed.get(old, old)
                renamed[old] = copy = Value(f"{new.name}__{position}_copy", old.layout, old.nbytes)
                ops.append(
                    Op(primitives.copy_storage, (source.whole,), results=copy, origin=op.origin)
                )
        if renamed:
            op = op.reading(renamed)
        if is_rerun:
            results = map_leaves(self.define, op.results, Value)
            op = op.replace(
                results=results, writes=tuple([(a, self.define(b)) for a, b in op.writes])
            )
        else:
            self.runs.update(dict.fromkeys(self.priced.ops[index].defines, 1))
        ops.append(op)
        self.starts.append(ops[0])
        self.reruns += ops if is_rerun and not isinstance(op.target, Loop) else ()
        if self.allocated > self.between_checks:
            ops, self.allocated = [Op(trim_if_grown, (), origin=op.origin), *ops], 0
        self.allocated += sum(int(value.nbytes) for value in leaves(op.results, Value))
        return ops

    def loop(self, loop: Loop) -> Loop:
        def lowered(op: Op) -> Op:
            return in_place(op) if op.reuse else _with_layout_check(op, cost_of(op))

        if loop not in self.loops:
            sweeps = (Sweep(count, tuple(map(lowered, ops))) for count, ops in loop.sweeps)
            self.loops[loop] = dataclasses.replace(loop, sweeps=tuple(sweeps))
        return self.loops[loop]

    def define(self, value: Value) -> Value:
        self.env[value] = Value(f"{value.name}__{self.runs[value]}", value.layout, value.nbytes)
        self.runs[value] += 1
        return self.env[value]


def _with_layout_check(op: Op, cost: Cost) -> Op:
    """Makes the op check its results' layouts at run time, if no measurement confirmed them."""
    if cost.layouts or not leaves(op.results, Value):
        return op
    return op.with_modes(checks_layouts=True)
