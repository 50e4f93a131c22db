"""Which functions written in C a traced program may call.

No hook sees what such a function reads or changes. So the tracer accepts the ones that are known
to depend on their arguments alone, and refuses all others.
"""

import io
import random
import sys
import threading
from typing import Any

_PURE_MODULES = frozenset(
    {"builtins", "torch", "numpy", "math", "cmath", "_operator", "operator", "itertools", "types"}
    | {"_functools", "functools", "collections", "_collections", "_heapq", "_bisect", "array"}
    | {"re", "_sre", "_string", "_codecs", "unicodedata", "_json", "_struct", "binascii", "zlib"}
    | {"_hashlib", "_md5", "_sha1", "_sha2", "_sha256", "_blake2", "_statistics", "_typing"}
    | {"_abc", "_weakref", "weakref", "_warnings", "_contextvars", "sys", "gc", "_stat", "_ast"}
    | {"_multiprocessing"}  # Its locks are allowed. Sending data is refused before it gets here.
    | {"_thread", "time", "datetime", "_datetime", "_io", "io", "_imp", "decimal", "_ctypes"}
)
"""The modules whose functions are accepted, except for those that `why_refused` singles out. The
objects of these modules are watched in other ways.
"""
_PURE_FUNCTIONS = frozenset({"fspath", "getpid", "cpu_count", "_path_normpath"})
_CLOCKS = frozenset(
    {"now", "utcnow", "today", "localtime", "gmtime", "ctime", "asctime", "strftime"}
    | {
        clock + unit
        for clock in ("time", "perf_counter", "monotonic", "process_time", "thread_time")
        for unit in ("", "_ns")
    }
    | {"clock_gettime", "clock_gettime_ns"}
)
_FILE_FUNCTIONS = frozenset({"open", "open_code", "input", "fromfile", "tofile", "dump"})

LOCKS = (type(threading.Lock()), type(threading.RLock()))
USES_FILE = "The program uses the file system. Do that outside the compiled function"
DRAWS = (
    "The program draws from Python's `random`, and a trace would repeat that draw for ever. "
    "Use torch's random functions, or pass the number in as an argument"
)


def package_of(function: Any) -> str:
    """Returns the top-level package that defines a built-in function or method."""
    subject = getattr(function, "__self__", None)
    if not (module := getattr(function, "__module__", None)):
        kind = subject if isinstance(subject, type) else type(subject)
        owners = (base for base in kind.__mro__ if function.__name__ in vars(base))
        module = next(owners, object).__module__
    return str(module).partition(".")[0]


def why_refused(function: Any) -> str:
    """Returns why a trace cannot stand for a call of this function, or "" if it can."""
    subject, name = getattr(function, "__self__", None), function.__name__
    package = package_of(function)
    if isinstance(subject, random.Random) or name == "urandom":
        return DRAWS
    if name in _CLOCKS and getattr(subject, "__name__", "") in ("time", "datetime", "date"):
        return "The program reads the clock. Read it outside the compiled function"
    if isinstance(subject, io.IOBase):
        is_in_memory = isinstance(subject, io.StringIO | io.BytesIO)
        return "" if is_in_memory or is_console(subject) else USES_FILE
    if name == "set_flush_denormal":
        return "The program sets how denormal numbers are handled. Set that outside the call"
    if name in _PURE_FUNCTIONS:
        return ""
    if package in ("posix", "nt") or (name in _FILE_FUNCTIONS and package != "torch"):
        return USES_FILE
    if package in _PURE_MODULES:
        return ""
    return (
        f"The program calls {package}.{name}, which is written in C, so a trace cannot tell what "
        "it reads or changes. Call it outside the compiled function, and pass in the result"
    )


def is_console(stream: Any) -> bool:
    """Returns whether this is stdout or stderr. Printing is allowed, and happens while tracing."""
    consoles = sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__
    return any(stream is each or stream is getattr(each, "buffer", None) for each in consoles)
