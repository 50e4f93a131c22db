"""Stand-ins for the built-ins whose arguments say what a program reads.

The profile hook sees the arguments of Python functions only. So these are put into the globals of
the code that runs, where they hide the built-ins until the trace ends. They change nothing.
"""

import sys
from collections.abc import Callable
from typing import Any

SPIES: dict[str, Callable[..., Any]] = {
    "getattr": lambda thing, name, /, *default: getattr(thing, name, *default),
    "hasattr": lambda thing, name, /: hasattr(thing, name),
    "setattr": lambda thing, name, value, /: setattr(thing, name, value),
    "delattr": lambda thing, name, /: delattr(thing, name),
    "vars": lambda *things: vars(*things) if things else sys._getframe(1).f_locals,
    "id": lambda thing, /: id(thing),
    "open": lambda file, mode="r", *args, **kwargs: open(file, mode, *args, **kwargs),  # noqa: SIM115
}
BY_CODE = {id(spy.__code__): name for name, spy in SPIES.items()}
