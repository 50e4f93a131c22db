"""The plans that one search leaves, with their memory as formulas of the sizes.

A schedule is valid at every size, and only its bytes change. So one search at one call's sizes
keeps a few plans, from the fastest to the smallest, and a later call evaluates their formulas at
its own sizes. A trace without symbols is the case in which the formulas are constants.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from tracesplit import costs, kernels, partitioner
from tracesplit.errors import BudgetError
from tracesplit.ir.dataflow import freed_after
from tracesplit.ir.loops import Loop
from tracesplit.ir.resizing import Resizer
from tracesplit.kernels.devices import CPU, devices_of
from tracesplit.kernels.facts import FACTS, cost_keys
from tracesplit.kernels.operands import should_be_real
from tracesplit.kernels.traits import traits_of
from tracesplit.limits import Limit
from tracesplit.planner.alternatives import worth_keeping
from tracesplit.planner.choice import Candidate, Choice
from tracesplit.planner.curves import Curve, Table, curve_of
from tracesplit.planner.steps import StepPlanner
from tracesplit.tracer import Bound

Sizes = tuple[int, ...]

_FAR = 2
"""Estimates need a margin once a size is more than this multiple of the measured one."""


@dataclass(frozen=True, eq=False)
class GeneralPlan:
    """A plan for any sizes. It refers to formulas by their indices in its search's table."""

    candidate: Candidate
    """The plan's own figures are those at the sizes of the search."""
    relative_time: float
    curve: Curve
    loop_counts: tuple[int, ...]
    """The plan is valid at sizes where none of these formulas is negative."""
    accumulating: Curve | None
    """Under a shared budget, the curve if each gradient is added into `.grad` and freed."""
    host: int
    """The formula for the bytes that the plan parks on the host."""

    @property
    def scheduled(self) -> tuple[partitioner.Schedule, costs.PricedTrace]:
        return self.candidate.plan.schedule, self.candidate.priced


@dataclass(frozen=True, eq=False)
class SizedPlan:
    """A general plan at one call's sizes. Each figure is worked out when it is first read."""

    search: "SearchResult"
    general: GeneralPlan
    values: tuple[int, ...]
    """The values of the symbols, and then the workspaces of the estimated ops."""
    table: Sequence[int]
    """The search's formulas, at those values."""
    margin_of: Callable[["SizedPlan"], float]

    @property
    def sizes(self) -> Sizes:
        return self.values[: len(self.search.sizes)]

    @cached_property
    def peak(self) -> int:
        return self.general.curve.peak(self.table)

    @cached_property
    def forward_peak(self) -> int:
        return self.general.curve.peak(self.table, self.general.scheduled[0].boundary)

    @cached_property
    def saved(self) -> int:
        return self.general.curve.saved(self.table)

    @cached_property
    def held(self) -> int:
        """The bytes that are live between the passes, outputs included."""
        return max(map(self.table.__getitem__, self.general.curve.between_passes))

    @property
    def host(self) -> int:
        return self.table[self.general.host]

    @cached_property
    def left(self) -> int:
        """The bytes that are live when backward has ended."""
        return max(sum(map(self.table.__getitem__, each)) for each in self.general.curve.changes)

    @cached_property
    def accumulating_peak(self) -> int:
        return (self.general.accumulating or self.general.curve).peak(self.table)

    @cached_property
    def margin(self) -> float:
        """The bytes by which the peak may be too low, since workspaces were estimated."""
        return self.margin_of(self)

    def choice(self) -> Choice:
        """Returns the search's `Choice`, with this plan as the chosen one.

        A shared budget becomes "min" there, so that a backward that was not planned for can count
        only on this plan's own peak.
        """
        options = self.search.options
        options = dataclasses.replace(options, budget=Limit()) if options.shared else options
        given = self.general.candidate
        return dataclasses.replace(self.search.general_choice, given=given, options=options)

    def peaks_around(self) -> dict[tuple[int, ...], int]:
        """Returns the plan's peak at its own values, and at half and at twice its sizes."""
        holds = self.search.program.symbols.test()
        others = tuple(n // 2 for n in self.sizes), tuple(2 * n for n in self.sizes)
        plans = (each for sizes in filter(holds, others) for each in self.search.at(sizes)[1])
        return {each.values: each.peak for each in (self, *plans) if each.general is self.general}


class SearchResult:
    def __init__(self, planner: StepPlanner) -> None:
        """Runs the search. If no plan fits, `refusal` has the error."""
        self.refusal: BudgetError | None = planner.choose_or_refuse()
        self.program, self.cotangents = planner.program, planner.cotangents
        self.structures, self.options = planner.backward.structures, planner.options
        self.sizes: Sizes = planner.settled.values
        self.serves_other_calls = bool(self.sizes) or self.options.shared is not None
        """Whether a later call may have other sizes, or other room, and so need another plan."""
        self.choice, formulas = planner.choice, costs.CostFormulas(planner.settled)
        self.general_choice = planner.general_choice(formulas) if self.sizes else self.choice
        self.kept_by_live = planner.settled(planner.program.kept_by_live)
        self.estimated = list(formulas.estimated.values())
        """The ops whose workspace at other sizes is only an estimate."""
        self.workspaces: dict[Sizes, tuple[int, ...]] = {}
        """The latest sizes at which the estimated ops were measured, and their workspaces there."""

        self.table = Table()
        versions = dict(zip(self.choice.versions, self.general_choice.versions, strict=True))
        first = self.choice.smallest if self.refusal else self.choice.chosen
        kept = worth_keeping(self.choice, first) if self.serves_other_calls else [first]
        self.plans = [self._generalised(each, versions[each.priced]) for each in kept]
        self.eager = self._generalised(
            self.choice.eager, priced := self.general_choice.eager.priced
        )
        self.eager_peak = self.choice.eager.plan.peak
        limit = self.choice.limits.get("peak")
        self.missed_target = limit is not None and first.plan.peak > limit.target
        joint = priced.joint
        outputs = {value: priced.problem.sizes[priced.number[value]] for value in joint.outputs}
        self.output_bytes = self.table.number(sum(outputs.values()))
        saved = outputs.keys() & {*joint.protected, *joint.reserve}
        self.saved_output_bytes = self.table.number(sum(map(outputs.__getitem__, saved)))
        self.cotangent_bytes = self.table.number(priced.problem.incoming)

    def _generalised(self, candidate: Candidate, priced: costs.PricedTrace) -> GeneralPlan:
        """`priced` is the candidate's own version of the trace, with formulas for its bytes."""
        plan, problems = candidate.plan, (priced.problem, candidate.priced.problem)
        loops = (op.target for op in priced.ops if isinstance(op.target, Loop))
        counts = {sweep.count for loop in loops for sweep in loop.sweeps}
        freed = self.options.shared and _handed_over(candidate)
        parked = priced.problem.parked_by(plan.schedule)
        return GeneralPlan(
            Candidate(plan, priced),
            self.choice.relative_time(plan),
            curve_of(*problems, plan.schedule, self.table),
            tuple(map(self.table.number, counts)),
            curve_of(*problems, plan.schedule, self.table, freed) if freed else None,
            self.table.of_sum(tuple((1, self.table.number(nbytes)) for nbytes in parked)),
        )

    def at(self, sizes: Sizes) -> tuple[SizedPlan, list[SizedPlan]]:
        """Returns eager's plan at these sizes, and the other plans that are valid there."""
        estimates = [costs.UNMEASURED] * len(self.estimated)
        values = (*sizes, *self.workspaces.get(sizes, estimates))
        table, margin_of = self.table.at(values), self._margins(sizes, estimates)
        valid = (each for each in self.plans if all(table[n] >= 0 for n in each.loop_counts))
        eager, *plans = (SizedPlan(self, e, values, table, margin_of) for e in (self.eager, *valid))
        return eager, plans

    def _margins(self, sizes: Sizes, estimates: list[int]) -> Callable[[SizedPlan], float]:
        """Returns a function that gives the bytes by which a plan's peak may be too low.

        Far from the measured sizes, a real workspace may be twice its estimate.
        """
        is_estimated = bool(estimates) and sizes != self.sizes and sizes not in self.workspaces
        convolutions = (op for op in self.estimated if traits_of(op.target).is_convolution)
        if is_estimated and devices_of(convolutions) != (CPU,):
            return lambda plan: math.inf  # No estimate bounds what cuDNN takes.
        if not is_estimated or all(n <= _FAR * m for n, m in zip(sizes, self.sizes, strict=True)):
            return lambda plan: 0
        doubled = self.table.at((*sizes, *(2 * each for each in estimates)))
        return lambda plan: plan.general.curve.peak(doubled) - plan.peak

    def measure(self, bound: Bound, most_bytes: int) -> None:
        """Measures the estimated ops at a call's sizes. `at` then uses the results."""
        if not self.estimated or bound.sizes == self.sizes:
            return
        resizer = Resizer(bound.sizes, floats=bound.floats)
        ops, tensors = resizer((self.estimated, self.program.convention.arguments.tensors(bound)))
        versions = self.general_choice.versions if any(map(should_be_real, ops)) else ()
        operands = kernels.Operands(resizer([priced.joint for priced in versions]), tensors)
        kernels.measure(ops, operands, most_bytes, may_skip=True)
        known = map(FACTS.from_run, cost_keys(ops))
        workspaces = (costs.UNMEASURED if cost is None else cost.workspace for cost in known)
        self.workspaces = {bound.sizes: tuple(workspaces)}

    def covers(self, sizes: Sizes, room: float, host: int) -> bool:
        """Whether another search, at these sizes and within `room` bytes, would add nothing."""
        nbytes = self.options.budget and self.options.budget.nbytes
        is_alike = sizes == self.sizes and host == self.options.offload
        return is_alike and (self.refusal is not None or (nbytes or 0) <= room)


def _handed_over(candidate: Candidate) -> dict[int, int]:
    """Returns, for the storage of each gradient, the position after which autograd owns it."""
    priced, positions = (
        candidate.priced,
        {t: p for p, t in enumerate(candidate.plan.schedule.order)},
    )
    freed = freed_after(priced.joint, range(len(priced.joint.gradients)))
    first = priced.problem.boundary
    return {priced.number[value]: positions[first + index] for value, index in freed.items()}
