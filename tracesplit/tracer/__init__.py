"""Traces a Python call into a `Program`: its forward, its calling convention, and its backwards.

The call runs once, on hollow tensors, which have layouts but no data (tracing.py). `recording`
writes down its ops, `python` follows the Python state that it reads and changes, and `symbols`
stands in for the sizes that change between calls.

Tracing runs no kernel of the step, except those that compute values which Python reads. It leaves
the arguments, the generators and all other state as they were, even if it fails.
"""

# ruff: noqa: F401
from tracesplit.tracer.generalising import generalised
from tracesplit.tracer.gradients import Backward, Cotangents, Differentiator
from tracesplit.tracer.hollow import active
from tracesplit.tracer.program import Program
from tracesplit.tracer.python.calls import Bound, Call
from tracesplit.tracer.python.global_state import GlobalState, global_state
from tracesplit.tracer.recording.interception import LOCK
from tracesplit.tracer.recording.trace_options import TraceOptions
from tracesplit.tracer.symbols.table import SizeHistory
from tracesplit.tracer.tracing import DryRun, dry_run, trace
