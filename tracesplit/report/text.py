"""The report as at most 60 lines of text."""

from collections.abc import Iterator
from typing import Any

from tracesplit.ir.names import one_line, short_source
from tracesplit.limits import format_bytes
from tracesplit.report.wording import (
    Row,
    advice,
    folded,
    headlines,
    large,
    place,
    total,
    whole_step,
)

_MOST_ALIVE = 6
_MOST_SAVED = 12


def as_text(facts: dict[str, Any]) -> str:
    peak = facts["at_peak"]
    lines = [f"{label:<14}{figure:>10}  {remark}" for label, figure, remark in headlines(facts)]
    if sentences := whole_step(facts):
        lines += ["", *sentences]
    if facts["mode"] == "live":
        lines += ["", f"It ran live. {one_line(facts['why_live'])}"]
    lines += ["", *map(one_line, advice(facts))]
    lines += ["", f"Alive at the peak, in {peak['pass']} at {place(peak)}"]
    lines += [f"{format_bytes(n):>12}  {kind}" for kind, n in peak["bytes_by_kind"].items()]
    if alive := large(folded(peak["values"], "kind"))[:_MOST_ALIVE]:
        lines += ["", "The largest of those"]
        lines += [f"{_value(row)}: {row.note}" for row in alive]
    lines += ["", *_saved(folded(facts["saved_values"], "reason"))]
    return "\n".join(lines)


def _value(row: Row) -> str:
    copies = f"{row.copies} x " if row.copies > 1 else ""
    module = f" in {row.module}" if row.module else ""
    return f"{format_bytes(row.nbytes):>12}  {copies}{row.layout} from {row.op}{module}"


def _saved(rows: list[Row]) -> Iterator[str]:
    yield "Saved for backward" if rows else "Nothing that the call allocates is saved for backward."
    shown = large(rows)[:_MOST_SAVED]
    for row in shown:
        yield _value(row)
        yield " " * 16 + ": ".join(filter(None, (short_source(row.source), row.note)))
    if rest := rows[len(shown) :]:
        yield f"{format_bytes(total(rest).nbytes):>12}  in {total(rest).copies} more"
