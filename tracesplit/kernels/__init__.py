"""Op -> what its kernel does on a device: the layouts of its results, its time and its workspace.

All that is learnt goes into the one store in `facts.py`, which every trace in the process shares.
A fact from the real kernel outranks a guess, and nothing here changes a user's tensor or generator.
"""

from tracesplit.kernels.devices import devices_of, size_on
from tracesplit.kernels.facts import Cost
from tracesplit.kernels.inference import correct, infer
from tracesplit.kernels.measuring import (
    cost_of,
    extrapolate,
    footprint,
    is_measuring,
    measure,
    mistraced,
)
from tracesplit.kernels.operands import Operands

__all__ = [
    "Cost",
    "Operands",
    "correct",
    "cost_of",
    "devices_of",
    "extrapolate",
    "footprint",
    "infer",
    "is_measuring",
    "measure",
    "mistraced",
    "size_on",
]
