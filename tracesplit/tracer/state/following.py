"""Adds to the snapshot what a piece of code can reach, as that code begins to run."""

import builtins
import gc
import importlib.util
import sys
import types
from collections.abc import Iterable
from typing import Any

import torch

from tracesplit import _torch
from tracesplit.errors import TraceError
from tracesplit.tracer.patches import is_patched
from tracesplit.tracer.state import objects
from tracesplit.tracer.state.code import Owner, Reach, is_installed, owner_of, reach_of
from tracesplit.tracer.state.nodes import Kind, Node
from tracesplit.tracer.state.snapshot import Snapshot, is_users
from tracesplit.tracer.state.spies import SPIES


class Follower:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.counted: set[str] = set()
        self.read: set[str] = set()
        self.users_names: set[str] = {"2"}
        """The function that is called is item 2 of the call."""
        self._nested: set[int] = set()
        self._widened: set[tuple[int, int]] = set()
        self._spied: list[tuple[dict[str, Any], str]] = []

    def counters(self) -> set[tuple[Node, str]]:
        """Places that the program only adds constants to, so their values do not matter."""
        return {
            (part, name)
            for name in self.counted - self.read - self.snapshot.fetched
            for part in self.snapshot.nodes
            if part.kind is not Kind.ITEMS and not part.is_open
            if name in part.followed and type(part.before[name]) is int
        }

    def close(self) -> None:
        for table, name in self._spied:
            if table.get(name) is SPIES[name]:
                del table[name]

    def follow(self, frame: types.FrameType, owner: Owner) -> None:
        reach, table, snapshot = reach_of(frame.f_code), frame.f_globals, self.snapshot
        module = str(table.get("__name__"))
        self.counted |= reach.counted
        self.read |= reach.names - reach.counted
        snapshot.stored |= reach.stores
        snapshot.mention(reach.names)
        is_followed = owner is Owner.USER or (owner is Owner.TORCH and _torch.is_patchable(module))
        if is_followed:
            self._follow_globals(frame, reach, owner)
        elif "environ" in reach.globals:
            snapshot.follow(snapshot.namespace(table), ["environ"])
        elif module == _torch.PROCESS_GROUPS:
            snapshot.hold(_WORLD, "the default process group")
        if is_followed or owner is Owner.PYTHON:
            for name in reach.globals & SPIES.keys() - table.keys():
                self._spied.append((table, name))
                table[name] = SPIES[name]
        if owner is Owner.USER:
            self.users_names |= reach.names
            self._follow_function(frame.f_code)

    def follow_computed(self, thing: Any, name: str, is_stored: bool) -> None:
        self.read.add(name)
        self.snapshot.stored.update([name] * is_stored)
        self.snapshot.mention([name])
        self._follow_modules([thing], frozenset([name]))

    def _follow_globals(self, frame: types.FrameType, reach: Reach, owner: Owner) -> None:
        snapshot, table = self.snapshot, frame.f_globals
        space = snapshot.namespace(table)
        if owner is Owner.USER and not reach.globals.isdisjoint({"globals", "eval", "exec"}):
            space.is_open = True
            self._follow_names(table, reach.names)
            snapshot.follow(space, {n for n in space.before if not n.startswith("__")})
        self._follow_names(table, reach.globals)
        self._follow_names(vars(builtins), reach.globals - space.before.keys() - SPIES.keys())
        modules = [space.before.get(name) for name in reach.globals]
        if owner is Owner.USER:
            package = table.get("__package__")
            names = [importlib.util.resolve_name(n, package or "_") for n in reach.imports]
            imported = [sys.modules.get(n) for name in names for n in (name, name.split(".")[0])]
            for module in filter(None, imported):
                if not is_installed(module):
                    snapshot.hold_any(module, "an import")
            modules += [*imported, *snapshot.modules, torch.Tensor]
            if {"sys", "modules"} <= reach.names:
                loaded = list(sys.modules.items())
                modules += [m for name, m in loaded if name in reach.names or not is_installed(m)]
        self._follow_modules(modules, reach.names)

    def _follow_names(self, table: Any, names: Iterable[str]) -> list[Any]:
        """Follows some globals of a module, and gives their values."""
        space = self.snapshot.namespace(table)
        names = {name for name in names if not is_patched(table, name) and name not in _MACHINERY}
        space.absent |= names - space.before.keys() - SPIES.keys()
        self.snapshot.follow(space, names)
        return [space.before[name] for name in names & space.before.keys()]

    def _follow_modules(self, candidates: list[Any], names: frozenset[str]) -> None:
        seen = set()
        while candidates:
            module = candidates.pop()
            if module is torch.Tensor:
                self._follow_names(module, (n for n in names if hasattr(module, n)))
            elif issubclass(type(module), types.ModuleType) and id(module) not in seen:
                seen.add(id(module))
                is_fixed = is_installed(module) and len(names) > 1  # One name was asked for.
                candidates += self._follow_names(
                    vars(module), names & vars(module).keys() if is_fixed else names
                )

    def _follow_function(self, code: types.CodeType) -> None:
        """A method can run without being named, and a function without being found."""
        self._nested.update(map(id, code.co_consts))
        self.snapshot.mention([code.co_name])
        is_known = id(code) in self.snapshot.codes or id(code) in self._nested
        if not is_known and set(code.co_freevars) - {"__class__"}:
            functions = [f for f in gc.get_referrers(code) if type(f) is types.FunctionType]
            if not functions and gc.get_freeze_count():
                raise TraceError(
                    f"gc.freeze() hides the variables of the closure {code.co_name} from a trace. "
                    f"Create it after freezing. (at {code.co_filename}:{code.co_firstlineno})"
                )
            for function in functions:
                self.snapshot.hold(function, code.co_name)

    def widen_arguments(self, frame: types.FrameType) -> None:
        """Code that looks into `__dict__` may read anything on the objects that it names."""
        reach = reach_of(frame.f_code)
        things = [*frame.f_locals.values(), *(frame.f_globals.get(n) for n in reach.globals)]
        is_users_code = owner_of(frame.f_code.co_filename) is Owner.USER
        self.widen([t for t in things if is_users_code or type(t) is not type(sys)], reach.names)

    def widen(self, things: list[Any], names: frozenset[str]) -> None:
        while things:
            thing = things.pop()
            if (id(names), id(thing)) in self._widened:
                continue
            if node := self.snapshot.find(thing):
                self._widened.add((id(names), id(thing)))
                self.snapshot.widen(node)
                things += _named_children(node, names) if names else ()
            elif isinstance(thing, tuple):
                things += thing
            elif isinstance(thing, type) and is_users(thing):
                space = self.snapshot.namespace(thing)
                self.snapshot.follow(space, (n for n in space.before if n[:2] != "__"))
            elif isinstance(thing, types.ModuleType):
                self._widened.add((id(names), id(thing)))
                public = [(n, v) for n, v in vars(thing).items() if n[:1] != "_"]
                is_own = not is_installed(thing)
                self._follow_names(
                    vars(thing), (n for n, v in public if is_own or objects.is_value(v))
                )


_MACHINERY = frozenset({"__dict__", "__spec__", "__loader__", "__builtins__"})
_WORLD = objects.Probe(_torch.world)


def _named_children(node: Node, names: frozenset[str]) -> list[Any]:
    named: list[Any] = []
    for part in node.parts:
        if part.kind in (Kind.ITEMS, Kind.REFERENT):
            named += [item for item in part.before.values() if not objects.is_value(item)]
        else:
            named += [part.before[name] for name in names & part.before.keys()]
    if isinstance(node.thing, torch.nn.Module):
        children = dict(node.thing.named_children())
        if not names.isdisjoint(_torch.MODULE_WALKS):
            named += node.thing.modules()
        named += [module for name in names & children.keys() for module in children[name].modules()]
    return named
