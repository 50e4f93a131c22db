"""Watches which code runs during a trace, through Python's profile hook.

Before a function's first line runs, the snapshot gains what that function can reach, or the call is
refused. The hook runs on every call and return, so most of the work is done once for each code
object.
"""

import abc
import contextlib
import functools
import logging
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tracesplit import compat
from tracesplit.ir import sizes
from tracesplit.tracer.python import objects, profiling, references
from tracesplit.tracer.python.c_functions import USES_FILE
from tracesplit.tracer.python.code import Owner, is_user_class, is_user_code, owner_of
from tracesplit.tracer.python.following import NameFollower
from tracesplit.tracer.python.hidden_changes import HiddenChanges
from tracesplit.tracer.python.name_usage import usage_of
from tracesplit.tracer.python.profiling import ProfileHook
from tracesplit.tracer.python.repeated_hooks import RepeatedHooks
from tracesplit.tracer.python.shims import SHIM_NAMES
from tracesplit.tracer.python.snapshot import Snapshot
from tracesplit.tracer.python.traceability import (
    RecorderLike,
    TraceabilityChecker,
    is_own_code,
    runs_for_user,
)
from tracesplit.tracer.symbols import nodes, table

_UNOBSERVED = ("importlib._bootstrap", "logging", "warnings")
"""The modules whose calls are skipped. Their effects happen only while tracing."""
_IGNORED_FILES = frozenset(each.__file__ for each in (nodes, table, sizes, profiling))
"""The tracer's own busiest code, which runs none of the program's."""
_ABC_INSTANCE_CHECK = abc.ABCMeta.__instancecheck__.__code__
_CHANGES_CONTAINER = frozenset(
    name for kind in objects.CONTAINERS for name in vars(kind) if name not in vars(frozenset)
) - {"get", "keys", "values", "items", "index", "count"}


_THREAD = references.Probe(threading.get_ident)


def _asks_for_own_code(frame: Any) -> bool:
    """Libraries ask for the thread to key their own caches, which changes no result."""
    frame = frame.f_back if frame.f_code is threading.current_thread.__code__ else frame
    return is_own_code(frame)


class Observer:
    def __init__(self, snapshot: Snapshot, recorder: RecorderLike) -> None:
        self.snapshot = snapshot
        self.recorder = recorder
        self.follower = NameFollower(snapshot)
        self.checker = TraceabilityChecker(recorder)
        self.hidden_changes = HiddenChanges()
        self.hooks = RepeatedHooks()
        self.identified: dict[int, Any] = {}
        """The objects whose `id` the program has taken."""
        self.on_call: Callable[[types.FrameType], None] | None = None
        self._seen: dict[tuple[int, int], tuple[types.CodeType, Callable[..., None] | None]] = {}
        """The code that has run, by its id and that of its globals, and what to do on each call."""
        self._has_other_threads = threading.active_count() > 1
        self._nodes = self._edges = 0
        self._abc_checks: set[tuple[int, int]] = set()
        self._skipped: types.FrameType | None = None
        """The running frame of an unobserved module. Events are ignored until it returns."""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        try:
            with ProfileHook(self._event):
                yield
        finally:
            self.checker.restore_seeds()

    def hold(self, thing: Any, path: str) -> None:
        """Adds an object that the program gets from a place which is not in the snapshot."""
        self._grow_snapshot(self.snapshot.hold_any, thing, path)

    def _event(self, frame: types.FrameType, event: str, arg: Any) -> None:
        code = frame.f_code
        if code.co_filename in _IGNORED_FILES:
            return
        if self.hooks.running is not None:
            self.hooks.note_event(frame, event, arg, len(self.recorder.ops))
        if self._skipped is not None:
            if event == "return" and frame is self._skipped:
                self._skipped = None
                is_state = isinstance(arg, types.ModuleType | logging.Logger)
                if is_state and runs_for_user(frame.f_back):
                    self.hold(arg, "a logger")
        elif event == "call":
            if code.co_name == "synchronize":
                self.recorder.note_waits(frame, event, arg)
            if (key := (id(code), id(frame.f_globals))) not in self._seen:
                self._seen[key] = code, self._grow_snapshot(self._first_call, frame)
            if each_time := self._seen[key][1]:
                self._grow_snapshot(each_time, frame)
            if frame.f_back and frame.f_back.f_code is compat.CALLS_HOOKS:
                self.hooks.note_call(frame, len(self.recorder.ops))
            if self.on_call is not None:
                self.on_call(frame)
        elif event == "return":
            if "random" in code.co_names:
                self.hidden_changes.note_return(code)
            if ("append" in code.co_names or type(arg) is list) and is_user_code(code):
                self.recorder.note_lists([arg, *frame.f_locals.values()])
            if self.snapshot.simple_namespaces and is_user_code(code) and usage_of(code).compared:
                self._grow_snapshot(self.follower.follow_compared, frame)
            if self._has_other_threads and usage_of(code).changes_items:
                self.snapshot.maybe_mutated.update(map(id, frame.f_locals.values()))
        # The remaining events are calls and returns of `arg`, a function written in C.
        elif (name := getattr(arg, "__name__", None)) in self.recorder.wait_names:
            self.recorder.note_waits(frame, event, arg)
        elif name is not None and (event == "c_call" or name == "manual_seed"):
            if name in _CHANGES_CONTAINER:
                self.snapshot.maybe_mutated.add(id(getattr(arg, "__self__", None)))
            elif name == "get_ident" and _asks_for_own_code(frame):
                self.hold(_THREAD, "the thread")
            elif name == "__subclasses__" and runs_for_user(frame):
                self.hold(references.Probe(arg), "a list of subclasses")
            self.checker.note_builtin(frame, event, arg)

    def _grow_snapshot(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls a function that may add to the snapshot, and then handles what it added."""
        try:
            with compat.no_torch_function():
                result = function(*args)
                self._note_growth()
                return result
        except Exception as error:  # Raising here also removes the hook, so the trace must fail.
            self.recorder.refusal = self.recorder.refusal or error
            raise

    def _note_growth(self) -> None:
        self.recorder.note_state()
        found, self._nodes = self.snapshot.nodes[self._nodes :], len(self.snapshot.nodes)
        edges, self._edges = self.snapshot.edges[self._edges :], len(self.snapshot.edges)
        self.checker.note_objects(found, edges, self.follower.user_names)

    def _first_call(self, frame: types.FrameType) -> Callable[..., None] | None:
        """Follows code that runs for the first time. Returns what to do on each of its calls."""
        code, names = frame.f_code, frame.f_globals
        owner = owner_of(code.co_filename)
        if id(code) in SHIM_NAMES:
            return self._note_shim_call
        # The methods that dataclasses generates have no file, but they have their class's globals.
        if Owner.TRACESPLIT in (owner, owner_of(names.get("__file__") or "")):
            return None
        if owner is Owner.PYTHON and str(names.get("__name__")).startswith(_UNOBSERVED):
            return lambda frame: setattr(self, "_skipped", frame)
        if code is torch.save.__code__ and runs_for_user(frame.f_back):
            self.recorder.refuse(USES_FILE)
        if code is abc.ABCMeta.__subclasscheck__.__code__ or code is _ABC_INSTANCE_CHECK:
            return self._note_abc_check
        self.follower.follow(frame, owner)
        if code is torch.enable_grad.__enter__.__code__:
            return self.checker.note_grad_mode
        if usage_of(code).is_reflective and owner is not Owner.TORCH:
            return self.follower.follow_reflection
        return self.checker.note_standard_call if owner is Owner.PYTHON else None

    def _note_abc_check(self, frame: types.FrameType) -> None:
        """Makes the guard repeat a test against an ABC, since `register` can change the answer."""
        if frame.f_back is None or frame.f_back.f_globals is frame.f_globals:
            return  # The ABC machinery is asking its own subclasses.
        base, thing = frame.f_locals.values()
        kind = type(thing) if frame.f_code is _ABC_INSTANCE_CHECK else thing
        is_new = isinstance(kind, type) and (id(kind), id(base)) not in self._abc_checks
        if is_new and (is_user_class(base) or is_user_class(kind)):
            self._abc_checks.add((id(kind), id(base)))
            probe = references.Probe(functools.partial(issubclass, kind, base))
            self.snapshot.hold(probe, f"whether a {kind.__name__} is a {base.__name__}")

    def _note_shim_call(self, frame: types.FrameType) -> None:
        """Reads from a shim's frame the arguments that the program gave to the built-in."""
        shim, given = SHIM_NAMES[id(frame.f_code)], frame.f_locals
        if shim == "open":
            if runs_for_user(frame.f_back):
                self.recorder.refuse(USES_FILE)
        elif shim == "id":
            self.identified[id(given["thing"])] = given["thing"]
        elif shim == "vars":
            self.follower.follow_all(list(given["things"]), frozenset())
        elif isinstance(name := given["name"], str):
            self.follower.follow_computed(given["thing"], name, shim in ("setattr", "delattr"))
            if runs_for_user(frame.f_back):
                self.follower.user_names.add(name)
