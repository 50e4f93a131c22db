"""Generates the check that a later call finds the state that the traced one found."""

import json
import operator
import re
import types
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tracesplit import _torch
from tracesplit.ir import Layout
from tracesplit.tracer.state import objects
from tracesplit.tracer.state.nodes import Edge, Kind, Node, referent_getter
from tracesplit.tracer.state.snapshot import Snapshot
from tracesplit.tracer.switches import ambient, first_change

_MOST_LINES = 20_000
"""Of one function. Python's compiler takes some kilobytes for each."""


@dataclass(frozen=True)
class Guard:
    ambient: tuple[Any, ...]
    check: Callable[[tuple[Any, ...]], list[Any] | int]
    """(args, kwargs, function) -> the objects that a run needs, or the check that failed."""
    packed_reasons: bytes
    """One for each check. They are seldom read, and would be larger than the checks themselves."""

    def reason(self, check: int) -> str:
        return json.loads(zlib.decompress(self.packed_reasons))[check]

    def explain(self, call: tuple[Any, ...]) -> str:
        """What differs in a call that this guard rejects."""
        if name := first_change(self.ambient, ambient()):
            return f"{name} changed"
        result = self.check(call)
        return self.reason(result) if isinstance(result, int) else ""


class Exports:
    """The parts of the state that the guard hands to the runtime, by position."""

    def __init__(self) -> None:
        self.positions: dict[str, int] = {}

    def of(self, node: Node) -> int:
        return self.positions.setdefault(f"n{node.index}", len(self.positions))

    def has(self, node: Node) -> bool:
        return f"n{node.index}" in self.positions

    def has_counter(self, part: Node, key: Any) -> bool:
        return part.kind is not Kind.ITEMS and _counter_name(part, key) in self.positions

    def counter(self, part: Node, key: str) -> int:
        return self.positions.setdefault(_counter_name(part, key), len(self.positions))


class Formulas(NamedTuple):
    """What a guard must know of a trace's symbols."""

    layouts: Mapping[Node, Layout]
    integers: Mapping[tuple[Node, Any], int]
    conditions: Mapping[str, str]
    """As Python, each with the user's line that it comes from."""
    sources: Sequence[str]

    def readable(self, text: str) -> str:
        return re.sub(r"\bs([0-9]+)", lambda match: self.sources[int(match[1])], text)


class Question(NamedTuple):
    """Something that the program has asked about objects of the state."""

    ask: Callable[..., Any]
    nodes: tuple[Node, ...]
    subject: str


def _counter_name(part: Node, key: str) -> str:
    return f"count{part.index}_{list(part.before).index(key)}"


def generate(
    snapshot: Snapshot,
    exports: Exports,
    read: dict[Node, bool],
    counters: Collection[tuple[Node, str]],
    has_effects: bool,
    formulas: Formulas,
    questions: Collection[Question],
) -> Guard:
    """`read` has the tensors that the program used, and whether their storage offsets matter."""
    writer = _GuardWriter(exports, read, counters, formulas)
    for step in snapshot.steps:
        if isinstance(step, Edge):
            writer.edge(step)
        else:
            writer.start(step, is_call=step is snapshot.call)
    for ask, nodes, subject in questions:
        answer = writer.constant(ask(*(node.thing for node in nodes)))
        asked = f"{writer.constant(ask)}({', '.join(f'n{node.index}' for node in nodes)})"
        writer.fail_if(f"{asked} != {answer}", f"{subject} of {nodes[0].path} changed")
    distinct = [
        f"n{node.index}"
        for node in snapshot.nodes
        if snapshot.find(node.thing) is node
        and (
            has_effects or not (objects.container_type(node.thing) or node.parent is snapshot.call)
        )
    ]
    if len(distinct) > 1:
        ids = f"len(set(map(id, ({', '.join(distinct)}))))"
        writer.fail_if(f"{ids} != {len(distinct)}", "two objects that were distinct are now one")
    for condition, line in formulas.conditions.items():
        reason = f"{formulas.readable(condition)} no longer holds{line and f' (at {line})'}"
        writer.fail_if(f"not {condition}", reason)
    values = "".join(f"s{number}, " for number in range(len(formulas.sources)))
    return writer.finish(f"[{', '.join([*exports.positions, f'({values})'])}]")


_DESCRIBE = operator.attrgetter("shape", "dtype", "device", "requires_grad", "is_leaf")


class _GuardWriter:
    """Users' keys and values reach the generated code as constants, never as text."""

    def __init__(
        self,
        exports: Exports,
        read: dict[Node, bool],
        counters: Collection[tuple[Node, str]],
        formulas: Formulas,
    ) -> None:
        self.formulas = formulas
        self.bound: set[str] = set()
        self.exports = exports
        self.read = read
        self.counters = counters
        self.lines: list[str] = []
        self.reasons: list[str] = []
        self.in_bulk: set[Node] = set()
        self.empty: set[Node] = set()
        self.is_under_vmap = _torch.transforms_active()
        self.namespace: dict[str, Any] = {
            "differs": objects.differs,
            "field": objects.field,
            "cell": objects.cell,
            "describe": _DESCRIBE,
            "context": objects.context_of,
            "batching": _torch.batch_position,
        }
        self.constants: dict[int, str] = {}
        self.equal: dict[Any, Any] = {}

    def constant(self, thing: Any) -> str:
        name = self.constants.setdefault(id(thing), f"c{len(self.constants)}")
        self.namespace[name] = thing
        return name

    def shared(self, thing: Any) -> str:
        """A constant for which any equal one will do, as equal layers have many of."""
        return self.constant(self.equal.setdefault(thing, thing))

    def emit(self, line: str, reason: str) -> None:
        self.lines.append(line)
        self.reasons.append(reason)

    def fail_if(self, condition: str, reason: str) -> None:
        self.emit(f"if {condition}: raise LookupError", reason)

    def bind(self, source: str, size: int, reason: str) -> None:
        """Gives a symbol its value, where it first appears."""
        if (name := repr(size)).isidentifier() and name not in self.bound:
            self.bound.add(name)
            self.emit(f"{name} = {source}", reason)

    def finish(self, result: str) -> Guard:
        """A check that fails or raises is known by its line."""
        if len(self.lines) > _MOST_LINES:
            check = _in_pieces([*self.lines, f"result = {result}"], self.namespace)
        else:
            body = "".join(f"        {line}\n" for line in self.lines)
            text = (
                f"def check(n0):\n    try:\n{body}    except Exception as error:\n"
                f"        return error.__traceback__.tb_lineno - 3\n    return {result}\n"
            )
            exec(compile(text, "<tracesplit guard>", "exec"), self.namespace)
            check = self.namespace.pop("check")
        return Guard(ambient(), check, zlib.compress(json.dumps(self.reasons).encode(), 1))

    def start(self, node: Node, is_call: bool) -> None:
        """Binds a part, or an object that the trace holds, and checks its shape."""
        name, thing = f"n{node.index}", node.thing
        changed = f"{node.path or 'the call'} has other"
        if node.parent in self.empty and not self.exports.has(node):
            return
        if is_call:
            self.emit("v0 = n0", "")
        elif node.kind is Kind.OBJECT:
            self.emit(f"{name} = {self.constant(thing)}", "")
            self.tensor(node)
        elif node.kind is Kind.NAMESPACE:
            self.emit(f"{name} = {self.constant(thing)}", "")
            table = vars(thing) if isinstance(thing, type) else thing
            self.emit(f"v{node.index} = {self.constant(table)}", "")
            if absent := node.absent - table.keys():  # An import may have added some.
                test = f"not v{node.index}.keys().isdisjoint({self.constant(absent)})"
                self.fail_if(test, f"{node.path or table.get('__name__')} has a new name")
            elif isinstance(thing, type) and thing is not torch.Tensor:
                self.fail_if(f"len(v{node.index}) != {len(table)}", f"{changed} attributes")
        elif node.parent is not None and node.kind is Kind.ATTRIBUTES:
            fetched = f"({name} := n{node.parent.index}.__dict__)"
            test = f"{fetched}.keys() != {self.shared(frozenset(node.before))}"
            self.fail_if(test if node.before else fetched, f"{changed} attributes")
        elif node.parent is not None:
            self.emit(f"{name} = n{node.parent.index}", "")
            if node.kind is Kind.ITEMS:
                self.items(node, f"{changed} items")

    def items(self, node: Node, reason: str) -> None:
        name, values, kind = f"n{node.index}", f"v{node.index}", type(node.thing)
        base = objects.container_type(node.thing)
        exact = self.constant(base)
        if not node.before:
            self.fail_if(name if kind is base else f"{exact}.__len__({name})", reason)
            return
        if issubclass(base, dict) and referent_getter(
            node.thing
        ):  # Its keys have their own checks.
            self.emit(f"{values} = tuple({exact}.values({name}))", reason)
        elif issubclass(base, dict):
            are_names = all(type(key) is str for key in node.before)
            keys = (self.shared if are_names else self.constant)(tuple(node.before))
            self.fail_if(f"tuple({exact}.keys({name})) != {keys}", reason)
            if not are_names:
                self.fail_if(f"differs(tuple({exact}.keys({name})), {keys})", reason)
            self.emit(f"{values} = tuple({exact}.values({name}))", reason)
        else:
            fetched = name if kind in (list, tuple) else f"tuple({exact}.__iter__({name}))"
            self.fail_if(f"len({values} := {fetched}) != {len(node.before)}", reason)
        if node.is_bulk and not any(part is node for part, _ in self.formulas.integers):
            self.in_bulk.add(node)
            contents = self.constant(tuple(node.before.values()))
            self.fail_if(f"differs(tuple({values}), {contents})", reason)

    def fetch(self, edge: Edge) -> str:
        part, name = edge.part, f"n{edge.part.index}"
        if part.kind is Kind.ITEMS:
            return f"v{part.index}[{edge.position}]"
        if part.kind is Kind.CELLS:
            return f"cell({name}, {edge.position})"
        if part.kind is Kind.FIELDS and type(part.thing) in (types.FunctionType, types.MethodType):
            return f"{name}.{edge.key}"
        if part.kind is Kind.FIELDS:
            return f"field({name}, {self.constant(edge.key)})"
        if part.kind is Kind.REFERENT:
            return f"{self.constant(referent_getter(part.thing))}({name})"
        table = f"v{part.index}" if part.kind is Kind.NAMESPACE else name
        return f"{table}[{self.constant(edge.key)}]"

    def edge(self, edge: Edge) -> None:
        if edge.part in self.in_bulk:
            return
        fetched, node, thing = self.fetch(edge), edge.node, edge.thing
        path = edge.path or "the function"
        if type(thing) is int and (size := self.formulas.integers.get((edge.part, edge.key))):
            self.fail_if(f"type(x := {fetched}) is not int", f"{path} is of another type")
            self.bind("x", size, "")
            self.fail_if(f"x != {size}", f"{path} is not {self.formulas.readable(str(size))}")
        elif edge.part.kind is not Kind.ITEMS and (edge.part, edge.key) in self.counters:
            name = _counter_name(edge.part, edge.key)
            self.fail_if(f"type({name} := {fetched}) is not int", f"{path} is of another type")
        elif node is None:
            expected = self.constant(thing)
            if type(thing) is int and self.exports.has_counter(edge.part, edge.key):
                fetched = (
                    f"({_counter_name(edge.part, edge.key)} := {fetched})"  # Backward reads it.
                )
            if thing is None or type(thing) is bool or objects.is_opaque(thing):
                self.fail_if(f"{fetched} is not {expected}", f"{path} changed")
            else:
                test = f"(x := {fetched}) is not {expected} and differs(x, {expected})"
                self.fail_if(test, f"{path} changed")
        elif not edge.is_first:
            self.fail_if(f"{fetched} is not n{node.index}", f"{path} is not {node.path} any more")
        elif objects.has_hidden_state(thing):
            test = f"(n{node.index} := {fetched}) is not {self.constant(thing)}"
            self.fail_if(test, f"{path} is another object")
        elif type(thing) in objects.CONTAINERS and not any(part.before for part in node.parts):
            # Most containers are a module's empty tables of hooks, so one check does for each.
            self.empty.add(node)
            test = f"type(n{node.index} := {fetched}) is not {self.constant(type(thing))}"
            test += f" or n{node.index}"
            if objects.attributes(thing) is not None:
                test += f" or n{node.index}.__dict__"
            self.fail_if(test, f"{path} has other items")
        else:
            test = f"type(n{node.index} := {fetched}) is not {self.constant(type(thing))}"
            self.fail_if(test, f"{path} is of another type")
            self.tensor(node)

    def tensor(self, node: Node) -> None:
        name, tensor, path = f"n{node.index}", node.thing, node.path
        if not issubclass(type(tensor), torch.Tensor):
            return
        if self.is_under_vmap:
            batching = self.constant(_torch.batch_position(tensor))
            self.fail_if(f"batching({name}) != {batching}", f"{path} is batched differently")
        if _torch.is_wrapper_subclass(tensor):
            context = self.constant(objects.context_of(tensor))
            self.fail_if(f"differs(context({name}), {context})", f"{path} has other attributes")
        if node not in self.read:
            return
        reason = f"{path} has another shape, dtype, device or requires_grad"
        test, stride = f"describe({name}) != {self.shared(_DESCRIBE(tensor))}", tensor.stride()
        if (layout := self.formulas.layouts.get(node)) and layout != layout.plain:
            for dim, length in enumerate(layout.shape):
                self.bind(f"{name}.shape[{dim}]", length, reason)
            for dim, step in enumerate(stride := layout.stride):
                self.bind(f"{name}.stride({dim})", step, reason)
            test = f"describe({name}) != ({layout.shape}, *{self.shared(_DESCRIBE(tensor)[1:])})"
        self.fail_if(test, reason)
        test = f"{name}.stride() != {stride} or {name}.is_neg() != {tensor.is_neg()}"
        if tensor.is_complex():
            test += f" or {name}.is_conj() != {tensor.is_conj()}"
        if tensor.requires_grad and tensor.is_leaf:
            test += f" or {name}.grad_dtype is not {self.constant(tensor.grad_dtype)}"
        if self.read[node]:
            test += f" or {name}.storage_offset() != {tensor.storage_offset()}"
        self.fail_if(test, f"{path} has other strides or another grad_dtype")


def _in_pieces(lines: list[str], constants: dict[str, Any]) -> Callable[..., Any]:
    starts = range(0, len(lines), _MOST_LINES)
    texts = ("\n" * at + "\n".join(lines[at : at + _MOST_LINES]) for at in starts)
    pieces = [compile(text, "<tracesplit guard>", "exec") for text in texts]

    def check(call: tuple[Any, ...]) -> Any:
        names = {"n0": call}
        try:
            for piece in pieces:
                exec(piece, constants, names)
        except Exception as error:
            return error.__traceback__.tb_next.tb_lineno - 1  # type: ignore[union-attr]
        return names["result"]

    return check
