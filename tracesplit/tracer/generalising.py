"""Traces a call with symbols for its sizes, and checks that trace against one without symbols.

Code may take another path when it meets a symbol than when it meets a number. So a symbolic trace
is kept only if it equals a reference trace op for op, at that trace's sizes. A symbol is pinned if
the program has used its exact value, so that the trace holds for no other.
"""

import logging
import weakref
from collections.abc import Collection, Iterator
from typing import Any

from tracesplit.errors import Irreversible, is_out_of_memory
from tracesplit.ir import Op, Resizer, leaves
from tracesplit.ir.nodes import signature
from tracesplit.ir.scalars import float_names
from tracesplit.tracer.program import Program
from tracesplit.tracer.python.calls import Call
from tracesplit.tracer.python.origins import Origins
from tracesplit.tracer.recording.trace_options import TraceOptions
from tracesplit.tracer.symbols.table import SizeHistory, Symbols
from tracesplit.tracer.tracing import trace

logger = logging.getLogger("tracesplit")

_MOST_PINNED = 2
"""How many traces may pin all their symbols before sizes get no more symbols.

One such trace may be chance, as when a length happens to equal that of a table.
"""


def generalised(
    call: Call, history: SizeHistory, options: TraceOptions, fixed: Collection[str] = ()
) -> Program:
    """Returns a trace with symbols for what has changed since the calls in `history`, if it can.

    The numbers whose names are in `fixed` stay plain.
    """
    symbols = Symbols(history, fixed)
    try:
        program = trace(call, options, symbols)
    except Exception as error:
        if not symbols.count or isinstance(error, Irreversible) or is_out_of_memory(error):
            raise
        program, cause = None, f"{error!s:.300}{Origins.of_error(error)}"
    if program is not None and not symbols.count:
        return program
    pins = symbols.pins() if program else {}
    for source, line in (symbols.float_pins or pins).items():
        logger.info("%s is pinned to %r%s", source, symbols.numbers[source], line and f" at {line}")
    if symbols.float_pins:
        return generalised(call, history, options, {*fixed, *symbols.float_pins})
    lines = [line for line in pins.values() if line in symbols.read_at]
    if program and lines:
        modules = (module for line in lines for module in program.modules_at(line) or ())
        history.pinned_at, history.pinned_by = lines[0], weakref.WeakSet(modules)
    is_general = program is not None and len(pins) < symbols.count
    reference = history.reference_trace
    if program and is_general and reference and not _difference(program, reference):
        return program
    # Make a new reference trace. If the program itself is at fault, this raises its error.
    history.reference_trace = plain = trace(call, options)
    if program and not is_general:
        history.times_pinned += 1
        history.takes_sizes = history.times_pinned < _MOST_PINNED
        return plain
    if program and not (cause := _difference(program, plain)):
        return program
    if pins:  # A pinned symbol is not seen to equal its number, which can cost a copy.
        return generalised(call, history, options, {*fixed, *pins})
    logger.info("%s cannot be symbolic: %s", ", ".join(symbols.floats or symbols.sources), cause)
    # Give up the symbols for floats first, then those for integers, and last those for sizes.
    if symbols.floats:
        return generalised(call, history, options, {*fixed, *symbols.floats})
    history.takes_sizes, history.takes_integers = symbols.has_integers, False
    return generalised(call, history, options) if history.takes_sizes else plain


def _difference(general: Program, plain: Program) -> str:
    """Returns how the symbolic trace differs from the plain one at that one's sizes, or ""."""
    symbols, numbers = general.symbols, plain.symbols.numbers
    sources = (*symbols.sources, *symbols.floats)
    if any(type(numbers.get(each)) is not type(symbols.numbers[each]) for each in sources):
        return "the calls have other inputs"
    values = [numbers[source] for source in symbols.sources]
    floats = [numbers[source] for source in symbols.floats]
    answers = (eval(text, float_names(floats)) for text in symbols.float_conditions)
    if not symbols.test()(values) or not all(answers):
        return "the calls take other paths"
    ours, theirs = Resizer(values, floats=floats)(list(_ops(general))), list(_ops(plain))
    for own, other in zip(ours, theirs, strict=False):
        if _outline(own) != _outline(other):
            return f"it has {own.name} for {other.name} (at {other.origin.source})"
    return "" if len(ours) == len(theirs) else "it has other ops"


def _ops(program: Program) -> Iterator[Op]:
    """Yields the ops of both passes, with a dummy op for the outputs and one for the gradients."""
    lineage, autograd = program.convention.lineage, program.autograd
    backward = autograd.backward(lineage.usual)
    yield from program.forward.forward
    yield Op(tuple, tuple(output.views for output in program.convention.returns.outputs))
    yield from backward.ops
    yield Op(tuple, backward.gradients)
    yield from lineage.other_backward(autograd, lineage.usual)


def _outline(op: Op) -> tuple[Any, ...]:
    """Returns what must be equal in two ops. Equal programs give their values equal names.

    Floats are compared by their repr, so that NaN equals itself.
    """
    reads = [(view.value.name, view.offset) for view in op.operands]
    made = [(value.name, value.layout, value.nbytes) for value in op.defines]
    call = signature(op, exact_floats=False), repr(leaves((*op.args, *op.kwargs.values()), float))
    return call, reads, made, op.modes, op.pinned, op.generator
