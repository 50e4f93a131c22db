"""tracer -> rewrites -> costs -> partitioner -> reconstructor -> runtime."""

import contextlib
import gc
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from tracesplit import costs, partitioner, rewrites, tracer
from tracesplit.choice import Candidate, Choice
from tracesplit.errors import TraceError
from tracesplit.ir import Joint, Op, Value
from tracesplit.options import Options
from tracesplit.reconstructor import reconstruct
from tracesplit.runtime.step import Step, input_labels
from tracesplit.tracer import Call, Cotangents, Program

_MOST_CORRECTIONS = 8
_ALWAYS_MEASURED = 2**30
"""Ops up to this size are measured even for a smaller budget. Such a budget is refused, and the
error can then name the smallest peak exactly."""


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Planning makes many small objects, and collecting after them would double its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collections()
def prepare(call: Call, options: Options, device: torch.device | None = None) -> Step:
    """Traces and plans a call. Nothing of it runs."""
    for _ in range(_MOST_CORRECTIONS):
        program = tracer.trace(call, device)
        found = objects_of(program, call)
        joint = _rewritten(program, program.lineage.usual, options)
        wrong = _measure(joint, program, found, options)
        if not wrong:
            break
        for op in wrong:  # Other strides could have sent eager down another path, so trace again.
            tracer.relearn(op)
    return _planned(program, program.lineage.usual, joint, options)


@_without_collections()
def replan(program: Program, cotangents: Cotangents, found: list[Any], options: Options) -> Step:
    """Plans a traced call for other cotangents."""
    joint = _rewritten(program, cotangents, options)
    _measure(joint, program, found, options)
    return _planned(program, cotangents, joint, options)


def objects_of(program: Program, call: Call) -> list[Any]:
    found = program.guard.check(call)
    if isinstance(found, int):
        raise TraceError(
            f"The program's state changes by itself: {program.guard.reasons[found]} since it was "
            "traced a moment ago. Keep other threads from changing it during a call."
        )
    return found


def _rewritten(program: Program, cotangents: Cotangents, options: Options) -> Joint:
    lineage = program.lineage
    costs.check_patterns(program.forward, "save", options.save)
    costs.check_patterns(program.forward, "recompute", options.recompute)
    spare = lineage.spare_ops(cotangents)
    joint = program.joint(lineage.graph.backward(cotangents))
    joint = rewrites.simplify(joint, spare, lineage.is_divisible)
    joint = rewrites.tighten(joint, allow_partial=not spare)
    fixed = {
        value
        for op in joint.forward
        if costs.overridden(op, options.save, options.recompute)
        for value in op.defines
    }
    return joint.replace(forms=tuple(form for form in joint.forms if form.value not in fixed))


def _measure(joint: Joint, program: Program, found: list[Any], options: Options) -> list[Op]:
    """Measures the ops, and returns those whose fake kernels got a layout wrong."""
    inputs: Mapping[Value, torch.Tensor] = {s.values[0]: found[s.position] for s in program.inputs}
    if any(tensor.is_meta for tensor in inputs.values()):
        return []
    device, budget = costs.device_of(joint), options.budget
    ceiling = max(budget, _ALWAYS_MEASURED) if isinstance(budget, int) else sys.maxsize
    costs.measure(costs.all_ops(joint), inputs, device, ceiling)
    return [op for op in joint.ops if costs.cost_of(op, device).layouts is False]


def _planned(program: Program, cotangents: Cotangents, joint: Joint, options: Options) -> Step:
    backward = program.lineage.graph.backward(cotangents)
    eager = costs.eager_model(rewrites.as_eager_sums(program.joint(backward)))
    model = costs.with_overrides(costs.model_of(joint), options.save, options.recompute)
    choice = Choice(model, Candidate(partitioner.eager_plan(eager.problem), eager), options)
    plan, model = choice.chosen
    passes = reconstruct(model, plan.schedule, input_labels(program))
    return Step(program, cotangents, choice, passes)
