"""The benchmark's results as a Markdown table and as a picture."""

import pathlib
from typing import Any

Rows = list[dict[str, Any]]

_MARKS = {
    "eager": ("black", "s"),
    "checkpoint": ("tab:orange", "^"),
    "aot_eager": ("tab:red", "D"),
    "Inductor": ("tab:purple", "D"),
    "hand-chunked": ("tab:green", "v"),
    "tracesplit": ("tab:blue", "o"),
}


def table(name: str, rows: Rows) -> str:
    eager = rows[0]
    mebibytes = eager["peak_bytes"] / 2**20
    lines = [
        f"**{name}**: eager takes {mebibytes:.0f} MiB and {eager['seconds']:.2f} s.",
        "",
        "| Runner | Peak | Time | First call | Gradients | Gap |",
        "|---|--:|--:|--:|---|--:|",
    ]
    for row in rows[1:]:
        error, gap = row["gradient_error"], row["optimality_gap"]
        agreement = f"off by {error:.0e}" if error else "identical"
        is_over = isinstance(row["budget"], int) and row["peak_bytes"] > row["budget"]
        lines.append(
            f"| {row['runner']} | {row['peak']:.3f}{' (OVER BUDGET)' * is_over} "
            f"| {row['time']:.2f} ({row['spread'][0]:.2f} to {row['spread'][1]:.2f}) "
            f"| {row['first_call_seconds']:.1f} s | {agreement} "
            f"| {'' if gap is None else f'{gap:.1%}'} |"
        )
    return "\n".join(lines) + "\n"


def picture(results: dict[str, Rows], path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    lines = max(len(results) // 4 + 1, 2)
    figure = Figure(figsize=(12, 2.8 * lines), layout="constrained")
    panels = list(figure.subplots(lines, 4).flat)
    legend = {}
    for (name, rows), axes in zip(results.items(), panels, strict=False):
        for row in rows:
            kind = next(kind for kind in _MARKS if row["runner"].startswith(kind))
            colour, marker = _MARKS[kind]
            if row["gradient_error"] > 1e-4:
                kind, marker = f"{kind}, other gradients", "x"
            legend[kind] = axes.scatter(row["peak"], row["time"], c=colour, marker=marker, zorder=2)
            if row["frontier"]:
                peaks, times = zip(*row["frontier"], strict=True)
                (legend["tracesplit, predicted"],) = axes.plot(peaks, times, alpha=0.4, zorder=1)
        axes.set(title=name, xlim=(0, None), xlabel="peak / eager's", ylabel="time / eager's")
        axes.grid(alpha=0.25)
    for axes in panels[len(results) :]:
        axes.axis("off")
    panels[-1].legend(legend.values(), legend.keys(), loc="center", frameon=False)
    figure.savefig(path, dpi=90)
