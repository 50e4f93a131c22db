"""From a traced program to its choice of plans: the rewrites, and what is measured when."""

import dataclasses
import sys
from typing import Any

from tracesplit import costs, partitioner, rewrites
from tracesplit.choice import Candidate, Choice, in_bytes
from tracesplit.ir import Joint, Op
from tracesplit.options import Options
from tracesplit.tracer import Cotangents, Program

_ALWAYS_MEASURED = 2**30
"""Without chunking, ops up to this size are measured even for a smaller budget. Such a budget is
refused, and the error can then name the smallest peak exactly."""


class Planner:
    def __init__(
        self, program: Program, cotangents: Cotangents, found: list[Any], options: Options
    ) -> None:
        self.program, self.cotangents, self.options = program, cotangents, options
        self.inputs = {source.values[0]: found[source.position] for source in program.inputs}
        self.has_data = not any(tensor.is_meta for tensor in self.inputs.values())
        self.recorded = program.joint(program.lineage.graph.backward(cotangents))
        self.device = costs.device_of(self.recorded)
        self.versions = self.rewritten()
        self.ops = [op for joint in self.versions for op in costs.all_ops(joint)]

    def rewritten(self) -> list[Joint]:
        program, save, recompute = self.program, self.options.save, self.options.recompute
        costs.check_patterns(program.forward, "save", save)
        costs.check_patterns(program.forward, "recompute", recompute)
        spare = program.lineage.spare_ops(self.cotangents)
        joint = self.recorded
        if not self.options.exact:
            joint = rewrites.with_stable_ties(joint, spare)
        joint = rewrites.simplify(joint, spare, program.lineage.is_divisible)
        fixed = {op for op in joint.forward if costs.overridden(op, save, recompute)}
        whole = {value for op in fixed for value in op.defines}
        versions = [joint] if self.options.exact else [joint, *rewrites.chunked(joint, fixed)]
        tight = (rewrites.tighten(each, allow_partial=not spare) for each in versions)
        return [j.replace(forms=tuple(f for f in j.forms if f.value not in whole)) for j in tight]

    def measure(self) -> list[Op]:
        """Measures the ops, and returns those whose fake kernels got a layout wrong."""
        if not self.has_data:
            return []
        costs.measure(self.ops, self.inputs, self.device, self.ceiling())
        if len(self.versions) > 1:
            costs.extrapolate(self.ops, self.device)
        recorded = self.versions[0].ops
        return [op for op in recorded if costs.cost_of(op, self.device).layouts is False]

    def ceiling(self) -> int:
        """The most that measuring may take, before it is known what the step will take."""
        budget = self.options.budget
        if len(self.versions) == 1:
            return max(budget, _ALWAYS_MEASURED) if isinstance(budget, int) else sys.maxsize
        needs = (costs.largest_footprint(costs.all_ops(j), self.inputs) for j in self.versions)
        budget = self.in_bytes().budget
        # Half of the budget is left for workspace, which is not known yet.
        return max(min(needs), budget // 2 if isinstance(budget, int) else 0)

    def eager(self) -> Candidate:
        model = costs.eager_model(rewrites.as_eager_sums(self.recorded))
        return Candidate(partitioner.eager_plan(model.problem), model)

    def choose(self) -> Choice:
        """The chosen plan's ops fit, so those that were estimated can now be measured."""
        save, recompute = self.options.save, self.options.recompute
        while True:
            models = (
                costs.with_overrides(costs.model_of(j), save, recompute) for j in self.versions
            )
            choice = Choice(tuple(models), self.eager(), self.options)
            plan, model = choice.chosen
            if len(self.versions) == 1 or not self.has_data:
                return choice
            wanted = (model.ops, plan.peak), (self.ops, plan.peak // 2)
            new = [costs.measure(ops, self.inputs, self.device, most) for ops, most in wanted]
            if not any(new):
                return choice

    def in_bytes(self) -> Options:
        """The options, with shares of this program's memory turned into bytes."""
        eager, options = self.eager().plan, self.options
        limits: dict[str, Any] = {
            "budget": in_bytes(options.budget, eager.peak),
            "saved_budget": in_bytes(options.saved_budget, eager.saved),
        }
        return dataclasses.replace(options, **limits)
