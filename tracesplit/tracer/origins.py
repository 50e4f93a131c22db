"""Which module and which line of the user's code an op came from."""

import sys
import traceback
from collections.abc import Callable
from types import FrameType

from torch import nn

from tracesplit import _torch
from tracesplit.ir import Origin
from tracesplit.tracer.state.code import Owner, owner_of

PathsOf = Callable[[nn.Module], tuple[str, str] | None]


class Origins:
    def __init__(self, path_of: PathsOf) -> None:
        self.path_of: PathsOf | None = path_of
        self.top: FrameType | None = None
        """The frame that calls the traced function. Frames from there up are not the program's."""
        self.by_node: dict[int, Origin] = {}
        self.in_backward = False
        self.known: dict[Origin, Origin] = {}
        self.paths: dict[int, tuple[str, str]] = {}
        """By the id of a module, which the snapshot keeps alive."""

    def close(self) -> None:
        self.top = self.path_of = None
        self.paths.clear()

    def current(self) -> Origin:
        if self.in_backward:
            return self.by_node.get(_torch.running_node_number() or 0, Origin())
        module, source, fallback = None, "", ""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self.top and (module is None or not source):
            code = frame.f_code
            if code is _torch.MODULE_CALL:
                if module is None and self.path_of is not None:
                    called = frame.f_locals["self"]
                    if module := self.paths.get(id(called)) or self.path_of(called):
                        self.paths[id(called)] = module
            elif not source:
                if owner_of(code.co_filename) is Owner.USER:
                    source = f"{code.co_filename}:{frame.f_lineno}"
                elif not fallback and code.co_name == "forward":
                    fallback = f"{code.co_filename}:{frame.f_lineno}"
            frame = frame.f_back
        path, submodule = module or ("", "")
        origin = Origin(path, source or fallback, submodule)
        return self.known.setdefault(origin, origin)

    def note_node(self) -> None:
        """Autograd has just made the node for the op that is running: its backward is from here."""
        number = _torch.sequence_number() - 1
        if number not in self.by_node:
            self.by_node[number] = self.current()

    @staticmethod
    def of_error(error: BaseException) -> str:
        frames = traceback.extract_tb(error.__traceback__)
        users = [frame for frame in frames if owner_of(frame.filename) is Owner.USER]
        return f" (at {users[-1].filename}:{users[-1].lineno})" if users else ""
