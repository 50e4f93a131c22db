"""Python callable -> one functional trace of forward and backward, with its guards and effects."""

from tracesplit.tracer.gradients import Backward, Cotangents, Graph
from tracesplit.tracer.guards import ambient
from tracesplit.tracer.hollow import active
from tracesplit.tracer.inference import MOST_CORRECTIONS, relearn
from tracesplit.tracer.interception import LOCK
from tracesplit.tracer.program import Program
from tracesplit.tracer.tracing import Call, trace

__all__ = [
    "LOCK",
    "MOST_CORRECTIONS",
    "Backward",
    "Call",
    "Cotangents",
    "Graph",
    "Program",
    "active",
    "ambient",
    "relearn",
    "trace",
]
