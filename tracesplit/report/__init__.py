"""Explains a step's memory: as data, as text and as an HTML page.

A traced plan (`traced.py`) or a live log becomes a `Timeline`, and `facts.py` makes plain data of
that. The text and the page are made from the data alone. Users' names and source lines stay text in
both, and are never read as markup.
"""

import copy
import html
from typing import Any

from tracesplit.report.page import as_page
from tracesplit.report.text import as_text


class Report:
    """Where a step's memory goes. Print it, or leave it as the last line of a notebook cell."""

    def __init__(self, facts: dict[str, Any]) -> None:
        self._facts = facts

    def to_dict(self) -> dict[str, Any]:
        """Returns everything in the report, with no rows folded, ready for `json.dumps`."""
        return copy.deepcopy(self._facts)

    def html(self) -> str:
        """Returns one page that needs no network."""
        return as_page(self._facts)

    def __repr__(self) -> str:
        return as_text(self._facts)

    def _repr_html_(self) -> str:
        # A frame keeps the page's style and script apart from the notebook's.
        return (
            f'<iframe title="tracesplit report" sandbox="allow-scripts" '
            f'srcdoc="{html.escape(self.html())}" '
            'style="width: 100%; height: 820px; border: 0"></iframe>'
        )
