"""What the text and the page share: folded rows, short names, and advice on other budgets."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tracesplit.ir.names import one_line, short_source
from tracesplit.limits import format_bytes
from tracesplit.options import Way
from tracesplit.planner.floors import described_floor

_TENTH = 0.1
_NOTICEABLE = 0.005
_PARTS = {
    "parameter": "parameters",
    "state": "optimizer state",
    "gradient": "gradients",
    "activation": "activations and temporaries",
}
_WAYS = {
    Way.AFTER_BACKWARD: "All gradients are kept until then.",
    Way.IN_BACKWARD: "Each gradient is used and freed as soon as it is final.",
    Way.IN_SECOND_BACKWARD: "The first only finds the norm for clipping, and keeps no gradient.",
}


class Row(NamedTuple):
    nbytes: int
    copies: int
    layout: str
    op: str
    module: str
    source: str
    note: str


def folded(values: Iterable[dict[str, Any]], note: str) -> list[Row]:
    """Returns one row for each group of values that differ only in their layer's number.

    The largest row comes first. A `*` in its module's path stands for the numbers that differ.
    """
    groups: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    for value in values:
        layout, module = f"{value['dtype']}{value['shape']}", re.sub(r"\d+", "0", value["module"])
        key = layout, short_op(value["op"]), value["source"], value[note], module
        groups.setdefault(key, []).append(value)
    rows = [
        Row(sum(map(_size, group)), len(group), layout, op, _pattern(group), source, text)
        for (layout, op, source, text, _), group in groups.items()
    ]
    return sorted(rows, key=lambda row: -row.nbytes)


def _size(value: dict[str, Any]) -> int:
    return value["nbytes"] or value.get("host_bytes", 0)


def large(rows: list[Row]) -> list[Row]:
    """Returns the rows without those that are negligible beside the first, which is the largest."""
    return [row for row in rows if row.nbytes >= min(1024, rows[0].nbytes / 100)]


def total(rows: list[Row]) -> Row:
    nbytes, copies = sum(row.nbytes for row in rows), sum(row.copies for row in rows)
    return Row(nbytes, copies, "small values", "various ops", "", "", "")


def _pattern(values: list[dict[str, Any]]) -> str:
    pieces = zip(*(re.split(r"(\d+)", value["module"]) for value in values), strict=True)
    return one_line("".join(piece[0] if len(set(piece)) == 1 else "*" for piece in pieces))


def short_op(name: str) -> str:
    parts = name.split(".")
    short = parts[1].strip("_") if len(parts) == 3 else name
    return short.replace("scaled_dot_product_", "").replace("_for_cpu", "")


def place(facts: dict[str, Any]) -> str:
    """Returns a phrase such as `mm in layers.0.mlp (model.py:12)`."""
    module = f" in {one_line(facts['module'])}" if facts["module"] else ""
    source = f" ({short_source(facts['source'])})" if facts["source"] else ""
    return f"{short_op(facts['op']) or 'the end of the step'}{module}{source}"


def headlines(facts: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Returns the four figures that head a report, each with a label and a remark."""

    def against_eager(name: str, limit: str) -> tuple[str, str]:
        own, eager = facts[name], facts[f"eager_{name}"]
        remark = f"{own / eager:.0%} of eager's {format_bytes(eager)}" if eager else "eager: 0 B"
        if facts[limit] is not None:
            remark += f"; budget {format_bytes(facts[limit])}"
        return format_bytes(own), remark

    saved, remark = against_eager("saved_bytes", "saved_budget_bytes")
    if offloaded := facts.get("offloaded_bytes"):
        remark += f"; another {format_bytes(offloaded)} offloaded to the host"
    seconds, smallest = facts["seconds"], facts["min_peak"]
    duration = f"{seconds:,.1f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"
    return [
        ("Peak", *against_eager("peak_bytes", "budget_bytes")),
        ("Saved", saved, remark),
        ("Time", f"{facts['relative_time']:.2f}x", f"eager's time; about {duration} a step"),
        (
            "Smallest peak",
            format_bytes(facts["min_peak_bytes"]),
            f"at {smallest['relative_time']:.2f}x eager's time; set by {place(smallest)}",
        ),
    ]


def whole_step(facts: dict[str, Any]) -> list[str]:
    """Returns, for a `train_step`, the parts of its peak and the way that its optimizer runs."""
    if not (step := facts.get("train_step")):
        return []
    parts = (f"{name} {format_bytes(step[f'{key}_bytes'])}" for key, name in _PARTS.items())
    way = step["optimizer_runs"]
    return [f"At the peak: {', '.join(parts)}.", f"The optimizer runs {way}. {_WAYS[Way(way)]}"]


def advice(facts: dict[str, Any]) -> list[str]:
    floors = (described_floor(f["options"], f["peak_bytes"]) for f in facts["lower_floors"])
    return [*_other_budgets(facts), *floors]


def _other_budgets(facts: dict[str, Any]) -> Iterator[str]:
    def time_within(limit: float) -> float | None:
        fitting = (plan for plan in facts["frontier"] if plan["peak_bytes"] <= limit)
        return min((plan["relative_time"] for plan in fitting), default=None)

    peak = facts["peak_bytes"]
    less, more = ((1 + sign * _TENTH) * peak for sign in (-1, 1))
    now = time_within(peak) or facts["relative_time"]
    if (slower := time_within(less)) is None:
        yield "10% less memory is below the smallest peak."
    else:
        yield f"10% less memory, {format_bytes(less)}, would cost {_time_change(slower / now - 1)}."
    faster = time_within(more) or now
    yield f"10% more, {format_bytes(more)}, would gain {_time_change(1 - faster / now)}."


def _time_change(change: float) -> str:
    return "nothing" if change < _NOTICEABLE else f"{change:.0%} of the step's time"
