"""Reads and replaces functions under `functools.lru_cache`, for `tracer/caches.py`."""

import types
from typing import Any

from tracesplit.tracer.python import effects, objects
from tracesplit.tracer.python.effects import Template
from tracesplit.tracer.python.nodes import Edge, read
from tracesplit.tracer.python.objects import MISSING
from tracesplit.tracer.python.profiling import ProfileHook

DESCRIPTORS = (staticmethod, classmethod, property)


class EntryCheck:
    """A guard's check that the real cache still gives the result that the trace has."""

    def __init__(self, cache: Any, is_stored: bool, call: Template, result: Template) -> None:
        self.cache, self.is_stored, self.call, self.result = cache, is_stored, call, result
        self.misses = cache.cache_info().misses

    def __call__(self, bound: list[Any]) -> bool:
        args, kwargs = self.call(bound, [], {})
        # The function may run here only if it was traced, and so proved pure. A stored entry is
        # also safe to look up directly if the cache has had no miss since the last check.
        is_safe = not self.is_stored or self.cache.cache_info().misses == self.misses > 0
        entry = self.cache(*args, **kwargs) if is_safe else cached_entry(self.cache, args, kwargs)
        if entry is MISSING:
            return False
        self.misses = self.cache.cache_info().misses
        return not objects.differs(entry, self.result(bound, [], {}))


class _Missed(Exception):
    pass


def cached_entry(cache: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Returns what the cache holds for these arguments, or MISSING.

    `lru_cache` has no way to look without filling. So on a miss, a profile hook stops the cached
    function before its first line.
    """

    def stop(frame: types.FrameType, event: str, _: Any) -> None:
        is_from_cache = (
            event == "call" and frame.f_back and frame.f_back.f_code is cached_entry.__code__
        )
        if is_from_cache and frame.f_code.co_name not in ("__hash__", "__eq__", "__exit__"):
            raise _Missed

    try:
        with ProfileHook(stop):
            return cache(*args, **kwargs)
    except _Missed:
        return MISSING


def replace_cache(edge: Edge, old: Any, new: Any) -> None:
    """Puts `new` where the edge found `old`, unless the program has put something else there."""
    part = edge.part
    if read(part.kind, part.thing).get(edge.key) is not old:
        return
    if type(part.thing) is property:
        property.__init__(part.thing, new, part.thing.fset, part.thing.fdel)
    elif type(part.thing) in DESCRIPTORS:
        part.thing.__init__(new)
    else:
        effects.put(part, edge.key, new)
