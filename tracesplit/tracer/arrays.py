"""A trace holds copies of NumPy arrays. These checks refuse where a copy would not do."""

import sys
from typing import Any

from tracesplit.errors import TraceError
from tracesplit.ir import primitives
from tracesplit.ir.interpreter import plain_kernels
from tracesplit.tracer.hollow import Hollow
from tracesplit.tracer.recorder import Recorder
from tracesplit.tracer.state import objects
from tracesplit.tracer.state.nodes import Edge
from tracesplit.tracer.templates import Encoder


def check_borrowed(recorder: Recorder) -> None:
    """An array that went through `from_numpy` must stay equal to its copy."""
    for tensor, copy, slot in recorder.borrowed:
        with plain_kernels():
            now, then = map(primitives.contents, (tensor, recorder.inputs.real(copy.reads[0])))
        if now.raw != then.raw or slot.value is not copy.results:
            raise TraceError(
                "The program changes memory that a NumPy array and a tensor share. Clone the "
                f"tensor first. (at {copy.origin.source})"
            )


def check_aliases(recorder: Recorder, encoder: Encoder) -> None:
    """What leaves the call as a copy would miss later changes to the array that it came from."""
    aliases: list[Any] = list(encoder.arrays)
    if recorder.borrowed:
        slots = {id(recorder.slot(t)) for t in encoder.tensors if type(t) is Hollow}
        with plain_kernels():
            aliases += [t.numpy() for t, _, slot in recorder.borrowed if id(slot) in slots]
    for edge in encoder.snapshot.steps if aliases else ():
        if isinstance(edge, Edge) and objects.is_array(edge.thing):
            array = edge.part.before[edge.key]
            if any(sys.modules["numpy"].may_share_memory(array, alias) for alias in aliases):
                raise TraceError(
                    f"The program stores or returns an alias of the array {edge.path}. Copy it."
                )
