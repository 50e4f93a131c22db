"""Everything that a report says, as plain data. The text and the page are made from this alone."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tracesplit.report.timeline import Allocation, Sample, Timeline, TimelineSource

Facts = dict[str, Any]


def facts_of(source: TimelineSource) -> Facts:
    timeline, smallest = source.timeline(), source.smallest()
    forward, backward = map(str, timeline.code) if timeline.code else (None, None)
    return {
        "mode": "traced" if timeline.why_live is None else "live",
        "why_live": timeline.why_live,
        "peak_bytes": timeline.peak.nbytes,
        "eager_peak_bytes": timeline.eager_peak,
        "budget_bytes": timeline.budget,
        "min_peak_bytes": smallest.peak,
        "saved_bytes": timeline.saved_bytes,
        "eager_saved_bytes": timeline.eager_saved,
        "saved_budget_bytes": timeline.saved_budget,
        "seconds": timeline.seconds,
        "relative_time": timeline.relative_time,
        "min_peak": {"relative_time": smallest.relative_time, **smallest.site._asdict()},
        "lower_floors": [{"options": o, "peak_bytes": n} for o, n in source.lower_floors()],
        "at_peak": _at_peak(timeline),
        "saved_values": [_for_json(dataclasses.asdict(value)) for value in timeline.saved],
        "frontier": [{"peak_bytes": n, "relative_time": t} for n, t in source.frontier()],
        "memory": {
            "plan": _curve(timeline.samples, timeline.boundary),
            "eager": _curve(timeline.eager_samples, timeline.eager_boundary),
        },
        "forward_trace": forward,
        "backward_trace": backward,
    }


def _for_json(value: Facts) -> Facts:
    dtype = str(value["dtype"]).removeprefix("torch.")
    return value | {"shape": list(value["shape"]), "dtype": dtype}


def _curve(samples: Sequence[Sample], boundary: int) -> Facts:
    """Returns the time at which each op ends, and the bytes that are allocated while it runs."""
    return {
        "seconds": list(itertools.accumulate(sample.seconds for sample in samples)),
        "bytes": [sample.nbytes for sample in samples],
        "forward_ops": sum(sample.position < boundary for sample in samples),
    }


def _at_peak(timeline: Timeline) -> Facts:
    """Returns the values that exist at the peak, and their bytes by kind, which add up to it."""
    peak, is_backward = timeline.peak, timeline.peak.position >= timeline.boundary
    alive = [each for each in timeline.allocations if each.start <= peak.position < each.end]
    values, kinds = [], Counter[str]()
    for each in sorted(alive, key=lambda each: -each.nbytes):
        layout, kind = each.value.layout, _kind(each, timeline.boundary)
        kinds[kind] += each.nbytes
        value = {"name": each.value.name, "shape": layout.shape, "dtype": layout.dtype}
        values.append(
            _for_json(value) | {"nbytes": each.nbytes, "kind": kind} | each.site._asdict()
        )
    kinds["incoming gradients"] = timeline.incoming * is_backward
    rest = peak.nbytes - kinds.total()
    kinds["workspace"] = rest if timeline.workspace is None else timeline.workspace
    return {
        **peak.site._asdict(),
        "pass": "backward" if is_backward else "forward",
        "bytes_by_kind": {kind: nbytes for kind, nbytes in kinds.most_common() if nbytes},
        "values": values,
    }


def _kind(allocation: Allocation, boundary: int) -> str:
    if allocation.is_gradient:
        return "finished gradients"
    if allocation.start >= boundary:
        return "recomputed" if allocation.is_rerun else "backward's temporaries"
    if allocation.is_output:
        return "outputs"
    return "saved for backward" if allocation.is_saved else "forward's temporaries"
