"""Finds the module and the line of the user's code that an op came from."""

import itertools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable
from types import FrameType

from torch import nn

from tracesplit import compat
from tracesplit.ir import Origin
from tracesplit.tracer.python.code import Owner, is_user_code, owner_of

PathsOf = Callable[[nn.Module], tuple[str, str] | None]
"""Returns a module's path, and its path within the outermost module that holds it."""


def modules_in(frames: Iterable[tuple[FrameType, int]]) -> list[nn.Module]:
    """Returns the modules whose calls are among these frames."""
    calls = (frame.f_locals for frame, _ in frames if frame.f_code is compat.MODULE_CALL)
    return [names["self"] for names in calls if "self" in names]


class Origins:
    def __init__(self, path_of: PathsOf) -> None:
        self.path_of: PathsOf | None = path_of
        self.top: FrameType | None = None
        """The frame that calls the traced function. Frames from there up are not the program's."""
        self.by_node: dict[int, Origin] = {}
        """The origin of each autograd node, by its sequence number. Backward ops inherit it."""
        self.modules_at: dict[str, weakref.WeakSet[nn.Module]] = {}
        """The modules that were running at each line which read a size or a tensor's value."""
        self.in_backward = False
        self.known: dict[Origin, Origin] = {}
        self.paths: dict[int, tuple[str, str]] = {}
        """The results of `path_of`, by the id of the module, which the snapshot keeps alive."""

    def close(self) -> None:
        self.top = self.path_of = None
        self.paths.clear()

    def current(self) -> Origin:
        if self.in_backward:
            return self.by_node.get(compat.running_node_number() or 0, Origin())
        module, source, fallback = None, "", ""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self.top and (module is None or not source):
            code = frame.f_code
            if code is compat.MODULE_CALL:
                if module is None and self.path_of is not None:
                    called = frame.f_locals["self"]
                    if module := self.paths.get(id(called)) or self.path_of(called):
                        self.paths[id(called)] = module
            elif not source:
                if is_user_code(code):
                    source = f"{code.co_filename}:{frame.f_lineno}"
                elif not fallback and code.co_name == "forward":
                    fallback = f"{code.co_filename}:{frame.f_lineno}"
            frame = frame.f_back
        path, submodule = module or ("", "")
        origin = Origin(path, source or fallback, submodule)
        return self.known.setdefault(origin, origin)

    def built_in_node(self) -> int | None:
        """Returns the number of the autograd node that is running, unless it is in Python."""
        is_built_in = self.in_backward and not isinstance(compat.running_node(), compat.CustomNode)
        return compat.running_node_number() if is_built_in else None

    def note_modules(self) -> str:
        """Notes which modules are running, and returns the user's current line."""
        source, frames = self.current().source, traceback.walk_stack(sys._getframe())
        own = itertools.takewhile(lambda each: each[0] is not self.top, frames)
        self.modules_at.setdefault(source, weakref.WeakSet()).update(modules_in(own))
        return source

    def note_node(self) -> None:
        """Notes the current origin for the running op's autograd node, which has just been made."""
        number = compat.sequence_number() - 1
        if number not in self.by_node:
            self.by_node[number] = self.current()

    @staticmethod
    def of_error(error: BaseException) -> str:
        """Returns the user's line that raised the error, as a suffix for a message."""
        frames = traceback.extract_tb(error.__traceback__)
        users = [frame for frame in frames if owner_of(frame.filename) is Owner.USER]
        return f" (at {users[-1].filename}:{users[-1].lineno})" if users else ""
