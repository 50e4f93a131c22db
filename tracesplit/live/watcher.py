"""The dispatch mode of a live call, which frees memory for each op, runs it and has it logged.

This code runs for every op of a live step, so the usual op takes few calls here.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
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
from tracesplit.live.log import FUNCTION, Entry, StorageVersion
from tracesplit.live.part_plans import PartCall
from tracesplit.live.pending_op import PendingOp, with_slots
from tracesplit.live.recorder import LiveRecorder
from tracesplit.live.reruns import SLOT, Rerun
from tracesplit.live.store import new_version
from tracesplit.live.sums import InPlaceSums
from tracesplit.tracer.python.origins import Origins

UNSTABLE = "it reads or makes a tensor that is not plain, or that may change unseen"
CHANGES_INPUT = "it changes an input"
_BACKWARD = "it is part of backward"
_SIDE_STREAM = "it ran on another stream"


class OpWatcher(compat.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, recorder: LiveRecorder, origins: Origins, expected: Sequence[Entry]) -> None:
        """`expected` are the entries of an earlier forward, which this one is likely to repeat."""
        super().__init__()
        self.recorder, self.origins, self.expected = recorder, origins, expected
        self.store, self.manager = recorder.store, recorder.manager
        self.first_node = compat.sequence_number()
        self.inside: regions.Inside | None = None
        self.proxies: weakref.ref[Any] | None = None
        self.backward: weakref.ref[Any] | None = None
        """Both references are weak, since the proxies and the backward refer to the watcher."""
        self.is_irregular = False
        """Whether backward may need memory that a record of another backward would not show."""
        self.checkpoint: Any = None
        """The `CheckpointRun` of the program's checkpoint that is running, if it is planned."""
        self.parts: list[PartCall] = []
        self.part_nodes: set[int] = set()
        """The sequence numbers of the traced parts' autograd nodes."""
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

    def is_on_side_stream(self) -> bool:
        return any(torch.accelerator.current_stream(d) != own for d, own in self.streams.items())

    def note_part(self, nodes: range, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        self.recorder.note_reads(inputs)
        self.part_nodes.update(nodes)
        self.results += map(weakref.ref, outputs)

    def note_plain_checkpoint(self) -> None:
        """Notes that torch may rerun one of the program's checkpoints."""
        self.is_irregular = self.manager.limits.history.has_plain_checkpoints = True

    def before_hooks(self, grad: Tensor | None) -> None:
        if self.backward is not None and (backward := self.backward()) is not None:
            backward.before_hooks(grad)

    @compat.hidden_from_dynamo
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and all(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # The subclass goes first, and we see its ops on plain tensors.
        traits, kwargs, is_plain = traits_of(func), kwargs or {}, types in ((), (Tensor,))
        with compat.no_torch_function():
            if self.recorder.first_reads is not None and not traits.touches_no_data:
                self.recorder.note_reads(leaves((*args, *kwargs.values()), Tensor))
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
        if self.origins.in_backward:
            return returned
        if type(returned) is Tensor:
            self.results.append(weakref.ref(returned))
        else:
            self.results += map(weakref.ref, leaves(returned, Tensor))
        return returned

    def run(self, func: Any, traits: OpTraits, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs one op. The kernel runs unlocked, as it may wait for another thread's ops."""
        recorder, manager, store = self.recorder, self.manager, self.store
        tensors: list[Tensor] = []
        flags, pending, rerun = compat.numeric_flags(traits.is_pointwise), None, None
        with store.lock:
            store.sweep()
            memory = op_memory.memory_of(func, args, kwargs, tensors, flags)
            pinned = self.why_pinned(traits, memory, tensors)
            written = self.before_writing(traits, args, kwargs, tensors) if traits.may_write else []
            if traits.is_simple and not pinned:
                operands = recorder.operands_of(tensors, memory.layouts)
                if memory.is_flat:
                    slots = [SLOT if isinstance(arg, Tensor) else arg for arg in args]
                    rerun = Rerun(func, slots, kwargs, operands, memory.settings)
                else:
                    rerun = Rerun(func, *with_slots(args, kwargs), operands, memory.settings)
            elif not pinned:
                call = func, args, kwargs
                pending = PendingOp(recorder, traits, memory, call, tensors, written)
                rerun = pending.rerun
            origin, is_known = self.prepare(traits, memory, args)
            is_surplus = traits.is_in_place_in_eager and self.origins.in_backward
            fits = manager.free_for(memory, origin, is_eagers=not is_surplus)
        is_known = memory.is_measured or (is_known and fits)
        run = pending.run if pending else functools.partial(func, *args, **kwargs)
        returned, taken = self.run_kernel(run, traits, memory, is_known, (args, kwargs))
        with store.lock:
            estimate = memory.most
            if taken is not None and op_memory.may_be_tuning(memory, taken):
                manager.excuse(memory, taken)
                memory.most, taken = taken, None  # The next run gets the room, and is measured.
            read = [each[0] for each in rerun.operands] if rerun else self.versions_of(tensors)
            entry = Entry(memory, origin, (*read, *self.unpacked), (), pinned)
            nbytes = self.take_in(entry, traits, rerun, returned, tensors)
            if written:
                self.after_writing(entry, rerun, written)
            if not is_known:
                entry.memory = op_memory.learn(memory, returned, nbytes, taken)
            if not traits.is_simple:
                self.finish(entry, traits, pending, returned, tensors)
            if rerun is None or entry.pinned:
                number, store.in_hand = recorder.append(entry), ()
            else:
                number = recorder.record(entry, rerun)
            beyond = max((estimate if taken is None else taken) - nbytes, 0)
            manager.count(number, beyond, fits, surplus=nbytes * is_surplus)
            if manager.recording is not None:
                manager.recording.note_op(traits, memory, max(estimate - nbytes, beyond))
        return returned

    def prepare(self, traits: OpTraits, memory: OpMemory, args: Any) -> tuple[Origin, bool]:
        """Estimates the op's memory, and returns its origin and whether the estimate is a bound.

        While forward repeats the expected ops, both come from the earlier step.
        """
        origins, number, is_bounded = self.origins, len(self.store.log.entries), False
        earlier = self.expected[number] if number < len(self.expected) else None
        if earlier is not None and earlier.memory.op.target is not memory.op.target:
            earlier, self.expected, self.recorder.plan = None, (), ()
        if earlier is not None and not self.recorder.has_patterns:
            origin = earlier.origin
            is_bounded = not memory.is_measured and op_memory.bound_by(memory, earlier.memory)
        else:
            origin = origins.current()
        if not origins.in_backward:  # Autograd has just made the op's node, if it gets one.
            origins.by_node.setdefault(node := compat.sequence_number() - 1, origin)
            self.store.log.structure.append(node - self.first_node)
            self.manager.overhead += memory.scalar_bytes
        if not (memory.is_predicted or is_bounded or self.manager.limits.budget is None):
            op_memory.predict(memory, args)
        if traits.uses_blas and self.streams and is_accelerator(memory.device):
            self.manager.allow_for_blas(memory.device)
        self.recorder.origin = origin
        return origin, is_bounded

    def run_kernel(
        self, run: Callable[[], Any], traits: OpTraits, memory: OpMemory, is_known: bool, call: Any
    ) -> tuple[Any, int | None]:
        """Returns the op's result, and its peak bytes if this run was measured."""
        while True:
            try:
                if not is_known:
                    return op_memory.measured(memory, run, *call)
                return op_memory.timed(memory, run) if memory.is_worth_timing else run(), None
            except torch.OutOfMemoryError:
                with self.store.lock:
                    is_harmless = traits.is_aten and not (traits.may_write or traits.may_draw)
                    if not (is_harmless and self.manager.drop_after_failure(memory.device)):
                        raise

    def note_counter(self, tensor: Tensor) -> None:
        """Notes an op that raises the tensor's version counter without writing any data."""
        for version in self.versions_of([tensor]):
            version.counter = max(version.counter, _counter_after_op(tensor))

    def take_in(
        self,
        entry: Entry,
        traits: OpTraits,
        rerun: Rerun | None,
        returned: Any,
        operands: list[Tensor],
    ) -> int:
        """Gives the entry the versions that its op has made, and returns the bytes allocated."""
        store, memory, usual = self.store, entry.memory, entry.memory.result
        if store.freed:
            store.sweep()
        if usual is not None and compat.is_ordinary(returned):
            storage = returned.untyped_storage()
            if storage.nbytes() == usual.nbytes:
                version = new_version(usual.layout, usual.nbytes, len(store.log.entries))
                version.counter, entry.made = compat.version(returned), (version,)
                store.adopt(storage, version)
                if rerun is not None:
                    rerun.results = entry.made
                return version.size
        tensors = leaves(returned, Tensor)
        # A new tensor on NumPy's memory counts as an input, since it can change at any time.
        if traits.is_literal and operands[0].untyped_storage().resizable():
            operands = []
        if all(map(compat.is_ordinary, tensors)) and memory.is_ordinary:
            results = self.recorder.adopt(tensors, operands)
            entry.made = tuple(filter(None, results))
            if rerun is not None:
                rerun.results = results
            if traits.is_simple and type(returned) is Tensor and entry.made:
                memory.result = Value("", entry.made[0].layout, entry.made[0].nbytes)
        else:
            entry.made = tuple(self.recorder.adopt_any(tensors, operands))
            entry.pinned = entry.pinned or UNSTABLE
        return sum([version.size for version in entry.made])

    def finish(
        self,
        entry: Entry,
        traits: OpTraits,
        pending: PendingOp | None,
        returned: Any,
        tensors: list[Tensor],
    ) -> None:
        """Does what is left to do for an op that is not simple."""
        if traits.is_literal and entry.made:
            self.manager.note_literal(entry.made[0])
        if pending is not None and not entry.pinned and entry.made:
            entry.pinned = pending.finish(entry, returned)
        for version in entry.made if traits.is_uninitialised and not entry.pinned else ():
            version.is_blank = True
        if traits.is_collective and traits.may_write_any:
            for storage in storages_of(tensors):  # The op may still be writing.
                self.recorder.expose(storage)

    def why_pinned(self, traits: OpTraits, memory: OpMemory, tensors: list[Tensor]) -> str:
        if self.origins.in_backward:
            return _BACKWARD
        if is_accelerator(memory.device):
            stream = torch.accelerator.current_stream(memory.device)
            if stream != self.streams.setdefault(memory.device, stream):
                self.manager.evictor.stop_offloading(memory.device)
                # A rerun, or a free that comes sooner than eager's, would race with that stream.
                for version in self.versions_of(tensors):
                    if version.can_rebuild and version.successor is None:
                        self.recorder.pin(version, _SIDE_STREAM)
                return _SIDE_STREAM
        if self.inside is not None:
            if self.inside.cause:
                return self.inside.cause
        elif compat.in_custom_forward():
            return FUNCTION
        if not memory.is_ordinary or not self.recorder.is_stable(tensors):
            return UNSTABLE
        return traits.why_pinned_live

    def before_writing(
        self, traits: OpTraits, args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> list[Tensor]:
        written = tensors if traits.may_write_any else arguments.written(traits, args, kwargs)
        if written:
            written = leaves(written, Tensor)
            for storage in storages_of(written):
                self.recorder.before_change(storage)
        return written

    def after_writing(self, entry: Entry, rerun: Rerun | None, written: list[Tensor]) -> None:
        """Gives each storage that the op wrote to its next version."""
        store, inputs, writes = self.store, [], []
        for storage in dict.fromkeys(storages_of(written)):
            if (old := store.version_of(storage)) is None:
                inputs.append(storage)
                continue
            new = store.supersede(old, len(store.log.entries), storage.nbytes())
            new.counter = max(old.counter, *map(_counter_after_op, written))
            entry.made += (new,)
            writes.append((old, new))
            if old not in entry.reads:  # It was read as an input, since NumPy can change it.
                entry.pinned = entry.pinned or UNSTABLE
        self.recorder.changed_inputs += len(inputs)
        if len(inputs) > (len(rerun.writes) if rerun else 0):  # Reruns have no copy to write to.
            entry.pinned = entry.pinned or CHANGES_INPUT
            for storage in inputs:
                self.recorder.pop_inputs(storage)
                if not self.origins.in_backward:
                    self.recorder.expose(storage)  # FSDP2 frees weights in this way.
        if rerun is not None:
            rerun.writes = (*rerun.writes, *writes)

    def versions_of(self, tensors: list[Tensor]) -> list[StorageVersion]:
        return list(filter(None, map(self.store.version_of, storages_of(tensors))))


def _counter_after_op(written: Tensor) -> int:
    return 0 if written.is_inference() else compat.version(written) + 1
