"""Lets a trace serve a module that gains one more copy of the same forward hook at every step.

Libraries register such a hook each time that they turn a feature on. If a second copy in a row did
nothing, then it left the state as it found it, and every further copy will do nothing too.
"""

import dis
import functools
import types
from typing import Any

import torch

from tracesplit import compat
from tracesplit.tracer.python import objects
from tracesplit.tracer.python.code import Owner, owner_of
from tracesplit.tracer.python.nodes import StateNode

_MAY_CHANGE = ("STORE_", "DELETE_", "BINARY_OP")
_HARMLESS = frozenset({"requires_grad_", "is_floating_point", "dim", "size", "isinstance"})
"""The functions written in C that an idle hook may call."""


class RepeatedHooks:
    def __init__(self) -> None:
        self.active: set[types.CodeType] = set()
        """The hooks that have done something although the same hook had just run."""
        self.latest: dict[int, types.CodeType] = {}
        """The hook that ran last, by the id of the frame that called it."""
        self.running: tuple[types.FrameType, Any] | None = None
        """A repeat that is running, with the state in which it began."""

    def note_call(self, frame: types.FrameType, op_count: int) -> None:
        is_repeat = self.latest.get(id(frame.f_back)) is frame.f_code
        self.latest[id(frame.f_back)] = frame.f_code
        if is_repeat and self.running is None:
            self.running = frame, _state(frame, op_count)
        elif is_repeat:
            self.active.add(frame.f_code)

    def note_event(self, frame: types.FrameType, event: str, arg: Any, op_count: int) -> None:
        """Takes each event of the profile hook while a repeat is running."""
        assert self.running is not None
        hook, before = self.running
        if frame is not hook:
            is_idle = event != "call" or frame.f_back is not hook or _is_ours(frame)
        elif event == "return":
            self.running = None
            is_idle = arg is None and _state(hook, op_count) == before and _only_reads(hook.f_code)
        else:
            is_idle = event != "c_call" or arg.__name__ in _HARMLESS
        if not is_idle:
            self.active.add(hook.f_code)

    def may_grow(self, part: StateNode) -> bool:
        """Returns whether the part is a table of forward hooks that ends in an idle repeat."""
        if part.name not in compat.FORWARD_HOOKS or len(part.before) < 2:
            return False
        *_, previous, last = part.before.values()
        return _are_alike(previous, last) and last.__code__ not in self.active


def without_repeats(table: dict[Any, Any], count: int) -> dict[Any, Any]:
    """Returns the first `count` hooks of the table, if all others repeat the last of those."""
    items = list(table.items())
    are_repeats = all(_are_alike(items[count - 1][1], hook) for _, hook in items[count:])
    return dict(items[:count]) if are_repeats else dict(items)


def _are_alike(first: Any, second: Any) -> bool:
    def outline(hook: Any) -> tuple[Any, ...]:
        parts = hook.__code__, hook.__globals__, hook.__defaults__, hook.__kwdefaults__
        return tuple(map(id, (*parts, *objects.cells(hook).values())))

    return type(first) is type(second) is types.FunctionType and outline(first) == outline(second)


def _state(frame: types.FrameType, op_count: int) -> Any:
    with compat.no_torch_function():
        tensors = objects.instances_in(list(frame.f_locals.values())[1:3], torch.Tensor)
        return op_count, [tensor.requires_grad for tensor in tensors]


def _is_ours(frame: types.FrameType) -> bool:
    return owner_of(frame.f_code.co_filename) is Owner.TRACESPLIT


@functools.cache
def _only_reads(code: types.CodeType) -> bool:
    names = (each.opname for each in dis.get_instructions(code))
    return not any(name.startswith(_MAY_CHANGE) and "_FAST" not in name for name in names)
