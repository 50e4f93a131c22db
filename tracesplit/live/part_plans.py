"""Chooses the plan of a traced part, which shares a live call's budget with the code around it.

A part's plan must fit beside whatever else exists during its backward, and what it saves must leave
room for the ops between its passes. Neither is known in its forward, so both come from earlier
steps, also from those in which the module ran live. The room for saved tensors is shared out in
proportion to what eager would save.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tracesplit.live.log import Log

FORWARD_SHARE = 1 / 3
"""The share of a step's time that its forward takes."""
_SMALL = 0.1
"""A part is small if it has less than this share of what eager saves."""
_CAUTION = 0.7


class PartPlan(NamedTuple):
    """The bytes and the time of one plan of a part."""

    held: int
    """The bytes that are live between its passes, outputs included."""
    forward: int
    """The peak of its forward."""
    backward: int
    """The peak of its backward, without the outputs and cotangents, which the live call counts."""
    cotangents: int
    seconds: float


@dataclass(eq=False)
class PartCall:
    """One call of a part in one step."""

    key: Hashable
    eager_held: int
    forward: int
    """The position of the first sample after its forward."""
    is_traced: bool
    is_pinned: bool = False
    """Whether it is traced, and cannot run its forward again."""
    backward: int | None = None
    """The position of its backward's first sample."""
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
    """The part's share of all that eager saves. It is 0 if the module ran live."""
    eager_peak: int
    is_pinned: bool
    caution: float = 1.0


def learn(
    known: dict[Hashable, Surroundings], calls: Sequence[PartCall], log: Log, least: int
) -> None:
    """Updates `known` from a finished step. At least `least` bytes must stay free of saved ones."""
    entries, of_parts = log.entries, sum(call.eager_held for call in calls if call.is_traced)
    operands = [sum(v.size for v in entry.reads if v.was_held and v.nbytes) for entry in entries]
    needs = [live - held + operands[number] for number, live, held, _, _ in log.samples]
    kept = (v for v in log.saved if entries[v.maker].pinned or (v.is_precious and v.nbytes))
    pinned = sum(version.size for version in kept)
    of_others = sum(version.size for version in log.wanted if version.nbytes)
    total = of_parts + max(of_others - max(operands, default=0), 0)
    for call in (each for each in calls if each.backward is not None):
        made = entries[log.samples[call.forward - 1][0]].made if call.is_pinned else ()
        fixed = pinned - sum(version.size for version in made if version.was_held)
        between = max([least, *needs[call.forward : call.backward]]) + fixed
        share, beside = call.is_traced * call.eager_held / max(total, 1), call.beside + fixed
        now = Surroundings(call.eager_held, between, beside, share, log.eager_peak, call.is_pinned)
        before = known.get(call.key, now)
        now.caution = before.caution = before.caution * (_CAUTION if call.was_dropped else 1)
        is_better = now.eager_held >= before.eager_held or (call.is_traced and not before.share)
        known[call.key] = now if is_better else before


class Room(NamedTuple):
    """The memory that a live call can offer to a part."""

    now: float
    """The most bytes that its forward can get."""
    target: float
    """The bytes within which the step should stay, or 0 if `share` says that."""
    share: float
    limit: float
    """The bytes that its backward must not pass, together with what exists beside it."""
    is_share_firm: bool
    """Whether the share is a limit too, and not only the aim of "min"."""
    beside: int
    """The bytes of the part's inputs, the sums of their gradients, and the outputs it reads."""


def best_plan(
    plans: Sequence[PartPlan], eager: PartPlan, known: Surroundings | None, room: Room
) -> tuple[PartPlan | None, bool]:
    """Returns the plan to run, if any fits, and whether it counts on keeping its saved tensors."""
    growth = eager.held / max(known.eager_held, 1) if known else 1
    target = room.target or (room.share * known.eager_peak * growth if known else 0)
    growth = max(growth, 1) if room.target else growth  # Gradients do not shrink with the batch.
    beside = room.beside + (growth * known.beside if known else 2 * eager.cotangents)
    limit = target if room.is_share_firm and known else room.limit
    needs = {
        p: max(p.forward + room.beside * (not room.target), p.backward + beside) for p in plans
    }
    fitting = [p for p in plans if p.forward <= room.now and needs[p] <= limit]
    if not fitting or target == math.inf:
        return min(fitting, key=lambda plan: plan.seconds, default=None), False
    smallest = min(fitting, key=lambda plan: plan.backward + plan.held)
    if known is None or not (target and known.share):
        return smallest, False
    allowance = max((target - growth * known.between) * known.share * known.caution, 0)
    is_small, forward = known.share < _SMALL, FORWARD_SHARE * eager.seconds

    def seconds(plan: PartPlan) -> float:
        """Where there are many small parts, only some of them have to run their forward again."""
        excess = 1 - allowance / plan.held if plan.held > allowance else 0
        return plan.seconds + forward * (excess if is_small else bool(excess))

    most_held = allowance if known.is_pinned else math.inf
    fitting = [p for p in fitting if needs[p] <= target and p.held <= most_held]
    chosen = min(fitting, key=lambda plan: (seconds(plan), plan.backward), default=smallest)
    return chosen, not is_small and chosen.held <= allowance
