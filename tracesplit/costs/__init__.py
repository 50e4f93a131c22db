"""Joint trace -> the partitioner's problem, with the way back from its numbers to ops and values.

Sizes are the allocator's. Times and workspace are what `kernels` knows at that moment: nothing here
runs an op.
"""

from tracesplit.costs.formulas import UNMEASURED, Formulas
from tracesplit.costs.overrides import check_patterns, overridden, with_overrides
from tracesplit.costs.pricing import PricedTrace, all_ops, price, priced_as_eager, resized, resumed

__all__ = [
    "UNMEASURED",
    "Formulas",
    "PricedTrace",
    "all_ops",
    "check_patterns",
    "overridden",
    "price",
    "priced_as_eager",
    "resized",
    "resumed",
    "with_overrides",
]
