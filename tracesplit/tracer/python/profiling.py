"""Borrows Python's profile hook, and gives it back to the profiler that had it."""

import sys
from collections.abc import Callable
from typing import Any


class ProfileHook:
    """Installs `hook` for a `with` block, if the present hook can be put back afterwards."""

    def __init__(self, hook: Any) -> None:
        self.hook = hook

    def __enter__(self) -> None:
        self.previous: Any = sys.getprofile()
        if can_borrow_hook():
            sys.setprofile(self.hook)

    def __exit__(self, *_: object) -> None:
        if self.previous is None or callable(self.previous):
            sys.setprofile(self.previous)
        elif hasattr(self.previous, "enable"):
            self.previous.enable()  # cProfile installs itself from C.


def can_borrow_hook() -> bool:
    """Returns whether the present hook can be put back. One set from C needs an `enable` method."""
    hook = sys.getprofile()
    return hook is None or callable(hook) or hasattr(hook, "enable")


def without_profiler(function: Callable[..., Any], *args: Any) -> Any:
    """Calls the function with a profiler's hook switched off.

    Python's `profile` checks that calls and returns match, so the hook is removed and put back in
    one frame, and not by a context manager.
    """
    previous = sys.getprofile()
    if not callable(previous):
        return function(*args)
    sys.setprofile(None)
    try:
        return function(*args)
    finally:
        sys.setprofile(previous)
