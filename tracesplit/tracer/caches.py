"""Traces through functions under `functools.lru_cache`, whose entries cannot be undone.

While a call is traced, a shim takes the place of each cache that the program can reach. The shim
never lets a symbol or a hollow tensor into the real cache. On later calls the guard looks up the
same arguments in the real cache, so it notices an entry that has been cleared, or has gone stale.
"""

import functools
import types
from typing import Any, NamedTuple

import torch

from tracesplit.errors import ColdCache, TraceError
from tracesplit.ir import Op
from tracesplit.ir.dataflow import needed_for
from tracesplit.ir.operators import family
from tracesplit.tracer.hollow import Hollow, active
from tracesplit.tracer.python import effects, objects
from tracesplit.tracer.python.code import is_installed, is_user_class, is_user_code
from tracesplit.tracer.python.guards import GuardCheck
from tracesplit.tracer.python.lru_caches import DESCRIPTORS, EntryCheck, cached_entry, replace_cache
from tracesplit.tracer.python.name_usage import usage_of
from tracesplit.tracer.python.nodes import Edge, Kind
from tracesplit.tracer.python.objects import MISSING
from tracesplit.tracer.python.observer import Observer
from tracesplit.tracer.python.profiling import ProfileHook
from tracesplit.tracer.python.shims import SHIMS
from tracesplit.tracer.recording.recorder import Recorder
from tracesplit.tracer.symbols.floats import Real
from tracesplit.tracer.symbols.integers import Integer, from_torch
from tracesplit.tracer.templates import TemplateEncoder


class _CacheShim:
    def __init__(self, caches: "CacheShims", cache: Any, path: str) -> None:
        self._caches, self._cache, self._path = caches, cache, path
        self.__doc__ = cache.__doc__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if active.recorder is not self._caches.recorder:
            return self._cache(*args, **kwargs)
        return self._caches.call(self._cache, self._path, args, kwargs)

    def __get__(self, instance: Any, kind: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name in ("cache_clear", "cache_info") and active.recorder is self._caches.recorder:
            self._caches.recorder.refuse(f"The program calls {self._path}.{name}()")
        return getattr(self._cache, name)


class _Use(NamedTuple):
    """One distinct call of a cached function."""

    cache: Any
    path: str
    call: tuple[tuple[Any, ...], dict[str, Any]]
    result: Any
    is_stored: bool
    """Whether the result is an entry of the real cache."""


class CacheShims:
    def __init__(self, recorder: Recorder, observer: Observer) -> None:
        self.recorder, self.observer, self.snapshot = recorder, observer, observer.snapshot
        self.seen = 0
        self.shims: dict[Any, _CacheShim] = {}
        self.places: list[Edge] = []
        self.unshimmed: dict[Any, tuple[str, Any]] = {}
        """The caches in places that cannot be written, each with its path and its statistics."""
        self.uses: dict[Any, _Use] = {}
        self.constants: list[tuple[_Use, list[Any]]] = []
        """The uses whose tensors the trace computes itself, each with those tensors' values."""

    def catch_up(self) -> None:
        """Replaces the caches that are new in the snapshot, before any code has called them."""
        edges, self.seen = self.snapshot.edges[self.seen :], len(self.snapshot.edges)
        for edge in edges:
            if type(cache := edge.thing) is objects.LRU_CACHE:
                self.recorder.caches.add(cache)
                code = getattr(cache.__wrapped__, "__code__", None)
                if code is None or is_user_code(code):
                    self._replace(edge)

    def _replace(self, edge: Edge) -> None:
        cache, part = edge.thing, edge.part
        is_field = part.kind in (Kind.FIELDS, Kind.REFERENT) and type(part.thing) not in DESCRIPTORS
        if is_field or isinstance(part.thing, tuple | set | frozenset):
            self.unshimmed[cache] = edge.path, cache.cache_info()
            return
        shim = self.shims.setdefault(cache, _CacheShim(self, cache, edge.path))
        self.snapshot.note_shim(edge, shim)
        self.places.append(edge)
        replace_cache(edge, cache, shim)

    def close(self) -> None:
        """Puts the real caches back. A shim that the program has kept then just calls its cache."""
        for edge in self.places:
            replace_cache(edge, self.shims[edge.thing], edge.thing)
        for shim in self.shims.values():
            shim._caches = _CLOSED

    def call(self, cache: Any, path: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Returns the result of a cached function, from the real cache or by tracing it."""
        with self.recorder.working():
            is_traced = _holds((args, kwargs), Integer | Real | Hollow)
        is_typed = cache.cache_parameters()["typed"]
        key = cache, _key((args, tuple(kwargs.items())), is_typed)
        if key not in self.uses:
            with self.recorder.working():
                result = MISSING if is_traced else cached_entry(cache, args, kwargs)
            use = _Use(cache, path, (args, kwargs), result, True)
            self.uses[key] = use = self._computed(use, is_traced) if result is MISSING else use
            if use.is_stored:
                shown = ", ".join(repr(arg) if objects.is_value(arg) else "..." for arg in args)
                with ProfileHook(None):
                    self.observer.hold(use.result, f"{path}({shown})")
            if cache in self.unshimmed:
                self.unshimmed[cache] = path, cache.cache_info()
        return self.uses[key].result

    def _computed(self, use: _Use, is_traced: bool) -> _Use:
        """Traces the function. If it proves pure, it runs once more, to fill the real cache."""
        recorder, (args, kwargs), first = self.recorder, use.call, len(self.recorder.ops)
        with recorder.working():
            before = effects.changes(self.snapshot)
        try:
            use = use._replace(result=use.cache.__wrapped__(*args, **kwargs), is_stored=False)
        except TraceError as error:  # A live call will fill the cache, and a later trace use that.
            if error is recorder.refusal and not is_traced:
                recorder.refusal = ColdCache(str(error))
            raise
        with recorder.working():
            if place := effects.first_difference(before, effects.changes(self.snapshot)):
                recorder.refuse(f"{use.path} changes {place} as it fills its cache", ColdCache)
            if _holds(use.call, Hollow):  # In eager too, no later call finds this entry.
                return use
            if len(recorder.ops) > first or _holds(use.result, Hollow):
                self._recompute(use, first)
            elif not is_traced and not _holds(use.result, Integer | Real):
                return use._replace(result=use.cache(*args, **kwargs), is_stored=True)
            elif not _is_data(use.result):
                recorder.refuse(f"{use.path} caches an object that depends on a size")
        return use

    def _recompute(self, use: _Use, first: int) -> None:
        """Lets the trace compute a cached tensor on each call, or refuses if it is no constant.

        The function's ops start at index `first`.
        """
        recorder = self.recorder
        tensors = objects.instances_in(use.result, Hollow)
        values = [recorder.slot(tensor).value for tensor in tensors]
        inputs = recorder.inputs.by_real.values()
        given = {value for each in inputs if not each.is_literal for value in each.values}
        ops = [*recorder.ops[first:], *needed_for(recorder.ops, values)]
        is_derived = not given.isdisjoint([*values, *(value for op in ops for value in op.reads)])
        is_random = any(op.generator is not None for op in ops)
        if is_derived or is_random or any(tensor.requires_grad for tensor in tensors):
            recorder.refuse(
                f"{use.path} caches a tensor that is random, trained or made from other tensors. "
                "Call it once before the compiled function, or pass its result in",
                ColdCache,
            )
        is_fixed = _is_data(use.call) and _reads_no_state(use.cache.__wrapped__, set())
        is_fixed &= not any(map(_may_depend_on_autocast, ops))
        if recorder.may_go_live and (not is_fixed or use.cache.cache_info().currsize):
            recorder.refuse(f"{use.path} has yet to cache a tensor for these arguments", ColdCache)
        self.constants.append((use, values))

    def checks(self, encoder: TemplateEncoder, escaping: list[torch.Tensor]) -> list[GuardCheck]:
        """Returns the guard's checks. The call returns or stores the tensors in `escaping`."""
        recorder, checks = self.recorder, []
        left = {recorder.slot(tensor).value for tensor in escaping if type(tensor) is Hollow}
        for cache, (path, statistics) in self.unshimmed.items():
            if cache.cache_info() != statistics:
                recorder.refuse(f"A trace cannot watch the cache {path}. Call it by its name")
        for use, values in self.constants:
            now = [recorder.slot(t).value for t in objects.instances_in(use.result, Hollow)]
            if now != values or not left.isdisjoint(values):
                problem = f"The program changes, returns or stores a tensor that {use.path} caches"
                recorder.refuse(problem, ColdCache)
            if recorder.may_go_live:
                checks.append(
                    GuardCheck(functools.partial(_is_empty, use.cache), f"{use.path} is warm")
                )
        recomputed = {id(use) for use, _ in self.constants}
        for use in self.uses.values():
            if id(use) not in recomputed and not _holds(use.call, Hollow):
                call, result = encoder.encode(use.call), encoder.encode(use.result)
                check = EntryCheck(use.cache, use.is_stored, call, result)
                checks.append(GuardCheck(check, f"the entry in the cache {use.path} changed"))
        return checks


_CLOSED: Any = types.SimpleNamespace(recorder=MISSING)


def _may_depend_on_autocast(op: Op) -> bool:
    """Returns whether the op's result may differ under another autocast setting.

    Eager keeps an entry as the first call made it, whatever autocast later calls run under.
    Autocast changes ops on 16-bit floats, and products of two tensors. It may have turned such a
    product into any op, as `einsum` does.
    """
    floats = [view.layout for view in op.operands if view.layout.is_float]
    is_product = sum(bool(each.shape) for each in floats) > 1 and family(op) not in ("cat", "stack")
    return is_product or any(each.dtype.itemsize == 2 for each in floats)


def _is_empty(cache: Any, bound: list[Any]) -> bool:
    return not cache.cache_info().currsize


def _holds(thing: Any, kind: Any) -> bool:
    if type(thing) in (tuple, list, dict, torch.Size):
        return any(_holds(item, kind) for item in objects.items(thing).values())
    return not isinstance(thing, torch.nn.Module) and bool(objects.instances_in(thing, kind, 2))


def _is_data(thing: Any) -> bool:
    if type(thing) in (tuple, list, dict, torch.Size):
        return all(map(_is_data, objects.items(thing).values()))
    return type(thing) is Integer or objects.is_value(thing)


def _key(thing: Any, is_typed: bool) -> Any:
    """Returns a key for arguments. Hashing a symbol would pin it, so its formula is used."""
    if type(thing) in (tuple, torch.Size):
        return tuple(_key(item, is_typed) for item in thing)
    if type(thing) is Integer:
        return Integer, repr(from_torch(thing))
    kind = type(thing) if is_typed else None
    return kind, id(thing) if isinstance(thing, torch.Tensor) else thing


def _is_library(thing: Any) -> bool:
    if isinstance(thing, types.ModuleType):
        return is_installed(thing)
    is_shim = any(thing is shim for shim in SHIMS.values())
    return is_shim or (
        not is_user_class(thing) if isinstance(thing, type) else objects.is_opaque(thing)
    )


def _reads_no_state(function: Any, seen: set[Any]) -> bool:
    """Returns whether the function's globals and cells are all libraries, or functions like it."""
    function = function._cache if type(function) is _CacheShim else function
    function = function.__wrapped__ if type(function) is objects.LRU_CACHE else function
    if not isinstance(function, types.FunctionType) or objects.is_opaque(function):
        return _is_library(function)
    if function in seen:
        return True
    seen.add(function)
    codes, named = [function.__code__], list(objects.cells(function).values())
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
        table = function.__globals__
        named += [table[name] for name in usage_of(code).globals if name in table]
    return all(_reads_no_state(each, seen) for each in named)
