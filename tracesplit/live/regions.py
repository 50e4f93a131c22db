"""Custom Functions and custom ops, whose kernels may write where no dispatch mode can see.

The ops inside such a region are watched for their memory, and never rerun. The whole region is
rerun as one op if `recompute` names it, or if it is a pure custom op.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from tracesplit import compat
from tracesplit.ir import Layout, Op, Value, leaves, map_leaves
from tracesplit.ir.randomness import default_generator, preserved
from tracesplit.ir.trees import map_arguments
from tracesplit.kernels import custom_ops
from tracesplit.kernels.checksums import counter_of
from tracesplit.kernels.devices import CPU
from tracesplit.kernels.op_memory import OpMemory
from tracesplit.kernels.storages import storages_of
from tracesplit.kernels.traits import OpTraits
from tracesplit.live.log import Entry, StorageVersion
from tracesplit.live.recorder import Rerun, only_values

if TYPE_CHECKING:
    from tracesplit.live.watcher import OpWatcher

FUNCTION = "a custom Function may call raw kernels or have effects"


class Inside(NamedTuple):
    """The region that is running, and the reason why its ops are pinned."""

    cause: str
    only_reads: bool
    """Whether raw pointers taken here are only read, apart from those to new tensors."""


class RepeatedCall:
    """Calls a Function or an op again, with the first call's random state, autocast and flags."""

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
        run = getattr(target, "apply" if isinstance(target, type) else "__call__")

        def restored(tensor: Tensor) -> Tensor:
            form = next(forms)
            return tensor.detach().requires_grad_(form) if isinstance(form, bool) else form

        args, kwargs = map_arguments(restored, args, kwargs, Tensor)
        with contextlib.ExitStack() as stack, preserved(self.generators), torch.no_grad():
            for kind, dtype, enabled in self.casts:
                stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            for generator, state in zip(self.generators, self.states, strict=True):
                generator.set_state(state.get_state())
            return run(*args, **kwargs)


@contextlib.contextmanager
def inside(watcher: OpWatcher, state: Inside) -> Iterator[None]:
    outer, watcher.inside = watcher.inside, state
    try:
        yield
    finally:
        watcher.inside = outer


def custom_op(watcher: OpWatcher, func: Any, traits: OpTraits, args: Any, kwargs: Any) -> Any:
    tensors = leaves((args, tuple(kwargs.values())), Tensor)
    is_plain = tensors and all(map(compat.is_ordinary, tensors))
    if not is_plain or traits.may_write:
        return watcher.run(func, traits, args, kwargs)

    def run() -> Any:
        with compat.dispatch_mode(watcher):
            return compat.call_below_modes(func, tensors, args, kwargs)

    state = Inside(traits.why_pinned_live, True)
    may_rerun = watcher.recorder.may_drop and not (watcher.inside or watcher.origins.in_backward)
    op = Op(func, *map_arguments(lambda t: Value("", Layout.of(t), 0).whole, args, kwargs, Tensor))
    if may_rerun and custom_ops.purity(op) is None:
        custom_ops.note_purity(op, False)
        with contextlib.suppress(Exception), inside(watcher, state), compat.dispatch_mode(watcher):
            custom_ops.examine(op, tensors)
    return _as_one_op(watcher, func, run, (args, kwargs), state, bool(custom_ops.purity(op)))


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
    return _as_one_op(watcher, kind, run, (args, kwargs), Inside(FUNCTION, False))


def _as_one_op(
    watcher: OpWatcher,
    target: Any,
    run: Callable[[], Any],
    call: Any,
    state: Inside,
    is_pure: bool = False,
) -> Any:
    """Runs a region, notes the operands that it changed, and logs it if it may be rerun."""
    recorder, store, options = watcher.recorder, watcher.store, watcher.recorder.options
    tensors = leaves((call[0], tuple(call[1].values())), Tensor)
    with store.lock, compat.no_torch_function():
        origin = recorder.origin = watcher.origins.current()
        bare, op = Op(target, (), origin=origin), None
        reads: dict[Value, StorageVersion] = {}
        recorder.is_named(bare, options.save)
        is_outermost = watcher.inside is None and not watcher.origins.in_backward
        is_named = is_outermost and recorder.is_named(bare, options.recompute)
        if (is_named or (is_outermost and is_pure)) and recorder.is_stable(tensors):
            like = [Value("", Layout.of(tensor), 0).whole for tensor in tensors]
            op, reads = recorder.to_op(RepeatedCall(target, tensors), call[0], call[1], like)
            for version in reads.values():
                if not version.can_rebuild:
                    store.hold(version)
        counters = [*map(counter_of, tensors)]
        first, flags = len(store.log.entries), compat.numeric_flags(False)
    only_reads = state.only_reads or is_named or watcher.only_reads
    with inside(watcher, state._replace(only_reads=only_reads)):
        returned = run()
    with store.lock, compat.no_torch_function():
        results, recorder.origin = leaves(returned, Tensor), origin
        if not watcher.origins.in_backward:
            watcher.results += map(weakref.ref, results)
            watcher.origins.by_node.setdefault(_node_of(results), origin)
        given = {id(storage) for storage in storages_of(results)}
        for tensor, counter in zip(tensors, counters, strict=True):
            is_dirty = counter_of(tensor) != counter
            for storage in storages_of([tensor]):
                if is_dirty or id(storage) in given:
                    op = None
                    recorder.was_changed(storage, state.cause, is_dirty)
        store.sweep()
        if unseen := recorder.adopt_any(results, tensors):
            recorder.log_unseen(bare, unseen, state.cause)
        if op is not None and all(map(compat.is_ordinary, results)):
            _record(watcher, Rerun(op, flags), tuple(reads.values()), returned, first)
    return returned


def _node_of(results: list[Tensor]) -> int:
    return next((compat.node_number(t.grad_fn) for t in results if t.grad_fn is not None), -1)


def _record(
    watcher: OpWatcher, rerun: Rerun, reads: tuple[StorageVersion, ...], returned: Any, first: int
) -> None:
    """Logs the results that were allocated since entry `first` as those of one rerunnable op."""
    store, entries = watcher.store, watcher.store.log.entries
    made: list[StorageVersion] = []
    for version in reads:
        if version.successor or (version not in store.inputs and store.storage_of(version) is None):
            return

    def result(tensor: Tensor) -> Value | None:
        inner = store.version_of(tensor.untyped_storage())
        if inner is None or inner.maker < first or inner in made:
            return None
        made.append(store.supersede(inner, len(entries)))
        return made[-1].value

    rerun.op.results = only_values(map_leaves(result, returned, Tensor))
    if made:
        time = sum(entry.memory.time for entry in entries[first:])
        bare = Op(inspect.unwrap(rerun.op.target), ())
        memory = OpMemory(bare, made[0].device, time=time, is_measured=True)
        watcher.recorder.record(Entry(memory, rerun.op.origin, reads, tuple(made), ""), rerun)
