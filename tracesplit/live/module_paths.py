"""The paths of a live call's modules, as patterns and reports spell them."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn


class ModulePaths:
    def __init__(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self.paths: dict[nn.Module, tuple[str, str]] = {}
        named = ("", getattr(function, "__self__", function)), *_variables(function, args, kwargs)
        self.roots = [(name, thing) for name, thing in named if isinstance(thing, nn.Module)]
        """The modules that have yet to be walked. Most steps ask for no path."""

    def all(self) -> Iterable[tuple[str, str]]:
        for variable, root in self.roots:
            for path, module in () if root in self.paths else root.named_modules():
                self.paths.setdefault(module, (".".join(filter(None, (variable, path))), path))
        self.roots.clear()
        return self.paths.values()

    def path_of(self, module: nn.Module) -> tuple[str, str]:
        """Returns the path with, and without, the variable that holds the outermost module."""
        if module not in self.paths:
            self.roots.append(("", module))
            self.all()
        return self.paths[module]


def _variables(function: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields the function's arguments, closure and globals by name, and what they hold directly."""
    found = dict(kwargs)
    plain = getattr(function, "__func__", function)
    if inspect.isfunction(plain):
        code = plain.__code__
        given = (function.__self__, *args) if inspect.ismethod(function) else args
        found |= zip(code.co_varnames[: code.co_argcount], given, strict=False)
        for name, cell in zip(code.co_freevars, plain.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                found[name] = cell.cell_contents
        found |= {n: plain.__globals__[n] for n in code.co_names if n in plain.__globals__}
    for name, thing in found.items():
        yield name, thing
        if type(thing) in (list, tuple) and thing and isinstance(thing[0], nn.Module):
            yield from ((f"{name}.{index}", item) for index, item in enumerate(thing))
        elif name == "self" and not isinstance(thing, nn.Module):
            yield from getattr(thing, "__dict__", {}).items()
