"""Turns the log of a live step into the figures and the timeline that a report shows."""

import math
from collections.abc import Callable
from typing import Any

import torch

from tracesplit import partitioner, progress
from tracesplit.kernels.devices import CPU
from tracesplit.live.log import NAMED_BY_SAVE, Entry, Log, StorageVersion
from tracesplit.live.problem import lasts, problem_of
from tracesplit.options import Training, Way
from tracesplit.partitioner import Problem
from tracesplit.report.saved_values import SavedValue
from tracesplit.report.timeline import Allocation, Sample, Site, SmallestPlan, Timeline


class Summary:
    """A live call's figures. Peaks are counted from its storages, and times are estimates."""

    def __init__(self, log: Log, training: Training | None) -> None:
        self.log = log
        self.cause = ""
        """The sentences that say why the call ran live, and which of its parts were traced."""
        self.training, self.way = training, Way.AFTER_BACKWARD
        self.backward: Callable[[], Any] = lambda: None
        """This returns the call's `LiveBackward` for as long as its graph exists."""
        self._problem: tuple[Log, int, Problem] | None = None

    @property
    def device(self) -> torch.device:
        return self.log.device or CPU

    @property
    def peak(self) -> int:
        return self.log.peak

    @property
    def eager_peak(self) -> int:
        return self.log.eager_peak

    @property
    def held(self) -> int:
        return sum(version.size for version in self.log.saved)

    @property
    def problem(self) -> Problem:
        if self._problem is None or self._problem[:2] != (self.log, len(self.log.entries)):
            self._problem = self.log, len(self.log.entries), problem_of(self.log)
        return self._problem[2]

    def timeline(self) -> Timeline:
        log, samples, eager = self.log, [], []
        for position, (number, live, _, in_eager, is_rerun) in enumerate(log.samples):
            if (entry := log.entries[number]).memory.device == log.device:
                samples.append(Sample(position, _site(entry), entry.memory.time, live))
                if not is_rerun:
                    eager.append(samples[-1]._replace(nbytes=in_eager))
        top = max(samples, key=lambda sample: sample.nbytes, default=Sample(0, Site(), 0.0, 0))
        seconds, eager_seconds = (sum(s.seconds for s in each) for each in (samples, eager))
        return Timeline(
            samples=samples,
            boundary=log.first_of_backward,
            allocations=_allocations(log, log.parked_at(top.position)),
            peak=top._replace(nbytes=log.peak),
            workspace=None,
            incoming=0,
            saved=_saved_values(log),
            seconds=seconds,
            relative_time=seconds / eager_seconds if eager_seconds else 1.0,
            budget=log.limit,
            saved_budget=log.saved_limit,
            eager_samples=eager,
            eager_boundary=log.first_of_backward,
            eager_peak=log.eager_peak,
            eager_saved=sum(version.size for version in log.wanted),
            way=self.way,
            why_live=self.cause,
        )

    def smallest(self) -> SmallestPlan:
        entries, plan = self.log.entries, partitioner.best_plan(self.problem, 0)
        if plan is None or plan.peak >= self.peak:
            own = self.timeline()
            return SmallestPlan(self.peak, own.relative_time, own.peak.site)
        memory = partitioner.simulate(self.problem, plan.schedule).memory
        number = plan.schedule.order[memory.index(max(memory))]
        site = _site(entries[number]) if number < len(entries) else Site()
        return SmallestPlan(plan.peak, plan.time / (self.problem.base_time or 1.0), site)

    def least_share(self) -> float:
        """Returns the smallest peak as a share of eager's, or 0 until a backward has finished."""
        if not self.log.is_complete or not self.eager_peak:
            return 0.0
        with progress.shown(progress.SEARCHING):
            return self.smallest().peak / self.eager_peak

    def frontier(self) -> list[tuple[int, float]]:
        base, plans = self.problem.base_time or 1.0, partitioner.peak_plans(self.problem)
        return [(plan.peak, max(plan.time / base, 1)) for plan in plans]

    def lower_floors(self) -> list[tuple[dict[str, Any], int]]:
        return []

    @property
    def optimality_gap(self) -> float:
        problem, log = self.problem, self.log
        least = partitioner.least_time(problem, max(log.limit or 0, log.peak), log.saved_limit)
        best = least / problem.base_time if problem.base_time else 1.0
        return max(1 - best / self.timeline().relative_time, 0.0)


def _site(entry: Entry) -> Site:
    return Site(entry.memory.op.name, *entry.origin[:2])


def _saved_values(log: Log) -> tuple[SavedValue, ...]:
    wanted, values = set(log.wanted), []
    for version in log.saved:
        entry, layout = log.entries[version.maker], version.layout
        use = "read by backward" if version in wanted else "needed for reruns"
        why = entry.pinned or "the limits left room for it"
        if entry.pinned not in ("", NAMED_BY_SAVE):
            why = f"cannot be rerun: {why}"
        fields = version.value.name, layout.shape, layout.dtype, version.size, *_site(entry)
        values.append(SavedValue(*fields, f"{use}; {why}"))
    for version in log.offloaded:
        layout, site = version.layout, _site(log.entries[version.maker])
        fields = version.value.name, layout.shape, layout.dtype, 0, *site
        values.append(SavedValue(*fields, "offloaded to the host", version.nbytes))
    return tuple(values)


def _allocations(log: Log, parked: set[StorageVersion]) -> list[Allocation]:
    outputs = set(log.outputs)
    return [
        Allocation(
            lifetime.version.value,
            lifetime.version.size,
            _site(log.entries[lifetime.version.maker]),
            start=lifetime.born,
            end=math.inf if lifetime.died is None else lifetime.died,
            is_gradient=lifetime.born >= log.first_of_backward
            and not lifetime.is_rerun
            and lasts(lifetime, log),
            is_rerun=lifetime.is_rerun,
            is_output=lifetime.version in outputs,
            is_saved=lifetime.version.was_held,
        )
        for lifetime in log.lifetimes
        # An op that raised an error may have made a storage, and has no entry.
        if lifetime.version.size
        and lifetime.version not in parked
        and lifetime.version.device == log.device
        and lifetime.version.maker < len(log.entries)
    ]
