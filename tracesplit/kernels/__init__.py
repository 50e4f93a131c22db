"""What an op's kernel does on a device: the layouts of its results, its time and its workspace.

`traits.py` has what is known of an op in advance. All that is learnt later goes into the store in
`facts.py`, which the whole process shares. A fact from the real kernel outranks a guess. Nothing in
this package changes a user's tensor or advances a user's generator.
"""

# ruff: noqa: F401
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
