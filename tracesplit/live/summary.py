"""A live step's log, read as the partitioner's problem and as the facts of a report."""

import bisect
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from tracesplit import partitioner
from tracesplit.kernels.devices import CPU
from tracesplit.live.log import Cell, Entry, Life, Log, Moment
from tracesplit.live.recorder import NAMED_BY_SAVE
from tracesplit.partitioner import Plan, Problem, Task
from tracesplit.report import progress
from tracesplit.report.facts import Facts, place_of, plain
from tracesplit.report.saved_values import SavedValue


class Summary:
    """Peaks are counted from the step's own storages. Times are estimates from shapes."""

    def __init__(self, log: Log, cause: str) -> None:
        self.log, self.cause = log, cause
        self._problem: tuple[int, Problem] | None = None

    @property
    def device(self) -> torch.device:
        return self.log.device or CPU

    @property
    def peak(self) -> int:
        return self.log.peak

    @property
    def held(self) -> int:
        return sum(cell.size for cell in self.log.saved)

    @property
    def problem(self) -> Problem:
        if self._problem is None or self._problem[0] != len(self.log.entries):
            self._problem = len(self.log.entries), _problem(self.log)
        return self._problem[1]

    def smallest(self) -> Plan | None:
        return partitioner.best_plan(self.problem, 0)

    def least_share(self) -> float:
        """Of eager's peak. It is 0 until a backward has shown what the step needs."""
        if not self.log.is_complete or not self.log.eager_peak:
            return 0.0
        with progress.shown() as shown:
            shown.stage = "searching for plans"
            return self.min_peak / self.log.eager_peak

    @property
    def min_peak(self) -> int:
        plan = self.smallest()
        return self.log.peak if plan is None else min(plan.peak, self.log.peak)

    @property
    def seconds(self) -> float:
        return sum(self.log.entries[moment.entry].need.time for moment in self.moments())

    def relative(self, seconds: float) -> float:
        eager = sum(self.log.entries[m.entry].need.time for m in self.moments() if not m.is_rerun)
        return seconds / eager if eager else 1.0

    def frontier(self) -> list[tuple[int, float]]:
        base = self.problem.base_time or 1.0
        return [
            (plan.peak, max(plan.time / base, 1)) for plan in partitioner.peak_plans(self.problem)
        ]

    def optimality_gap(self) -> float:
        problem, log = self.problem, self.log
        least = partitioner.least_time(problem, max(log.limit or 0, log.peak), log.saved_limit)
        best = least / problem.base_time if problem.base_time else 1.0
        return max(1 - best / self.relative(self.seconds), 0.0)

    def moments(self) -> list[Moment]:
        log = self.log
        return [m for m in log.moments if log.entries[m.entry].need.device == log.device]

    def saved_values(self) -> tuple[SavedValue, ...]:
        def described(cell: Cell) -> SavedValue:
            entry, value = self.log.entries[cell.maker], cell.value
            use = "read by backward" if cell in wanted else "needed for reruns"
            if entry.pinned:
                why = "cannot be rerun: " * (entry.pinned != NAMED_BY_SAVE) + entry.pinned
            else:
                why = "the limits left room for it"
            shape, dtype, origin = value.layout.shape, value.layout.dtype, entry.origin
            return SavedValue(
                value.name,
                shape,
                dtype,
                cell.size,
                entry.need.op.name,
                *origin[:2],
                f"{use}; {why}",
            )

        wanted = set(self.log.wanted)
        return tuple(map(described, self.log.saved))

    def facts(self) -> Facts:
        log, saved, smallest = self.log, self.saved_values(), self.smallest()
        at_peak, moments = self._at_peak(), self.moments()
        lowest = {key: at_peak[key] for key in ("op", "module", "source")}
        lowest["relative_time"] = self.relative(self.seconds)
        if smallest is not None and smallest.peak < log.peak:
            memory = partitioner.simulate(self.problem, smallest.schedule).memory
            number = smallest.schedule.order[memory.index(max(memory))]
            lowest = _place(log.entries[number] if number < len(log.entries) else None)
            lowest["relative_time"] = smallest.time / (self.problem.base_time or 1.0)
        return {
            "mode": "live",
            "why_live": self.cause,
            "peak_bytes": log.peak,
            "eager_peak_bytes": log.eager_peak,
            "budget_bytes": log.limit,
            "min_peak_bytes": self.min_peak,
            "saved_bytes": sum(value.nbytes for value in saved),
            "eager_saved_bytes": log.eager_saved,
            "saved_budget_bytes": log.saved_limit,
            "seconds": self.seconds,
            "relative_time": self.relative(self.seconds),
            "min_peak": lowest,
            "lower_floors": [],
            "at_peak": at_peak,
            "saved_values": [plain(dataclasses.asdict(value)) for value in saved],
            "frontier": [{"peak_bytes": n, "relative_time": t} for n, t in self.frontier()],
            "memory": {
                "plan": self._timeline(moments, "live"),
                "eager": self._timeline([m for m in moments if not m.is_rerun], "eager"),
            },
            "forward_trace": None,
            "backward_trace": None,
        }

    def _timeline(self, moments: list[Moment], field: str) -> Facts:
        entries, forward = self.log.entries, set(map(id, self.log.moments[: self.log.turn]))
        return {
            "seconds": list(itertools.accumulate(entries[m.entry].need.time for m in moments)),
            "bytes": [getattr(moment, field) for moment in moments],
            "forward_ops": sum(id(moment) in forward for moment in moments),
        }

    def _at_peak(self) -> Facts:
        """The kinds add up to the peak."""
        log = self.log
        top = max(self.moments(), key=lambda moment: moment.live, default=None)
        now = next((i for i, moment in enumerate(log.moments) if moment is top), 0)
        values = sorted(self._alive(now), key=lambda value: -value["nbytes"])
        kinds: dict[str, int] = defaultdict(int)
        for value in values:
            kinds[value["kind"]] += value["nbytes"]
        kinds["workspace"] = log.peak - sum(kinds.values())
        return {
            **_place(log.entries[top.entry] if top else None),
            "pass": "forward" if now < log.turn else "backward",
            "bytes_by_kind": {k: n for k, n in sorted(kinds.items(), key=lambda e: -e[1]) if n},
            "values": values,
        }

    def _alive(self, now: int) -> Iterator[Facts]:
        log, outputs = self.log, set(self.log.outputs)

        def kind(life: Life) -> str:
            if life.born >= log.turn:
                if life.is_rerun:
                    return "recomputed"
                return "finished gradients" if _lasts(life, log) else "backward's temporaries"
            if life.cell in outputs:
                return "outputs"
            return "saved for backward" if life.cell.was_held else "forward's temporaries"

        for life in log.lives:
            cell, is_alive = life.cell, life.born <= now and (life.died is None or now < life.died)
            if is_alive and cell.size and cell.device == log.device:
                shape, _, dtype, *_ = cell.value.layout
                value = {
                    "name": cell.value.name,
                    "shape": shape,
                    "dtype": dtype,
                    "kind": kind(life),
                }
                yield plain(value | {"nbytes": cell.size, **_place(log.entries[cell.maker])})


def _place(entry: Entry | None) -> dict[str, Any]:
    return place_of(entry.need.op.replace(origin=entry.origin) if entry else None)


def _lasts(life: Life, log: Log) -> bool:
    return life.died is None or life.died >= len(log.moments)


def _problem(log: Log) -> Problem:
    """A storage that the program held past its last use is read once more where it let go."""
    cells = [cell for entry in log.entries for cell in entry.made]
    number = {cell: i for i, cell in enumerate(cells)}
    firsts = [i for i, moment in enumerate(log.moments) if not moment.is_rerun]
    workspace = {log.moments[i].entry: log.entries[log.moments[i].entry].need.most for i in firsts}
    late: dict[int, list[Cell]] = defaultdict(list)
    held = {number[cell] for cell in log.outputs}
    for life in log.lives:
        cell = life.cell
        if life.is_rerun or cell.was_held or cell.successor or cell not in number:
            continue
        if life.died is None or _lasts(life, log) or life.born < log.turn < life.died:
            held.add(number[cell])
        elif (at := bisect.bisect_left(firsts, life.died) - 1) >= 0:
            last = log.moments[firsts[at]].entry
            if last > cell.maker:
                late[last].append(cell)

    def size(cell: Cell) -> int:
        return cell.size if cell.device == log.device else 0

    def task(index: int, entry: Entry) -> Task:
        reads = [c for c in dict.fromkeys((*entry.reads, *late[index])) if c in number]
        reuses = [(c, c.successor) for c in reads if c.successor in entry.made]
        fresh = sum(size(c) for c in entry.made if all(c is not new for _, new in reuses))
        return Task(
            reads=tuple(number[cell] for cell in reads),
            writes=tuple(number[cell] for cell in entry.made),
            time=entry.need.time,
            workspace=max(workspace.get(index, 0) - fresh, 0) * (entry.need.device == log.device),
            rerunnable=not entry.pinned,
            reuses=tuple((number[old], number[new]) for old, new in reuses if new),
        )

    tasks = list(itertools.starmap(task, enumerate(log.entries)))
    if len(tasks) == log.boundary:  # No backward has run yet. It will read these, the last first.
        tasks += [Task((number[cell],), (), 0.0) for cell in reversed(log.wanted) if cell in number]
    return Problem(
        sizes=tuple(map(size, cells)),
        tasks=tuple(tasks),
        boundary=log.boundary,
        held=frozenset(held),
        overhead=log.unseen,
    )
