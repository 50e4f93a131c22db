"""The Python state that a traced call can reach, as it was before the call.

Containers, cells and slots are followed whole. An attribute or a global is followed once code that
names it starts to run, which is before that code can change it. So state that the program never
mentions, such as a trainer attached to a model, causes no retrace. Guards are generated from the
snapshot, and effects are found by comparing it with the state after the call.
"""

import functools
import inspect
import operator
import sys
import types
import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from tracesplit import _torch
from tracesplit.errors import TraceError
from tracesplit.tracer.patches import is_patched
from tracesplit.tracer.state import objects, paths
from tracesplit.tracer.state.code import FORMAT_FIELD, Owner, is_installed, owner_of
from tracesplit.tracer.state.nodes import (
    LONGEST_SPELLED_OUT,
    READERS,
    Edge,
    Kind,
    Node,
    referent_getter,
)

MAX_NESTING = 100
MAX_OBJECTS = 100_000
"""Not counting the numbers and strings in a container that has nothing else."""
_LONGEST_FORMAT = 1000


class Snapshot:
    def __init__(self, call: tuple[Any, ...]) -> None:
        self.nodes: list[Node] = []
        self.steps: list[Node | Edge] = []
        """Every node without a parent, part and edge, each after what it is reached through."""
        self.names: set[str] = {*_torch.MODULE_STATE, "forward", "__call__", "__wrapped__"}
        self.fetched: set[str] = set()
        """Names that some object reads when it is called, with no code of its own."""
        self.stored: set[str] = set()
        """Those of the names that the code may assign."""
        self.modules: list[types.ModuleType] = []
        """Modules that were reached as values, so that any code might use them."""
        self.codes: set[int] = set()
        """The ids of the code of the functions in it."""
        self._objects: dict[int, Node] = {}
        self.namespaces: dict[int, Node] = {}
        self._waiting: dict[str, list[Node]] = defaultdict(list)
        self._todo: list[tuple[Node, Any]] = []
        self._labels = paths.parameter_names(call[2])
        self.call = self._node(Kind.ITEMS, call, "", None)
        self._drain()
        self.follow(self.namespace(_torch.GLOBAL_HOOKS[0]), _torch.GLOBAL_HOOKS[1])

    def close(self) -> None:
        """Nodes form cycles, which must not keep the user's objects alive."""
        for node in self.nodes:
            node.thing = node.parent = None
            node.before, node.positions, node.followed = {}, {}, set()
        self.steps.clear()

    def find(self, thing: Any) -> Node | None:
        return self._objects.get(id(thing))

    def module_paths(self, module: torch.nn.Module) -> tuple[str, str] | None:
        """The module's path, and its path within the outermost module that holds it."""
        own = outermost = node = self.find(module)
        while node is not None:
            outermost = node if isinstance(node.thing, torch.nn.Module) else outermost
            node = node.parent
        if own is None or outermost is None:
            return None
        inner = own.path.removeprefix(outermost.path).lstrip(".")
        if "defaults__" in outermost.path:  # That says where it was found, and not what it is.
            return ".".join(filter(None, (type(outermost.thing).__name__, inner))), inner
        return own.path, inner

    def hold(self, thing: Any, path: str) -> Node:
        """Adds an object that nothing leads to. The trace will keep it alive."""
        if known := self.find(thing):
            return known
        node = self._object(thing, path, None, 0)
        self.steps.append(node)
        self._take_apart(node)
        self._drain()
        return node

    def hold_any(self, thing: Any, path: str) -> None:
        if isinstance(thing, types.ModuleType):
            self.add_module(thing)
            self._drain()
        elif not objects.is_value(thing) and not objects.is_opaque(thing):
            self.hold(thing, path)

    def namespace(self, thing: Any) -> Node:
        if id(thing) not in self.namespaces:
            path = thing.__name__ if isinstance(thing, type) else ""
            self.namespaces[id(thing)] = self._node(Kind.NAMESPACE, thing, path, None)
        return self.namespaces[id(thing)]

    def follow(self, part: Node, keys: Iterable[Any]) -> None:
        self._todo += [(part, key) for key in sorted(keys, reverse=True) if key in part.before]
        self._drain()

    def mention(self, names: Iterable[str]) -> None:
        """Follows these attributes, on the objects found so far and on those found later."""
        for name in sorted(set(names) - self.names):
            self.names.add(name)
            self._todo += [(part, name) for part in reversed(self._waiting.pop(name, ()))]
        self._drain()

    def widen(self, node: Node) -> None:
        """Follows all attributes of an object, named or not."""
        for part in node.parts:
            if part.kind is Kind.ATTRIBUTES and not part.is_open:
                part.is_open = True
                self._todo += [(part, key) for key in reversed(part.before)]
        self._drain()

    def add_module(self, module: types.ModuleType) -> None:
        if module not in self.modules:
            self.modules.append(module)
            space = self.namespace(vars(module))
            names = self.names & space.before.keys()
            self._todo += [(space, name) for name in names if not is_patched(space.thing, name)]

    def _fetch(self, names: Iterable[str]) -> None:
        self.fetched.update(names)
        self.mention(self.fetched)

    def _node(self, kind: Kind, thing: Any, path: str, parent: Node | None) -> Node:
        node = Node(len(self.nodes), kind, thing, path, parent, parent.depth if parent else 0)
        self.nodes.append(node)
        node.name = parent.name if parent else ""
        if kind is Kind.OBJECT:
            return node
        node.before = READERS[kind](thing)
        is_whole = kind not in (Kind.ATTRIBUTES, Kind.NAMESPACE) and not node.is_bulk
        if len(self.steps) + len(self._todo) + len(node.before) * is_whole > 3 * MAX_OBJECTS:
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
            self._follow_by_name(node, wide=bool(parent and _torch.pytree_node(parent.thing)))
        elif is_whole or (kind is Kind.ITEMS and _has_named_integers(node)):
            self._todo += [(node, key) for key in reversed(node.before)]
        return node

    def _follow_by_name(self, part: Node, wide: bool = False) -> None:
        for key in reversed(part.before):
            if wide or key in self.names:
                self._todo.append((part, key))
            else:
                self._waiting[key].append(part)

    def _object(self, thing: Any, path: str, part: Node | None, depth: int) -> Node:
        node = self._node(Kind.OBJECT, thing, path, part)
        node.depth, node.state = depth, objects.numpy_state(thing)
        if not isinstance(thing, tuple | types.MethodType):  # Their identity means nothing.
            self._objects[id(thing)] = node
        return node

    def _drain(self) -> None:
        while self._todo:
            part, key = self._todo.pop()
            if key not in part.followed:
                part.followed.add(key)
                self._visit(part, key, part.before[key])

    def _visit(self, part: Node, key: Any, thing: Any) -> None:
        path = paths.path_of(part, key, self.call, self._labels)
        if objects.is_array(thing) and not self.find(thing):
            self.steps.append(Edge(part, key, thing.copy(), None, path))
            if inside := objects.inside_array(thing):
                self.hold(inside, path)
        elif thing is objects.MISSING or objects.is_value(thing) or objects.is_opaque(thing):
            self.steps.append(Edge(part, key, thing, None, path))
            if isinstance(thing, type):
                self._visit_class(thing)
            elif isinstance(thing, types.ModuleType):
                # A library among the globals is followed only by the code that names it.
                is_global = part.kind is Kind.NAMESPACE and not isinstance(part.thing, type)
                if not is_global or not is_installed(thing):
                    self.add_module(thing)
            elif type(thing) is str and len(thing) <= _LONGEST_FORMAT and "{" in thing:
                self._fetch(FORMAT_FIELD.findall(thing))
        elif known := self.find(thing):
            self.steps.append(Edge(part, key, thing, known, path))
            self._refuse_cycle(part, known)
        else:
            is_argument = part.depth > 0 or (part is self.call and key < 2)
            depth = is_argument and part.depth + (part.kind is Kind.ITEMS)
            if depth > MAX_NESTING + 1:
                raise TraceError(
                    f"An argument is nested more than {MAX_NESTING} deep. Pass a flatter structure."
                )
            node = self._object(thing, path, part, depth)
            if part.kind in (Kind.ATTRIBUTES, Kind.NAMESPACE, Kind.CELLS) or part is self.call:
                node.name = str(key)
            self.steps.append(Edge(part, key, thing, node, path, is_first=True))
            self._take_apart(node)

    def _take_apart(self, node: Node) -> None:
        thing, path = node.thing, node.path
        if referent_getter(thing):
            self._node(Kind.REFERENT, thing, path, node)
            if not isinstance(thing, dict | torch.Tensor) or type(thing) in weakref.ProxyTypes:
                return
        self._visit_class(type(thing))
        if type(thing) is objects.CACHE:
            for result in objects.cached_results(thing):
                self.hold_any(result, f"{path}(...)")
        if isinstance(thing, torch.nn.Module):
            node.depth = 0
        if isinstance(thing, operator.attrgetter):
            self._fetch(name for text in thing.__reduce__()[1] for name in text.split("."))
        elif type(thing) is functools.partial and thing.func in (getattr, hasattr):
            self._fetch(name for name in thing.args if type(name) is str)
        attributes = objects.attributes(thing)
        if attributes is not None and not getattr(type(thing), "_hides_attributes", False):
            self._node(Kind.ATTRIBUTES, attributes, path, node)
        if objects.container_type(thing):
            self._node(Kind.ITEMS, thing, path, node)
        if READERS[Kind.FIELDS](thing):
            self._node(Kind.FIELDS, thing, path, node)
        if isinstance(thing, types.FunctionType) and thing.__closure__:
            self.codes.add(id(thing.__code__))
            self._node(Kind.CELLS, thing, path, node)

    def _visit_class(self, kind: type) -> None:
        for base in (*kind.__mro__, *inspect.getmro(type(kind))):
            is_module = issubclass(base, torch.nn.Module) and "_traced_fields" not in vars(base)
            if id(base) not in self.namespaces and (is_module or is_users(base)):
                self._follow_by_name(self.namespace(base))

    def _refuse_cycle(self, part: Node, known: Node) -> None:
        node: Node | None = part
        while known.depth and node is not None and node.kind in (Kind.ITEMS, Kind.OBJECT):
            if node is known:
                raise TraceError(
                    f"The argument {known.path} contains itself. Pass a structure without a cycle."
                )
            node = node.parent


def _has_named_integers(part: Node) -> bool:
    """Such as keyword arguments, of which some may become symbols."""
    return isinstance(part.thing, dict) and len(part.before) <= 8 * LONGEST_SPELLED_OUT


def is_users(kind: type) -> bool:
    if "_traced_fields" in vars(kind):
        return False
    name = kind.__module__ if isinstance(kind.__module__, str) else ""
    filename = getattr(sys.modules.get(name), "__file__", None)
    if filename is None:
        return name.partition(".")[0] not in (
            *sys.stdlib_module_names,
            "torch",
            "pybind11_builtins",
        )
    return owner_of(filename) is Owner.USER
