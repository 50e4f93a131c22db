"""Finds the changes that no hook sees while they happen, undoes them, and refuses the trace.

These are draws from random generators other than torch's, writes to NumPy arrays and buffers, and
tensors stored in objects written in C. A change that cannot be undone raises `Irreversible`.
"""

import dis
import random
import sys
import threading
import types
from typing import Any

from tracesplit.errors import Irreversible, TraceError
from tracesplit.tracer.hollow import Hollow
from tracesplit.tracer.python import c_functions, objects, references
from tracesplit.tracer.python.code import is_user_code
from tracesplit.tracer.python.nodes import Edge, Kind, StateNode, read
from tracesplit.tracer.python.snapshot import Snapshot

_NUMPY = (
    "The program draws from numpy.random, and a trace would repeat that draw for ever. "
    "Use torch's random functions, or pass the numbers in as a tensor."
)


class HiddenChanges:
    def __init__(self) -> None:
        self.numpy: Any = sys.modules.get("numpy.random")
        self.numpy_state = self.numpy.get_state() if self.numpy else None
        self.is_only_thread = threading.active_count() == 1
        self.location = ""
        """The user's line that drew from NumPy's global generator, as a suffix for a message."""

    def note_return(self, code: types.CodeType) -> None:
        """Checks, as code that names `random` returns, whether NumPy's generator has advanced."""
        if not self.location and is_user_code(code) and self.has_drawn():
            line = next(s.positions for s in dis.get_instructions(code) if s.argval == "random")
            self.location = f" (at {code.co_filename}:{line and line.lineno})"

    def has_drawn(self) -> bool:
        return bool(self.numpy) and objects.differs(self.numpy.get_state(), self.numpy_state)

    def undo_and_refuse(self, snapshot: Snapshot) -> None:
        """Undoes every change that it can, and then raises for the gravest, if there was any."""
        errors = [error for edge in snapshot.edges if (error := _undo_change(edge, self.location))]
        if (self.location or self.is_only_thread) and self.has_drawn():
            self.numpy.set_state(self.numpy_state)
            errors.append(TraceError(_NUMPY + self.location))
        if not self.numpy and "numpy.random" in sys.modules and "random" in snapshot.names:
            errors.append(TraceError(_NUMPY))
        if errors:
            raise max(errors, key=lambda error: isinstance(error, Irreversible))


def _undo_change(edge: Edge, location: str) -> TraceError | None:
    """Undoes a change inside the edge's object, and returns the error to raise for it."""
    part, thing, node = edge.part, edge.part.before[edge.key], edge.node
    if part.kind is Kind.REFERENT and issubclass(type(part.thing), references.CHANGE_IN_PLACE):
        return _undo_buffer_change(part, thing)
    if node is None:
        if objects.is_array(thing) and objects.differs(thing, edge.thing):
            sys.modules["numpy"].asanyarray(thing)[...] = edge.thing  # A bare row rejects `[...]`.
            return TraceError(f"The program changes the array {edge.path}. Use a tensor instead.")
        return None
    if node.state is not None and objects.differs(objects.random_state(thing), node.state):
        objects.set_random_state(thing, node.state)
        if isinstance(thing, random.Random):
            return TraceError(f"{c_functions.DRAWS}. (through {edge.path})")
        return TraceError(_NUMPY + (location or f" (through {edge.path})"))
    is_inspected = node.parts or type(thing) is objects.LRU_CACHE
    if objects.has_hidden_state(thing) and not is_inspected and objects.instances_in(thing, Hollow):
        return Irreversible(
            f'The program stores a tensor in {edge.path}. Return the tensor, or pass mode="live".'
        )
    return None


def _undo_buffer_change(part: StateNode, before: Any) -> TraceError | None:
    """Does the same for a buffer or a TorchScript module, which held `before`."""
    now, problem = read(part.kind, part.thing)[None], f"The program changes {part.path}"
    if not objects.differs(now, before):
        return None
    if isinstance(before, bytes) and len(now) == len(before):
        memoryview(part.thing).cast("B")[:] = before
    elif isinstance(before, bytes):
        del part.thing[len(before) // memoryview(part.thing).itemsize :]
        if bytes(part.thing) != before:
            return Irreversible(f'{problem} for good. Pass mode="live".')
    else:
        return Irreversible(f'{problem}, inside TorchScript. Pass mode="live".')
    return TraceError(f"{problem}. Use a tensor or a list instead.")
