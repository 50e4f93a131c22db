"""Python's profile hook, borrowed and given back."""

import sys
from collections.abc import Callable
from typing import Any


class ProfileHook:
    def __init__(self, hook: Any) -> None:
        self.hook = hook

    def __enter__(self) -> None:
        self.previous: Any = sys.getprofile()
        if can_borrow():
            sys.setprofile(self.hook)

    def __exit__(self, *_: object) -> None:
        if self.previous is None or callable(self.previous):
            sys.setprofile(self.previous)
        elif hasattr(self.previous, "enable"):
            self.previous.enable()  # cProfile installs itself from C.


def can_borrow() -> bool:
    """A hook that was installed from C cannot be put back, unless its owner has a method for it."""
    hook = sys.getprofile()
    return hook is None or callable(hook) or hasattr(hook, "enable")


def without_profiler(function: Callable[..., Any], *args: Any) -> Any:
    """Python's `profile` checks that calls and returns match, so this is all in one frame."""
    previous = sys.getprofile()
    if not callable(previous):
        return function(*args)
    sys.setprofile(None)
    try:
        return function(*args)
    finally:
        sys.setprofile(previous)
