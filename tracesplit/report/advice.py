"""What to try next, in sentences."""

from collections.abc import Iterator
from typing import Any

from tracesplit.options import format_bytes

_STEP = 0.1
_NOTICEABLE = 0.005


def advice(facts: dict[str, Any]) -> list[str]:
    return [*_other_budgets(facts), *map(_lower_floor, facts["lower_floors"])]


def _other_budgets(facts: dict[str, Any]) -> Iterator[str]:
    def time_within(limit: float) -> float | None:
        fitting = (plan for plan in facts["frontier"] if plan["peak_bytes"] <= limit)
        return min((plan["relative_time"] for plan in fitting), default=None)

    peak = facts["peak_bytes"]
    less, more = ((1 + sign * _STEP) * peak for sign in (-1, 1))
    now = time_within(peak) or facts["relative_time"]
    if (slower := time_within(less)) is None:
        yield "10% less memory is below the smallest peak."
    else:
        yield f"10% less memory, {format_bytes(less)}, would cost {_share(slower / now - 1)}."
    faster = time_within(more) or now
    yield f"10% more, {format_bytes(more)}, would gain {_share(1 - faster / now)}."


def _share(change: float) -> str:
    return "nothing" if change < _NOTICEABLE else f"{change:.0%} of the step's time"


def _lower_floor(floor: dict[str, Any]) -> str:
    spelled = " and ".join(f"{name}={value!r}" for name, value in floor["options"].items())
    return f"With {spelled} the smallest peak would be about {format_bytes(floor['peak_bytes'])}."
