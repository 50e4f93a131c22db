"""Plans a whole step: the rewrites of its trace, and what is measured when."""

import sys
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch

from tracesplit import costs, kernels, partitioner, progress, rewrites
from tracesplit.errors import BudgetError
from tracesplit.ir import Joint, Op, Stepping, Unpacked, Value
from tracesplit.ir.loops import unrolled
from tracesplit.ir.resizing import Resizer
from tracesplit.kernels.devices import warm_up_matmuls
from tracesplit.kernels.traits import traits_of
from tracesplit.limits import format_bytes
from tracesplit.options import Options
from tracesplit.planner.choice import Candidate, Choice
from tracesplit.planner.confirming import confirmed
from tracesplit.planner.floors import described_floor, lower_floors
from tracesplit.planner.stepping import steppings
from tracesplit.planner.trials import Trials
from tracesplit.planner.versions import Rewriter
from tracesplit.tracer import Backward, Bound, Cotangents, Program

_ALWAYS_MEASURED = 2**30
"""Without chunking, ops up to this size are measured even for a smaller budget. Such a budget is
refused, and the error can then name the smallest peak exactly."""


class TracedCall(NamedTuple):
    """A trace, the kind of backward to plan for, and the call whose tensors are measured."""

    program: Program
    cotangents: Cotangents
    bound: Bound
    retrace: "Callable[[Options], TracedCall] | None" = None
    """This traces the call again. A cached trace has none, and records only its backward anew."""

    @staticmethod
    def at_sizes(program: Program, cotangents: Cotangents, bound: Bound) -> "TracedCall":
        """Returns a cached trace's call. The formulas stay, and take this call's sizes."""
        if not bound.sizes and not bound.floats:
            return TracedCall(program, cotangents, bound)
        resizer = Resizer(bound.sizes, True, bound.floats)
        return TracedCall(program.at(resizer), resizer(cotangents), bound)


class StepPlanner:
    choice: Choice
    """`choose` sets this."""

    @staticmethod
    def measured(traced: TracedCall, options: Options) -> "StepPlanner":
        """Returns a planner whose ops are measured, and whose layouts are the real kernels'."""
        persistent: dict[torch.device, int] = {}

        def record(again: bool) -> StepPlanner:
            if not again or traced.retrace is None:
                return StepPlanner(traced, options, persistent, again)
            return StepPlanner(traced.retrace(options), options, persistent)

        planner, limit = confirmed(record), options.budget.nbytes if options.budget else None
        if traced.retrace is None or planner.trials.are_pure(limit and max(limit, 0)):
            return planner
        return confirmed(lambda again: record(True))

    def __init__(
        self,
        traced: TracedCall,
        options: Options,
        persistent: dict[torch.device, int],
        again: bool = False,
    ) -> None:
        """`persistent` collects the workspace that planning takes from each device for good."""
        progress.set_stage(progress.MEASURING)
        program, cotangents, bound, self.retrace = traced
        self.program, self.cotangents, self.options = program, cotangents, options
        self.settled = Resizer(bound.sizes)
        """The rewrites keep the symbols. Measuring and searching see this call's sizes instead."""
        inputs = program.convention.arguments.tensors(bound)
        self.at_hand = self.settled(inputs)
        self.has_data = not any(tensor.is_meta for tensor in self.at_hand.values())
        self.backward: Backward = program.autograd.backward(cotangents, again=again)
        self.general_step = self.backward.after(program.forward)
        self.trials = Trials(self.general_step, inputs, self.settled)
        if not options.exact:
            self.trials.find_rows()
        self.general_versions = self.rewritten()
        self.as_eager = rewrites.as_eager_sums(self.general_step)
        self.recorded, distinct = self.settled((self.general_step, self.general_versions))
        self.ops = [op for joint in distinct for op in costs.all_ops(joint)]
        self.operands = kernels.Operands(distinct, self.at_hand)
        self.persistent = persistent
        if program.convention.guard.state.has_unpack_hooks:
            unpacked = _unpacked(self.general_step, inputs)
            self.general_versions = [e.replace(unpacked=unpacked) for e in self.general_versions]
        if (training := options.training) is not None:
            ways = steppings(training, self.general_step, program, bound)
            versions = self.general_versions
            self.general_versions = [each.replace(stepping=w) for w in ways for each in versions]
            by_hand = Stepping(training.norms, training.eager_workspace)
            self.as_eager = self.as_eager.replace(stepping=by_hand)
        self.versions = self.settled(self.general_versions)

    def rewritten(self) -> list[Joint]:
        """Returns the recorded trace, and then its versions that can reach a lower peak."""
        lineage = self.program.convention.lineage
        other_backward = lineage.other_backward(self.program.autograd, self.cotangents)
        rewriter = Rewriter(self.options, other_backward)
        whole, chunked = rewriter.drafts(self.general_step, lineage.is_divisible, self.settled)
        self.is_chunked = bool(chunked)
        return [rewriter.finished(version) for version in (*whole, *chunked)]

    def measure(self) -> list[Op]:
        if not self.has_data:
            return []
        matmuls = (op for op in self.recorded.ops if traits_of(op.target).uses_blas)
        for device in kernels.devices_of(matmuls):
            if nbytes := warm_up_matmuls(device):
                self.persistent[device] = nbytes
        kernels.measure(self.ops, self.operands, self.measuring_limit(), may_skip=True)
        if self.is_chunked:
            kernels.extrapolate(self.ops)
        recorded = self.versions[0].ops
        return kernels.mistraced(recorded)

    def measuring_limit(self) -> int:
        """Returns the most that measuring may take, before it is known what the step will take."""
        budget = self.options.budget
        if self.options.is_part and budget and budget.nbytes:
            return budget.nbytes // 2  # A part that does not fit runs live, inside the budget.
        if not self.is_chunked:
            return max(budget.nbytes, _ALWAYS_MEASURED) if budget and budget.nbytes else sys.maxsize
        needs = map(self.largest_footprint, self.versions)
        target = budget.at(self.eager().plan.peak).target if budget else 0
        # Half of the budget is left for workspace, which is not known yet.
        return max(min(needs), target // 2)

    def largest_footprint(self, joint: Joint) -> int:
        ops = unrolled(costs.all_ops(joint))
        return max((kernels.footprint(op, self.at_hand) for op in ops), default=0)

    def eager(self) -> Candidate:
        priced = costs.priced_as_eager(self.settled(self.as_eager), self.persistent)
        return Candidate(partitioner.eager_plan(priced.problem), priced)

    def choose(self) -> Candidate:
        try:
            return self.measured_choice()
        except BudgetError:
            if not self.persistent:
                raise
        nbytes = max(self.persistent.values())
        self.persistent.clear()  # It is taken once, so a refusal would not be repeated by a retry.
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
            versions = (costs.price(joint, self.persistent) for joint in self.versions)
            versions = (costs.with_overrides(priced, save, recompute) for priced in versions)
            own = self.settled(self.program.checkpoints)
            self.choice = Choice(tuple(versions), self.eager(), self.options, None, own)
            plan, priced = chosen = self.choice.chosen
            if not self.has_data:
                return chosen
            new = kernels.measure(priced.ops, self.operands, plan.peak)
            if self.is_chunked:
                new |= kernels.measure(self.ops, self.operands, plan.peak // 2, may_skip=True)
            if not new:
                return chosen

    def general_choice(self, formulas: costs.CostFormulas) -> Choice:
        """Returns the choice again, with formulas for its bytes."""
        options, persistent = self.options, self.persistent
        versions = (
            costs.price(joint, persistent, formulas.upper) for joint in self.general_versions
        )
        versions = (costs.with_overrides(p, options.save, options.recompute) for p in versions)
        as_eager = costs.priced_as_eager(self.as_eager, persistent, formulas.likely)
        eager = Candidate(self.choice.eager.plan, as_eager)
        return Choice(tuple(versions), eager, options)

    def choose_or_refuse(self) -> BudgetError | None:
        """Returns the error if no plan fits, without a traceback that would keep the batch."""
        try:
            self.choose()
        except BudgetError as error:
            return error.adding(self.way_out())
        return None

    def way_out(self) -> str:
        """Names the first options whose smallest peak is estimated to meet the refused budget."""
        limit = self.choice.limits.get("peak")
        if self.retrace is None or self.options.is_part or limit is None:
            return ""
        if self.choice.smallest.plan.peak <= limit.most:
            return ""  # It is `saved_budget` that cannot be met.
        scalars = self.program.convention.returns.scalar_fields
        for change, peak in lower_floors(self.choice, scalars, limit.target):
            if peak <= limit.target:
                return described_floor(change, peak + self.options.resident)
        return ""


def _unpacked(joint: Joint, inputs: dict[Value, torch.Tensor]) -> Unpacked:
    """Weights and data are unpacked when they are read. `Replay` has to check the others first."""
    made_earlier = [value for value, tensor in inputs.items() if not tensor.is_leaf]
    saved = [value for value in joint.outputs if value in joint.protected]
    return Unpacked((*made_earlier, *saved), tuple(v for v, t in inputs.items() if t.is_leaf))
