"""Python's profile hook, borrowed and given back."""

import sys
from typing import Any


class ProfileHook:
    def __init__(self, hook: Any) -> None:
        self.hook = hook

    def __enter__(self) -> None:
        self.previous: Any = sys.getprofile()
        sys.setprofile(self.hook)

    def __exit__(self, *_: object) -> None:
        if self.previous is None or callable(self.previous):
            sys.setprofile(self.previous)
        else:
            self.previous.enable()  # cProfile installs itself from C.
