"""The Python state that a traced call can reach, as it was before the call.

Containers, cells and slots are followed in full. An attribute or a global is followed once code
that names it starts to run, which is before that code can change it. So state that the program
never mentions, such as a trainer attached to a model, causes no retrace. Guards are generated from
the snapshot, and effects are found by comparing it with the state after the call.

Most of what a model holds is its modules' empty tables of hooks. Such a table gets a node only when
the program has filled it, or when something else refers to it.
"""

import functools
import inspect
import operator
import sys
import types
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from tracesplit import compat
from tracesplit.compat import is_patched
from tracesplit.errors import TraceError
from tracesplit.tracer.python import objects, paths, references
from tracesplit.tracer.python.calls import Call
from tracesplit.tracer.python.code import is_installed, is_user_class
from tracesplit.tracer.python.name_usage import FORMAT_FIELD
from tracesplit.tracer.python.nodes import MAX_ITEMS_CHECKED_SINGLY, Edge, Kind, StateNode, read

MAX_NESTING = 100
MAX_OBJECTS = 100_000
"""The limit on a snapshot's size. A long container of numbers or strings counts as one object."""
_LONGEST_FORMAT = 1000


class Snapshot:
    def __init__(self, call: Call) -> None:
        self.nodes: list[StateNode] = []
        self.steps: list[StateNode | Edge] = []
        """The held objects, parts and edges, each after the one through which it is reached."""
        self.edges: list[Edge] = []
        self.names: set[str] = {*compat.MODULE_STATE, "forward", "__call__", "__wrapped__"}
        """The attributes that are followed on every object."""
        self.indirect_names: set[str] = set()
        """The names that an object reads for its user, as `attrgetter` or a format string does."""
        self.stored: set[str] = set()
        """The names that the code may assign."""
        self.modules: list[types.ModuleType] = []
        """The Python modules that were reached as values, so that any code might use them."""
        self.closure_codes: set[int] = set()
        """The ids of the code of the closures in the snapshot."""
        self.simple_namespaces: list[StateNode] = []
        self.maybe_mutated: set[int] = set()
        """The ids of the objects that the program may have changed as containers."""
        self.shims: dict[StateNode, list[Any]] = defaultdict(list)
        """The shims that the tracer has put in the place of caches, by the part that holds them."""
        self._objects: dict[int, StateNode] = {}
        self._empty_tables: dict[int, Any] = {}
        self._places: dict[int, list[tuple[StateNode, str]]] = defaultdict(list)
        """The attributes that hold each of the empty tables that have no node, by its id."""
        self._classes: dict[int, type] = {}
        self.namespaces: dict[int, StateNode] = {}
        self._waiting: dict[str, list[StateNode]] = defaultdict(list)
        """The parts that have an attribute which no code has named yet, by that name."""
        self._todo: list[tuple[StateNode, Any]] = []
        self._labels = paths.parameter_names(call.function)
        self.call = self._node(Kind.ITEMS, tuple(call), "", None)
        self._drain()
        self.follow(self.namespace(compat.GLOBAL_HOOKS[0]), compat.GLOBAL_HOOKS[1])

    def close(self) -> None:
        """Lets go of the user's objects, which the cycles among nodes would keep alive."""
        for node in self.nodes:
            node.thing = node.parent = None
            node.before, node.positions, node.followed = {}, {}, set()
        self.steps.clear()
        self.edges.clear()
        self.shims.clear()
        self._empty_tables.clear()
        self._classes.clear()

    def find(self, thing: Any) -> StateNode | None:
        if id(thing) in self._empty_tables:
            self._add_table(thing)
        return self._objects.get(id(thing))

    def add_filled_tables(self) -> None:
        """Gives a node to each table that was empty, and is not any more."""
        for table in [*filter(None, self._empty_tables.values())]:
            self._add_table(table)

    def _add_table(self, table: Any) -> None:
        del self._empty_tables[id(table)]
        for part, key in self._places.pop(id(table)):
            path, known = paths.path_of(part, key, self.call, self._labels), self.find(table)
            node = known or self._object(table, path, part, 0)
            self._add_edge(Edge(part, key, table, node, path, is_first=not known))
            if not known:
                node.name = key
                self._node(Kind.ITEMS, type(table)(), path, node).thing = table

    def note_shim(self, edge: Edge, shim: Any) -> None:
        """Makes `find` take the shim for the object that the edge leads to."""
        self._objects[id(shim)] = self._objects[id(edge.thing)]
        self.shims[edge.part].append(shim)

    def hold(self, thing: Any, path: str) -> StateNode:
        """Adds an object that no path from the call leads to. The trace will keep it alive."""
        if known := self.find(thing):
            return known
        node = self._object(thing, path, None, 0)
        self.steps.append(node)
        self._take_apart(node)
        self._drain()
        return node

    def hold_any(self, thing: Any, path: str) -> None:
        """Holds an object or follows a Python module, and ignores any other constant."""
        if isinstance(thing, types.ModuleType):
            self._add_module(thing)
            self._drain()
        elif not objects.is_constant(thing):
            self.hold(thing, path)

    def namespace(self, thing: Any) -> StateNode:
        """Returns the node for a module's globals or for a class, and adds it if it is new."""
        if id(thing) not in self.namespaces:
            path = thing.__name__ if isinstance(thing, type) else ""
            self.namespaces[id(thing)] = self._node(Kind.NAMESPACE, thing, path, None)
        return self.namespaces[id(thing)]

    def follow(self, part: StateNode, keys: Iterable[Any]) -> None:
        self._todo += [(part, key) for key in sorted(keys, reverse=True) if key in part.before]
        self._drain()

    def follow_attributes(self, names: Iterable[str]) -> None:
        """Follows these attributes, on the objects found so far and on those found later."""
        for name in sorted(set(names) - self.names):
            self.names.add(name)
            self._todo += [(part, name) for part in reversed(self._waiting.pop(name, ()))]
        self._drain()

    def follow_all(self, node: StateNode) -> None:
        """Follows all attributes of an object, named or not."""
        for part in node.parts:
            if part.kind is Kind.ATTRIBUTES and not part.follows_all:
                part.follows_all = True
                self._todo += [(part, key) for key in reversed(part.before)]
        self._drain()

    def _add_module(self, module: types.ModuleType) -> None:
        if module not in self.modules:
            self.modules.append(module)
            space = self.namespace(vars(module))
            names = self.names & space.before.keys()
            self._todo += [(space, name) for name in names if not is_patched(space.thing, name)]

    def _follow_indirect(self, names: Iterable[str]) -> None:
        self.indirect_names.update(names)
        self.follow_attributes(self.indirect_names)

    def _node(self, kind: Kind, thing: Any, path: str, parent: StateNode | None) -> StateNode:
        node = StateNode(len(self.nodes), kind, thing, path, parent)
        self.nodes.append(node)
        if parent:
            node.name, node.argument_depth = parent.name, parent.argument_depth
        if kind is Kind.OBJECT:
            return node
        node.before = read(kind, thing)
        takes_all = kind not in (Kind.ATTRIBUTES, Kind.NAMESPACE) and not node.is_bulk
        if len(self.steps) + len(self._todo) + len(node.before) * takes_all > 3 * MAX_OBJECTS:
            raise TraceError(
                f"The function reaches more than {MAX_OBJECTS:,} objects, {path} among them. "
                "Pass it only the batch that it needs."
            )
        if kind in (Kind.ITEMS, Kind.CELLS):
            node.positions = {key: position for position, key in enumerate(node.before)}
        self.steps.append(node)
        if parent:
            parent.parts.append(node)
        if kind is Kind.ATTRIBUTES:
            self._follow_by_name(node, take_all=bool(parent and compat.pytree_node(parent.thing)))
        elif takes_all or (kind is Kind.ITEMS and _is_small_dict(node)):
            self._todo += [(node, key) for key in reversed(node.before)]
        return node

    def _add_edge(self, edge: Edge) -> None:
        self.steps.append(edge)
        self.edges.append(edge)

    def _follow_by_name(self, part: StateNode, take_all: bool = False) -> None:
        for key in reversed(part.before):
            if take_all or key in self.names:
                self._todo.append((part, key))
            else:
                self._waiting[key].append(part)

    def _object(self, thing: Any, path: str, part: StateNode | None, depth: int) -> StateNode:
        node = self._node(Kind.OBJECT, thing, path, part)
        node.argument_depth, node.state = depth, objects.random_state(thing)
        if not isinstance(thing, tuple | types.MethodType):  # These are guarded by contents alone.
            self._objects[id(thing)] = node
        return node

    def _drain(self) -> None:
        while self._todo:
            part, key = self._todo.pop()
            if key not in part.followed:
                part.followed.add(key)
                self._visit(part, key, part.before[key])

    def _visit(self, part: StateNode, key: Any, thing: Any) -> None:
        """Adds the edge for one key of a part, and a node if it leads to a new object."""
        if _is_empty_table(part, key, thing) and id(thing) not in self._objects:
            self._empty_tables[id(thing)] = thing
            self._places[id(thing)].append((part, key))
            part.empty_tables += (key,)
            return
        path = paths.path_of(part, key, self.call, self._labels)
        if objects.is_array(thing) and not self.find(thing):
            self._add_edge(Edge(part, key, thing.copy(), None, path))
            if inside := references.inside_array(thing):
                self.hold(inside, path)
        elif thing is objects.MISSING or objects.is_constant(thing):
            self._add_edge(Edge(part, key, thing, None, path))
            if isinstance(thing, type):
                # Libraries keep sets of hundreds of their classes, to test for membership.
                is_member = part.kind is Kind.ITEMS and type(part.thing) is set
                if not (is_member and is_installed(sys.modules.get(str(thing.__module__)))):
                    self._visit_class(thing)
            elif isinstance(thing, types.ModuleType):
                # A library among the globals is followed only by the code that names it.
                is_global = part.kind is Kind.NAMESPACE and not isinstance(part.thing, type)
                if not is_global or not is_installed(thing):
                    self._add_module(thing)
            elif (attributes := objects.attributes_of_value(thing)) is not None:
                self.hold(attributes, f"{path}.__dict__")
                self._visit_class(type(thing))
            elif type(thing) is str and len(thing) <= _LONGEST_FORMAT and "{" in thing:
                self._follow_indirect(FORMAT_FIELD.findall(thing))
        elif known := self.find(thing):
            self._add_edge(Edge(part, key, thing, known, path))
            if known.argument_depth and known in part.enclosing_containers():
                raise TraceError(
                    f"The argument {known.path} contains itself. Pass a structure without a cycle."
                )
        else:
            # Items 0 and 1 of the call are `args` and `kwargs`.
            is_argument = part.argument_depth > 0 or (part is self.call and key < 2)
            depth = is_argument and part.argument_depth + (part.kind is Kind.ITEMS)
            if depth > MAX_NESTING + 1:
                raise TraceError(
                    f"An argument is nested more than {MAX_NESTING} deep. Pass a flatter structure."
                )
            node = self._object(thing, path, part, depth)
            if part.kind in (Kind.ATTRIBUTES, Kind.NAMESPACE, Kind.CELLS) or part is self.call:
                node.name = str(key)
            self._add_edge(Edge(part, key, thing, node, path, is_first=True))
            self._take_apart(node)

    def _take_apart(self, node: StateNode) -> None:
        thing, path = node.thing, node.path
        if references.referent_getter(thing):
            self._node(Kind.REFERENT, thing, path, node)
            if not isinstance(thing, dict | torch.Tensor) or type(thing) in weakref.ProxyTypes:
                return
        self._visit_class(type(thing))
        if isinstance(thing, types.SimpleNamespace):
            self.simple_namespaces.append(node)
        if isinstance(thing, torch.nn.Module):
            node.argument_depth = 0
        if isinstance(thing, operator.attrgetter):
            self._follow_indirect(".".join(thing.__reduce__()[1]).split("."))
        elif type(thing) is functools.partial and thing.func in (getattr, hasattr):
            self._follow_indirect(name for name in thing.args if type(name) is str)
        attributes = objects.attributes(thing)
        if attributes is not None and not getattr(type(thing), "_hides_attributes", False):
            self._node(Kind.ATTRIBUTES, attributes, path, node)
        if objects.container_type(thing):
            self._node(Kind.ITEMS, thing, path, node)
        if read(Kind.FIELDS, thing):
            self._node(Kind.FIELDS, thing, path, node)
        if isinstance(thing, types.FunctionType) and thing.__closure__:
            self.closure_codes.add(id(thing.__code__))
            self._node(Kind.CELLS, thing, path, node)

    def _visit_class(self, kind: type) -> None:
        """Follows the named attributes of a class and its bases, where a user may change them."""
        if id(kind) in self._classes:
            return
        self._classes[id(kind)] = kind
        for base in (*kind.__mro__, *inspect.getmro(type(kind))):
            if base.__module__ == "decimal":
                self.hold(references.DECIMAL_CONTEXT, "the context of decimal")
            module = str(base.__module__)
            is_torchs = issubclass(base, torch.nn.Module) or compat.is_patchable(module)
            is_followed = is_user_class(base) or (is_torchs and "_traced_fields" not in vars(base))
            if id(base) not in self.namespaces and is_followed:
                self._follow_by_name(self.namespace(base))


def _is_empty_table(part: StateNode, key: Any, thing: Any) -> bool:
    is_table = type(thing) in (OrderedDict, dict, set) and part.kind is Kind.ATTRIBUTES
    return is_table and not thing and key in compat.MODULE_CONTAINERS


def _is_small_dict(part: StateNode) -> bool:
    """Returns whether a dict of constants gets edges, so that its integers can become symbols."""
    return isinstance(part.thing, dict) and len(part.before) <= 8 * MAX_ITEMS_CHECKED_SINGLY
