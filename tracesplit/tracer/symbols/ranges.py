"""Finds `for i in range(0, n, step)`, which depends on n only through its number of iterations.

`range` is written in C, and asks for n with no hint of the step. So the step is read from the
caller's bytecode. A call of any other form is not recognised, and pins n.
"""

import dis
import functools
import inspect
from collections.abc import Sequence
from types import CodeType, FrameType, ModuleType
from typing import Any

_CONSTANTS = {"LOAD_CONST", "LOAD_SMALL_INT"}
_LOCALS = {"LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_DEREF"}
_PLAIN_LOOKUPS = (object.__getattribute__, ModuleType.__getattribute__)


def start_and_step(frame: FrameType) -> tuple[int, int] | None:
    """Returns the start and step of the `range` that the frame is making for a loop, or None."""
    loop = _loops(frame.f_code).get(frame.f_lasti)
    if loop is None or frame.f_globals.get("range", frame.f_builtins.get("range")) is not range:
        return None
    start, step = loop[0], _value(frame, loop[1])
    return (start, step) if type(start) is int and type(step) is int and step > 1 else None


@functools.lru_cache(256)
def _loops(code: CodeType) -> dict[int, tuple[Any, list[dis.Instruction]]]:
    """Maps each such call's offset to its start and to the instructions that load its step."""
    ops, found = list(dis.get_instructions(code)), {}
    for at, op in enumerate(ops[:-1]):
        if (op.opname, op.arg, ops[at + 1].opname) != ("CALL", 3, "GET_ITER"):
            continue
        call = at - (ops[at - 1].opname == "PRECALL")  # Python 3.11 may call from either.
        step = _beginning(ops, call)
        stop = _beginning(ops, step)
        if stop < 2 or any(each.is_jump_target for each in ops[stop - 1 : at + 1]):
            continue
        callee, start = ops[stop - 2 : stop]
        is_range = callee.opname == "LOAD_GLOBAL" and callee.argval == "range"
        if is_range and start.opname in _CONSTANTS:
            found[op.offset] = found[ops[call].offset] = start.argval, ops[step:call]
    return found


def _beginning(ops: Sequence[dis.Instruction], end: int) -> int:
    """Returns where the expression before `end` begins, or 0. This assumes it has no jumps."""
    depth = 0
    while end and depth < 1:
        end -= 1
        depth += dis.stack_effect(ops[end].opcode, ops[end].arg)
    return end if depth == 1 else 0


def _value(frame: FrameType, ops: Sequence[dis.Instruction]) -> Any:
    """Evaluates a constant, a name, or plain attributes of a name. Returns None for the rest."""
    first, *attributes = ops
    if first.opname in _CONSTANTS:
        value = first.argval
    elif first.opname in _LOCALS:
        value = frame.f_locals.get(first.argval)
    else:
        value = frame.f_globals.get(first.argval) if first.opname == "LOAD_GLOBAL" else None
    for op in attributes:
        if op.opname != "LOAD_ATTR" or type(value).__getattribute__ not in _PLAIN_LOOKUPS:
            return None
        value = inspect.getattr_static(value, op.argval, None)
    return value
