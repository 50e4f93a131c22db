"""Refuses programs that share memory in a way that a trace would not reproduce.

A trace holds copies of NumPy arrays, and so misses writes through an alias of one.
"""

import sys
from collections.abc import Iterable
from typing import Any

from tracesplit import compat
from tracesplit.errors import TraceError
from tracesplit.ir import Op, primitives
from tracesplit.ir.interpreter import plain_kernels
from tracesplit.ir.layouts import span_of
from tracesplit.kernels.traits import traits_of
from tracesplit.tracer.hollow import Hollow
from tracesplit.tracer.python import objects
from tracesplit.tracer.python.snapshot import Snapshot
from tracesplit.tracer.recording.recorder import Recorder
from tracesplit.tracer.templates import TemplateEncoder


def check_borrowed(recorder: Recorder) -> None:
    """Refuses if an array that went through `from_numpy`, or its tensor, has changed since."""
    for tensor, copy, slot in recorder.borrowed:
        with plain_kernels():
            both = tensor, recorder.inputs.real(copy.reads[0])
            now, then = (primitives.memory_at(compat.address(t), span_of(t)) for t in both)
        if now.tobytes() != then.tobytes() or slot.value is not copy.results:
            raise TraceError(
                "The program changes memory that a NumPy array and a tensor share. Clone the "
                f"tensor first. (at {copy.origin.source})"
            )


def check_written_arrays(recorder: Recorder, snapshot: Snapshot) -> None:
    """Refuses a write to an input whose memory the program can also read as a NumPy array."""
    arrays = [(e.path, e.part.before[e.key]) for e in snapshot.edges if objects.is_array(e.thing)]
    for each in recorder.inputs.by_real.values() if arrays else ():
        real = each.node.thing
        if each.is_plain and real.is_cpu and recorder.slot(each.stand_in).value not in each.values:
            contents = primitives.memory_at(compat.address(real), span_of(real))
            memory = sys.modules["numpy"].frombuffer(contents, "uint8")
            for path, array in arrays:
                if sys.modules["numpy"].may_share_memory(array, memory):
                    raise TraceError(
                        f"The program changes {each.node.path}, which shares its memory with the "
                        f"array {path}. Clone one of them."
                    )


def check_aliases(recorder: Recorder, encoder: TemplateEncoder) -> None:
    """Refuses an alias of an existing array that leaves the call, since it would be a copy."""
    aliases: list[Any] = list(encoder.arrays)
    if recorder.borrowed:
        slots = {id(recorder.slot(t)) for t in encoder.tensors if type(t) is Hollow}
        with plain_kernels():
            aliases += [t.numpy() for t, _, slot in recorder.borrowed if id(slot) in slots]
    for edge in encoder.snapshot.edges if aliases else ():
        if objects.is_array(edge.thing):
            array = edge.part.before[edge.key]
            if any(sys.modules["numpy"].may_share_memory(array, alias) for alias in aliases):
                raise TraceError(
                    f"The program stores or returns an alias of the array {edge.path}. Copy it."
                )


def check_late_tensors(recorder: Recorder, backward: Iterable[Op], on_ctx: list[Any]) -> None:
    """Refuses a change to an input that backward reads, if autograd would not notice it.

    After a second call, eager's backward would read that call's change, and a trace its own.
    Autograd notices that by the tensor's version, unless the change goes through `.data`, or the
    tensor was not saved with `save_for_backward`.
    """
    read = {value for op in backward if not traits_of(op.target).is_norm for value in op.reads}
    stand_ins = map(recorder.inputs.stand_in_of, on_ctx)
    unsaved = {id(recorder.slot(tensor)) for tensor in stand_ins if type(tensor) is Hollow}
    for each in (each for each in recorder.inputs.by_real.values() if each.is_plain):
        slot = recorder.slot(each.stand_in)
        if slot.value not in read or slot.value in each.values or each.is_literal:
            continue
        if compat.version(each.stand_in) == each.version:
            raise TraceError(
                f"The program changes {each.node.path} through .data, and its backward reads it. "
                "Use a clone of it."
            )
        if id(slot) in unsaved:
            raise TraceError(
                f"The program changes {each.node.path}, and a custom backward reads it without "
                "save_for_backward. Give that Function a clone of it."
            )
