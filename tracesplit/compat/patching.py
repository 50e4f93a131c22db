"""Applies the patches of `patch_table.py`, so that only the thread that asked for one sees it.

While any thread has a patch for an attribute, a `_PerThread` object stands in the attribute's
place. That object gives each thread its own replacement, or the original.
"""

import contextlib
import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tracesplit.compat.autograd_graph import direct_apply
from tracesplit.compat.binding import needed
from tracesplit.compat.compilers import is_tracing_with_dynamo
from tracesplit.compat.patch_table import PATCHES, PLACES

Patch = tuple[Any, str, Callable[[Any], Any]]
"""The owner, the attribute's name, and a function from what was there to its replacement."""


def held_during_fork(lock: Any) -> Any:
    """Makes a fork wait for the lock, since no thread of the child process would release it."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock


_LISTED = {place for places in PLACES.values() for place in places}
_BEFORE_MODES = needed("torch._C.DispatchKey.PythonTLSSnapshot")
_LOCK = held_during_fork(threading.Lock())
_ABSENT = object()
_by_thread: dict[int, tuple[Patch, ...]] = {}
_installed: dict[tuple[Any, str], "_PerThread"] = {}
_ever_patched: set[tuple[Any, str]] = set()


class _PerThread:
    """A patched attribute. A class holds this as a descriptor, and a module holds a function."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name
        self.previous = vars(owner).get(name, _ABSENT)
        self.original = inspect.getattr_static(owner, name)
        self.by_thread: dict[int, Any] = {}
        self.function = None if isinstance(owner, type) else self._as_function()

    @property
    def installed(self) -> Any:
        return self.function or self

    def __get__(self, instance: Any, kind: type | None = None) -> Any:
        return self.by_thread.get(threading.get_ident(), self.original).__get__(instance, kind)

    def _as_function(self) -> Callable[..., Any]:
        original, by_thread = self.original, self.by_thread

        @functools.wraps(original)
        def function(*args: Any, **kwargs: Any) -> Any:
            if is_tracing_with_dynamo():
                return original(*args, **kwargs)
            return by_thread.get(threading.get_ident(), original)(*args, **kwargs)

        return function

    def choose(self, patches: list[Callable[[Any], Any]]) -> None:
        """Builds this thread's replacement, with the last patch outermost."""
        is_apply = (self.owner, self.name) in PLACES["function_apply"]
        current = _unpatched_apply if is_apply else self.original
        for patch in patches:
            current = patch(current)
        self.by_thread[threading.get_ident()] = classmethod(current) if is_apply else current

    def remove(self) -> None:
        """Restores the attribute, unless another library has patched it in the meantime."""
        if vars(self.owner).get(self.name) is not self.installed:
            return
        if self.previous is _ABSENT:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.previous)


def patches_for(**replacements: Callable[[Any], Any]) -> tuple[Patch, ...]:
    """Returns the patches for rows of the table. Each keyword is the name of a row."""
    return tuple((*place, wrap) for row, wrap in replacements.items() for place in PLACES[row])


def patches_in_force() -> tuple[Patch, ...]:
    return _by_thread.get(threading.get_ident(), ())


def set_patches(patches: tuple[Patch, ...]) -> None:
    """Makes these the thread's only patches, even if an earlier call was interrupted halfway."""
    thread = threading.get_ident()
    wanted: dict[tuple[Any, str], list[Callable[[Any], Any]]] = {}
    for owner, name, patch in dict.fromkeys(patches):
        wanted.setdefault((owner, name), []).append(patch)
    with _LOCK:
        _by_thread[thread] = patches
        _ever_patched.update(wanted)
        for place, own in wanted.items():
            if place not in _installed:
                assert place in _LISTED, f"The table of patches lacks {place}."
                _installed[place] = _PerThread(*place)
                setattr(*place, _installed[place].installed)
            _installed[place].choose(own)
        for place in _installed.keys() - wanted.keys():
            _installed[place].by_thread.pop(thread, None)
            if not _installed[place].by_thread:
                _installed[place].remove()
                del _installed[place]
        if not patches:
            del _by_thread[thread]


@contextlib.contextmanager
def patched(patches: tuple[Patch, ...], alone: bool = False) -> Iterator[None]:
    """With `alone`, the thread's other patches are lifted meanwhile."""
    before = patches_in_force()
    try:
        set_patches(patches if alone else before + patches)
        yield
    finally:
        set_patches(before)


def is_patched(table: Any, name: str) -> bool:
    """Returns whether this name, in a class or in a module's globals, has ever been patched."""
    return any(name == n and (table is o or table is vars(o)) for o, n in list(_ever_patched))


def _unpatched_apply(function: type, *args: Any, **kwargs: Any) -> Any:
    return direct_apply(function)(*args, **kwargs)


@functools.cache
def wrap_under_modes(row: str, wrapper: Callable[..., Any]) -> torch.library.Library:
    """Makes the row's op call `wrapper(original, *args, **kwargs)` while a dispatch mode is on.

    This is for composite ops, which torch takes apart before any mode sees them. The kernel stays
    registered while the returned library lives, and calls without a mode do not pass through it.
    """
    (name,) = PATCHES[row].attributes
    op = getattr(torch.ops.aten, name).default

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        original = functools.partial(op.redispatch, keys.remove(_BEFORE_MODES))
        return wrapper(original, *args, **kwargs)

    library = torch.library.Library("aten", "IMPL")
    library.impl(op, kernel, _BEFORE_MODES.name, with_keyset=True)
    return library
