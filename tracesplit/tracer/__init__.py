"""Python call -> a `Program`: its forward, its calling convention, and a recorder of backwards.

Tracing runs no kernel of the step, but for the slices that compute values which Python reads. It
leaves the arguments, the generators and all other state as they were, even if it fails.
"""

from tracesplit.tracer.brief import Brief
from tracesplit.tracer.convention import Convention
from tracesplit.tracer.generalising import generalised
from tracesplit.tracer.gradients import Backward, Cotangents, Differentiator
from tracesplit.tracer.hollow import active
from tracesplit.tracer.interception import LOCK
from tracesplit.tracer.program import Program
from tracesplit.tracer.switches import ambient
from tracesplit.tracer.symbols.table import History
from tracesplit.tracer.tracing import Call, rehearse, trace

__all__ = [
    "LOCK",
    "Backward",
    "Brief",
    "Call",
    "Convention",
    "Cotangents",
    "Differentiator",
    "History",
    "Program",
    "active",
    "ambient",
    "generalised",
    "rehearse",
    "trace",
]
