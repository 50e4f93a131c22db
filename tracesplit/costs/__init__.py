"""Turns a joint trace into the partitioner's problem, in which ops and values are numbers.

Sizes are rounded as the allocator rounds them. Times and workspaces are what `kernels` knows at the
time of the call, since nothing here runs an op.
"""

# ruff: noqa: F401
from tracesplit.costs.formulas import UNMEASURED, CostFormulas
from tracesplit.costs.overrides import check_patterns, overridden, with_overrides
from tracesplit.costs.pricing import (
    PricedTrace,
    all_ops,
    estimated,
    price,
    priced_as_eager,
    resized,
    resumed,
)
