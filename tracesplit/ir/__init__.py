"""Immutable values, ops and traces, with their checker, printer and interpreter."""

from tracesplit.ir.nodes import Form, Joint, Layout, Op, Origin, Trace, Value, Variable, View

__all__ = ["Form", "Joint", "Layout", "Op", "Origin", "Trace", "Value", "Variable", "View"]
