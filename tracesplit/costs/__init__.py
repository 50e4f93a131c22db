"""Trace -> the partitioner's problem: storages, and measured or estimated times and workspace."""

from tracesplit.costs.measure import (
    cost_of,
    extrapolate,
    footprint,
    is_measuring,
    largest_footprint,
    measure,
)
from tracesplit.costs.model import Model, all_ops, device_of, eager_model, model_of, resumed
from tracesplit.costs.overrides import check_patterns, overridden, with_overrides

__all__ = [
    "Model",
    "all_ops",
    "check_patterns",
    "cost_of",
    "device_of",
    "eager_model",
    "extrapolate",
    "footprint",
    "is_measuring",
    "largest_footprint",
    "measure",
    "model_of",
    "overridden",
    "resumed",
    "with_overrides",
]
