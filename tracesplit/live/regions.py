"""Custom Functions and custom ops, whose kernels may write where no dispatch mode can see.

The ops inside such code are watched for their memory. They are rerun one by one only in a Function
that has been seen to use no raw kernel. The whole is rerun as one op if `recompute` names it, or if
it is a pure custom op.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from tracesplit import compat
from tracesplit.ir import Layout, Op, Value, leaves
from tracesplit.ir.randomness import default_generator, preserved
from tracesplit.ir.trees import map_arguments
from tracesplit.kernels import custom_ops
from tracesplit.kernels.checksums import counter_of
from tracesplit.kernels.devices import CPU
from tracesplit.kernels.facts import FACTS
from tracesplit.kernels.op_memory import OpMemory
from tracesplit.kernels.storages import layout_of, storages_of
from tracesplit.kernels.traits import OpTraits
from tracesplit.live.log import FUNCTION, Entry, StorageVersion
from tracesplit.live.pending_op import with_slots
from tracesplit.live.reruns import Rerun

if TYPE_CHECKING:
    from tracesplit.live.watcher import OpWatcher


class Inside(NamedTuple):
    """The code that is running, and the reason why its ops are pinned, if they are."""

    cause: str
    only_reads: bool
    """Whether raw pointers taken here are only read, apart from those to new tensors."""


class RepeatedCall:
    """Calls a Function or an op again, with the first call's random state and autocast."""

    def __init__(self, watcher: OpWatcher, target: Any, tensors: list[Tensor]) -> None:
        self.watcher, self.target = weakref.ref(watcher), target
        devices = list({CPU, *(tensor.device for tensor in tensors)})
        self.generators = [default_generator(device) for device in devices]
        self.states = [generator.clone_state() for generator in self.generators]
        kinds = [d.type for d in devices if torch.amp.is_autocast_available(d.type)]
        self.casts = [(k, torch.get_autocast_dtype(k), torch.is_autocast_enabled(k)) for k in kinds]
        # A weight goes in as itself, since a Function may read its class and its attributes.
        self.forms = [t if isinstance(t, torch.nn.Parameter) else t.requires_grad for t in tensors]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forms, target, watcher = iter(self.forms), self.target, self.watcher()
        run = getattr(target, "apply" if isinstance(target, type) else "__call__")
        assert watcher is not None

        def restored(tensor: Tensor) -> Tensor:
            form = next(forms)
            return tensor.detach().requires_grad_(form) if isinstance(form, bool) else form

        with contextlib.ExitStack() as stack, preserved(self.generators), torch.no_grad():
            stack.enter_context(inside(watcher, Inside(FUNCTION, True)))
            stack.enter_context(compat.no_dispatch_modes())
            args, kwargs = map_arguments(restored, args, kwargs, Tensor)
            for kind, dtype, enabled in self.casts:
                stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            for generator, state in zip(self.generators, self.states, strict=True):
                generator.set_state(state.get_state())
            with compat.dispatch_mode(watcher):
                return run(*args, **kwargs)


@contextlib.contextmanager
def inside(watcher: OpWatcher, state: Inside) -> Iterator[None]:
    outer, watcher.inside = watcher.inside, state
    try:
        yield
    finally:
        watcher.inside = outer


def _is_recorded(watcher: OpWatcher) -> bool:
    """Returns whether an op that runs now could be rerun."""
    is_pinned = watcher.inside.cause if watcher.inside else compat.in_custom_forward()
    return watcher.recorder.may_drop and not (is_pinned or watcher.origins.in_backward)


def custom_op(watcher: OpWatcher, func: Any, traits: OpTraits, args: Any, kwargs: Any) -> Any:
    tensors = leaves((args, tuple(kwargs.values())), Tensor)
    is_plain = tensors and all(map(compat.is_ordinary, tensors))
    if not is_plain or traits.may_write:
        watcher.recorder.raw_accesses += 1
        return watcher.run(func, traits, args, kwargs)

    def run() -> Any:
        with compat.dispatch_mode(watcher):
            return compat.call_below_modes(func, tensors, args, kwargs)

    state, is_pure = Inside(traits.why_pinned_live, True), None
    if watcher.recorder.may_drop and not watcher.origins.in_backward:
        views = map_arguments(lambda t: Value("", Layout.of(t), 0).whole, args, kwargs, Tensor)
        op = Op(func, *views)
        if custom_ops.purity(op) is None and not (watcher.inside and watcher.inside.cause):
            custom_ops.note_purity(op, False)
            with (
                inside(watcher, state),
                compat.dispatch_mode(watcher),
                contextlib.suppress(Exception),
            ):
                custom_ops.examine(op, tensors)
        is_pure = custom_ops.purity(op)
    return _as_one_op(watcher, func, run, (args, kwargs), state, bool(is_pure))


def control_flow(watcher: OpWatcher, func: Any, traits: OpTraits, args: Any, kwargs: Any) -> Any:
    """Runs a control-flow op. Torch turns modes off for its bodies, so each turns ours on."""

    def watched(body: Callable[..., Any]) -> Callable[..., Any]:
        def run(*operands: Any) -> Any:
            with compat.dispatch_mode(watcher):
                return body(*operands)

        return run

    if watcher.manager.limits.budget is not None:
        watcher.manager.limits.history.warn(
            func,
            f"torch.{func.__name__} copies its operands out of sight, so the step may exceed the "
            "budget by their size. In a live call, plain Python control flow does the same job.",
        )
    run = functools.partial(func, *(watched(a) if callable(a) else a for a in args), **kwargs)
    return _as_one_op(watcher, func, run, (args, kwargs), Inside(traits.why_pinned_live, False))


def function(
    watcher: OpWatcher, apply: Callable[..., Any], kind: type, args: Any, kwargs: Any
) -> Any:
    def run() -> Any:
        # Saved-tensor hooks give `ctx.saved_tensors` back without class and attributes.
        is_special = any(
            type(t) not in (Tensor, torch.nn.Parameter) or vars(t) for t in leaves(args, Tensor)
        )
        if is_special and watcher.has_hooks_on_top() and not watcher.only_reads:
            with compat.without_top_saved_tensor_hooks():
                return apply(kind, *args, **kwargs)
        return apply(kind, *args, **kwargs)

    if compat.wraps_custom_op(kind):
        return run()
    recorder, history = watcher.recorder, watcher.manager.limits.history
    is_named = kind in recorder.options.save or kind in recorder.options.recompute
    if is_named or kind in history.raw_functions or not _is_recorded(watcher):
        return _as_one_op(watcher, kind, run, (args, kwargs), Inside(FUNCTION, False))
    return _op_by_op(watcher, kind, run, leaves((args, tuple(kwargs.values())), Tensor))


def _op_by_op(watcher: OpWatcher, kind: type, run: Callable[[], Any], tensors: list[Tensor]) -> Any:
    """Runs a Function whose ops are logged like any others, until it uses a raw kernel.

    An extension can write to a tensor with no sign but the data, and may do so only at some sizes.
    So the first call with each set of layouts is audited.
    """
    recorder, writes, store = watcher.recorder, watcher.recorder.unseen_writes, watcher.store
    with store.lock, compat.no_torch_function():
        key, was_audited = ("is transparent", kind, *map(layout_of, tensors)), writes.is_audited
        accesses, first = recorder.raw_accesses, len(store.log.entries)
        given = watcher.versions_of(tensors)
        writes.is_audited = was_audited or not FACTS.get(key)
        for version in given if writes.is_audited else ():
            writes.note_result(version)
    try:
        with inside(watcher, Inside("", False)):
            returned = run()
    finally:
        is_audited, writes.is_audited = writes.is_audited, was_audited
    with store.lock, compat.no_torch_function():
        made = [version for entry in store.log.entries[first:] for version in entry.made]
        if is_audited:
            recorder.audit([*given, *made])
        _note_results(watcher, kind, leaves(returned, Tensor), tensors, FUNCTION)
        for version in made:
            if version.is_blank and store.storage_of(version) is not None:
                recorder.raw_accesses += 1
                recorder.pin(version, FUNCTION)
        if recorder.raw_accesses == accesses:
            FACTS.put(key, True)
        else:
            watcher.manager.limits.history.raw_functions.add(kind)
    return returned


def _as_one_op(
    watcher: OpWatcher,
    target: Any,
    run: Callable[[], Any],
    call: Any,
    state: Inside,
    is_pure: bool = False,
) -> Any:
    """Runs the code, notes the operands that it changed, and logs it if it may be rerun."""
    recorder, store, options = watcher.recorder, watcher.store, watcher.recorder.options
    tensors = leaves((call[0], tuple(call[1].values())), Tensor)
    with store.lock, compat.no_torch_function():
        origin = recorder.origin = watcher.origins.current()
        bare, rerun = Op(target, (), origin=origin), None
        recorder.is_named(bare, options.save)
        is_outermost = not (
            (watcher.inside and watcher.inside.cause) or watcher.origins.in_backward
        )
        is_named = is_outermost and recorder.is_named(bare, options.recompute)
        is_stable = all(map(compat.is_ordinary, tensors)) and recorder.is_stable(tensors)
        if (is_named or (is_outermost and is_pure)) and is_stable:
            operands = recorder.operands_of(tensors, [*map(Layout.of, tensors)])
            again, flags = RepeatedCall(watcher, target, tensors), compat.numeric_flags(False)
            rerun = Rerun(again, *with_slots(*call), operands, flags, is_kernel=False)
            for version, *_ in operands:
                if not version.can_rebuild:
                    store.hold(version)
        counters, first = [*map(counter_of, tensors)], len(store.log.entries)
        accesses = recorder.raw_accesses
    only_reads = state.only_reads or is_named or watcher.only_reads
    with inside(watcher, state._replace(only_reads=only_reads)):
        returned = run()
    with store.lock, compat.no_torch_function():
        results, recorder.origin = leaves(returned, Tensor), origin
        given = {id(storage) for storage in storages_of(results)}
        for tensor, counter in zip(tensors, counters, strict=True):
            is_dirty = counter_of(tensor) != counter
            for storage in storages_of([tensor]):
                if is_dirty or id(storage) in given:
                    rerun = None
                    recorder.was_changed(storage, state.cause, is_dirty)
        _note_results(watcher, target, results, tensors, state.cause)
        is_logged = rerun is not None and all(map(compat.is_ordinary, results))
        is_logged = is_logged and _record(watcher, rerun, bare, results, first)  # type: ignore[arg-type]
        recorder.raw_accesses = accesses + (not is_logged)
    return returned


def _note_results(
    watcher: OpWatcher, target: Any, results: list[Tensor], operands: list[Tensor], cause: str
) -> None:
    """Notes the results' autograd node, and counts those that no watched op has allocated."""
    recorder, origin = watcher.recorder, watcher.recorder.origin
    if not watcher.origins.in_backward:
        watcher.results += map(weakref.ref, results)
        nodes = (compat.node_number(t.grad_fn) for t in results if t.grad_fn is not None)
        watcher.origins.by_node.setdefault(next(nodes, -1), origin)
    watcher.store.sweep()
    if unseen := recorder.adopt_any(results, operands):
        recorder.raw_accesses += 1
        recorder.log_unseen(Op(target, (), origin=origin), unseen, cause)


def _record(watcher: OpWatcher, rerun: Rerun, op: Op, results: list[Tensor], first: int) -> bool:
    """Logs the results that were allocated since entry `first` as those of one rerunnable op."""
    store, entries = watcher.store, watcher.store.log.entries
    reads = tuple(version for version, *_ in rerun.operands)
    for version in reads:
        if version.successor or (version not in store.inputs and store.storage_of(version) is None):
            return False
    time, made = sum(entry.memory.time for entry in entries[first:]), []

    def result(tensor: Tensor) -> StorageVersion | None:
        inner = store.version_of(tensor.untyped_storage())
        if inner is None or inner.maker < first or inner in made:
            return None
        made.append(store.supersede(inner, len(entries)))
        return made[-1]

    rerun.results = [*map(result, results)]
    if made:
        memory = OpMemory(op, made[0].device, time=time, is_measured=True)
        watcher.recorder.record(Entry(memory, op.origin, reads, tuple(made), ""), rerun)
    return True
