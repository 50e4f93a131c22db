"""Temporary replacements of torch's attributes, which threads can begin and end in any order."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from tracesplit import _torch
from tracesplit.ir.randomness import held_during_fork

Patch = tuple[Any, str, Callable[[Any], Any]]
"""The owner, the attribute's name, and a function from what was there to its replacement."""

_LOCK = held_during_fork(threading.Lock())
_ABSENT = object()
_originals: dict[tuple[Any, str], Any] = {}
_in_force: dict[tuple[Any, str], list[Callable[[Any], Any]]] = {}


@contextlib.contextmanager
def patched(patches: tuple[Patch, ...]) -> Iterator[None]:
    with _LOCK:
        for owner, name, patch in patches:
            _originals.setdefault((owner, name), vars(owner).get(name, _ABSENT))
            _in_force.setdefault((owner, name), []).append(patch)
            _install(owner, name)
    try:
        yield
    finally:
        with _LOCK:
            for owner, name, patch in patches:
                _in_force[owner, name].remove(patch)
                _install(owner, name)


def is_patched(table: Any, name: str) -> bool:
    """Whether this name, of a class or among a module's globals, is ever replaced here."""
    return any(name == n and (table is o or table is vars(o)) for o, n in list(_in_force))


def _install(owner: Any, name: str) -> None:
    original, patches = _originals[owner, name], _in_force[owner, name]
    if patches:
        is_apply = (owner, name) == _torch.FUNCTION_APPLY
        current = getattr(owner.__mro__[1], name) if original is _ABSENT else original
        current = _unpatched_apply if is_apply else current
        for patch in dict.fromkeys(patches):
            current = patch(current)
        setattr(owner, name, classmethod(current) if is_apply else current)
        return
    del _originals[owner, name]
    delattr(owner, name) if original is _ABSENT else setattr(owner, name, original)


def _unpatched_apply(function: type, *args: Any, **kwargs: Any) -> Any:
    return _torch.direct_apply(function)(*args, **kwargs)
