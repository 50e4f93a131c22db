"""Plans a backward that forward was not planned for, from what forward has kept.

Such a backward may start from other outputs, have other strides in its cotangents, or be of a
higher order.
"""

import dataclasses
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from tracesplit import costs, kernels, partitioner, rewrites
from tracesplit.errors import TraceSplitError
from tracesplit.ir import Joint, Op, Value
from tracesplit.ir.dataflow import producers
from tracesplit.planner.choice import Candidate, Choice
from tracesplit.tracer import Backward, Differentiator, Program


@dataclass(frozen=True, eq=False)
class FinishedForward:
    """Ops that have run, with their autograd graph."""

    joint: Joint
    """The forward's trace, with no backward."""
    autograd: Differentiator
    choice: Choice
    """The choice by which the forward was planned."""
    limit: int | None

    @staticmethod
    def of(program: Program, choice: Choice) -> "FinishedForward":
        made = producers(program.forward.forward)
        forms = tuple(form for form in choice.chosen.priced.joint.forms if form.value in made)
        joint = program.forward.replace(forms=forms)
        return FinishedForward(joint, program.autograd, choice, choice.limit("peak"))

    def followed_by(self, backward: Backward) -> "FinishedForward | None":
        """With `create_graph`, a backward is the end of a longer forward."""
        if backward.next_order is None:
            return None
        joint = self.joint.replace(
            inputs=(*self.joint.inputs, *backward.cotangents),
            forward=(*self.joint.forward, *backward.ops),
            owners=((),) * len(backward.next_order.targets),
        )
        return dataclasses.replace(self, joint=joint, autograd=backward.next_order, limit=None)


class BackwardPlanner:
    def __init__(
        self,
        forward: FinishedForward,
        backward: Backward,
        cotangents: Sequence[Tensor],
        kept: Mapping[Value, Tensor],
        working_sets: list[int],
    ) -> None:
        """`working_sets` collects the bytes that each run of a kernel takes while planning."""
        self.forward, self.backward, self.kept = forward, backward, frozenset(kept)
        self.at_hand = {**kept, **dict(zip(backward.cotangents, cotangents, strict=True))}
        self.working_sets = working_sets
        self.joint = self.rewritten()
        self.operands = kernels.Operands([self.joint], self.at_hand)

    def rewritten(self) -> Joint:
        """Values in the reserve count as needed, so listing kept ones there protects their ops."""
        joint, kept = self.backward.after(self.forward.joint), self.kept
        forms = tuple(form for form in joint.forms if form.packed in kept)
        reserve = (*kept.intersection(producers(joint.forward)), *(form.value for form in forms))
        joint = joint.replace(reserve=reserve, forms=forms)
        if not self.forward.choice.options.exact:
            joint = rewrites.with_stable_ties(joint, kept=kept)
        return rewrites.tighten(rewrites.simplify(joint)).replace(reserve=())

    def measure(self) -> list[Op]:
        """A wrong layout changes how later ops round, so even an op that may not fit is run."""
        if not self.forward.choice.options.exact:
            return []
        ops = self.joint.backward
        self.working_sets += kernels.measure(ops, self.operands, sys.maxsize).values()
        wrong = kernels.mistraced(ops)
        # A correction runs the kernel on copies of all its operands.
        self.working_sets += [
            kernels.footprint(op, {}) + kernels.cost_of(op).workspace for op in wrong
        ]
        return wrong

    def choose(self) -> Candidate:
        priced = costs.resumed(costs.price(self.joint), self.kept)
        _check_possible(priced, self.kept)
        plan = partitioner.eager_plan(priced.problem)
        limit = None if self.backward.next_order else self.forward.limit
        if limit is not None and plan.peak > limit:
            cuts = _cuts_like(self.forward.choice.chosen, priced)
            plan = partitioner.resume(priced.problem, limit, cuts)
        return Candidate(plan, priced)

    def planning_peak(self, chosen: Candidate) -> int:
        """Returns the peak of measuring, during which all that forward has kept was live."""
        parts = chosen.priced.problem.by_pool or [chosen.priced.problem]
        live = max(p.incoming + sum(p.sizes[s] for s in p.resumed or ()) for p in parts)
        return live + max(self.working_sets, default=0)


def _cuts_like(planned: Candidate, priced: costs.PricedTrace) -> dict[int, tuple[int, ...]]:
    """Returns the drops with which this backward rebuilds each value where the planned one does."""
    (order, boundary), problem = planned.plan.schedule, planned.priced.problem
    marks = _landmarks(planned.priced)
    moments = {mark: index for index, mark in _landmarks(priced).items()}
    cuts: dict[int, tuple[int, ...]] = defaultdict(tuple)
    rebuilt: list[Value] = []
    for index in order[boundary:]:
        if not problem.boundary <= index < problem.length:
            rebuilt += planned.priced.ops[index].defines
        elif rebuilt:
            if (moment := moments.get(marks[index])) is not None:
                for value in rebuilt:
                    if value in priced.number:
                        cuts[priced.number[value]] += (moment,)
            rebuilt = []
    return cuts


def _landmarks(priced: costs.PricedTrace) -> dict[int, tuple[frozenset[Value], int]]:
    """Returns a name for each backward op, by task number, that matches in another backward.

    Two recordings share no op, only forward's values. So the name is the set of those that the op
    reads, and the number of earlier ops that read the same set.
    """
    made = producers(priced.joint.forward)
    earlier: Counter[frozenset[Value]] = Counter()
    marks = {}
    for index, op in enumerate(priced.joint.backward, priced.problem.boundary):
        reads = frozenset(value for value in op.reads if value in made)
        marks[index] = reads, earlier[reads]
        earlier[reads] += 1
    return marks


def _check_possible(priced: costs.PricedTrace, kept: frozenset[Value]) -> None:
    problem, inputs = priced.problem, set(priced.joint.inputs)
    for index in range(problem.boundary, problem.length):
        for value in priced.ops[index].reads:
            storage = priced.number.get(value)
            if storage is None:
                is_lost = value in inputs and value not in kept
            else:
                is_lost = problem.producer[storage] < problem.boundary and not (
                    storage in problem.rebuildable or problem.survives(storage, index)
                )
            if is_lost:
                raise TraceSplitError(
                    f"This backward needs {value.name}, which forward did not keep and which "
                    "cannot be computed again. Call the function without tracesplit for it."
                )
