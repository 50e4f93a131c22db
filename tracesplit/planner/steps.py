"""Plans a whole step: the rewrites of its trace, and what is measured when."""

import contextlib
import dataclasses
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

from tracesplit import costs, kernels, partitioner, rewrites
from tracesplit.errors import BudgetError
from tracesplit.ir import Joint, Op
from tracesplit.ir.dataflow import producers
from tracesplit.ir.loops import unrolled
from tracesplit.ir.resizing import Resizer
from tracesplit.kernels.devices import warm_up_matmuls
from tracesplit.kernels.estimates import uses_blas
from tracesplit.options import Options, format_bytes
from tracesplit.planner.choice import Candidate, Choice, in_bytes
from tracesplit.planner.samples import finer
from tracesplit.tracer import Backward, Cotangents, Program

_ALWAYS_MEASURED = 2**30
"""Without chunking, ops up to this size are measured even for a smaller budget. Such a budget is
refused, and the error can then name the smallest peak exactly."""


class StepPlanner:
    choice: Choice
    """Set by `choose`."""

    def __init__(
        self,
        program: Program,
        cotangents: Cotangents,
        bound: list[Any],
        options: Options,
        lasting: dict[torch.device, int],
        again: bool = False,
        granted: int = 0,
    ) -> None:
        """`lasting` collects the bytes that planning takes from each device for good."""
        self.program, self.cotangents, self.options = program, cotangents, options
        self.granted, self.settled = granted, Resizer(bound[-1])
        """Symbols stay in the rewrites. All that measures and searches sees this call's sizes."""
        self.at_hand = self.settled(program.convention.arguments.tensors(bound))
        self.has_data = not any(tensor.is_meta for tensor in self.at_hand.values())
        self.backward: Backward = program.autograd.backward(cotangents, again=again)
        self.general_step = self.backward.after(program.forward)
        self.general_versions = self.rewritten()
        self.as_eager = rewrites.as_eager_sums(self.general_step)
        self.recorded, self.versions = self.settled((self.general_step, self.general_versions))
        self.ops = [op for joint in self.versions for op in costs.all_ops(joint)]
        self.operands = kernels.Operands(self.versions, self.at_hand)
        self.lasting = lasting

    def rewritten(self) -> list[Joint]:
        """The trace as it was recorded, and then its versions with a lower floor."""
        joint, lineage = self.general_step, self.program.convention.lineage
        save, recompute = self.options.save, self.options.recompute
        costs.check_patterns(joint.forward, "save", save)
        costs.check_patterns(joint.forward, "recompute", recompute)
        other_backward = lineage.other_backward(self.program.autograd, self.cotangents)
        if not self.options.exact:
            joint = rewrites.with_stable_ties(joint, other_backward)
        joint = rewrites.simplify(joint, other_backward, lineage.is_divisible)
        overridden = {op for op in joint.forward if costs.overridden(op, save, recompute)}
        unpacked = producers(overridden)

        def finished(version: Joint) -> Joint:
            if self.options.executor == "inductor":
                version = rewrites.with_held_choices(version)
            version = rewrites.with_forms(rewrites.tighten(version), not other_backward)
            return version.replace(forms=tuple(f for f in version.forms if f.value not in unpacked))

        chunked = [] if self.options.exact else rewrites.chunked(joint, overridden)
        if not self.options.exact and not overridden:
            chunked += finer([joint, *chunked], self.settled)
        self.is_chunked = bool(chunked)
        split = rewrites.with_split_gradients(joint)
        return [finished(version) for version in (joint, *filter(None, [split]), *chunked)]

    def measure(self) -> list[Op]:
        if not self.has_data:
            return []
        for device in kernels.devices_of(filter(uses_blas, self.recorded.ops)):
            if nbytes := warm_up_matmuls(device):
                self.lasting[device] = nbytes
        kernels.measure(self.ops, self.operands, self.ceiling(), may_skip=True)
        if self.is_chunked:
            kernels.extrapolate(self.ops)
        recorded = self.versions[0].ops
        return kernels.mistraced(recorded)

    def ceiling(self) -> int:
        """The most that measuring may take, before it is known what the step will take."""
        budget = self.options.budget
        if not self.is_chunked:
            return max(budget, _ALWAYS_MEASURED) if isinstance(budget, int) else sys.maxsize
        needs = map(self.largest_footprint, self.versions)
        budget = self.in_bytes().budget
        # Half of the budget is left for workspace, which is not known yet.
        return max(min(needs), budget // 2 if isinstance(budget, int) else 0)

    def largest_footprint(self, joint: Joint) -> int:
        ops = unrolled(costs.all_ops(joint))
        return max((kernels.footprint(op, self.at_hand) for op in ops), default=0)

    def eager(self) -> Candidate:
        priced = costs.priced_as_eager(self.settled(self.as_eager), self.lasting)
        return Candidate(partitioner.eager_plan(priced.problem), priced)

    def choose(self) -> Candidate:
        try:
            return self.measured_choice()
        except BudgetError:
            if not self.lasting:
                raise
        nbytes = max(self.lasting.values())
        self.lasting.clear()  # It is taken once, so a refusal would not be repeated by a retry.
        chosen = self.measured_choice()
        warnings.warn(
            f"tracesplit: This call exceeds its budget by up to {format_bytes(nbytes)}, which the "
            "device's matmuls take once and keep as their workspace. Later calls are inside it.",
            stacklevel=2,
        )
        return chosen

    def measured_choice(self) -> Candidate:
        """The chosen plan's ops fit, so those that were estimated can now be measured."""
        save, recompute = self.options.save, self.options.recompute
        while True:
            versions = (costs.price(joint, self.lasting) for joint in self.versions)
            versions = (costs.with_overrides(priced, save, recompute) for priced in versions)
            own = self.settled(self.program.checkpoints)
            self.choice = Choice(
                tuple(versions), self.eager(), self.options, self.granted, None, own
            )
            plan, priced = chosen = self.choice.chosen
            if not self.has_data:
                return chosen
            new = kernels.measure(priced.ops, self.operands, plan.peak)
            if self.is_chunked:
                new |= kernels.measure(self.ops, self.operands, plan.peak // 2, may_skip=True)
            if not new:
                return chosen

    def general_choice(self, formulas: costs.Formulas) -> Choice:
        """The choice again, with formulas for its bytes."""
        options, lasting = self.options, self.lasting
        versions = (costs.price(joint, lasting, formulas.upper) for joint in self.general_versions)
        versions = (costs.with_overrides(p, options.save, options.recompute) for p in versions)
        as_eager = costs.priced_as_eager(self.as_eager, lasting, formulas.likely)
        eager = Candidate(self.choice.eager.plan, as_eager)
        return Choice(tuple(versions), eager, options)

    def in_bytes(self) -> Options:
        """The options, with shares of this program's memory turned into bytes."""
        eager, options = self.eager().plan, self.options
        limits: dict[str, Any] = {
            "budget": in_bytes(options.budget, eager.peak),
            "saved_budget": in_bytes(options.saved_budget, eager.saved),
        }
        return dataclasses.replace(options, **limits)

    def way_out(self, planner_for: Callable[[Options], "StepPlanner"]) -> str:
        """Names the options with which limits that were refused would be met."""
        scalars = list(self.program.convention.returns.scalar_fields)
        changes: list[dict[str, Any]] = [{"outputs": scalars}] if scalars else []
        if self.options.exact:
            changes += [{"exact": False}, *({"exact": False, **each} for each in changes)]
        for change in changes:
            with contextlib.suppress(BudgetError):
                planner_for(dataclasses.replace(self.in_bytes(), **change)).choose()
                spelled = " and ".join(f"{name}={value!r}" for name, value in change.items())
                return f"It can be met with {spelled}."
        return ""
