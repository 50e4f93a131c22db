"""The dispatch mode of a live call, which frees memory for each op, runs it and has it logged."""

import contextlib
import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from tracesplit import compat
from tracesplit.ir import Origin, Value, leaves
from tracesplit.ir.modes import with_autocast
from tracesplit.kernels import arguments, op_memory
from tracesplit.kernels.devices import is_accelerator
from tracesplit.kernels.op_memory import OpMemory
from tracesplit.kernels.storages import storages_of
from tracesplit.kernels.traits import OpTraits, traits_of
from tracesplit.live import regions
from tracesplit.live.log import Entry, StorageVersion
from tracesplit.live.pending_op import PendingOp
from tracesplit.live.recorder import LiveRecorder, Rerun
from tracesplit.live.sums import InPlaceSums
from tracesplit.tracer.python.origins import Origins

_BACKWARD = "it is part of backward"
_UNSTABLE = "it reads or makes a tensor that is not plain, or that may change unseen"
_SIDE_STREAM = "it ran on another stream"
_CHANGES_INPUT = "it changes an input"


class OpWatcher(compat.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, recorder: LiveRecorder, origins: Origins) -> None:
        super().__init__()
        self.recorder, self.origins = recorder, origins
        self.store, self.manager = recorder.store, recorder.manager
        self.inside: regions.Inside | None = None
        self.proxies: weakref.ref[Any] | None = None
        self.backward: weakref.ref[Any] | None = None
        """Both references are weak, since the proxies and the backward refer to the watcher."""
        self.lifted_hooks = contextlib.ExitStack()
        self.results: list[weakref.ref[Tensor]] = []
        """Every tensor that forward has made. The survivors lead to its autograd nodes."""
        self.sums = InPlaceSums(self.manager)
        self.unpacked: list[StorageVersion] = []
        """The saved versions that the running node of backward has unpacked."""
        self.streams = {
            d: torch.accelerator.current_stream(d) for d in compat.accelerators_in_use()
        }

    @property
    def only_reads(self) -> bool:
        return self.inside is not None and self.inside.only_reads

    def has_hooks_on_top(self) -> bool:
        hooks, proxies = compat.saved_tensor_hooks(), self.proxies and self.proxies()
        return bool(hooks and proxies) and getattr(hooks[0], "__self__", None) is proxies

    def before_hooks(self, grad: Tensor | None) -> None:
        if self.backward is not None and (backward := self.backward()) is not None:
            backward.before_hooks(grad)

    @compat.hidden_from_dynamo
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and all(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # The subclass goes first, and we see its ops on plain tensors.
        traits, kwargs, is_plain = traits_of(func), kwargs or {}, types in ((), (Tensor,))
        with compat.no_torch_function():
            if traits.touches_no_data and is_plain:
                returned = func(*args, **kwargs)
                if traits.is_inplace_view and not traits.is_metadata_only:
                    self.note_counter(args[0])
            elif traits.is_in_place_in_eager and self.origins.in_backward:
                func, args = self.sums.in_place(func, args)
                returned = self.run(func, traits_of(func), args, kwargs)
            elif traits.is_custom:
                run = functools.partial(regions.custom_op, self) if is_plain else self.run
                casts = compat.autocast_inside(func)
                returned = with_autocast(casts, run, func, traits, args, kwargs)
            elif traits.is_control_flow:
                returned = regions.control_flow(self, func, traits, args, kwargs)
            else:
                returned = self.run(func, traits, args, kwargs)
        if not self.origins.in_backward:
            self.results += map(weakref.ref, leaves(returned, Tensor))
        return returned

    def run(self, func: Any, traits: OpTraits, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs one op. The kernel runs unlocked, as it may wait for another thread's ops."""
        recorder, manager, store = self.recorder, self.manager, self.store
        tensors: list[Tensor] = []
        flags = compat.numeric_flags(traits.is_pointwise)
        with store.lock:
            store.sweep()
            memory = op_memory.memory_of(func, args, kwargs, tensors, flags)
            has_budget = manager.limits.budget is not None
            if has_budget and not memory.is_predicted and not traits.is_literal:
                op_memory.predict(memory, args)
            if traits.uses_blas and is_accelerator(memory.device):
                manager.allow_for_blas(memory.device)
            origin = recorder.origin = self.origin()
            pinned = self.why_pinned(traits, memory, tensors)
            written = self.before_writing(traits, args, kwargs, tensors) if traits.may_write else []
            call = func, args, kwargs
            pending = None if pinned else PendingOp(recorder, traits, memory, call, written)
            is_surplus = traits.is_in_place_in_eager and self.origins.in_backward
            fits = manager.free_for(memory, origin, is_eagers=not is_surplus)
        run = pending.run if pending else functools.partial(func, *args, **kwargs)
        while True:
            try:
                returned, taken = op_memory.measured(memory, run, args, kwargs)
                break
            except torch.OutOfMemoryError:
                with store.lock:
                    is_harmless = traits.is_aten and not (traits.may_write or traits.may_draw)
                    if not (is_harmless and manager.drop_after_failure(memory.device)):
                        raise
        with store.lock:
            store.sweep()
            estimate = memory.most
            if taken is not None and op_memory.may_be_tuning(memory, taken):
                manager.excuse(memory, taken)
                memory.most, taken = taken, None  # The next run gets the room, and is measured.
            reads = pending.reads if pending else self.versions_of(tensors)
            entry = Entry(memory, origin, (*reads.values(), *self.unpacked), (), pinned)
            # A new tensor on NumPy's memory counts as an input, since it can change at any time.
            is_new = traits.is_literal and tensors[0].untyped_storage().resizable()
            nbytes = self.take_in(entry, pending, returned, [] if is_new else tensors, written)
            if not memory.is_measured:
                entry.memory = op_memory.learn(memory, returned, nbytes, taken)
            for version in entry.made if traits.is_uninitialised and not entry.pinned else ():
                version.is_blank = True
            if pending is None or entry.pinned:
                number = recorder.append(entry)
                if self.inside is None:
                    store.in_hand.clear()
            else:
                number = recorder.record(entry, Rerun(pending.op, flags))
            if traits.is_collective and traits.may_write_any:
                recorder.exposed.update(storages_of(tensors))  # The op may still be writing.
            beyond = max((estimate if taken is None else taken) - nbytes, 0)
            manager.count(number, beyond, fits, surplus=nbytes * is_surplus)
            if traits.reads_value and manager.recording is not None:
                manager.recording.is_repeatable = False
            if traits.saves_scalars and not self.origins.in_backward:
                manager.overhead += arguments.scalar_bytes(traits, args)
        return returned

    def note_counter(self, tensor: Tensor) -> None:
        """Notes an op that raises the tensor's version counter without writing any data."""
        for version in self.versions_of([tensor]).values():
            version.counter = max(version.counter, _counter_after_op(tensor))

    def origin(self) -> Origin:
        origin = self.origins.current()
        if not self.origins.in_backward:  # Autograd has just made the op's node, if it gets one.
            self.origins.by_node.setdefault(compat.sequence_number() - 1, origin)
        return origin

    def take_in(
        self,
        entry: Entry,
        pending: PendingOp | None,
        returned: Any,
        operands: list[Tensor],
        written: list[Tensor],
    ) -> int:
        """Gives the entry the versions that its op has made, and returns the bytes allocated."""
        made: list[StorageVersion] = []
        tensors = leaves(returned, Tensor)
        if pending is not None and all(map(compat.is_ordinary, tensors)):
            results = self.recorder.adopt(returned, operands, made)
        else:
            results, entry.pinned = None, entry.pinned or _UNSTABLE
            made = self.recorder.adopt_any(tensors, operands)
        nbytes = sum([version.size for version in made])
        writes = self.after_writing(entry, written, made) if written else []
        entry.made = tuple(made)
        if pending is not None and not entry.pinned:
            entry.pinned = pending.finish(results, writes)
        return nbytes

    def why_pinned(self, traits: OpTraits, memory: OpMemory, tensors: list[Tensor]) -> str:
        if self.origins.in_backward:
            return _BACKWARD
        if is_accelerator(memory.device):
            stream = torch.accelerator.current_stream(memory.device)
            if stream != self.streams.setdefault(memory.device, stream):
                # A rerun, or a free that comes sooner than eager's, would race with that stream.
                for version in self.versions_of(tensors).values():
                    if version.can_rebuild:
                        self.recorder.pin(version, _SIDE_STREAM)
                return _SIDE_STREAM
        if self.inside is not None:
            return self.inside.cause
        if compat.in_custom_forward():
            return regions.FUNCTION
        return traits.why_pinned_live or ("" if self.recorder.is_stable(tensors) else _UNSTABLE)

    def before_writing(
        self, traits: OpTraits, args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> list[Tensor]:
        written = tensors if traits.may_write_any else arguments.written(traits, args, kwargs)
        if written:
            written = leaves(written, Tensor)
            for storage in storages_of(written):
                self.recorder.before_change(storage)
        return written

    def after_writing(
        self, entry: Entry, written: list[Tensor], made: list[StorageVersion]
    ) -> list[tuple[Value, Value]]:
        """Gives each storage that the op wrote to its next version."""
        store, recorder, writes = self.store, self.recorder, []
        for storage in dict.fromkeys(storages_of(written)):
            if (old := store.version_of(storage)) is not None:
                made.append(store.supersede(old, len(store.log.entries), storage.nbytes()))
                writes.append((old.value, made[-1].value))
                made[-1].counter = max(old.counter, *map(_counter_after_op, written))
                continue
            versions = list(recorder.inputs.pop(storage, {}).values())
            if len(versions) == 1 and versions[0] in store.held:  # Reruns will write to a copy.
                value = versions[0].value
                writes.append((value, Value("", value.layout, value.nbytes)))
            else:
                entry.pinned = entry.pinned or _CHANGES_INPUT
                if not self.origins.in_backward:
                    recorder.exposed.add(storage)  # FSDP2 frees weights in this way.
        return writes

    def versions_of(self, tensors: list[Tensor]) -> dict[Value, StorageVersion]:
        versions = map(self.store.version_of, storages_of(tensors))
        return {version.value: version for version in versions if version is not None}


def _counter_after_op(written: Tensor) -> int:
    return 0 if written.is_inference() else compat.version(written) + 1
