"""Traces a call with symbols, and keeps that trace only if it is the plain one, op for op."""

import logging
from collections.abc import Collection, Iterator
from typing import Any

from tracesplit.errors import Irreversible, is_out_of_memory
from tracesplit.ir import Op
from tracesplit.ir.nodes import signature
from tracesplit.ir.resizing import Resizer
from tracesplit.tracer.brief import Brief
from tracesplit.tracer.origins import Origins
from tracesplit.tracer.program import Program
from tracesplit.tracer.symbols.table import History, Symbols
from tracesplit.tracer.tracing import Call, trace

logger = logging.getLogger("tracesplit")

_MOST_PINNED = 2
"""A size may be pinned by chance, as when it is just that of a table."""


def generalised(call: Call, history: History, brief: Brief, fixed: Collection[str] = ()) -> Program:
    """The trace has symbols for what has changed since the calls in `history`, if it can."""
    symbols = Symbols(history, fixed)
    try:
        program = trace(call, None, brief, symbols)
    except Exception as error:
        if not symbols.values or isinstance(error, Irreversible) or is_out_of_memory(error):
            raise
        program, cause = None, f"{error!s:.300}{Origins.of_error(error)}"
    if program is not None and not symbols.values:
        return program
    pins = symbols.pins() if program else {}
    for source, line in pins.items():
        logger.info("%s is pinned to %d%s", source, symbols.numbers[source], line and f" at {line}")
    is_general = program is not None and len(pins) < len(symbols.values)
    if program and is_general and history.witness and not _difference(program, history.witness):
        return program
    history.witness = plain = trace(call, None, brief)  # It raises the program's own errors.
    if program and not is_general:
        history.times_pinned += 1
        history.takes_sizes = history.times_pinned < _MOST_PINNED
        return plain
    if program and not (cause := _difference(program, plain)):
        return program
    if pins:  # A pinned symbol is not seen to equal its number, which can cost a copy.
        return generalised(call, history, brief, {*fixed, *pins})
    logger.info("%s cannot be symbolic: %s", ", ".join(symbols.sources), cause)
    history.takes_sizes, history.takes_integers = symbols.has_integers, False
    return generalised(call, history, brief) if history.takes_sizes else plain


def _difference(general: Program, plain: Program) -> str:
    """How the general trace differs from the plain one at that one's sizes, if it does."""
    symbols, numbers = general.symbols, plain.symbols.numbers
    if not numbers.keys() >= set(symbols.sources):
        return "the calls have other inputs"
    values = [numbers[source] for source in symbols.sources]
    if not symbols.test()(values):
        return "the calls take other paths"
    ours, theirs = Resizer(values)(list(_ops(general))), list(_ops(plain))
    for own, other in zip(ours, theirs, strict=False):
        if _outline(own) != _outline(other):
            return f"it has {own.name} for {other.name} (at {other.origin.source})"
    return "" if len(ours) == len(theirs) else "it has other ops"


def _ops(program: Program) -> Iterator[Op]:
    lineage, autograd = program.convention.lineage, program.autograd
    backward = autograd.backward(lineage.usual)
    yield from program.forward.forward
    yield Op(tuple, tuple(output.views for output in program.convention.returns.outputs))
    yield from backward.ops
    yield Op(tuple, backward.gradients)
    yield from lineage.other_backward(autograd, lineage.usual)


def _outline(op: Op) -> tuple[Any, ...]:
    """Equal programs give their values equal names. A repr makes NaN equal itself."""
    reads = [(view.value.name, view.offset) for view in op.operands]
    made = [(value.name, value.layout, value.nbytes) for value in op.defines]
    call = signature(op, exact_floats=False), repr([a for a in op.args if type(a) is float])
    return call, reads, made, op.modes, op.pinned, op.generator
