"""The values, ops and traces that every stage shares, with their checker, printer and interpreter.

Everything here is immutable. Each value is defined once, and an op that writes in place consumes
one version of a storage and defines the next.
"""

from tracesplit.ir.layouts import Layout
from tracesplit.ir.nodes import Form, Joint, Modes, Op, Origin, Value, Variable, View
from tracesplit.ir.trace import Trace

__all__ = [
    "Form",
    "Joint",
    "Layout",
    "Modes",
    "Op",
    "Origin",
    "Trace",
    "Value",
    "Variable",
    "View",
]
