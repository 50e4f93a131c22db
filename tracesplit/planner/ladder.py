"""Chooses a plan for each call of a trace with symbols.

A schedule is valid at every size. So a search at one size leaves a *ladder* of a few schedules,
from the fastest to the smallest, and a call takes the first rung whose peak fits at its own sizes.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from tracesplit import costs, kernels, partitioner
from tracesplit.errors import BudgetError
from tracesplit.ir.dataflow import last_uses
from tracesplit.ir.loops import Loop
from tracesplit.ir.resizing import Resizer
from tracesplit.kernels.facts import FACTS, cost_keys
from tracesplit.kernels.operands import should_be_real
from tracesplit.planner.choice import Candidate, Choice, in_bytes
from tracesplit.planner.curves import Curve, Table, curve_of
from tracesplit.planner.shared.forecasts import Menu, Offer, leanness
from tracesplit.planner.steps import StepPlanner

_FIRST_STEP, _GROWTH = 0.01, 1.5
"""Rungs are spaced by their extra time, since each one that is used needs code of its own."""


@dataclass(frozen=True, eq=False)
class Rung:
    candidate: Candidate
    """Of the trace with symbols. Its figures are those at the ladder's sizes."""
    time: float
    """Relative to eager's."""
    curve: Curve
    counts: tuple[int, ...]
    """Those of its loops, by number in the table. It is valid where none is negative."""
    adding: Curve | None = None
    """Under a shared budget: its curve if each gradient is freed as it is handed over."""


class Pick(NamedTuple):
    """A rung at a call's sizes."""

    ladder: "Ladder"
    rung: Rung
    values: tuple[int, ...]
    """The symbols', and then the erratic ops' workspaces."""
    peak: int
    saved: int
    eager_peak: int
    limits: Mapping[str, int | str | None]

    @property
    def fits(self) -> bool:
        return all(getattr(self, k) <= n for k, n in self.limits.items() if isinstance(n, int))


class Ladder:
    def __init__(self, planner: StepPlanner, refusal: BudgetError | None) -> None:
        """The planner has chosen a plan, or has raised `refusal`."""
        self.refusal = refusal
        formulas = costs.Formulas(planner.settled)
        plain, general = planner.choice, planner.general_choice(formulas)
        self.erratic = list(formulas.erratic.values())
        self.program, self.cotangents = planner.program, planner.cotangents
        self.structures, self.values = planner.backward.structures, planner.settled.values
        self.choice, self.table = general, Table()
        self.measured = planner.settled(planner.program), plain
        """The program and its choice at these sizes."""
        versions = dict(zip(plain.versions, general.versions, strict=True))

        def rung(candidate: Candidate, priced: costs.PricedTrace) -> Rung:
            plan, loops = candidate.plan, (op.target for op in priced.ops)
            curve = curve_of(priced.problem, candidate.priced.problem, plan.schedule, self.table)
            counts = {s.count for loop in loops if isinstance(loop, Loop) for s in loop.sweeps}
            numbers = tuple(map(self.table.number, counts))
            adding = None
            if general.options.shared is not None:
                problems, freed = (
                    (priced.problem, candidate.priced.problem),
                    _handed_over(candidate),
                )
                adding = curve_of(*problems, plan.schedule, self.table, freed)
            return Rung(Candidate(plan, priced), plain.relative_time(plan), curve, numbers, adding)

        self.eager = rung(plain.eager, general.eager.priced)
        self.eager_peak = plain.eager.plan.peak
        self.rungs = [rung(each, versions[each.priced]) for each in _candidates(plain)]

        priced = general.eager.priced
        outputs = (priced.problem.sizes[priced.number[value]] for value in priced.joint.outputs)
        self.ends = self.table.number(sum(outputs)), self.table.number(priced.problem.incoming)
        """The bytes of the outputs and of their cotangents."""

    def measure(self, bound: list[Any], ceiling: int) -> tuple[int, ...]:
        """The workspaces of the erratic ops at a call's sizes."""
        resizer = Resizer(bound[-1])
        ops, tensors = resizer((self.erratic, self.program.convention.arguments.tensors(bound)))
        versions = [
            priced.joint for priced in self.choice.versions if any(map(should_be_real, ops))
        ]
        kernels.measure(ops, kernels.Operands(resizer(versions), tensors), ceiling, may_skip=True)
        known = map(FACTS.from_run, cost_keys(ops))
        return tuple(costs.UNMEASURED if cost is None else cost.workspace for cost in known)

    def picks(self, sizes: Sequence[int], workspaces: Sequence[int] = ()) -> Iterator[Pick]:
        """From the fastest to the smallest."""
        values = (*sizes, *(workspaces or [costs.UNMEASURED] * len(self.erratic)))
        table, options = self.table.at(values), self.choice.options
        eager = self.eager.curve.peak(table)
        limits = {
            "saved": in_bytes(options.saved_budget, self.eager.curve.saved(table)),
            "peak": in_bytes(options.budget, eager),
        }
        for rung in self.rungs:
            if all(table[number] >= 0 for number in rung.counts):
                curve = rung.curve
                yield Pick(self, rung, values, curve.peak(table), curve.saved(table), eager, limits)

    def menu(
        self, sizes: Sequence[int], workspaces: Sequence[int], rest: int | None, extra: int
    ) -> tuple[Menu, dict[Offer, Pick]]:
        """`rest` is as `Visit.expect` gives it, and `extra` is added to each peak."""
        picks = list(self.picks(sizes, workspaces))
        table, least = self.table.at(picks[0].values), min(pick.saved for pick in picks)
        limit = picks[0].limits["saved"]
        seconds = self.choice.base_time * picks[0].eager_peak / (self.eager_peak or 1)
        if limit is not None:
            picks = [p for p in picks if p.saved <= (least if isinstance(limit, str) else limit)]

        def offer(rung: Rung, peak: int) -> Offer:
            if rest is not None and rung.adding is not None:
                peak = min(peak, rung.adding.peak(table) + rest)
            held = max(map(table.__getitem__, rung.curve.at_turn))
            return Offer(held, peak + extra, rung.time * seconds)

        offers = {offer(pick.rung, pick.peak): pick for pick in picks}
        eager = offer(self.eager, self.eager.curve.peak(table))
        return Menu(tuple(offers), eager, *map(table.__getitem__, self.ends)), offers

    def has_tried(self, values: tuple[int, ...], room: float) -> bool:
        """Whether another search at these sizes could find nothing that fits."""
        budget = self.choice.options.budget
        is_tighter = self.refusal is not None or not isinstance(budget, int) or budget <= room
        return values == self.values and is_tighter

    def peaks_around(self, pick: Pick) -> dict[tuple[int, ...], int]:
        """Its rung's peak at its own values, and at half and twice its sizes."""
        sizes, holds = pick.values[: len(self.values)], self.program.symbols.test()
        others = [n // 2 for n in sizes], [2 * n for n in sizes]
        picks = (each for other in filter(holds, others) for each in self.picks(other))
        return {each.values: each.peak for each in (pick, *picks) if each.rung is pick.rung}

    def choice_for(self, rung: Rung) -> Choice:
        """Under a shared budget, a rung has only its own peak to count on."""
        options = self.choice.options
        options = dataclasses.replace(options, budget="min") if options.shared else options
        return dataclasses.replace(self.choice, given=rung.candidate, options=options)


def _handed_over(candidate: Candidate) -> dict[int, int]:
    """For the storage of each gradient, the position after which autograd has it."""
    (order, boundary), priced = candidate.plan.schedule, candidate.priced
    joint, last = priced.joint, last_uses(priced.ops[index] for index in order)
    positions: dict[int, int] = {}
    for views, owned in zip(joint.gradients, joint.owners, strict=True):
        values = [view.value for view in views]
        position = max([boundary, *(last.get(value, 0) for value in (*values, *owned))])
        for value in set(values).intersection(priced.number).difference(joint.outputs):
            positions[priced.number[value]] = max(position, positions.get(priced.number[value], 0))
    return positions


def _candidates(choice: Choice) -> list[Candidate]:
    try:
        candidates = [choice.chosen]
    except BudgetError:
        candidates = [choice.smallest]
    options = choice.options
    if options.shared is not None:
        priced = candidates[0].priced
        saving = [Candidate(plan, priced) for plan in partitioner.saved_plans(priced.problem)]
        around = _around(choice, priced)
        candidates += _thinned(choice, around, lambda each: each.plan.peak)
        for size in (lambda each: each.plan.saved, _leanness):
            candidates += _thinned(choice, around + saving, size)
    elif isinstance(options.budget, int | Fraction) and options.saved_budget != "min":
        candidates += _thinned(
            choice, _around(choice, candidates[0].priced), lambda each: each.plan.peak
        )
    if isinstance(options.saved_budget, int | Fraction) and options.budget != "min":
        candidates += _thinned(choice, choice.for_both_limits, lambda each: each.plan.saved)
    distinct = {id(each.plan): each for each in candidates}
    return sorted(distinct.values(), key=lambda each: (each.plan.time, each.plan.peak))


def _leanness(candidate: Candidate) -> int:
    return leanness(Offer(candidate.plan.saved, candidate.plan.peak, 0))


def _around(choice: Choice, chosen: costs.PricedTrace) -> list[Candidate]:
    """Searching all chunked versions would take a minute. One more serves longer batches."""
    by_time = sorted(choice.versions, key=lambda priced: priced.problem.base_time)
    finer = [priced for priced in by_time if 2 * priced.problem.floor <= chosen.problem.floor]
    found = [
        Candidate(plan, priced)
        for priced in (chosen, *finer[:1])
        for plan in partitioner.coarse_plans(priced.problem, choice.caps(priced))
    ]
    faster = by_time[: by_time.index(chosen)]
    return found + [Candidate(partitioner.eager_plan(each.problem), each) for each in faster]


def _thinned(
    choice: Choice, candidates: Sequence[Candidate], size: Callable[[Candidate], int]
) -> list[Candidate]:
    """The smallest in each band of time, if it is smaller than all faster ones."""

    def band(each: Candidate) -> int:
        extra = choice.relative_time(each.plan) - 1
        return -1 if extra < 1e-9 else math.ceil(math.log(max(extra / _FIRST_STEP, 1), _GROWTH))

    kept: list[Candidate] = []
    for each in sorted(candidates, key=lambda each: (band(each), size(each))):
        if not kept or size(each) < size(kept[-1]):
            kept.append(each)
    return kept
