"""Refuses a program that uses clocks, random numbers, files, threads or objects written in C.

A trace can neither guard nor replay these. The observer reports each call and each new object to
the checker here, which refuses before the program has touched them.
"""

import contextlib
import contextvars
import functools
import io
import random
import sys
import types
import weakref
from typing import Any, NoReturn, Protocol

import torch

from tracesplit.errors import TraceError
from tracesplit.tracer.python import c_functions, objects, references
from tracesplit.tracer.python.code import Owner, is_installed, is_user_code, owner_of
from tracesplit.tracer.python.effects import StateChange
from tracesplit.tracer.python.nodes import Edge, Kind, StateNode

_STATE_METHODS = {"get_state", "set_state", "seed", "set_offset", "clone_state", "initial_seed"}
_ACT_FOR_CALLER = frozenset(
    {"random", "secrets", "json", "pathlib", "genericpath", "os", "glob", "configparser"}
    | {"importlib", "uuid", "torch.serialization", "statistics", "gzip", "bz2", "lzma", "codecs"}
    | {"pathlib._abc", "pathlib._local", "posixpath", "tempfile", "shutil", "csv", "pickle"}
    | {"shelve", "dbm", "zipfile", "tarfile", "wave", "sqlite3.dbapi2", "fileinput", "_pyio"}
)
"""The modules that draw, read or write for their caller. Others do so for their own ends."""
_MESSAGING = (
    *("queue", "concurrent.", "subprocess", "socket", "asyncio."),
    *("multiprocessing.queues", "multiprocessing.connection", "multiprocessing.pool"),
    *("multiprocessing.shared", "multiprocessing.managers", "multiprocessing.sync"),
)
_THREAD_METHODS = frozenset({"start", "set", "clear", "wait", "notify", "notify_all", "join"})
_INERT = frozenset(
    {"builtins", "types", "typing", "operator", "functools", "re", "_abc", "_struct", "_io"}
    | {"_thread", "_random", "_contextvars"}
)
"""The modules whose objects either never change, or are watched in another way."""

_FINALIZERS = "A trace cannot run finalizers when eager does. Do that outside the compiled call"


class RecorderLike(Protocol):
    """What the observer and the checker need from the recorder of ops."""

    ops: Any
    reentrant: Any
    may_go_live: bool
    refusal: Exception | None
    wait_names: frozenset[str]

    def refuse(self, problem: str) -> NoReturn: ...

    def reseed(self, generator: torch.Generator) -> None: ...

    def note_state(self) -> None: ...

    def note_lists(self, things: list[Any]) -> None: ...

    def note_waits(self, frame: types.FrameType, event: str, arg: Any) -> None: ...


class TraceabilityChecker:
    def __init__(self, recorder: RecorderLike) -> None:
        self.recorder = recorder
        self.seeded: list[tuple[torch.Generator, torch.Generator]] = []
        """Each generator that the program has seeded, with a copy of its earlier state."""
        self.unguardable: list[StateNode] = []
        """The objects with state that no guard can see. Code that names one is refused."""
        self.forbidden: list[tuple[Edge, str]] = []
        """The constants that the program must not name, each with the reason."""
        self.variables: set[contextvars.ContextVar[Any]] = set()
        """The context variables that the program has set or can reach.

        C libraries set others on first use, which is no reason to refuse.
        """

    def note_builtin(self, frame: types.FrameType, event: str, function: Any) -> None:
        """Checks a call of a function written in C, which `frame` makes."""
        owner, name = owner_of(frame.f_code.co_filename), function.__name__
        subject, refuse = getattr(function, "__self__", None), self.recorder.refuse
        if owner is Owner.TRACESPLIT:
            return
        if isinstance(subject, torch.Generator):
            if name in _STATE_METHODS:
                refuse(
                    f"The program calls {name}() on a generator, which a trace cannot follow. "
                    "Save and restore generator state outside the compiled function"
                )
            if name == "manual_seed" and event == "c_call":
                self.seeded.append((subject, subject.clone_state()))
            elif name == "manual_seed" and event == "c_return":
                self.recorder.reseed(subject)
        elif isinstance(subject, contextvars.ContextVar):
            if name == "set":
                self.variables.add(subject)
        elif name == "data_ptr" and owner is Owner.USER:
            refuse(
                "The program takes the address of a tensor's data, and a trace has no data. "
                "Wrap the kernel with torch.library.custom_op"
            )
        elif name == "is_grad_enabled" and is_own_code(frame):
            self.note_grad_mode(None)
        elif isinstance(subject, c_functions.LOCKS):
            self._note_lock(frame, name)
        elif runs_for_user(frame) and (problem := c_functions.why_refused(function)):
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if owner is not Owner.USER or package != c_functions.package_of(function):
                refuse(problem)  # A library's own extension is taken to be part of its code.

    def note_grad_mode(self, entered: types.FrameType | None) -> None:
        """`entered` is the frame that enters `enable_grad`, which the tracer itself does too."""
        caller = entered and entered.f_back
        is_ours = caller is not None and owner_of(caller.f_code.co_filename) is Owner.TRACESPLIT
        if self.recorder.reentrant and not is_ours:
            self.recorder.refuse(
                "The program asks for the grad mode, or turns it on, under a reentrant checkpoint, "
                "which runs once in each mode. Pass use_reentrant=False"
            )

    def _note_lock(self, frame: types.FrameType, method: str) -> None:
        """Refuses a lock of the user's, which orders the call among threads.

        Libraries lock their own caches, which is harmless.
        """
        if method == "locked" or (is_own_code(frame) and self.recorder.may_go_live):
            # Raising in `__exit__` would leave the lock held. The recorder raises again later.
            with contextlib.suppress(*[TraceError] * (method == "__exit__")):
                self.recorder.refuse("The program uses a lock. Take it outside the compiled call")

    def note_standard_call(self, frame: types.FrameType) -> None:
        """Checks a call of a Python function of the standard library, which runs in `frame`."""
        module = frame.f_globals.get("__name__", "")
        is_signal = module == "threading" and frame.f_code.co_name in _THREAD_METHODS
        if frame.f_code is weakref.finalize.__init__.__code__ and runs_for_user(frame.f_back):
            self.recorder.refuse(f"The program calls weakref.finalize. {_FINALIZERS}")
        if (is_signal or module.startswith(_MESSAGING)) and runs_for_user(frame.f_back):
            self.recorder.refuse(
                f"The program works with another thread or process, through {module}, which a "
                "trace cannot repeat. Do that outside the compiled function"
            )

    def note_objects(self, nodes: list[StateNode], edges: list[Edge], names: set[str]) -> None:
        """Checks the nodes and edges that are new in the snapshot, and the earlier ones again.

        An object is refused only if it is among the arguments, or once its name is in `names`,
        which are the names in the user's code so far.
        """
        self.forbidden += [(edge, problem) for edge in edges if (problem := _why_forbidden(edge))]
        if self.recorder.may_go_live:
            self.forbidden += [
                (edge, f"The program may create a {edge.path}, which has a __del__. {_FINALIZERS}")
                for edge in edges
                if _is_own_class_with_finalizer(edge.thing)
            ]
        for edge, problem in self.forbidden:
            if edge.part.name in names or edge.key in names or edge.part.argument_depth:
                self.recorder.refuse(problem)
        self.variables.update(n.thing for n in nodes if type(n.thing) is contextvars.ContextVar)
        self.unguardable += [n for n in nodes if n.kind is Kind.OBJECT and is_unguardable(n.thing)]
        for node in self.unguardable:
            if node.name in names or node.argument_depth or _is_bound_iterator(node):
                kind = "iterator" if hasattr(node.thing, "__next__") else type(node.thing).__name__
                self.recorder.refuse(
                    f"The program uses the {kind} {node.path}, whose state a trace can neither "
                    "see nor repeat. Use it outside the compiled function, and pass in the result"
                )

    def note_dropped(self, changes: list[StateChange]) -> None:
        """Refuses a program that drops an object with a `__del__`.

        The snapshot keeps such an object alive, so its finalizer has not run.
        """
        for part, contents in changes:
            keys = part.before.keys() & (part.before if part.kind is Kind.ITEMS else contents)
            kept = set(map(id, contents.values()))
            for old in (part.before[key] for key in keys):
                if id(old) not in kept and objects.has_finalizer(type(old)):
                    problem = f"The program drops a {type(old).__name__} with a __del__"
                    self.recorder.refuse(f"{problem}. {_FINALIZERS}")

    def changed_variable(self, before: contextvars.Context) -> str:
        """Returns the name of a context variable that the program has left changed, or ""."""
        for variable, value in contextvars.copy_context().items():
            is_known = variable in before or variable in self.variables
            if is_known and before.get(variable, objects.MISSING) is not value:
                return f"the context variable {variable.name}"
        return ""

    def restore_seeds(self) -> None:
        while self.seeded:
            generator, state = self.seeded.pop()
            generator.set_state(state.get_state())


def runs_for_user(frame: types.FrameType | None) -> bool:
    """Returns whether the frame is the user's, or that of a standard module working for one."""
    while frame is not None and frame.f_globals.get("__name__") in _ACT_FOR_CALLER:
        frame = frame.f_back
    return frame is not None and is_user_code(frame.f_code)


def is_own_code(frame: types.FrameType) -> bool:
    """Returns whether the frame runs the user's code, and not that of an installed library."""
    module = sys.modules.get(frame.f_globals.get("__name__", ""))
    return is_user_code(frame.f_code) and not is_installed(module)


def _why_forbidden(edge: Edge) -> str:
    """Returns why the program must not use the edge's constant, or "".

    No hook sees a call of `type` under another name, nor a call from C to C, as through a partial.
    """
    thing = edge.thing
    if thing is type and edge.key != "__class__":
        return f"The program uses `type` as {edge.path}. Call it by its plain name"
    is_called_from_c = edge.part.kind is Kind.FIELDS and isinstance(thing, types.BuiltinMethodType)
    return c_functions.why_refused(thing) if is_called_from_c else ""


def _is_own_class_with_finalizer(thing: Any) -> bool:
    if not issubclass(type(thing), type) or not objects.has_finalizer(thing):
        return False
    return not is_installed(sys.modules.get(str(thing.__module__)))


def _is_bound_iterator(node: StateNode) -> bool:
    """Returns whether the node is an iterator in a default argument or in a partial.

    If torch makes the call, no code names such an argument.
    """
    holder = node.holder
    part = holder.parent if holder and isinstance(holder.thing, tuple | dict) else None
    is_bound = part is not None and isinstance(part.thing, types.FunctionType | functools.partial)
    return is_bound and hasattr(node.thing, "__next__")


def is_unguardable(thing: Any) -> bool:
    """Returns whether the object is written in C, and may answer differently on each call."""
    kind = type(thing)
    if issubclass(kind, io.IOBase):
        return not c_functions.is_console(thing)
    if kind is random.SystemRandom:
        return True
    if issubclass(kind, tuple(references.REFERENCES)):
        return False
    # A library's iterator, such as a DataLoader's, wraps one in C that the user's code never names.
    if hasattr(kind, "__next__") and is_installed(sys.modules.get(str(kind.__module__))):
        return True
    if not objects.has_hidden_state(thing):
        return False
    if hasattr(kind, "__next__"):
        return True
    packages = [str(base.__module__).partition(".")[0] for base in kind.__mro__]
    native = str(objects.native_base(kind).__module__).partition(".")[0]
    is_value = kind.__hash__ not in (None, object.__hash__)
    is_function = hasattr(kind, "__get__") or (callable(thing) and hasattr(thing, "__name__"))
    is_known = native in _INERT or "torch" in packages or "numpy" in packages
    return not (is_value or is_function or is_known)
