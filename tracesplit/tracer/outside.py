"""The world outside tensors and Python objects: clocks, random numbers, files, threads and C.

A trace can neither guard nor replay these, so it refuses, and where it can before they are touched.
"""

import contextvars
import dis
import functools
import io
import random
import sys
import threading
import types
from typing import Any, NoReturn, Protocol

import torch

from tracesplit.errors import Irreversible, TraceError
from tracesplit.tracer.hollow import Hollow
from tracesplit.tracer.state import objects
from tracesplit.tracer.state.code import Owner, owner_of
from tracesplit.tracer.state.nodes import READERS, Edge, Kind, Node
from tracesplit.tracer.state.snapshot import Snapshot

_CLOCKS = frozenset(
    {"now", "utcnow", "today", "localtime", "gmtime", "ctime", "asctime", "strftime"}
    | {
        clock + unit
        for clock in ("time", "perf_counter", "monotonic", "process_time", "thread_time")
        for unit in ("", "_ns")
    }
)
_STATE_METHODS = {"get_state", "set_state", "seed", "set_offset", "clone_state", "initial_seed"}
_DRAWS = frozenset({"random", "getrandbits", "urandom"})
_FILE_READS = frozenset(
    {"read", "readline", "readlines", "fromfile", "stat", "access", "listdir", "scandir"}
)
BUILTINS = (
    _CLOCKS | _STATE_METHODS | _DRAWS | _FILE_READS | {"manual_seed", "data_ptr", "set", "open"}
)

_ON_BEHALF = frozenset(
    {"random", "secrets", "json", "pathlib", "genericpath", "os", "glob", "configparser"}
    | {"importlib", "uuid", "torch.serialization", "statistics", "gzip", "bz2", "lzma", "codecs"}
    | {"pathlib._abc", "pathlib._local"}
)
"""Modules that draw or read for their caller. Others do so for temporary names and the like."""
_MESSAGING = (
    *("queue", "concurrent.", "subprocess", "socket", "asyncio."),
    *(
        f"multiprocessing.{m}"
        for m in ("queues", "connection", "pool", "shared", "managers", "sync")
    ),
)
_THREAD_METHODS = frozenset({"start", "set", "clear", "wait", "notify", "notify_all", "join"})
_FILE_MODULES = ("posix", "nt", "numpy._core._multiarray_umath")
_INERT = frozenset(
    {"builtins", "types", "typing", "operator", "functools", "re", "_abc", "_struct", "_io"}
    | {"_thread", "_random", "_contextvars"}
)
"""Their objects hold nothing that changes, or nothing that is not watched in another way."""

READS_FILE = "The program reads from the file system. Do that outside the compiled function"
_NUMPY = (
    "The program draws from numpy.random, and a trace would repeat that draw for ever. "
    "Use torch's random functions, or pass the numbers in as a tensor."
)


class Refuser(Protocol):
    def refuse(self, problem: str) -> NoReturn: ...

    def reseed(self, generator: torch.Generator) -> None: ...


class Outside:
    def __init__(self, recorder: Refuser) -> None:
        self.recorder = recorder
        self.seeded: list[tuple[torch.Generator, torch.Generator]] = []
        self.sealed: list[Node] = []
        self.variables: set[contextvars.ContextVar[Any]] = set()
        """Those that the program has set or can reach. C libraries set others on first use."""
        self.numpy: Any = sys.modules.get("numpy.random")
        self.numpy_state = self.numpy.get_state() if self.numpy else None
        self.place, self.is_alone = "", threading.active_count() == 1

    def note_builtin(self, frame: types.FrameType, event: str, function: Any) -> None:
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
        elif isinstance(subject, contextvars.ContextVar):
            self.variables.add(subject)
        elif (isinstance(subject, random.Random) or name == "urandom") and serves_user(frame):
            refuse(
                "The program draws from Python's `random`, and a trace would repeat that draw for "
                "ever. Use torch's random functions, or pass the number in as an argument"
            )
        elif name in _CLOCKS and owner is Owner.USER and _is_clock(subject):
            refuse("The program reads the clock. Read it outside the compiled function")
        elif _reads_file(frame, function) and serves_user(frame):
            refuse(READS_FILE)
        elif name == "data_ptr" and owner is Owner.USER:
            refuse(
                "The program takes the address of a tensor's data, and a trace has no data. "
                "Wrap the kernel with torch.library.custom_op"
            )

    def note_standard_call(self, frame: types.FrameType) -> None:
        module = frame.f_globals.get("__name__", "")
        is_signal = module == "threading" and frame.f_code.co_name in _THREAD_METHODS
        if (is_signal or module.startswith(_MESSAGING)) and serves_user(frame.f_back):
            self.recorder.refuse(
                f"The program works with another thread or process, through {module}, which a "
                "trace cannot repeat. Do that outside the compiled function"
            )

    def note_objects(self, nodes: list[Node], names: set[str]) -> None:
        """`nodes` are new in the snapshot, and the user's code that has begun has these names."""
        self.variables.update(n.thing for n in nodes if type(n.thing) is contextvars.ContextVar)
        self.sealed += [n for n in nodes if n.kind is Kind.OBJECT and _is_sealed(n.thing)]
        for node in self.sealed:
            if node.name in names or node.depth or _is_bound_iterator(node):
                kind = "iterator" if hasattr(node.thing, "__next__") else type(node.thing).__name__
                self.recorder.refuse(
                    f"The program uses the {kind} {node.path}, whose state a trace can neither "
                    "see nor repeat. Use it outside the compiled function, and pass in the result"
                )

    def note_return(self, code: types.CodeType) -> None:
        """From code that names `random`. No hook sees NumPy's own calls."""
        if not self.place and owner_of(code.co_filename) is Owner.USER and self.has_drawn():
            line = next(s.positions for s in dis.get_instructions(code) if s.argval == "random")
            self.place = f" (at {code.co_filename}:{line and line.lineno})"

    def has_drawn(self) -> bool:
        return bool(self.numpy) and objects.differs(self.numpy.get_state(), self.numpy_state)

    def changed_variable(self, before: contextvars.Context) -> str:
        for variable, value in contextvars.copy_context().items():
            is_known = variable in before or variable in self.variables
            if is_known and before.get(variable, objects.MISSING) is not value:
                return f"the context variable {variable.name}"
        return ""

    def restore_seeds(self) -> None:
        while self.seeded:
            generator, state = self.seeded.pop()
            generator.set_state(state.get_state())

    def check(self, snapshot: Snapshot) -> None:
        """Undoes and refuses the changes that show only afterwards."""
        edges = (step for step in snapshot.steps if isinstance(step, Edge))
        errors = [error for edge in edges if (error := _undone(edge, self.place))]
        if (self.place or self.is_alone) and self.has_drawn():
            self.numpy.set_state(self.numpy_state)
            errors.append(TraceError(_NUMPY + self.place))
        if not self.numpy and "numpy.random" in sys.modules and "random" in snapshot.names:
            errors.append(TraceError(_NUMPY))
        if errors:
            raise max(errors, key=lambda error: isinstance(error, Irreversible))


def serves_user(frame: types.FrameType | None) -> bool:
    while frame is not None and frame.f_globals.get("__name__") in _ON_BEHALF:
        frame = frame.f_back
    return frame is not None and owner_of(frame.f_code.co_filename) is Owner.USER


def _is_clock(subject: Any) -> bool:
    return getattr(subject, "__name__", "") in ("time", "datetime", "date")


def _reads_file(frame: types.FrameType, function: Any) -> bool:
    if function is io.open and owner_of(frame.f_code.co_filename) is Owner.PYTHON:
        # The hook sees no arguments of C, but `Path.open` and its like have the mode by that name.
        return "r" in str(frame.f_locals.get("mode", ""))
    subject = getattr(function, "__self__", None)
    is_file = isinstance(subject, io.IOBase) or getattr(subject, "__name__", "") in _FILE_MODULES
    return is_file and function.__name__ in _FILE_READS


def _is_bound_iterator(node: Node) -> bool:
    """A default argument, or one in a partial. No code names those, if torch makes the call."""
    holder = node.parent.parent if node.parent else None
    part = holder.parent if holder and isinstance(holder.thing, tuple | dict) else None
    is_bound = part is not None and isinstance(part.thing, types.FunctionType | functools.partial)
    return is_bound and hasattr(node.thing, "__next__")


def _is_sealed(thing: Any) -> bool:
    """Whether the object is written in C, and may answer differently from one call to the next."""
    kind = type(thing)
    if issubclass(kind, io.IOBase):  # One that can be written to may be a log.
        return not thing.closed and thing.readable() and not thing.writable()
    if not objects.has_hidden_state(thing) or issubclass(kind, tuple(objects.REFERENCES)):
        return False
    if hasattr(kind, "__next__"):
        return True
    packages = [str(base.__module__).partition(".")[0] for base in kind.__mro__]
    native = next(
        p for p, base in zip(packages, kind.__mro__, strict=True) if objects.is_native(base)
    )
    is_value = kind.__hash__ not in (None, object.__hash__)
    is_function = hasattr(kind, "__get__") or (callable(thing) and hasattr(thing, "__name__"))
    is_known = native in _INERT or "torch" in packages or "numpy" in packages
    return not (is_value or is_function or is_known)


def _undone(edge: Edge, place: str) -> TraceError | None:
    part, thing, node = edge.part, edge.part.before[edge.key], edge.node
    if part.kind is Kind.REFERENT and issubclass(type(part.thing), objects.CHANGE_IN_PLACE):
        return _undone_inside(part, thing)
    if node is None:
        if objects.is_array(thing) and objects.differs(thing, edge.thing):
            sys.modules["numpy"].asanyarray(thing)[...] = edge.thing  # A row takes no `...`.
            return TraceError(f"The program changes the array {edge.path}. Use a tensor instead.")
        return None
    if node.state is not None and objects.differs(objects.numpy_state(thing), node.state):
        objects.set_numpy_state(thing, node.state)
        return TraceError(_NUMPY + (place or f" (through {edge.path})"))
    is_seen_into = node.parts or type(thing) is objects.CACHE
    if objects.has_hidden_state(thing) and not is_seen_into and objects.instances_in(thing, Hollow):
        return Irreversible(
            f'The program stores a tensor in {edge.path}. Return the tensor, or pass mode="live".'
        )
    return None


def _undone_inside(part: Node, before: Any) -> TraceError | None:
    now, problem = READERS[part.kind](part.thing)[None], f"The program changes {part.path}"
    if not objects.differs(now, before):
        return None
    if isinstance(before, bytes) and len(now) == len(before):
        memoryview(part.thing).cast("B")[:] = before
    elif isinstance(before, bytes):
        del part.thing[len(before) // memoryview(part.thing).itemsize :]
        if bytes(part.thing) != before:
            return Irreversible(f'{problem} for good. Pass mode="live".')
    else:
        return Irreversible(f'{problem}, inside TorchScript. Pass mode="live".')
    return TraceError(f"{problem}. Use a tensor or a list instead.")
