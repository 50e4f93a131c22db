"""Compiles a printed trace into a function.

Tracebacks show the printed lines, whose comments name the user's source lines.
"""

import contextlib
import gc
import itertools
import linecache
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

from tracesplit.ir.printer import Listing

_PIECE = 2000
"""Python's compiler takes about 2 KiB for each line, so a longer function is compiled in pieces."""

_serial = itertools.count()


@contextlib.contextmanager
def no_collections() -> Iterator[None]:
    """Pauses Python's collector, which would double the time of making many small objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def load(listing: Listing, name: str) -> Callable[..., Any]:
    filename, lines = f"<tracesplit {name} {next(_serial)}>", listing.text.splitlines(True)
    namespace = dict(listing.namespace)
    end = lines.index("\n") if "\n" in lines else len(lines)  # The functions of loops follow.
    if end <= 2 * _PIECE:
        exec(compile(listing.text, filename, "exec"), namespace)
        function = namespace.pop(name)
    else:
        exec(_compiled(lines[end:], end, filename), namespace)
        function = _in_pieces(lines[:end], namespace, filename)
    linecache.cache[filename] = (len(listing.text), None, lines, filename)
    weakref.finalize(function, linecache.cache.pop, filename, None)
    return function


def _compiled(lines: Sequence[str], skipped: int, filename: str) -> CodeType:
    return compile("\n" * skipped + "".join(lines), filename, "exec")


def _in_pieces(lines: list[str], namespace: dict[str, Any], filename: str) -> Callable[..., Any]:
    """Returns a function that runs the lines piece by piece, with its variables in one dict."""
    parameters = lines[0].partition("(")[2].partition(")")[0].split(", ")
    body = [line.removeprefix("    ") for line in lines[1:]]
    returns = body[-1].startswith("return ")
    if returns:
        body[-1] = body[-1].replace("return", "return__ =", 1)
    pieces = [_compiled_piece(body, part, filename) for part in _parts(body)]

    def stages(variables: dict[str, Any]) -> Iterator[None]:
        for piece in pieces:
            if piece is None:
                yield
            else:
                exec(piece, namespace, variables)

    def function(*args: Any) -> Any:
        variables = dict(zip(parameters, args, strict=True))
        if None in pieces:
            return stages(variables)
        list(stages(variables))
        return variables.get("return__")

    return function


def _parts(body: list[str]) -> Iterator[range]:
    """Splits a body. Each `yield` is a part, and the others end at a `del`, between statements."""
    start = 0
    for number, line in enumerate(body):
        if line == "yield\n":
            yield from (range(start, number), range(number, number + 1))
            start = number + 1
        elif number - start >= _PIECE and line.startswith("del "):
            yield range(start, number + 1)
            start = number + 1
    yield range(start, len(body))


def _compiled_piece(body: list[str], part: range, filename: str) -> CodeType | None:
    lines = body[part.start : part.stop]
    if lines == ["yield\n"]:
        return None
    return _compiled(lines, 0, filename).replace(co_firstlineno=part.start + 2)
