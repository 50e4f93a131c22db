"""Adds to the snapshot what a function can reach, as that function begins to run.

To follow a name is to add the value under it to the snapshot, so that the guard checks it.
Attributes are followed on every object that has them. Globals are followed in the function's own
module, and in the modules that it names or imports.
"""

import builtins
import gc
import importlib.util
import sys
import types
from collections.abc import Iterable
from typing import Any

import torch

from tracesplit import compat
from tracesplit.compat import is_patched
from tracesplit.errors import TraceError
from tracesplit.tracer.python import objects, references
from tracesplit.tracer.python.code import Owner, is_installed, is_user_class, is_user_code, owner_of
from tracesplit.tracer.python.effects import StateChange
from tracesplit.tracer.python.name_usage import NameUsage, usage_of
from tracesplit.tracer.python.nodes import Kind, StateNode
from tracesplit.tracer.python.shims import SHIMS, USER_SHIMS
from tracesplit.tracer.python.snapshot import Snapshot

_IMPORT_MACHINERY = frozenset({"__dict__", "__spec__", "__loader__", "__builtins__"})
_COMPARED_IN_C: Any = (types.SimpleNamespace, *objects.CONTAINERS)
_WORLD = references.Probe(compat.world)


class NameFollower:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.counted: set[str] = set()
        """The names that some code only adds constants to."""
        self.read: set[str] = set()
        """The names that some code uses in any other way."""
        self.user_names: set[str] = {"2"}
        """The names in the user's code. The called function is item "2" of the call."""
        self.used_as_values: set[str] = set()
        """The names whose values the user's code may pass on to other code."""
        self._nested: set[int] = set()
        """The ids of the code that is defined inside functions that have run."""
        self._fully_followed: set[tuple[int, int]] = set()
        self._installed_shims: list[tuple[dict[str, Any], str]] = []
        self._need_real_len: set[int] = set()
        """The ids of the globals that get no shim for `len`."""

    def counters(self, changes: list[StateChange]) -> set[tuple[StateNode, str]]:
        """Returns the integers that the program only adds constants to, such as `self.steps += 1`.

        Their values do not affect the trace. A class attribute counts only if it has changed. If it
        has not, it is the value from which some instance starts to count.
        """
        changed = {(part, name) for part, contents in changes for name in contents}
        return {
            (part, name)
            for name in self.counted - self.read - self.snapshot.indirect_names
            for part in self.snapshot.nodes
            if part.kind is not Kind.ITEMS and not part.follows_all
            if name in part.followed and type(part.before[name]) is int
            if not isinstance(part.thing, type) or (part, name) in changed
        }

    def close(self) -> None:
        """Removes the shims from the globals of all modules."""
        for table, name in self._installed_shims:
            if table.get(name) is SHIMS[name]:
                del table[name]

    def follow(self, frame: types.FrameType, owner: Owner) -> None:
        """Follows the names in the frame's code, and installs the shims for its built-ins."""
        usage, table, snapshot = usage_of(frame.f_code), frame.f_globals, self.snapshot
        module = str(table.get("__name__"))
        self.counted |= usage.counted
        self.read |= usage.names - usage.counted
        snapshot.stored |= usage.stores | (usage.used_as_values if usage.changes_items else set())
        snapshot.follow_attributes(usage.names)
        self.used_as_values |= usage.used_as_values if owner is Owner.USER else set()
        is_followed = owner is Owner.USER or (owner is Owner.TORCH and compat.is_patchable(module))
        if is_followed:
            self._follow_globals(frame, usage, owner)
        elif "environ" in usage.globals:
            snapshot.follow(snapshot.namespace(table), ["environ"])
        elif module == compat.PROCESS_GROUPS:
            snapshot.hold(_WORLD, "the default process group")
        if is_followed or owner is Owner.PYTHON:
            wanted = SHIMS.keys() if owner is Owner.USER else SHIMS.keys() - USER_SHIMS.keys()
            if "len" in usage.passed_on:  # The program must not keep the shim, or compare it.
                self._need_real_len.add(id(table))
                if table.get("len") is SHIMS["len"]:
                    del table["len"]
            wanted -= {"len"} if id(table) in self._need_real_len else set()
            for name in usage.globals & wanted - table.keys():
                self._installed_shims.append((table, name))
                table[name] = SHIMS[name]
        if owner is Owner.USER:
            self.user_names |= usage.names
            self._follow_function(frame.f_code)

    def follow_computed(self, thing: Any, name: str, is_stored: bool) -> None:
        """Follows a name that was passed to `getattr`, `hasattr`, `setattr` or `delattr`."""
        self.read.add(name)
        if is_stored:
            self.snapshot.stored.add(name)
        self.snapshot.follow_attributes([name])
        self._follow_modules([thing], frozenset([name]))

    def _follow_globals(self, frame: types.FrameType, usage: NameUsage, owner: Owner) -> None:
        snapshot, table = self.snapshot, frame.f_globals
        space = snapshot.namespace(table)
        if owner is Owner.USER and not usage.globals.isdisjoint({"globals", "eval", "exec"}):
            space.follows_all = True
            self._follow_namespace(table, usage.names)
            snapshot.follow(space, {n for n in space.before if not n.startswith("__")})
        self._follow_namespace(table, usage.globals)
        self._follow_namespace(vars(builtins), usage.globals - space.before.keys() - SHIMS.keys())
        modules = [space.before.get(name) for name in usage.globals]
        if owner is Owner.USER:
            package = table.get("__package__")
            names = [importlib.util.resolve_name(n, package or "_") for n in usage.imports]
            imported = [sys.modules.get(n) for name in names for n in (name, name.split(".")[0])]
            for module in filter(None, imported):
                if not is_installed(module) or _may_pass_on(frame.f_code, usage, module):
                    snapshot.hold_any(module, "an import")
            modules += [*imported, *snapshot.modules, torch.Tensor]
            if {"sys", "modules"} <= usage.names:
                loaded = list(sys.modules.items())
                modules += [m for name, m in loaded if name in usage.names or not is_installed(m)]
        self._follow_modules(modules, usage.names)

    def _follow_namespace(self, table: Any, names: Iterable[str]) -> list[Any]:
        """Follows these names in a module's globals or in a class, and returns their values."""
        space = self.snapshot.namespace(table)
        names = {name for name in names if not is_patched(table, name)} - _IMPORT_MACHINERY
        space.absent |= names - space.before.keys() - SHIMS.keys()
        self.snapshot.follow(space, names)
        for thing in map(space.before.get, names & self.used_as_values):
            if isinstance(thing, types.ModuleType):  # Any code may get it, and read its globals.
                self.snapshot.hold_any(thing, "a module")
        return [space.before[name] for name in names & space.before.keys()]

    def _follow_modules(self, candidates: list[Any], names: frozenset[str]) -> None:
        """Follows the names in the modules among `candidates`, and in the modules they lead to."""
        seen = set()
        while candidates:
            module = candidates.pop()
            if module is torch.Tensor:
                self._follow_namespace(module, (n for n in names if hasattr(module, n)))
            elif issubclass(type(module), types.ModuleType) and id(module) not in seen:
                seen.add(id(module))
                # A library is taken to gain no names, unless the code asked for just this one.
                is_fixed = is_installed(module) and len(names) > 1
                wanted = names & vars(module).keys() if is_fixed else names
                candidates += self._follow_namespace(vars(module), wanted)

    def _follow_function(self, code: types.CodeType) -> None:
        """Adds the running function to the snapshot, if it is not there yet.

        A method such as `__add__` runs without being named. A closure can be called from a place
        that the snapshot lacks, and then only the garbage collector can find its cells.
        """
        self._nested.update(map(id, code.co_consts))
        self.snapshot.follow_attributes([code.co_name])
        is_known = id(code) in self.snapshot.closure_codes or id(code) in self._nested
        if not is_known and set(code.co_freevars) - {"__class__"}:
            functions = [f for f in gc.get_referrers(code) if type(f) is types.FunctionType]
            if not functions and gc.get_freeze_count():
                raise TraceError(
                    f"gc.freeze() hides the variables of the closure {code.co_name} from a trace. "
                    f"Create it after freezing. (at {code.co_filename}:{code.co_firstlineno})"
                )
            for function in functions:
                self.snapshot.hold(function, code.co_name)

    def follow_reflection(self, frame: types.FrameType) -> None:
        """Follows all attributes of the objects that the code names, since it uses reflection."""
        usage = usage_of(frame.f_code)
        things = [*frame.f_locals.values(), *(frame.f_globals.get(n) for n in usage.globals)]
        if not is_user_code(frame.f_code):
            things = [thing for thing in things if type(thing) is not types.ModuleType]
        self.follow_all(things, usage.names)

    def follow_compared(self, frame: types.FrameType) -> None:
        """Follows all attributes of each `SimpleNamespace` that the code may compare or format.

        `==` and `repr` read those attributes in C, where no hook sees it.
        """
        names, snapshot = usage_of(frame.f_code).compared, self.snapshot
        things = [table.get(name) for table in (frame.f_locals, frame.f_globals) for name in names]
        things += [node.thing for node in snapshot.simple_namespaces if node.name in names]
        seen = set()
        for thing in things:
            if id(thing) not in seen and isinstance(thing, _COMPARED_IN_C):
                seen.add(id(thing))
                things += objects.children(thing).values()
                if node := snapshot.find(thing):
                    snapshot.follow_all(node)

    def follow_all(self, things: list[Any], names: frozenset[str]) -> None:
        """Follows all attributes of `things`, and of the objects that `names` lead to from them."""
        while things:
            thing = things.pop()
            if (id(names), id(thing)) in self._fully_followed:
                continue
            if node := self.snapshot.find(thing):
                self._fully_followed.add((id(names), id(thing)))
                self.snapshot.follow_all(node)
                things += _named_children(node, names) if names else ()
            elif isinstance(thing, tuple):
                things += thing
            elif isinstance(thing, type) and is_user_class(thing):
                space = self.snapshot.namespace(thing)
                self.snapshot.follow(space, (n for n in space.before if n[:2] != "__"))
            elif isinstance(thing, types.ModuleType):
                self._fully_followed.add((id(names), id(thing)))
                public = [(n, v) for n, v in vars(thing).items() if n[:1] != "_"]
                is_own = not is_installed(thing)
                wanted = (n for n, v in public if is_own or objects.is_value(v))
                self._follow_namespace(vars(thing), wanted)


def _may_pass_on(code: types.CodeType, usage: NameUsage, module: types.ModuleType) -> bool:
    """Returns whether code that imports this library may hand the module itself to other code.

    Any local variable that is used as a value may hold the module.
    """
    variables = (*code.co_varnames, *code.co_cellvars)[code.co_argcount + code.co_kwonlyargcount :]
    is_users_library = owner_of(vars(module).get("__file__") or "<frozen") is Owner.USER
    return is_users_library and not usage.used_as_values.isdisjoint(variables)


def _named_children(node: StateNode, names: frozenset[str]) -> list[Any]:
    """Returns the items of an object, and the attributes and submodules that `names` can reach."""
    named: list[Any] = []
    for part in node.parts:
        if part.kind in (Kind.ITEMS, Kind.REFERENT):
            named += [item for item in part.before.values() if not objects.is_value(item)]
        else:
            named += [part.before[name] for name in names & part.before.keys()]
    if isinstance(node.thing, torch.nn.Module):
        children = dict(node.thing.named_children())
        if not names.isdisjoint(compat.MODULE_WALKS):
            named += node.thing.modules()
        named += [module for name in names & children.keys() for module in children[name].modules()]
    return named
