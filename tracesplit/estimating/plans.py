"""Plans a step for a device that is not here: with nothing measured, and with a short search."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from tracesplit import costs, partitioner, rewrites
from tracesplit.estimating.devices import Target
from tracesplit.estimating.prices import guessed_costs, with_whole_nodes
from tracesplit.ir import Joint, Resizer, Stepping
from tracesplit.options import Options
from tracesplit.partitioner import Plan
from tracesplit.partitioner.frontier import SLOWEST, Caps
from tracesplit.planner.stepping import steppings
from tracesplit.planner.versions import Rewriter
from tracesplit.tracer import Call, Program

MARGIN = 0.03
"""A step fits only with this share of its room to spare, since its workspace is estimated."""
_EFFORT = 5000
"""The versions that get the real search have at most this many tasks together, for each row."""
_NEGLIGIBLE = 0.05
"""Gradients below this share of the room are not worth a plan that frees them early."""


class Found(NamedTuple):
    plan: Plan
    priced: costs.PricedTrace
    general: Joint
    """The planned version of the trace, with formulas for its sizes if it has symbols."""

    def gradients_at_peak(self) -> int:
        problem, values = self.priced.problem, self.priced.values
        simulation = partitioner.simulate(problem, self.plan.schedule)
        at = [*simulation.memory, self.plan.peak].index(self.plan.peak)
        alive = (each.storage for each in simulation.instances if each.birth <= at <= each.death)
        gradients = set(self.priced.joint.gradient_values)
        return sum(problem.sizes[storage] for storage in alive if values[storage] in gradients)


class RoughPlanner:
    def __init__(
        self, program: Program, call: Call, target: Target, options: Options, room: int
    ) -> None:
        """`room` is what the weights and the optimizer's state leave of the budget."""
        assert options.training is not None
        self.program, self.options, self.room = program, options, room
        self.safe_room = room * (1 - MARGIN)
        bound, lineage = program.convention.bind(call), program.convention.lineage
        self.settled = Resizer(bound.sizes)
        recorded = program.autograd.backward(lineage.usual).after(program.forward)
        other = lineage.other_backward(program.autograd, lineage.usual)
        self.joint, other_backward = target.placed(recorded, other)
        self.rewriter = Rewriter(
            dataclasses.replace(options, exact=False, offload=0), other_backward
        )
        self.ways = steppings(options.training, self.joint, program, bound)

        by_hand = Stepping(options.training.norms, options.training.eager_workspace)
        as_eager = rewrites.as_eager_sums(self.joint).replace(stepping=by_hand)
        priced = with_whole_nodes(costs.priced_as_eager(self.settled(as_eager), {}, guessed_costs))
        self.eager = Found(partitioner.eager_plan(priced.problem), priced, as_eager)
        self.base_time = priced.problem.base_time or 1.0

    def exact_and_chunked(self) -> tuple[list[Found], list[Found]]:
        is_divisible = self.program.convention.lineage.is_divisible
        is_long = len(self.joint.ops) > _EFFORT // 2
        drafts = self.rewriter.drafts(self.joint, is_divisible, self.settled, is_brief=is_long)
        return self.plans(self.versions(drafts.whole)), self.plans(self.versions(drafts.chunked))

    def versions(self, drafts: list[Joint]) -> list[Joint]:
        """Returns each draft with each way to run the optimizer that may win."""
        ways, keeping, freeing = self.ways, self.ways[0], self.ways[-1]
        gradients = sum(int(value.nbytes) for value in set(self.joint.gradient_values))
        if gradients > self.room:
            ways = [freeing]
        elif gradients < _NEGLIGIBLE * self.room:
            ways = [keeping]
        finished = map(self.rewriter.finished, drafts)
        return [each.replace(stepping=way) for each in finished for way in ways]

    def offloaded(self, found: list[Found]) -> list[Found]:
        """Plans once more, with offloading, the versions of the chosen and the smallest plan."""
        versions = dict.fromkeys((self.choose(found)[0].general, _smallest(found).general))
        return self.plans(self.rewriter.offloading(e, self.options.offload) for e in versions)

    def plans(self, versions: Iterable[Joint]) -> list[Found]:
        """Gives each version a few quick plans, and the most promising ones the real search."""
        quick, effort = [self.quick_plans(each) for each in versions], _EFFORT
        found = [each for plans in quick for each in plans]
        for _, priced, general in sorted((plans[0] for plans in quick if plans), key=self.rank):
            problem, (best, fits) = priced.problem, self.choose(found)
            can_win = problem.floor <= self.room and problem.base_time <= best.plan.time
            if problem.length <= effort and (can_win if fits else problem.floor < best.plan.peak):
                effort -= problem.length
                for limit in (self.room, int(self.safe_room)):
                    plan = partitioner.best_plan(problem, max(limit, 0))
                    found += self.within_time([plan] if plan else [], priced, general)
                    if plan is None or not self.safe_room < plan.peak <= self.room:
                        break
        return found

    def rank(self, each: Found) -> tuple[float, float]:
        """Puts first the versions that may fit, from the fastest, and then the smallest."""
        return max(each.priced.problem.floor, self.room), each.priced.problem.base_time

    def quick_plans(self, general: Joint) -> list[Found]:
        priced = costs.price(self.settled(general), None, guessed_costs)
        priced = costs.with_overrides(priced, self.options.save, self.options.recompute)
        return self.within_time(partitioner.rough_plans(priced.problem, self.room), priced, general)

    def within_time(
        self, plans: Iterable[Plan], priced: costs.PricedTrace, general: Joint
    ) -> list[Found]:
        caps = Caps.of(self.eager.priced.problem, SLOWEST * priced.problem.backwards)
        return [Found(plan, priced, general) for plan in plans if caps.allow(priced.problem, plan)]

    def choose(self, found: list[Found]) -> tuple[Found, bool]:
        """Returns the fastest plan that fits or else the smallest, and whether it fits."""
        smallest = _smallest(found)
        if smallest.plan.peak > self.safe_room:
            return smallest, False
        fitting = (each for each in found if each.plan.peak <= self.room)
        return min(fitting, key=lambda each: each.plan.time), True


def _smallest(found: list[Found]) -> Found:
    return min(found, key=lambda each: (each.plan.peak, each.plan.time))
