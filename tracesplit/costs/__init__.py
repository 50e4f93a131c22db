"""Joint trace -> the partitioner's problem, with the way back from its numbers to ops and values.

Sizes are the allocator's. Times and workspace are what `kernels` knows at that moment: nothing here
runs an op.
"""

from tracesplit.costs.overrides import check_patterns, overridden, with_overrides
from tracesplit.costs.pricing import PricedTrace, all_ops, price, priced_as_eager, resumed

__all__ = [
    "PricedTrace",
    "all_ops",
    "check_patterns",
    "overridden",
    "price",
    "priced_as_eager",
    "resumed",
    "with_overrides",
]
