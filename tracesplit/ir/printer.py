"""Prints a trace as Python. The text that users read is the text that runs."""

import functools
import itertools
import keyword
import linecache
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch

from tracesplit import compat
from tracesplit.ir import primitives
from tracesplit.ir.dataflow import dead_after
from tracesplit.ir.layouts import Layout
from tracesplit.ir.loops import Loop
from tracesplit.ir.modes import expanded
from tracesplit.ir.names import one_line, short_source
from tracesplit.ir.nodes import Op, Origin, Value, Variable, View, rebased
from tracesplit.ir.randomness import RNG
from tracesplit.ir.scalars import Scalar, has_scalars
from tracesplit.ir.sizes import Size
from tracesplit.ir.trees import leaves

if TYPE_CHECKING:
    from tracesplit.ir.trace import Trace

_LITERALS = (int, bool, str, type(None), torch.dtype, torch.layout, torch.memory_format)


@dataclass(frozen=True)
class Listing:
    text: str
    namespace: dict[str, Any]
    """The code's globals: operators in `aten` and `ops`, primitives in `ts`, the rest in `const`.
    """


def print_function(trace: "Trace") -> Listing:
    printer = _Printer(trace.symbols)
    printer.header(trace)
    printer.body(trace.ops, trace.returns)
    printer.formulas_after(0)
    for loop, loop_name in printer.loops.items():
        printer.loop(loop, loop_name)
    return Listing("\n".join(printer.lines) + "\n", printer.namespace)


class _Printer:
    def __init__(self, symbols: Sequence[str]) -> None:
        self.symbols, self.leading = symbols, ["sizes"] * bool(symbols)
        self.formulas: dict[Size, str] = {}
        """The variable name of each symbolic size that the current function uses."""
        self.layouts: dict[str, str] = {}
        """The variable name of each symbolic layout that the current function uses, by its text."""
        self.floats: dict[int, str] = {}
        """The path of each symbolic float that the current function uses, by its number."""
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {"torch": torch}
        self.constants: dict[Any, str] = {}
        self.kernels: dict[Any, str] = {}
        self.loops: dict[Loop, str] = {}
        self.origin = Origin()
        self.depth = 1
        self.written: dict[Value, Value] = {}
        """The new version of each value that the current op overwrites, whose name is printed."""

    def emit(self, line: str) -> None:
        self.lines.append("    " * self.depth + line)

    def header(self, trace: "Trace") -> None:
        arguments = [*self.leading, *trace.parameters, *(each.name for each in trace.variables)]
        self.lines.append(f"def {trace.name}({', '.join(arguments)}):")
        for name, values in trace.parameters.items():
            if values:
                self.emit("(")
                for value in values:
                    self.emit(f"    {value.name},  # {value.layout}")
                self.emit(f") = {name}")
            self.emit(f"{name}.clear()")

    def body(self, ops: Sequence[Op], returns: Sequence[Sequence[Value]]) -> None:
        self.block(ops, {value for values in returns for value in values})
        if returns:
            self.emit(f"return {', '.join(self.expression(list(v)) for v in returns)}")

    def loop(self, loop: Loop, name: str) -> None:
        arguments = [*self.leading_in(loop), *(value.name for value in loop.parameters)]
        self.lines += ["", "", f"def {name}({', '.join(arguments)}):"]
        self.origin, header = Origin(), len(self.lines) - 1
        outer = {*loop.parameters, *(value for op in loop.setup for value in op.defines)}
        self.block(loop.setup, outer)
        for sweep in loop.sweeps:
            self.emit(f"for chunk in range({self.expression(sweep.count)}):")
            self.depth += 1
            self.block(sweep.ops, outer)
            self.depth -= 1
        self.block(loop.finish, loop.results)
        self.emit(f"return {self.expression(list(loop.results))}")
        self.formulas_after(header)

    def leading_in(self, loop: Loop) -> list[str]:
        """Returns the arguments from which a loop's function takes its symbols."""
        return self.leading + [RNG.name] * has_scalars(loop.ops)

    def formulas_after(self, header: int) -> None:
        """Inserts the lines that compute symbols and formulas after the line numbered `header`."""
        lines = [f"s{i} = sizes[{i}]  # {one_line(name)}" for i, name in enumerate(self.symbols)]
        lines += [f"{name} = {size}" for size, name in self.formulas.items() if name != size.text]
        lines += [f"{name} = {text}" for text, name in self.layouts.items()]
        lines += [f"f{i} = rng.floats[{i}]  # {one_line(name)}" for i, name in self.floats.items()]
        self.lines[header + 1 : header + 1] = [f"    {line}" for line in lines]
        self.formulas, self.layouts, self.floats = {}, {}, {}

    def block(self, ops: Sequence[Op], kept: Collection[Value]) -> None:
        for op, following, dead in itertools.zip_longest(ops, ops[1:], dead_after(ops, kept)):
            self.statement(op)
            if dead:
                self.emit(f"del {', '.join(value.name for value in dead)}")
            if _hands_over(op) and not _hands_over(following):
                self.emit("yield")

    def statement(self, op: Op) -> None:
        if _hands_over(op):
            self.emit(f"grads[{op.args[0]}] = {self.expression(list(op.args[1:]))}")
            return
        if op.origin != self.origin:
            self.origin = op.origin
            self.emit(f"# {_describe(op.origin)}")
        for old, new in op.writes:
            self.emit(f"{new.name} = {self.view(View(old, new.layout))}")
        self.written = dict(op.writes)
        target, args = expanded(op)
        if isinstance(op.target, compat.OpOverload) and op.modes.draw is None:
            # Only the wrapper that draws needs the overload itself, for its schema.
            args = tuple(Variable(self.callable(a)) if a is op.target else a for a in args)
        if isinstance(op.target, Loop):
            at = args.index(op.target) + 1 if target is not op.target else 0
            args = (*args[:at], *map(Variable, self.leading_in(op.target)), *args[at:])
        call = f"{self.callable(target)}({self.arguments(args, op.kwargs)})"
        if leaves(op.results, Value):
            call = f"{_pattern(op.results)} = {call}"
        self.written = {}
        layouts = ", ".join(_text_of(value.layout) for value in op.defines)
        where = short_source(op.origin.source)
        self.emit(f"{call}  # {layouts} {where}".rstrip(" #"))

    def arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        parts = [self.expression(arg) for arg in args]
        for key, item in kwargs.items():
            text = self.expression(item)
            parts.append(f"**{{{key!r}: {text}}}" if keyword.iskeyword(key) else f"{key}={text}")
        return ", ".join(parts)

    def expression(self, item: Any) -> str:
        if isinstance(item, View):
            return self.view(rebased(item, self.written))
        if isinstance(item, Value | Variable):
            return item.name
        if type(item) is Size:
            name = item.text if item.text.isidentifier() else f"n{len(self.formulas)}"
            return self.formulas.setdefault(item, name)
        if type(item) is Scalar:
            self.floats.update(item.sources)
            return item.text
        if type(item) is Layout and item != item.plain:
            text = f"{self.callable(Layout)}({self.arguments(item, {})})"
            return self.layouts.setdefault(text, f"layout__{len(self.layouts)}")
        if type(item) in _LITERALS or (type(item) is float and math.isfinite(item)):
            return repr(item)
        if type(item) is float:
            return f"float('{item}')"
        if type(item) in (list, tuple):
            inner = ", ".join(self.expression(each) for each in item)
            return f"[{inner}]" if type(item) is list else f"({inner}{',' * (len(item) == 1)})"
        if isinstance(item, compat.OpOverload):
            return self.bind((*_path(item)[:-1], _path(item)[-1] + "_op"), item)
        if callable(item):
            return self.callable(item)
        return self.constant(item)

    def constant(self, item: Any) -> str:
        if isinstance(item, torch.device):
            return self.bind(("const", str(item).replace(":", "_")), item)
        name = f"{type(item).__name__.lower()}_{len(self.constants)}"
        return self.bind(("const", self.constants.setdefault(id(item), name)), item)

    def callable(self, target: Callable[..., Any]) -> str:
        if isinstance(target, compat.OpOverload):
            if target not in self.kernels:
                self.kernels[target] = self.bind(_path(target), compat.kernel(target))
            return self.kernels[target]
        if isinstance(target, Loop):
            return self.loops.setdefault(target, f"loop__{len(self.loops) + 1}")
        return self.bind(("ts", target.__name__), target)

    def bind(self, path: tuple[str, ...], item: Any) -> str:
        """Puts `item` into the code's globals under a dotted name, and returns that name."""
        scope = self.namespace
        for name in path[:-1]:
            scope = vars(scope.setdefault(name, SimpleNamespace()))
        scope[path[-1]] = item
        return ".".join(path)

    def view(self, view: View) -> str:
        name, base, layout = view.value.name, view.value.layout, view.layout
        if layout is base and not (view.offset or view.step):
            return name
        same_elements = layout[2:] == base[2:]
        if not same_elements or view.offset or view.step:
            offset, step = map(self.expression, (view.offset, view.step))
            moving = Variable(f"{offset} + {step} * chunk".removeprefix("0 + "))
            args: tuple[Any, ...] = (*layout[:2], moving if view.step else view.offset)
            if not same_elements or layout.conj or layout.neg:
                args += (layout.dtype, layout.conj, layout.neg)
            strided = self.callable(primitives.strided)
            return f"{strided}({name}, {', '.join(map(self.expression, args))})"
        if layout == base:
            return name
        if len(base.shape) == 2 and layout[:2] == (base.shape[::-1], base.stride[::-1]):
            return f"{name}.t()"
        if layout.numel == base.numel and _is_contiguous(layout) and _is_contiguous(base):
            return f"{name}.view({self.arguments(layout.shape, {})})"
        return f"{name}.as_strided({self.arguments(layout[:2], {})})"


def _hands_over(op: Op | None) -> bool:
    return op is not None and op.target is primitives.hand_over


def _is_contiguous(layout: Layout) -> bool:
    plain = Layout.contiguous(layout.shape, layout.dtype, layout.device)
    return bool(layout.shape) and layout.numel > 0 and layout == plain


def _path(op: Any) -> tuple[str, ...]:
    parts = tuple(part + "_" * keyword.iskeyword(part) for part in str(op).split("."))
    return parts if parts[0] == "aten" else ("ops", *parts)


def _pattern(results: Any) -> str:
    if isinstance(results, Value):
        return results.name
    if not leaves(results, Value):
        return "_"
    return f"[{', '.join(_pattern(each) for each in results)}]"


_text_of = functools.lru_cache(maxsize=4096)(Layout.__str__)


@functools.lru_cache(maxsize=4096)
def _describe(origin: Origin) -> str:
    filename, _, line = origin.source.rpartition(":")
    code = linecache.getline(filename, int(line)).strip() if line.isdigit() else ""
    return one_line("  ".join(part for part in (origin.module, origin.source, code) if part))
