"""Watches which code runs during a trace, through Python's profile hook.

Before that code's first line runs, the snapshot hears what it can reach, or the call is refused.
"""

import contextlib
import logging
import types
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from tracesplit import _torch
from tracesplit.tracer import outside
from tracesplit.tracer.hollow import Hollow
from tracesplit.tracer.profiling import ProfileHook
from tracesplit.tracer.state import objects
from tracesplit.tracer.state.code import Owner, owner_of, reach_of
from tracesplit.tracer.state.following import Follower
from tracesplit.tracer.state.nodes import Kind
from tracesplit.tracer.state.snapshot import Snapshot
from tracesplit.tracer.state.spies import BY_CODE

_UNOBSERVED = ("importlib._bootstrap", "logging", "warnings")
"""What these do happens only while tracing."""


class RecorderLike(outside.Refuser, Protocol):
    """What the observer tells the recorder of ops."""

    refusal: Exception | None
    wait_names: frozenset[str]

    def note_state(self) -> None: ...

    def note_lists(self, things: list[Any]) -> None: ...

    def note_waits(self, frame: types.FrameType, event: str, arg: Any) -> None: ...


class Observer:
    def __init__(self, snapshot: Snapshot, recorder: RecorderLike) -> None:
        self.snapshot = snapshot
        self.recorder = recorder
        self.follower = Follower(snapshot)
        self.outside = outside.Outside(recorder)
        self.identified: dict[int, Any] = {}
        """The objects whose `id` was taken."""
        self.int_test = ""
        """A function of the user's that may test a number's exact type."""
        self.on_call: Callable[[types.FrameType], None] | None = None
        self._seen: dict[tuple[int, int], tuple[types.CodeType, Callable[..., None] | None]] = {}
        self._caches: dict[int, str] = {}
        self._watched = outside.BUILTINS | recorder.wait_names
        self._nodes = 0
        self._skipped: types.FrameType | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        try:
            with ProfileHook(self._event):
                yield
        finally:
            self.outside.restore_seeds()

    def _event(self, frame: types.FrameType, event: str, arg: Any) -> None:
        code = frame.f_code
        if self._skipped is not None:
            if event == "return" and frame is self._skipped:
                self._skipped = None
                is_state = isinstance(arg, types.ModuleType | logging.Logger)
                if is_state and outside.serves_user(frame.f_back):
                    self._look(self.snapshot.hold_any, arg, "a logger")
        elif event == "call":
            if code.co_name == "synchronize":
                self.recorder.note_waits(frame, event, arg)
            if (key := (id(code), id(frame.f_globals))) not in self._seen:
                self._seen[key] = code, self._look(self._first_call, frame)
            if each_time := self._seen[key][1]:
                self._look(each_time, frame)
            if self.on_call is not None:
                self.on_call(frame)
        elif event == "return":
            if "random" in code.co_names:
                self.outside.note_return(code)
            if "append" in code.co_names or type(arg) is list:
                self._note_lists(frame, arg)
            if id(code) in self._caches and not objects.instances_in(arg, Hollow):
                self._look(self.snapshot.hold_any, arg, self._caches[id(code)])
        elif (name := getattr(arg, "__name__", None)) in self._watched:
            is_wait = name not in outside.BUILTINS
            (self.recorder.note_waits if is_wait else self.outside.note_builtin)(frame, event, arg)

    def _note_lists(self, frame: types.FrameType, returned: Any) -> None:
        if owner_of(frame.f_code.co_filename) is Owner.USER:
            self.recorder.note_lists([returned, *frame.f_locals.values()])

    def _look(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls something that may add to the snapshot."""
        try:
            with _torch.no_torch_function():
                result = function(*args)
                self._note_growth()
                return result
        except Exception as error:  # Raising here also removes the hook, so the trace must fail.
            self.recorder.refusal = self.recorder.refusal or error
            raise

    def _note_growth(self) -> None:
        self.recorder.note_state()
        nodes, self._nodes = self.snapshot.nodes[self._nodes :], len(self.snapshot.nodes)
        for thing, path in ((n.thing, n.path) for n in nodes if n.kind is Kind.OBJECT):
            if type(thing) is objects.CACHE and hasattr(thing.__wrapped__, "__code__"):
                self._caches[id(thing.__wrapped__.__code__)] = f"{path}(...)"
        self.outside.note_objects(nodes, self.follower.users_names)

    def _first_call(self, frame: types.FrameType) -> Callable[..., None] | None:
        """Returns what each call of this code needs, if anything."""
        code, table = frame.f_code, frame.f_globals
        owner = owner_of(code.co_filename)
        if id(code) in BY_CODE:
            return self._spy
        # The methods that dataclasses generates have no file, but they have their class's globals.
        if Owner.TRACESPLIT in (owner, owner_of(table.get("__file__") or "")):
            return None
        if owner is Owner.PYTHON and str(table.get("__name__")).startswith(_UNOBSERVED):
            return lambda frame: setattr(self, "_skipped", frame)
        self.follower.follow(frame, owner)
        if owner is Owner.USER and reach_of(code).tests_for_int:
            self.int_test = f"{code.co_filename}:{code.co_firstlineno}"
        if reach_of(code).is_reflective and owner is not Owner.TORCH:
            return self.follower.widen_arguments
        return self.outside.note_standard_call if owner is Owner.PYTHON else None

    def _spy(self, frame: types.FrameType) -> None:
        spy, given = BY_CODE[id(frame.f_code)], frame.f_locals
        if spy == "open":
            if "r" in given["mode"] and outside.serves_user(frame.f_back):
                self.recorder.refuse(outside.READS_FILE)
        elif spy == "id":
            self.identified[id(given["thing"])] = given["thing"]
        elif spy == "vars":
            self.follower.widen(list(given["things"]), frozenset())
        elif isinstance(name := given["name"], str):
            self.follower.follow_computed(given["thing"], name, spy in ("setattr", "delattr"))
            self.follower.users_names.update([name] * outside.serves_user(frame.f_back))
