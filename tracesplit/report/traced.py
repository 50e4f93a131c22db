"""Turns the chosen plan of a trace into a timeline."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tracesplit.ir import Op
from tracesplit.partitioner.simulator import Instance
from tracesplit.planner.choice import Candidate, Choice
from tracesplit.planner.floors import lower_floors
from tracesplit.planner.stepping import way_of
from tracesplit.reconstructor import Passes, Saved
from tracesplit.report.saved_values import saved_values
from tracesplit.report.timeline import Allocation, Sample, Site, SmallestPlan, Timeline


@dataclass(frozen=True)
class TracedSource:
    choice: Choice
    passes: Passes
    saved: Saved
    scalars: Sequence[str]
    """The fields of the result that are scalars, such as the loss."""

    def timeline(self) -> Timeline:
        choice, chosen, eager = self.choice, self.choice.chosen, self.choice.eager
        plan, samples, problem = chosen.plan, _samples(chosen), chosen.simulate().problem
        end = Sample(len(samples), Site(), 0.0, plan.peak)
        peak = next((sample for sample in samples if sample.nbytes == plan.peak), end)
        own = 0 if peak is end else problem.tasks[plan.schedule.order[peak.position]].workspace
        return Timeline(
            samples=samples,
            boundary=plan.schedule.boundary,
            allocations=_allocations(chosen),
            peak=peak,
            workspace=problem.overhead + own,
            incoming=problem.incoming,
            saved=saved_values(choice, self.saved),
            seconds=plan.time,
            relative_time=choice.relative_time(plan),
            budget=choice.limit("peak"),
            saved_budget=choice.limit("saved"),
            eager_samples=_samples(eager),
            eager_boundary=eager.plan.schedule.boundary,
            eager_peak=eager.plan.peak,
            eager_saved=eager.plan.saved,
            way=way_of(chosen.priced.joint),
            code=(self.passes.forward, self.passes.backward),
        )

    def smallest(self) -> SmallestPlan:
        least = min(self.choice.smallest, self.choice.chosen, key=lambda each: each.plan.peak)
        time = self.choice.relative_time(least.plan)
        return SmallestPlan(least.plan.peak, time, _site(least.op_at_peak()))

    def frontier(self) -> list[tuple[int, float]]:
        return [(plan.peak, self.choice.relative_time(plan)) for plan, _ in self.choice.frontier]

    def lower_floors(self) -> Sequence[tuple[dict[str, Any], int]]:
        return list(lower_floors(self.choice, self.scalars))

    @cached_property
    def optimality_gap(self) -> float:
        time = self.choice.chosen.plan.time
        return 1 - self.choice.least_time() / time if time else 0.0


def _site(op: Op | None) -> Site:
    return Site(op.name, *op.origin[:2]) if op else Site()


def _samples(candidate: Candidate) -> list[Sample]:
    (plan, priced), memory = candidate, candidate.simulate().memory
    return [
        Sample(position, _site(priced.ops[task]), priced.problem.tasks[task].time, memory[position])
        for position, task in enumerate(plan.schedule.order)
    ]


def _allocations(candidate: Candidate) -> list[Allocation]:
    (plan, priced), simulation = candidate, candidate.simulate()
    (order, boundary), problem = plan.schedule, simulation.problem
    gradients, outputs = set(priced.joint.gradient_values), set(priced.joint.outputs)

    def allocation(instance: Instance) -> Allocation:
        value, task = priced.values[instance.storage], order[instance.birth]
        is_overwritten = (instance.death, instance.storage) in simulation.reused
        return Allocation(
            value,
            problem.sizes[instance.storage],
            _site(priced.ops[task]),
            start=instance.birth,
            end=instance.death + (not is_overwritten),
            is_gradient=value in gradients,
            is_rerun=not problem.boundary <= task < problem.length,
            is_output=value in outputs,
            is_saved=instance.death >= boundary,
        )

    return [allocation(each) for each in simulation.instances if problem.sizes[each.storage]]
