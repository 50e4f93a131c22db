"""Chooses the plan of a traced part, which shares a live call's budget with the code around it.

A part's plan must fit beside whatever else exists during its backward, and what it saves must leave
room for the ops between its passes. Neither is known in its forward, so both come from earlier
steps. The room for saved tensors is shared out in proportion to what eager would save.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from tracesplit.budget import PlanCost
from tracesplit.live.log import Log

FORWARD_SHARE = 1 / 3
"""The share of a step's time that its forward takes."""
_SMALL = 0.1
"""A part is small if it has less than this share of what eager saves."""
_CAUTION = 0.7


@dataclass(eq=False)
class PartCall:
    """One call of a part in one step."""

    key: Hashable
    eager_held: int
    forward: int
    """The position of the first sample after its forward."""
    backward: int | None = None
    """The position of its backward's sample."""
    beside: int = 0
    """The bytes that were neither held nor its own when its backward began."""
    was_dropped: bool = False
    """Whether its saved tensors had to go, although its plan counted on keeping them."""


@dataclass
class Surroundings:
    """What the rest of the largest step has needed around one call of a part."""

    eager_held: int
    between: int
    """The most bytes that any op between its passes has needed, apart from droppable ones."""
    beside: int
    share: float
    """Its share of all that eager saves."""
    eager_peak: int
    caution: float = 1.0


def learn(
    known: dict[Hashable, Surroundings], calls: Sequence[PartCall], log: Log, least: int
) -> None:
    """Updates `known` from a finished step. At least `least` bytes must stay free of saved ones."""
    entries, of_parts = log.entries, sum(call.eager_held for call in calls)
    operands = [sum(v.size for v in entry.reads if v.was_held and v.nbytes) for entry in entries]
    needs = [live - held + operands[number] for number, live, held, _, _ in log.samples]
    kept = (v for v in log.saved if entries[v.maker].pinned or (v.is_precious and v.nbytes))
    pinned = sum(version.size for version in kept)
    of_others = sum(version.size for version in log.wanted if version.nbytes)
    total = of_parts + max(of_others - max(operands, default=0), 0)
    for call in (each for each in calls if each.backward is not None):
        own = sum(v.size for v in entries[log.samples[call.forward - 1][0]].made if v.was_held)
        fixed = pinned - own * bool(entries[log.samples[call.forward - 1][0]].pinned)
        between = max([least, *needs[call.forward : call.backward]]) + fixed
        share = call.eager_held / max(total, 1)
        now = Surroundings(call.eager_held, between, call.beside + fixed, share, log.eager_peak)
        before = known.get(call.key, now)
        now.caution = before.caution = before.caution * (_CAUTION if call.was_dropped else 1)
        known[call.key] = now if now.eager_held >= before.eager_held else before


def best(
    plans: Sequence[PlanCost],
    eager: PlanCost,
    known: Surroundings | None,
    room: float,
    target: float,
    share: float,
) -> tuple[PlanCost | None, bool]:
    """Returns the plan to run, and whether it counts on keeping its saved tensors.

    `room` is what the part can get now. The step should stay within `target` bytes, or within
    `share` of eager's peak if that is not None.
    """
    fitting = [plan for plan in plans if plan.peak <= room]
    if not fitting or target == math.inf:
        return min(fitting, key=lambda plan: plan.seconds, default=None), False
    smallest = min(fitting, key=lambda plan: plan.peak + plan.held)
    if known is None or not (target or share):
        return smallest, False
    growth = eager.held / max(known.eager_held, 1)
    if not target:
        target = share * known.eager_peak * growth
    else:
        growth = max(growth, 1)  # Gradients do not shrink with the batch.
    allowance = (target - growth * known.between) * known.share * known.caution
    is_small, forward = known.share < _SMALL, FORWARD_SHARE * eager.seconds

    def seconds(plan: PlanCost) -> float:
        """Where there are many small parts, only some of them have to run their forward again."""
        excess = 1 - max(allowance, 0) / plan.held if plan.held > max(allowance, 0) else 0
        return plan.seconds + forward * (excess if is_small else bool(excess))

    fitting = [plan for plan in fitting if plan.peak <= target - growth * known.beside]
    chosen = min(fitting, key=lambda plan: (seconds(plan), plan.peak), default=smallest)
    return chosen, not is_small and chosen.held <= allowance
