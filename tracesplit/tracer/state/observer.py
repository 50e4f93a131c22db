"""Watches which code runs during a trace, through Python's profile hook.

It tells the snapshot what that code can reach, and refuses calls whose results a trace would
freeze: clocks and Python's own random numbers.
"""

import contextlib
import io
import random
import sys
import types
from collections.abc import Iterator
from typing import Any, NoReturn, Protocol

import torch

from tracesplit import _torch
from tracesplit.tracer.state import objects
from tracesplit.tracer.state.code import Owner, Reach, owner_of, reach_of
from tracesplit.tracer.state.effects import HiddenState
from tracesplit.tracer.state.profiling import ProfileHook
from tracesplit.tracer.state.snapshot import Edge, Kind, Node, Snapshot, is_users

_CLOCKS = frozenset(
    {"now", "utcnow", "today", "localtime", "gmtime"}
    | {
        clock + unit
        for clock in ("time", "perf_counter", "monotonic", "process_time", "thread_time")
        for unit in ("", "_ns")
    }
)
_STATE_METHODS = frozenset(
    {"get_state", "set_state", "seed", "set_offset", "clone_state", "initial_seed"}
)
_WATCHED = (
    _CLOCKS | _STATE_METHODS | {"manual_seed", "random", "getrandbits", "urandom", "data_ptr"}
)


class RecorderLike(Protocol):
    """What the observer tells the recorder of ops."""

    refusal: Exception | None
    wait_names: frozenset[str]

    def refuse(self, problem: str) -> NoReturn: ...

    def note_state(self) -> None: ...

    def note_lists(self, things: list[Any]) -> None: ...

    def reseed(self, generator: torch.Generator) -> None: ...

    def note_waits(self, frame: types.FrameType, event: str, arg: Any) -> None: ...


class Observer:
    def __init__(self, snapshot: Snapshot, recorder: RecorderLike) -> None:
        self.snapshot = snapshot
        self.recorder = recorder
        self.hidden = HiddenState()
        self.counted: set[str] = set()
        self.read: set[str] = set()
        self.users_names: set[str] = {"__self__"}
        self.reflected: set[Node] = set()
        self.int_test = ""
        """A function of the user's that may test a number's exact type."""
        self.seeded: list[tuple[torch.Generator, torch.Generator]] = []
        self._seen: dict[tuple[int, int], tuple[types.CodeType, Reach | None]] = {}
        self._widened: set[tuple[int, int]] = set()
        self._watched = _WATCHED | recorder.wait_names
        self._steps = 0
        self._iterators: list[Edge] = []
        self._import: types.FrameType | None = None

    def counters(self) -> set[tuple[Node, str]]:
        """Places that the program only adds constants to, so their values do not matter."""
        return {
            (part, name)
            for name in self.counted - self.read
            for part in self.snapshot.nodes
            if part.kind is not Kind.ITEMS and part.parent not in self.reflected
            if name in part.followed and type(part.before[name]) is int
        }

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        try:
            with ProfileHook(self._event):
                yield
        finally:
            while self.seeded:
                generator, state = self.seeded.pop()
                generator.set_state(state.get_state())

    def _event(self, frame: types.FrameType, event: str, arg: Any) -> None:
        if self._import is not None:
            if event == "return" and frame is self._import:
                self._import = None
        elif event == "call":
            if frame.f_code.co_name == "synchronize":
                self.recorder.note_waits(frame, event, arg)
            code = frame.f_code
            key = id(code), id(frame.f_globals)
            if key not in self._seen:
                if code.co_name == "_find_and_load":
                    self._import = frame
                    return
                with self._unobserved():
                    self._seen[key] = code, self._first_call(frame)
                    self._note_growth()
            if reach := self._seen[key][1]:
                with self._unobserved():
                    self._widen_arguments(frame, reach)
                    self._note_growth()
        elif event == "return":
            if "random" in frame.f_code.co_names:
                self.hidden.note_return(frame.f_code)
            if "append" in frame.f_code.co_names or type(arg) is list:
                self._note_lists(frame, arg)
        elif (name := getattr(arg, "__name__", None)) in self._watched:
            (self._builtin if name in _WATCHED else self.recorder.note_waits)(frame, event, arg)

    def _note_lists(self, frame: types.FrameType, returned: Any) -> None:
        if owner_of(frame.f_code.co_filename) is Owner.USER:
            self.recorder.note_lists([returned, *frame.f_locals.values()])

    def _note_growth(self) -> None:
        """An iterator is refused before an item is taken, which could not be put back."""
        self.recorder.note_state()
        steps, self._steps = self.snapshot.steps[self._steps :], len(self.snapshot.steps)
        self._iterators += [s for s in steps if isinstance(s, Edge) and _is_iterator(s.node)]
        for edge in self._iterators:
            if edge.key in self.users_names or (edge.node and edge.node.depth):
                self.recorder.refuse(
                    f"The program takes items from the iterator {edge.path}, which a trace cannot "
                    "repeat. Pass in the item, or a list"
                )

    @contextlib.contextmanager
    def _unobserved(self) -> Iterator[None]:
        try:
            with _torch.no_torch_function():
                yield
        except Exception as error:  # Raising here also removes the hook, so the trace must fail.
            self.recorder.refusal = self.recorder.refusal or error
            raise

    def _first_call(self, frame: types.FrameType) -> Reach | None:
        """Follows what the code names. Returns its reach if each call needs another look."""
        owner = owner_of(frame.f_code.co_filename)
        # The methods that dataclasses generates have no file, but they have their class's globals.
        if Owner.TRACESPLIT in (owner, owner_of(frame.f_globals.get("__file__") or "")):
            return None
        reach, snapshot = reach_of(frame.f_code), self.snapshot
        self.counted |= reach.counted
        self.read |= reach.names - reach.counted
        snapshot.mention(reach.names)
        if owner is Owner.USER:
            space = snapshot.namespace(frame.f_globals)
            is_open = "globals" in reach.globals or "eval" in reach.globals
            names = (
                {n for n in space.before if not n.startswith("__")} if is_open else reach.globals
            )
            snapshot.follow(space, names)
            modules = [space.before.get(name) for name in reach.globals]
            modules += [sys.modules.get(name) for name in reach.imports]
            self._follow_modules([*modules, *snapshot.modules], reach.names)
            self.users_names |= reach.names
            if reach.tests_for_int:
                self.int_test = f"{frame.f_code.co_filename}:{frame.f_code.co_firstlineno}"
        elif "environ" in reach.globals:
            snapshot.follow(snapshot.namespace(frame.f_globals), ["environ"])
        return reach if reach.is_reflective and owner is not Owner.TORCH else None

    def _follow_modules(self, candidates: list[Any], names: frozenset[str]) -> None:
        seen = set()
        while candidates:
            module = candidates.pop()
            if isinstance(module, types.ModuleType) and id(module) not in seen:
                seen.add(id(module))
                space = self.snapshot.namespace(vars(module))
                present = names & space.before.keys() - {"__dict__", "__spec__", "__loader__"}
                self.snapshot.follow(space, present)
                candidates += [space.before[name] for name in present]

    def _widen_arguments(self, frame: types.FrameType, reach: Reach) -> None:
        """Code that computes attribute names may read anything on the objects that it names."""
        is_users_code = owner_of(frame.f_code.co_filename) is Owner.USER
        things = [*frame.f_locals.values(), *(frame.f_globals.get(n) for n in reach.globals)]
        while things:
            thing = things.pop()
            if (id(reach), id(thing)) in self._widened:
                continue
            node = self.snapshot.find(thing)
            if node is None:
                if isinstance(thing, tuple):
                    things += thing
                elif isinstance(thing, type) and is_users(thing):
                    space = self.snapshot.namespace(thing)
                    self.snapshot.follow(space, (n for n in space.before if n[:2] != "__"))
                elif isinstance(thing, types.ModuleType) and is_users_code:
                    self._widened.add((id(reach), id(thing)))
                    space = self.snapshot.namespace(vars(thing))
                    public = (item for item in space.before.items() if item[0][:1] != "_")
                    self.snapshot.follow(space, (n for n, v in public if objects.is_value(v)))
                continue
            self._widened.add((id(reach), id(thing)))
            self.snapshot.widen(node)
            self.reflected.add(node)
            things += _named_children(node, reach.names)

    def _builtin(self, frame: types.FrameType, event: str, function: Any) -> None:
        owner, name = owner_of(frame.f_code.co_filename), function.__name__
        subject, refuse = getattr(function, "__self__", None), self.recorder.refuse
        if owner is Owner.TRACESPLIT:
            return
        if isinstance(subject, torch.Generator):
            if name != "manual_seed":
                refuse(
                    f"The program calls {name}() on a generator, which a trace cannot follow. "
                    "Save and restore generator state outside the compiled function"
                )
            if event == "c_call":
                self.seeded.append((subject, subject.clone_state()))
            elif event == "c_return":
                self.recorder.reseed(subject)
        elif (isinstance(subject, random.Random) or name == "urandom") and _serves_user(frame):
            refuse(
                "The program draws from Python's `random`, and a trace would repeat that draw for "
                "ever. Use torch's random functions, or pass the number in as an argument"
            )
        elif name in _CLOCKS and owner is Owner.USER and _is_clock(subject):
            refuse("The program reads the clock. Read it outside the compiled function")
        elif name == "data_ptr" and owner is Owner.USER:
            refuse(
                "The program takes the address of a tensor's data, and a trace has no data. "
                "Wrap the kernel with torch.library.custom_op"
            )


def _is_iterator(node: Node | None) -> bool:
    if node is None or not hasattr(type(node.thing), "__next__"):
        return False
    return objects.has_hidden_state(node.thing) and not isinstance(node.thing, io.IOBase)


def _is_clock(subject: Any) -> bool:
    return getattr(subject, "__name__", "") in ("time", "datetime", "date")


def _serves_user(frame: types.FrameType | None) -> bool:
    """Whether the draw is the program's, and not for a temporary name or a library's own use."""
    while frame is not None and frame.f_globals.get("__name__") in ("random", "secrets"):
        frame = frame.f_back
    return frame is not None and owner_of(frame.f_code.co_filename) is Owner.USER


def _named_children(node: Node, names: frozenset[str]) -> list[Any]:
    named: list[Any] = []
    for part in node.parts:
        if part.kind is Kind.ITEMS:
            named += [item for item in part.before.values() if not objects.is_value(item)]
        else:
            named += [part.before[name] for name in names & part.before.keys()]
    if isinstance(node.thing, torch.nn.Module):
        children = dict(node.thing.named_children())
        named += [module for name in names & children.keys() for module in children[name].modules()]
    return named
