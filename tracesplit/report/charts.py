"""The page's two charts, as inline SVG. Colours come from the page's style sheet."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tracesplit.limits import format_bytes

_WIDTH, _HEIGHT = 540, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 16, 26, 44


class _Axis(NamedTuple):
    low: float
    high: float
    title: str
    unit: float = 1.0

    def share(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)

    def ticks(self) -> Iterator[tuple[float, str]]:
        rough = (self.high - self.low) / self.unit / 6
        power = 10 ** math.floor(math.log10(rough))
        step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
        first, last = (bound / self.unit / step for bound in (self.low, self.high))
        for number in range(math.ceil(first), math.floor(last) + 1):
            yield number * step * self.unit, f"{number * step:g}"


def _bytes_axis(most: int, title: str) -> _Axis:
    unit = format_bytes(most).split()[1]
    size = 1024 ** ["B", "KiB", "MiB", "GiB", "TiB"].index(unit)
    return _Axis(0, max(most, 1) * 1.06, f"{title} ({unit})", size)


class _Plot:
    def __init__(self, across: _Axis, up: _Axis) -> None:
        self.across, self.up = across, up
        self.parts: list[str] = []
        for value, label in up.ticks():
            self.line("grid", [(across.low, value), (across.high, value)])
            self.label(_LEFT - 8, self.y(value) + 4, label, "end")
        for value, label in across.ticks():
            self.label(self.x(value), _HEIGHT - _BOTTOM + 18, label)
        self.label((_LEFT + _WIDTH - _RIGHT) / 2, _HEIGHT - 6, across.title)
        self.label(4, 13, up.title, "start")

    def x(self, value: float) -> float:
        return _LEFT + self.across.share(value) * (_WIDTH - _LEFT - _RIGHT)

    def y(self, value: float) -> float:
        return _HEIGHT - _BOTTOM - self.up.share(value) * (_HEIGHT - _TOP - _BOTTOM)

    def label(self, x: float, y: float, text: str, anchor: str = "middle") -> None:
        self.parts.append(f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>')

    def line(self, kind: str, points: Iterable[tuple[float, float]]) -> None:
        spelled = " ".join(f"{self.x(x):.1f},{self.y(y):.1f}" for x, y in points)
        self.parts.append(f'<polyline class="{kind}" points="{spelled}"/>')

    def dot(self, kind: str, x: float, y: float, radius: float, hint: str) -> None:
        where = f'cx="{self.x(x):.1f}" cy="{self.y(y):.1f}" r="{radius}"'
        self.parts.append(f'<circle class="{kind}" {where}><title>{hint}</title></circle>')

    def svg(self, title: str) -> str:
        head = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}">'
        return head + "".join(self.parts) + "</svg>"


def _budget(facts: dict[str, Any]) -> int | None:
    """Returns the budget, unless it is so far above eager's peak that it flattens the chart."""
    budget = facts["budget_bytes"]
    return budget if budget and budget <= 1.5 * facts["eager_peak_bytes"] else None


def _most_bytes(facts: dict[str, Any]) -> int:
    return max(facts["eager_peak_bytes"], facts["peak_bytes"], _budget(facts) or 0)


def memory_chart(facts: dict[str, Any]) -> str:
    lines = facts["memory"]
    whole = (lines["eager"]["seconds"] or [1.0])[-1]
    longest = max(1.0, (lines["plan"]["seconds"] or [0.0])[-1] / whole)
    across = _Axis(0, longest, "predicted time (eager's step = 1)")
    plot = _Plot(across, _bytes_axis(_most_bytes(facts), "live memory"))
    for name in ("eager", "plan"):
        ends = [seconds / whole for seconds in lines[name]["seconds"]]
        plot.line(f"area {name}", _steps(ends, lines[name]["bytes"], longest / _WIDTH))
        if 0 < (count := lines[name]["forward_ops"]) < len(ends):
            height = lines[name]["bytes"][count - 1]
            plot.dot(f"boundary {name}", ends[count - 1], height, 4, f"{name}: forward ends")
    if budget := _budget(facts):
        plot.line("budget", [(0, budget), (longest, budget)])
    return plot.svg("Memory over the step")


def _steps(ends: list[float], heights: list[int], least: float) -> Iterator[tuple[float, float]]:
    """Yields the corners of a step curve. Ops narrower than `least` merge at their highest."""
    start, height = 0.0, 0
    yield 0, 0
    for number, (end, own) in enumerate(zip(ends, heights, strict=True), start=1):
        height = max(height, own)
        if end - start >= least or number == len(ends):
            yield from ((start, height), (end, height))
            start, height = end, 0
    yield start, 0


def frontier_chart(facts: dict[str, Any]) -> str:
    plans = [(plan["peak_bytes"], plan["relative_time"]) for plan in facts["frontier"]]
    chosen, eager = (facts["peak_bytes"], facts["relative_time"]), (facts["eager_peak_bytes"], 1.0)
    times = [time for _, time in (*plans, chosen, eager)]
    margin = max((max(times) - min(times)) * 0.08, 0.02)
    up = _Axis(min(times) - margin, max(times) + margin, "predicted time (eager's = 1)")
    plot = _Plot(_bytes_axis(max(_most_bytes(facts), plans[-1][0]), "peak"), up)
    if budget := _budget(facts):
        plot.line("budget", [(budget, up.low), (budget, up.high)])
    plot.line("curve", plans)
    marks = [*(("plan", plan, 2.5) for plan in plans), ("eager", eager, 5), ("chosen", chosen, 7)]
    for kind, (peak, time), radius in marks:
        plot.dot(kind, peak, time, radius, f"{kind}: {format_bytes(peak)}, {time:.2f}x")
    return plot.svg("Time against peak for each plan")
