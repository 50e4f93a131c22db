"""What the text and the page share: equal layers folded into one row, and short names."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from tracesplit.ir.names import one_line
from tracesplit.options import format_bytes


class Row(NamedTuple):
    nbytes: int
    copies: int
    layout: str
    op: str
    module: str
    source: str
    note: str


def folded(values: Iterable[dict[str, Any]], note: str) -> list[Row]:
    """Largest first. A `*` in a module's path stands for the numbers in which the copies differ."""
    groups: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    for value in values:
        layout, module = f"{value['dtype']}{value['shape']}", re.sub(r"\d+", "0", value["module"])
        key = layout, short_op(value["op"]), value["source"], value[note], module
        groups.setdefault(key, []).append(value)
    rows = [
        Row(sum(v["nbytes"] for v in group), len(group), layout, op, _pattern(group), source, text)
        for (layout, op, source, text, _), group in groups.items()
    ]
    return sorted(rows, key=lambda row: -row.nbytes)


def large(rows: list[Row]) -> list[Row]:
    """Without the last rows, if they have only a few bytes beside the first."""
    return [row for row in rows if row.nbytes >= min(1024, rows[0].nbytes / 100)]


def _pattern(values: list[dict[str, Any]]) -> str:
    pieces = zip(*(re.split(r"(\d+)", value["module"]) for value in values), strict=True)
    return one_line("".join(piece[0] if len(set(piece)) == 1 else "*" for piece in pieces))


def short_op(name: str) -> str:
    parts = name.split(".")
    short = parts[1].strip("_") if len(parts) == 3 else name
    return short.replace("scaled_dot_product_", "").replace("_for_cpu", "")


def short_source(source: str) -> str:
    return one_line(source.replace("\\", "/").rpartition("/")[2])


def place(facts: dict[str, Any]) -> str:
    """Such as `mm in layers.0.mlp (model.py:12)`."""
    module = f" in {one_line(facts['module'])}" if facts["module"] else ""
    source = f" ({short_source(facts['source'])})" if facts["source"] else ""
    return f"{short_op(facts['op']) or 'the end of the step'}{module}{source}"


def headlines(facts: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Each as a label, a figure and a remark."""

    def against_eager(name: str, limit: str) -> tuple[str, str]:
        own, eager = facts[name], facts[f"eager_{name}"]
        remark = f"{own / eager:.0%} of eager's {format_bytes(eager)}" if eager else "eager: 0 B"
        if facts[limit] is not None:
            remark += f"; budget {format_bytes(facts[limit])}"
        return format_bytes(own), remark

    seconds, smallest = facts["seconds"], facts["min_peak"]
    duration = f"{seconds:,.1f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"
    return [
        ("Peak", *against_eager("peak_bytes", "budget_bytes")),
        ("Saved", *against_eager("saved_bytes", "saved_budget_bytes")),
        ("Time", f"{facts['relative_time']:.2f}x", f"eager's time; about {duration} a step"),
        (
            "Smallest peak",
            format_bytes(facts["min_peak_bytes"]),
            f"at {smallest['relative_time']:.2f}x eager's time; set by {place(smallest)}",
        ),
    ]
