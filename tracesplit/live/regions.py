"""Custom Functions and custom ops, whose kernels may write where no dispatch mode sees.

The ops inside are watched for their memory, and never rerun. The whole is rerun as one op only if
`recompute` names it.
"""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tracesplit import _torch
from tracesplit.ir import Layout, Op, Value
from tracesplit.ir.randomness import default_generator, preserved
from tracesplit.ir.trees import leaves, map_arguments, map_leaves
from tracesplit.kernels.devices import CPU
from tracesplit.kernels.needs import Need, storages_of
from tracesplit.live.habits import Habits
from tracesplit.live.log import Cell, Entry
from tracesplit.live.recorder import Recorder, Rerun, only_values
from tracesplit.live.room import Room
from tracesplit.live.store import Store
from tracesplit.tracer.origins import Origins

FUNCTION = "a custom Function may call raw kernels or have effects"


class Inside(NamedTuple):
    cause: str
    only_reads: bool
    """Pointers that are taken here are not written through, but for those to new tensors."""


class Watcher(Protocol):
    """What is used here of the dispatch mode."""

    recorder: Recorder
    store: Store
    room: Room
    origins: Origins
    inside: Inside | None
    results: list[weakref.ref[Tensor]]

    def run(self, func: Any, habits: Habits, args: Any, kwargs: dict[str, Any]) -> Any: ...

    def adopt_any(
        self, results: list[Tensor], operands: list[Tensor], made: list[Cell]
    ) -> None: ...

    def has_hooks_on_top(self) -> bool: ...


class Again:
    """Calls a Function or an op as it was first called: same random numbers, autocast and flags."""

    def __init__(self, target: Any, tensors: list[Tensor]) -> None:
        self.__wrapped__, self.__name__ = target, target.__name__
        devices = list({CPU, *(tensor.device for tensor in tensors)})
        self.generators = [default_generator(device) for device in devices]
        self.states = [generator.clone_state() for generator in self.generators]
        kinds = [d.type for d in devices if torch.amp.is_autocast_available(d.type)]
        self.casts = [(k, torch.get_autocast_dtype(k), torch.is_autocast_enabled(k)) for k in kinds]
        # A weight goes in as itself, since a Function may read its class and its attributes.
        self.forms = [t if isinstance(t, torch.nn.Parameter) else t.requires_grad for t in tensors]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forms, target = iter(self.forms), self.__wrapped__

        def restored(tensor: Tensor) -> Tensor:
            form = next(forms)
            return tensor.detach().requires_grad_(form) if isinstance(form, bool) else form

        args, kwargs = map_arguments(restored, args, kwargs, Tensor)
        with contextlib.ExitStack() as stack, preserved(self.generators), torch.no_grad():
            for kind, dtype, enabled in self.casts:
                stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            for generator, state in zip(self.generators, self.states, strict=True):
                generator.set_state(state.get_state())
            return getattr(target, "apply" if isinstance(target, type) else "__call__")(
                *args, **kwargs
            )


@contextlib.contextmanager
def inside(watcher: Watcher, state: Inside) -> Iterator[None]:
    outer, watcher.inside = watcher.inside, state
    try:
        yield
    finally:
        watcher.inside = outer


def custom_op(watcher: Watcher, func: Any, habits: Habits, args: Any, kwargs: Any) -> Any:
    tensors = leaves((args, tuple(kwargs.values())), Tensor)
    is_plain = tensors and all(map(_torch.is_ordinary, tensors))
    if not is_plain or habits.writes_all or _torch.schema(func).is_mutable:
        return watcher.run(func, habits, args, kwargs)

    def run() -> Any:
        with _torch.dispatch_mode(watcher):
            return _torch.call_below_modes(func, tensors, args, kwargs)

    return _as_one_op(watcher, func, run, (args, kwargs), Inside(habits.pinned, True))


def control_flow(watcher: Watcher, func: Any, habits: Habits, args: Any, kwargs: Any) -> Any:
    """Torch runs a branch or a loop's body with no mode on, so the watcher goes in with it."""

    def watched(body: Callable[..., Any]) -> Callable[..., Any]:
        def run(*operands: Any) -> Any:
            with _torch.dispatch_mode(watcher):
                return body(*operands)

        return run

    if watcher.room.limits.budget is not None:
        watcher.room.limits.history.warn(
            func,
            f"torch.{func.__name__} copies its operands out of sight, so the step may exceed the "
            "budget by their size. In a live call, plain Python control flow does the same job.",
        )
    run = functools.partial(func, *(watched(a) if callable(a) else a for a in args), **kwargs)
    return _as_one_op(watcher, func, run, (args, kwargs), Inside(habits.pinned, False))


def function(
    watcher: Watcher, apply: Callable[..., Any], kind: type, args: Any, kwargs: Any
) -> Any:
    def run() -> Any:
        # Saved-tensor hooks give `ctx.saved_tensors` back without class and attributes.
        is_special = any(
            type(t) not in (Tensor, torch.nn.Parameter) or vars(t) for t in leaves(args, Tensor)
        )
        only_reads = watcher.inside is not None and watcher.inside.only_reads
        if is_special and watcher.has_hooks_on_top() and not only_reads:
            with _torch.without_top_saved_tensor_hooks():
                return apply(kind, *args, **kwargs)
        return apply(kind, *args, **kwargs)

    if _torch.wraps_custom_op(kind):
        return run()
    return _as_one_op(watcher, kind, run, (args, kwargs), Inside(FUNCTION, False))


def _as_one_op(
    watcher: Watcher, target: Any, run: Callable[[], Any], call: Any, state: Inside
) -> Any:
    recorder, store, options = watcher.recorder, watcher.store, watcher.recorder.options
    tensors = leaves((call[0], tuple(call[1].values())), Tensor)
    with store.lock, _torch.no_torch_function():
        origin = recorder.origin = watcher.origins.current()
        bare, op = Op(target, (), origin=origin), None
        reads: dict[Value, Cell] = {}
        recorder.is_named(bare, options.save)
        is_outermost = watcher.inside is None and not watcher.origins.in_backward
        is_named = is_outermost and recorder.is_named(bare, options.recompute)
        if is_named and recorder.is_stable(tensors):
            like = [Value("", Layout.of(tensor), 0).whole for tensor in tensors]
            op, reads = recorder.draft(Again(target, tensors), call[0], call[1], like)
            for cell in reads.values():
                store.hold(cell) if not cell.can_rebuild else None
        versions = [0 if t.is_inference() else _torch.version(t) for t in tensors]
        first, switches = len(store.log.entries), _torch.numeric_switches(False)
    only_reads = state.only_reads or is_named or bool(watcher.inside and watcher.inside.only_reads)
    with inside(watcher, state._replace(only_reads=only_reads)):
        returned = run()
    with store.lock, _torch.no_torch_function():
        results, recorder.origin = leaves(returned, Tensor), origin
        if not watcher.origins.in_backward:
            watcher.results += map(weakref.ref, results)
            watcher.origins.by_node.setdefault(_node_of(results), origin)
        given = {id(storage) for storage in storages_of(results)}
        for tensor, version in zip(tensors, versions, strict=True):
            is_dirty = not tensor.is_inference() and _torch.version(tensor) != version
            for storage in storages_of([tensor]):
                if is_dirty or id(storage) in given:
                    op = None
                    recorder.was_changed(storage, state.cause, is_dirty)
        store.sweep()
        unseen: list[Cell] = []
        watcher.adopt_any(results, tensors, unseen)
        if unseen:
            need = Need(bare, unseen[0].device, is_measured=True)
            number = recorder.append(Entry(need, origin, (), tuple(unseen), state.cause))
            watcher.room.count(number, 0, had_room=True)
        if op is not None and all(map(_torch.is_ordinary, results)):
            _record(watcher, Rerun(op, switches), tuple(reads.values()), returned, first)
    return returned


def _node_of(results: list[Tensor]) -> int:
    return next((_torch.node_number(t.grad_fn) for t in results if t.grad_fn is not None), -1)


def _record(
    watcher: Watcher, rerun: Rerun, reads: tuple[Cell, ...], returned: Any, first: int
) -> None:
    """Makes the results that were allocated since entry `first` those of one op."""
    store, entries = watcher.store, watcher.store.log.entries
    made: list[Cell] = []
    is_there = functools.partial(_is_there, store)
    if not all(map(is_there, reads)):
        return

    def result(tensor: Tensor) -> Value | None:
        inner = store.cell_of(tensor.untyped_storage())
        if inner is None or inner.maker < first or inner in made:
            return None
        made.append(store.supersede(inner, len(entries)))
        return made[-1].value

    rerun.op.results = only_values(map_leaves(result, returned, Tensor))
    if made:
        time = sum(entry.need.time for entry in entries[first:])
        bare = Op(inspect.unwrap(rerun.op.target), ())
        need = Need(bare, made[0].device, time=time, is_measured=True)
        watcher.recorder.record(Entry(need, rerun.op.origin, reads, tuple(made), ""), rerun)


def _is_there(store: Store, cell: Cell) -> bool:
    return cell.successor is None and (cell in store.inputs or store.storage_of(cell) is not None)
