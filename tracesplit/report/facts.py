"""Everything that a report says, as plain data. The text and the page are made from this alone."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tracesplit.options import Training
from tracesplit.report.timeline import Allocation, Sample, Timeline, TimelineSource

Facts = dict[str, Any]


def facts_of(source: TimelineSource, training: Training | None) -> Facts:
    """A `train_step`'s peaks count its parameters and its optimizer's state."""
    timeline, smallest = source.timeline(), source.smallest()
    forward, backward = map(str, timeline.code) if timeline.code else (None, None)
    base, at_peak = training.resident if training else 0, _at_peak(timeline, training)
    return {
        "mode": "traced" if timeline.why_live is None else "live",
        "why_live": timeline.why_live,
        "peak_bytes": base + timeline.peak.nbytes,
        "eager_peak_bytes": base + timeline.eager_peak,
        "budget_bytes": None if timeline.budget is None else base + timeline.budget,
        "min_peak_bytes": base + smallest.peak,
        "saved_bytes": timeline.saved_bytes,
        "offloaded_bytes": sum(value.host_bytes for value in timeline.saved),
        "eager_saved_bytes": timeline.eager_saved,
        "saved_budget_bytes": timeline.saved_budget,
        "seconds": timeline.seconds,
        "relative_time": timeline.relative_time,
        "min_peak": {"relative_time": smallest.relative_time, **smallest.site._asdict()},
        "lower_floors": [{"options": o, "peak_bytes": base + n} for o, n in source.lower_floors()],
        "at_peak": at_peak,
        "train_step": training and _whole_step(timeline, training, at_peak["bytes_by_kind"]),
        "saved_values": [_for_json(dataclasses.asdict(value)) for value in timeline.saved],
        "frontier": [{"peak_bytes": base + n, "relative_time": t} for n, t in source.frontier()],
        "memory": {
            "plan": _curve(timeline.samples, timeline.boundary, base),
            "eager": _curve(timeline.eager_samples, timeline.eager_boundary, base),
        },
        "forward_trace": forward,
        "backward_trace": backward,
    }


def _whole_step(timeline: Timeline, training: Training, kinds: dict[str, int]) -> Facts:
    """Returns the four parts of the peak. Activations stand for all that the others leave."""
    gradients = kinds.get("finished gradients", 0)
    return {
        "optimizer_runs": timeline.way.value,
        "parameter_bytes": training.parameters,
        "state_bytes": training.state,
        "gradient_bytes": gradients,
        "activation_bytes": timeline.peak.nbytes - gradients,
    }


def _for_json(value: Facts) -> Facts:
    dtype = str(value["dtype"]).removeprefix("torch.")
    return value | {"shape": list(value["shape"]), "dtype": dtype}


def _curve(samples: Sequence[Sample], boundary: int, base: int) -> Facts:
    """Returns the time at which each op ends, and the bytes that are allocated while it runs."""
    return {
        "seconds": list(itertools.accumulate(sample.seconds for sample in samples)),
        "bytes": [base + sample.nbytes for sample in samples],
        "forward_ops": sum(sample.position < boundary for sample in samples),
    }


def _at_peak(timeline: Timeline, training: Training | None) -> Facts:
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
    if training is not None:
        kinds.update({"parameters": training.parameters, "optimizer state": training.state})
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
