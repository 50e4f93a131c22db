"""Generates a guard's code from a snapshot.

The code retraces the snapshot's steps on a later call's objects, with one statement on each line.
`n7` is the object of node 7, `v7` its values, `c3` a constant, and `s0` or `f0` a symbol. Any
exception means that the guard has failed. The user's keys and values reach the code as constants,
never as text. `guard_loops.py` may run the lines in any order in which each variable is assigned
before it is read.

Mutable objects are compared by type and contents, and not by identity, so a new list of new tensors
passes if it has the same structure.
"""

import operator
import re
import types
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tracesplit import compat
from tracesplit.ir import Layout
from tracesplit.tracer.python import guard_loops, objects
from tracesplit.tracer.python.calls import Bound
from tracesplit.tracer.python.guards import Exports, Guard, GuardCheck, Question, counter_name
from tracesplit.tracer.python.nodes import Edge, Kind, StateNode
from tracesplit.tracer.python.references import referent_getter
from tracesplit.tracer.python.repeated_hooks import without_repeats
from tracesplit.tracer.python.snapshot import Snapshot
from tracesplit.tracer.symbols.table import Symbols

_DESCRIBE = operator.attrgetter("shape", "dtype", "device", "requires_grad", "is_leaf")


def _variable_of(part: StateNode) -> str:
    """Returns the variable that holds a part. Most parts are read from their objects."""
    is_own = part.kind in (Kind.ATTRIBUTES, Kind.NAMESPACE)
    return f"n{part.index if is_own or part.parent is None else part.parent.index}"


@dataclass(eq=False)
class GuardWriter:
    snapshot: Snapshot
    exports: Exports
    symbols: Symbols
    read: Mapping[StateNode, bool]
    """The tensors that the program used, and whether the storage offset of each matters."""
    layouts: Mapping[StateNode, Layout]
    """The traced layouts of the plain tensors in `read`, which may contain symbols."""
    numbers: Mapping[tuple[StateNode, Any], float]
    """The symbol at each (part, key) whose integer or float may change."""
    counters: Collection[tuple[StateNode, str]]
    """The (part, key) of each integer that the program only adds to."""
    may_grow: Callable[[StateNode], bool]
    """Says which tables of hooks may gain more copies of their last hook."""

    def __post_init__(self) -> None:
        self.lines: list[str] = []
        self.reasons: list[str] = []
        self.assigned_symbols: set[str] = set()
        self.in_bulk: set[StateNode] = set()
        """The containers whose items one line has compared all at once."""
        self.empty: set[StateNode] = set()
        """The empty containers, whose parts need no further check."""
        self.is_under_vmap = compat.transforms_active()
        self.namespace: dict[str, Any] = {
            "Bound": Bound,
            "differs": objects.differs,
            "field": objects.field,
            "cell": objects.cell,
            "describe": _DESCRIBE,
            "context": objects.context_of,
            "batching": compat.batch_position,
        }
        self.constants: dict[int, str] = {}
        self.equal: dict[Any, Any] = {}

    def write(
        self, questions: Collection[Question], checks: Collection[GuardCheck], has_effects: bool
    ) -> Guard:
        conditions = self.symbols.expressions() | self.symbols.float_conditions
        for step in self.snapshot.steps:
            if isinstance(step, Edge):
                self.check_edge(step)
            else:
                self.check_node(step)
        movable = len(self.lines)
        for ask, nodes, subject in questions:
            answer = self.constant(ask(*(node.thing for node in nodes)))
            asked = f"{self.constant(ask)}({', '.join(f'n{node.index}' for node in nodes)})"
            self.fail_if(f"{asked} != {answer}", f"{subject} of {nodes[0].path} changed")
        self.check_distinct(has_effects)
        for condition, line in conditions.items():
            reason = f"{self.readable(condition)} no longer holds{line and f' (at {line})'}"
            self.fail_if(f"not {condition}", reason)
        values = "".join(f"s{number}, " for number in range(len(self.symbols.sources)))
        floats = "".join(f"{each!r}, " for each in self.symbols.floats.values())
        items = [*self.exports.positions, f"({floats})", f"({values})"]
        self.emit(f"bound = Bound([{', '.join(items)}])")
        for passes, reason in checks:
            self.fail_if(f"not {self.constant(passes)}(bound)", reason)
        return Guard.of(guard_loops.compiled(self.lines, movable, self.namespace), self.reasons)

    def readable(self, text: str) -> str:
        """Replaces the symbols in `text` with their sources, such as `x.shape[1]`."""
        sources = {"s": self.symbols.sources, "f": list(self.symbols.floats)}
        return re.sub(r"\b([sf])([0-9]+)", lambda match: sources[match[1]][int(match[2])], text)

    def constant(self, thing: Any) -> str:
        """Returns the name under which the generated code finds `thing`."""
        name = self.constants.setdefault(id(thing), f"c{len(self.constants)}")
        self.namespace[name] = thing
        return name

    def shared(self, thing: Any) -> str:
        """Returns one name for all equal constants, of which equal layers have many."""
        return self.constant(self.equal.setdefault(thing, thing))

    def emit(self, line: str, reason: str = "") -> None:
        self.lines.append(line)
        self.reasons.append(reason)

    def fail_if(self, condition: str, reason: str) -> None:
        self.emit(f"if {condition}: raise LookupError", reason)

    def assign_symbol(self, source: str, size: float, reason: str = "") -> None:
        """Assigns `source` to a symbol, if `size` is a bare symbol that has no value yet."""
        if (name := repr(size)).isidentifier() and name not in self.assigned_symbols:
            self.assigned_symbols.add(name)
            self.emit(f"{name} = {source}", reason)

    def check_distinct(self, has_effects: bool) -> None:
        """Checks that objects which were distinct still are.

        Containers, and the call's own arguments and function, may coincide if the call changes no
        Python state.
        """
        call = self.snapshot.call
        names = [
            f"n{node.index}"
            for node in self.snapshot.nodes
            if self.snapshot.find(node.thing) is node
            if has_effects or not (objects.container_type(node.thing) or node.parent is call)
        ]
        if len(names) > 1:
            test = f"len(set(map(id, ({', '.join(names)})))) != {len(names)}"
            self.fail_if(test, "two objects that were distinct are now one")

    def check_node(self, node: StateNode) -> None:
        """Assigns the variable of a part or a held object, and checks its keys or its length."""
        name, thing = f"n{node.index}", node.thing
        changed = f"{node.path or 'the call'} has other"
        if node.parent in self.empty and not self.exports.has(node):
            return
        if node is self.snapshot.call:
            self.emit("v0 = n0")
        elif node.kind is Kind.OBJECT:
            self.emit(f"{name} = {self.constant(thing)}")
            self.check_tensor(node)
        elif node.kind is Kind.NAMESPACE:
            self.emit(f"{name} = {self.constant(thing)}")
            table = vars(thing) if isinstance(thing, type) else thing
            self.emit(f"v{node.index} = {self.constant(table)}")
            if absent := node.absent - table.keys():  # An import may have added some.
                test = f"not v{node.index}.keys().isdisjoint({self.constant(absent)})"
                self.fail_if(test, f"{node.path or table.get('__name__')} has a new name")
            elif isinstance(thing, type) and thing is not torch.Tensor:
                self.fail_if(f"len(v{node.index}) != {len(table)}", f"{changed} attributes")
        elif node.parent is not None and node.kind is Kind.ATTRIBUTES:
            fetched = f"({name} := n{node.parent.index}.__dict__)"
            if len(node.followed) == len(node.before):  # A missing key fails where it is read.
                self.fail_if(f"len({fetched}) != {len(node.before)}", f"{changed} attributes")
            else:
                test = f"{fetched}.keys() != {self.shared(frozenset(node.before))}"
                self.fail_if(test, f"{changed} attributes")
            if keys := node.empty_tables:  # With one key, `itemgetter` would not give a tuple.
                getter = self.equal.setdefault((Kind, keys), operator.itemgetter(*keys, keys[0]))
                self.fail_if(f"any({self.constant(getter)}({name}))", f"{changed} hooks or members")
        elif node.parent is not None:
            if self.exports.has(node):
                self.emit(f"{name} = n{node.parent.index}")
            if node.kind is Kind.ITEMS:
                self.check_items(node, f"{changed} items")

    def check_items(self, node: StateNode, reason: str) -> None:
        name, values, kind = _variable_of(node), f"v{node.index}", type(node.thing)
        base = objects.container_type(node.thing)
        exact = self.constant(base)
        if not node.before:
            self.fail_if(name if kind is base else f"{exact}.__len__({name})", reason)
            return
        if issubclass(base, dict) and self.may_grow(node):
            exact, trim = self.constant(dict), self.constant(without_repeats)
            name = f"{trim}({name}, {len(node.before)})"
        if issubclass(base, dict):
            if not referent_getter(node.thing):  # Keys that are objects have nodes of their own.
                are_names = all(type(key) is str for key in node.before)
                keys = (self.shared if are_names else self.constant)(tuple(node.before))
                self.fail_if(f"tuple({exact}.keys({name})) != {keys}", reason)
                if not are_names:  # `!=` takes 1, 1.0 and True for the same key.
                    self.fail_if(f"differs(tuple({exact}.keys({name})), {keys})", reason)
            self.emit(f"{values} = tuple({exact}.values({name}))", reason)
        else:
            fetched = name if kind in (list, tuple) else f"tuple({exact}.__iter__({name}))"
            self.fail_if(f"len({values} := {fetched}) != {len(node.before)}", reason)
        if node.is_bulk and not any(part is node for part, _ in self.numbers):
            self.in_bulk.add(node)
            contents = self.constant(tuple(node.before.values()))
            self.fail_if(f"differs(tuple({values}), {contents})", reason)

    def fetch(self, edge: Edge) -> str:
        """Returns the expression that reads the edge's value from its part."""
        part, name = edge.part, _variable_of(edge.part)
        if part.kind is Kind.ITEMS:
            return f"v{part.index}[{part.positions[edge.key]}]"
        if part.kind is Kind.CELLS:
            return f"cell({name}, {part.positions[edge.key]})"
        if part.kind is Kind.FIELDS and type(part.thing) in (types.FunctionType, types.MethodType):
            return f"{name}.{edge.key}"
        if part.kind is Kind.FIELDS:
            return f"field({name}, {self.constant(edge.key)})"
        if part.kind is Kind.REFERENT:
            return f"{self.constant(referent_getter(part.thing))}({name})"
        table = f"v{part.index}" if part.kind is Kind.NAMESPACE else name
        return f"{table}[{self.constant(edge.key)}]"

    def check_edge(self, edge: Edge) -> None:
        """Checks the value at one key of a part, and assigns the variable of a new object."""
        if edge.part in self.in_bulk:
            return
        fetched, node, thing = self.fetch(edge), edge.node, edge.thing
        path = edge.path or "the function"
        if (symbol := self.numbers.get((edge.part, edge.key))) is not None:
            test = f"type({fetched}) is not {type(thing).__name__}"
            self.fail_if(test, f"{path} is of another type")
            self.assign_symbol(fetched, symbol)
            reason = f"{path} is not {self.readable(repr(symbol))}"
            self.fail_if(f"differs({fetched}, {symbol!r})", reason)
        elif edge.part.kind is not Kind.ITEMS and (edge.part, edge.key) in self.counters:
            name = counter_name(edge.part, edge.key)
            self.fail_if(f"type({name} := {fetched}) is not int", f"{path} is of another type")
        elif node is None:
            expected = self.constant(thing)
            if type(thing) is int and self.exports.has_counter(edge.part, edge.key):
                # Forward only adds to this integer, but backward reads it, so its value matters.
                fetched = f"({counter_name(edge.part, edge.key)} := {fetched})"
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
            self.empty.add(node)
            test = f"type(n{node.index} := {fetched}) is not {self.constant(type(thing))}"
            test += f" or n{node.index}"
            if objects.attributes(thing) is not None:
                test += f" or n{node.index}.__dict__"
            self.fail_if(test, f"{path} has other items")
        else:
            test = f"type(n{node.index} := {fetched}) is not {self.constant(type(thing))}"
            self.fail_if(test, f"{path} is of another type")
            self.check_tensor(node)

    def check_tensor(self, node: StateNode) -> None:
        name, tensor, path = f"n{node.index}", node.thing, node.path
        if not issubclass(type(tensor), torch.Tensor):
            return
        if self.is_under_vmap:
            batching = self.constant(compat.batch_position(tensor))
            self.fail_if(f"batching({name}) != {batching}", f"{path} is batched differently")
        if compat.is_wrapper_subclass(tensor):
            context = self.constant(objects.context_of(tensor))
            self.fail_if(f"differs(context({name}), {context})", f"{path} has other attributes")
        if node not in self.read:
            return
        reason = f"{path} has another shape, dtype, device or requires_grad"
        test, stride = f"describe({name}) != {self.shared(_DESCRIBE(tensor))}", tensor.stride()
        if (layout := self.layouts.get(node)) and layout != layout.plain:
            for dim, length in enumerate(layout.shape):
                self.assign_symbol(f"{name}.shape[{dim}]", length, reason)
            for dim, step in enumerate(stride := layout.stride):
                self.assign_symbol(f"{name}.stride({dim})", step, reason)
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
