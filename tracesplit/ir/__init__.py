"""The values, ops and traces that every stage shares, with their checker, printer and interpreter.

Everything here is immutable. Each value is defined once, and an op that writes in place consumes
one version of a storage and defines the next. `nodes.py` is the place to start reading.
"""

# ruff: noqa: F401
from tracesplit.ir.layouts import Layout
from tracesplit.ir.nodes import (
    Form,
    Joint,
    Modes,
    Op,
    Origin,
    Stepping,
    Unpacked,
    Value,
    Variable,
    View,
)
from tracesplit.ir.resizing import Resizer
from tracesplit.ir.scalars import Scalar
from tracesplit.ir.sizes import Size, surely_at_most
from tracesplit.ir.trace import Trace
from tracesplit.ir.trees import leaves, map_leaves
