"""The report as one HTML page. Every piece of users' text passes through `escape` here."""

import re
from html import escape
from importlib import resources
from typing import Any

from tracesplit.ir.names import short_source
from tracesplit.limits import format_bytes
from tracesplit.report.charts import frontier_chart, memory_chart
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

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:"
_MOST_ALIVE = 8


def as_page(facts: dict[str, Any]) -> str:
    style, script = (
        resources.files(__package__).joinpath(name).read_text("utf-8")
        for name in ("page.css", "page.js")
    )
    cards = "".join(
        f"<div><dt>{label}</dt><dd><b>{figure}</b>{_breakable(remark)}</dd></div>"
        for label, figure, remark in headlines(facts)
    )
    budget = "" if facts["budget_bytes"] is None else '<span class="key budget">budget</span>'
    peak, saved = facts["at_peak"], folded(facts["saved_values"], "reason")
    if rest := saved[len(large(saved)) :]:
        saved = [*large(saved), total(rest)]
    alive = large(folded(peak["values"], "kind"))[:_MOST_ALIVE]
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<link rel="icon" href="data:,"><title>tracesplit report</title><style>{style}</style></head>
<body><h1>tracesplit report</h1><dl>{cards}</dl>
{"".join(f"<p>{escape(line)}</p>" for line in whole_step(facts))}
<h2>What to try next</h2><ul>{"".join(f"<li>{escape(line)}</li>" for line in advice(facts))}</ul>
<div class="charts">
<section><h2>Memory over the step</h2>{memory_chart(facts)}
<p><span class="key eager">eager</span><span class="key plan">this plan</span>
<span class="key boundary">forward ends</span>{budget}</p></section>
<section><h2>What other budgets would cost</h2>{frontier_chart(facts)}
<p><span class="key eager">eager</span><span class="key plan">plans</span>
<span class="key chosen">this plan</span>{budget}</p></section>
</div>
<h2>Alive at the peak</h2><p>The peak is in {peak["pass"]}, at {escape(place(peak))}.</p>
{_kinds(peak["bytes_by_kind"])}{_table("alive", alive, "Kind") if alive else ""}
<h2>Saved for backward</h2>
{_SORTING + _table("saved", saved, "Reason") if saved else _NOTHING}
{_how_it_runs(facts)}
<script>{script}</script></body></html>
"""


_NOTHING = "<p>Nothing that the call allocates.</p>"
_SORTING = "<p>Equal layers share a row, with * for their numbers. Click a heading to sort.</p>"


def _breakable(text: str) -> str:
    return re.sub(r"\.(?=\D)", ".<wbr>", escape(text))


def _kinds(kinds: dict[str, int]) -> str:
    most = max(kinds.values(), default=1)
    items = (
        f"<span>{kind}</span><span>{format_bytes(n)}</span>"
        f'<span class="bar" style="width: {n / most:.1%}"></span>'
        for kind, n in kinds.items()
    )
    return f'<div class="kinds">{"".join(items)}</div>'


def _table(name: str, rows: list[Row], note: str) -> str:
    columns = ("Module", "Size", "Copies", "Value", note)
    order = {"Size": ' class="number" aria-sort="descending"', "Copies": ' class="number"'}
    head = "".join(f"<th{order.get(c, '')}><button>{c}</button></th>" for c in columns)
    body = "".join(
        f'<tr><td class="path">{_breakable(row.module) or "(top level)"} '
        f'<small title="{escape(row.source)}">{escape(short_source(row.source))}</small></td>'
        f'<td class="number" data-value="{row.nbytes}">{format_bytes(row.nbytes)}</td>'
        f'<td class="number" data-value="{row.copies}">{row.copies}</td>'
        f'<td class="code">{row.layout} <small>from {escape(row.op)}</small></td>'
        f'<td class="note">{escape(row.note)}</td></tr>'
        for row in rows
    )
    table = f'<table id="{name}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
    return f'<div class="scroll">{table}</div>'


def _how_it_runs(facts: dict[str, Any]) -> str:
    if facts["mode"] == "live":
        return f"<h2>Why it ran live</h2><p>{_breakable(facts['why_live'])}</p>"
    forward = _trace("Forward", facts["forward_trace"])
    return f"<h2>The code that runs</h2>{forward}\n{_trace('Backward', facts['backward_trace'])}"


def _trace(title: str, code: str) -> str:
    summary = f"<summary>{title}: {len(code.splitlines()):,} lines</summary>"
    return f"<details>{summary}<pre>{escape(code)}</pre></details>"
