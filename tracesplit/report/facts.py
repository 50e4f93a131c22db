"""All that a report says, as plain data. The text and the page are made from this alone."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from tracesplit.ir import Op
from tracesplit.partitioner.simulator import Instance
from tracesplit.planner.choice import Candidate, Choice
from tracesplit.planner.floors import lower_floors
from tracesplit.reconstructor import Passes
from tracesplit.report.saved_values import SavedValue

Facts = dict[str, Any]


def facts_of(
    choice: Choice, passes: Passes, saved: Sequence[SavedValue], scalars: Sequence[str]
) -> Facts:
    chosen = choice.chosen
    plan, smallest = chosen.plan, min(choice.smallest, chosen, key=lambda each: each.plan.peak)
    return {
        "mode": "traced",
        "why_live": None,
        "peak_bytes": plan.peak,
        "eager_peak_bytes": choice.eager.plan.peak,
        "budget_bytes": choice.limit("peak"),
        "min_peak_bytes": smallest.plan.peak,
        "saved_bytes": sum(value.nbytes for value in saved),
        "eager_saved_bytes": choice.eager.plan.saved,
        "saved_budget_bytes": choice.limit("saved"),
        "seconds": plan.time,
        "relative_time": choice.relative_time(plan),
        "min_peak": {
            "relative_time": choice.relative_time(smallest.plan),
            **place_of(smallest.op_at_peak()),
        },
        "lower_floors": [
            {"options": options, "peak_bytes": peak}
            for options, peak in lower_floors(choice, scalars)
        ],
        "at_peak": _at_peak(chosen),
        "saved_values": [plain(dataclasses.asdict(value)) for value in saved],
        "frontier": [
            {"peak_bytes": each.peak, "relative_time": choice.relative_time(each)}
            for each, _ in choice.frontier
        ],
        "memory": {"plan": _timeline(chosen), "eager": _timeline(choice.eager)},
        "forward_trace": str(passes.forward),
        "backward_trace": str(passes.backward),
    }


def place_of(op: Op | None) -> Facts:
    module, source, _ = op.origin if op else ("", "", "")
    return {"op": op.name if op else "", "module": module, "source": source}


def plain(value: Facts) -> Facts:
    dtype = str(value["dtype"]).removeprefix("torch.")
    return value | {"shape": list(value["shape"]), "dtype": dtype}


def _timeline(candidate: Candidate) -> Facts:
    """Live bytes during each op, and when that op ends."""
    order, boundary = candidate.plan.schedule
    tasks = candidate.priced.problem.tasks
    ends = list(itertools.accumulate(tasks[index].time for index in order))
    return {"seconds": ends, "bytes": candidate.simulate().memory, "forward_ops": boundary}


def _at_peak(candidate: Candidate) -> Facts:
    """The kinds add up to the peak."""
    (plan, priced), simulation = candidate, candidate.simulate()
    order, boundary = plan.schedule
    position = [*simulation.memory, plan.peak].index(plan.peak)
    values = sorted(_alive(candidate, position), key=lambda value: -value["nbytes"])
    kinds: dict[str, int] = {}
    for value in values:
        kinds[value["kind"]] = kinds.get(value["kind"], 0) + value["nbytes"]
    index = order[position] if position < len(order) else None
    kinds["incoming gradients"] = simulation.problem.incoming * (position >= boundary)
    kinds["workspace"] = simulation.problem.overhead
    kinds["workspace"] += 0 if index is None else simulation.problem.tasks[index].workspace
    return {
        **place_of(None if index is None else priced.ops[index]),
        "pass": "forward" if position < boundary else "backward",
        "bytes_by_kind": {k: n for k, n in sorted(kinds.items(), key=lambda item: -item[1]) if n},
        "values": values,
    }


def _alive(candidate: Candidate, position: int) -> Iterator[Facts]:
    (plan, priced), simulation = candidate, candidate.simulate()
    order, boundary = plan.schedule
    problem, joint = simulation.problem, priced.joint
    gradients, outputs = set(joint.gradient_values), set(joint.outputs)

    def kind(instance: Instance) -> str:
        value = priced.values[instance.storage]
        if value in gradients:
            return "finished gradients"
        if instance.birth >= boundary:
            is_new = problem.boundary <= order[instance.birth] < problem.length
            return "backward's temporaries" if is_new else "recomputed"
        if value in outputs:
            return "outputs"
        return "saved for backward" if instance.death >= boundary else "forward's temporaries"

    for instance in simulation.instances:
        is_overwritten = (position, instance.storage) in simulation.reused
        nbytes = problem.sizes[instance.storage]
        if instance.birth <= position <= instance.death and nbytes and not is_overwritten:
            value = priced.values[instance.storage]
            yield plain(
                {
                    "name": value.name,
                    "shape": value.layout.shape,
                    "dtype": value.layout.dtype,
                    "nbytes": nbytes,
                    "kind": kind(instance),
                    **place_of(priced.ops[order[instance.birth]]),
                }
            )
