"""An estimate, as data and as text."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from tracesplit.limits import format_bytes


@dataclass(frozen=True)
class Row:
    """One way to train: its fastest plan that fits, or else its smallest. Sizes are at the peak."""

    name: str
    weight_bytes: int
    state_bytes: int
    gradient_bytes: int
    activation_bytes: int
    """All else: saved and recomputed values, outputs, and the temporaries of ops and optimizer."""
    total_bytes: int
    relative_time: float
    """The time of forward and backward, over eager's."""
    fits: bool
    options: dict[str, Any] | None
    """The options that lead to this plan, or None for eager."""
    longest_context: int | None = None
    """The most tokens that would fit, if the command line has found that. It is 0 if none would."""


@dataclass(frozen=True, repr=False)
class Estimate:
    rows: tuple[Row, ...]
    device: str
    memory_bytes: int
    budget_bytes: int
    """The part of the memory that tensors may take."""
    assumptions: tuple[str, ...]
    code: str
    """The line that trains in the first way that fits, or an empty string."""

    def to_dict(self) -> dict[str, Any]:
        """Returns everything, ready for `json.dumps`."""
        rows, assumptions = [*map(dataclasses.asdict, self.rows)], list(self.assumptions)
        return dataclasses.asdict(self) | {"rows": rows, "assumptions": assumptions}

    def __repr__(self) -> str:
        table = [["", "Weights", "State", "Gradients", "Activations", "Total", "Time", "Fits"]]
        has_lengths = any(row.longest_context is not None for row in self.rows)
        table[0] += ["Longest context"] * has_lengths
        for row in self.rows:
            sizes = row.weight_bytes, row.state_bytes, row.gradient_bytes, row.activation_bytes
            cells = [row.name, *map(format_bytes, (*sizes, row.total_bytes))]
            cells += [f"{row.relative_time:.2f}x", "yes" if row.fits else "no"]
            table.append(cells + [f"{row.longest_context or 0:,}"] * has_lengths)
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
            for name, *cells in table
        ]
        ending = self.code or "Nothing fits. Train fewer weights, or use a smaller batch."
        if self.rows[0].fits:
            ending = f"Eager fits as it is. To hold larger batches to this memory too:\n{ending}"
        notes = (f"- {each}" for each in self.assumptions)
        return "\n".join(
            [*lines, "", "This is an estimate, which assumes the following.", *notes, "", ending]
        )
