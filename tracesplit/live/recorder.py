"""Writes ops into the log, with what it takes to run them again where that is safe."""

import weakref
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from tracesplit import compat
from tracesplit.costs.overrides import matches
from tracesplit.errors import TraceSplitError
from tracesplit.ir import Layout, Op, Origin, Value, View, leaves, map_leaves, primitives
from tracesplit.ir.randomness import Draws
from tracesplit.ir.trees import map_arguments
from tracesplit.kernels.checksums import ALIGNMENT, SMALL, counter_of
from tracesplit.kernels.op_memory import OpMemory
from tracesplit.kernels.storages import parts_of
from tracesplit.live.log import INPUT, Entry, StorageVersion
from tracesplit.live.memory_manager import MemoryManager
from tracesplit.live.store import bytes_of, latest
from tracesplit.live.unseen_writes import UnseenWrites, is_weight
from tracesplit.options import Options

_UNSEEN = "something that torch cannot see has written to it"
_COPY = "it is a copy of a tensor that may change"
NAMED_BY_SAVE = "named by save="

_FAR = 3
"""A value that is read again this many entries after its making looks like a residual."""
_DEEP = 12
"""The longest chain of unsaved values that may pass before one of them is held."""


class Rerun(NamedTuple):
    """An op as it was called, with the backend flags that select its kernel."""

    op: Op
    switches: tuple[Any, ...]


class LiveRecorder:
    def __init__(
        self, manager: MemoryManager, options: Options, arguments: Collection[int]
    ) -> None:
        """`arguments` are the ids of the storages that the call was given."""
        self.arguments = arguments
        self.manager, self.store, self.options = manager, manager.store, options
        self.may_drop = options.has_limit or bool(options.recompute)
        self.unseen_writes = UnseenWrites(self.store, manager.limits.history)
        self.reruns: dict[int, Rerun] = {}
        self.generators: list[torch.Generator] = []
        self.rng = Draws(self.generators)
        self.inputs: weakref.WeakKeyDictionary[UntypedStorage, dict[Any, StorageVersion]]
        self.inputs = weakref.WeakKeyDictionary()
        """The inputs by storage and then by place, as a batch may be a slice of a large storage."""
        self.exposed: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        """The storages that may change at any time, so that nothing is rerun from them."""
        self.has_ended = False
        self.origin = Origin()
        """The origin of the op that is running."""

    def is_stable(self, tensors: Sequence[Tensor]) -> bool:
        """Returns whether a rerun could count on finding these operands unchanged."""
        if not all(map(compat.is_ordinary, tensors)):
            return False
        return not self.exposed or not any(t.untyped_storage() in self.exposed for t in tensors)

    def to_op(
        self,
        target: Any,
        args: Any,
        kwargs: Any,
        like: Sequence[View],
        overwritten: StorageVersion | None = None,
    ) -> tuple[Op, dict[Value, StorageVersion]]:
        """Returns the call as an `Op` without results, and the versions that it reads.

        `like` has the layout of each tensor in the call.
        """
        reads: dict[Value, StorageVersion] = {}
        self.store.in_hand = in_hand = {}
        operands = iter(like)

        def view_of(tensor: Tensor) -> View:
            storage, layout = tensor.untyped_storage(), next(operands).layout
            offset = int(tensor.storage_offset()) * layout.dtype.itemsize
            if (version := self.store.version_of(storage)) is None:
                version, offset = self._input(tensor, storage, (offset, layout)), 0
            else:
                if not (version.is_blank and version is overwritten):
                    version = self.current(version, tensor)
                offset -= version.offset * version.value.layout.dtype.itemsize
            reads[version.value] = in_hand[version.value] = version
            return View(version.value, layout, offset)

        args, kwargs = map_arguments(view_of, args, kwargs, Tensor)
        return Op(target, args, kwargs, origin=self.origin), reads

    def _input(self, tensor: Tensor, storage: UntypedStorage, place: Any) -> StorageVersion:
        store, places = self.store, self.inputs.setdefault(storage, {})
        known = places.get(place)
        if known in store.held or (known in store.inputs and not store.stamps[known].is_stale):
            if not self.unseen_writes.input_differs(known, tensor):
                return known
            if known in store.inputs and not self.unseen_writes.of_inputs[known].is_copy:
                store.retire(known, at_any_price=True)
        places[place] = version = store.add_input(tensor, place[1])
        if not self.may_drop:
            return version
        self.unseen_writes.note_input(version, tensor)
        # Buffers can change with no new version, as BatchNorm's do in a later call.
        is_buffer = id(storage) not in self.arguments or tensor.dim() <= 1
        if is_buffer and not is_weight(tensor) and 0 < version.value.nbytes <= SMALL:
            self._keep_copy(version)
        return version

    def _keep_copy(self, version: StorageVersion) -> None:
        """Copies the version, and makes later reruns read the copy."""
        store, layout = self.store, version.value.layout
        with compat.no_dispatch():
            source = store.tensor_of(version)
            assert source is not None
            start = int(source.storage_offset()) * layout.dtype.itemsize
            lead = start % ALIGNMENT if version in store.inputs else start
            nbytes = version.value.nbytes + lead * (version in store.inputs)
            size = store.new_version(layout, nbytes, INPUT).size
            memory = OpMemory(Op(primitives.copy_storage, ()), layout.device, size, size)
            fits = self.manager.free_for(memory, self.origin)
            copy = bytes_of(source.untyped_storage(), start - lead, nbytes).clone()
        number = self.append(Entry(memory, self.origin, (), (), _COPY))
        if version in store.inputs:
            store.log.entries[number].made, version.maker = (version,), number
            store.let_go(version)
        else:
            store.log.entries[number].made = (store.supersede(version, number),)
        version.size, version.offset = size, lead // layout.dtype.itemsize
        store.adopt(copy.untyped_storage(), version, is_rerun=True)
        store.hold(version)
        store.in_hand[version.value] = version
        self.manager.limits.copies += size
        self.manager.count(number, 0, fits)

    def before_change(self, storage: UntypedStorage) -> StorageVersion | None:
        """Makes reruns independent of the storage's contents, which are about to change.

        Returns the storage's version, or None if the call did not allocate the storage.
        """
        store = self.store
        if (own := store.version_of(storage)) is not None:
            versions = [] if own.can_rebuild else [own]
        else:
            versions = [v for v in self.inputs.pop(storage, {}).values() if v in store.inputs]
        for version in versions:
            if not store.retire(version):
                self.unseen_writes.check_input(version, "an earlier op")
                self._keep_copy(version)
        return store.version_of(storage)

    def may_change(self, storage: UntypedStorage, cause: str) -> None:
        """Prepares for a write to the storage that no op will show."""
        self.store.sweep()
        if (version := self.before_change(storage)) is not None and version.can_rebuild:
            self.pin(version, cause)

    def was_changed(self, storage: UntypedStorage, cause: str, is_certain: bool) -> None:
        """Handles a write that is noticed too late for a copy.

        An input needs nothing here, since its version stamp is checked before each rerun.
        """
        if (version := self.store.version_of(storage)) is None:
            return
        if version.can_rebuild:
            self.pin(version, cause)
        elif is_certain and not self.store.retire(version, at_any_price=True):
            raise TraceSplitError(
                f"A custom Function, an extension or another thread has changed a tensor in place "
                f"near {self.origin.source}, and dropped values were to be rebuilt from that. "
                "Give it a clone."
            )

    def pin(self, old: StorageVersion, cause: str) -> StorageVersion:
        """Gives the storage a version that is never rebuilt."""
        entries = self.store.log.entries
        maker, new = entries[old.maker], self.store.supersede(old, len(entries))
        self.append(
            Entry(OpMemory(maker.memory.op, old.device), maker.origin, (old,), (new,), cause)
        )
        return new

    def current(self, version: StorageVersion, tensor: Tensor) -> StorageVersion:
        """Returns the version that an op reads, which is a new one after an unseen write."""
        if version.is_blank:  # Some raw kernel has filled it.
            return self.pin(version, _UNSEEN)
        storage, counter = tensor.untyped_storage(), counter_of(tensor)
        is_changed = counter > version.counter or self.unseen_writes.result_differs(version)
        # Handing memory to NumPy marks its storage, on whichever thread that happens.
        is_lent = not storage.resizable() and storage not in self.exposed
        if self.has_ended or not (is_changed or is_lent):
            return version
        if is_changed:
            self._take_change(version)
        if is_lent:
            self.may_change(storage, _UNSEEN)
            self.exposed.add(storage)
        version = latest(version)
        version.counter = max(version.counter, counter)
        return version

    def _take_change(self, version: StorageVersion) -> None:
        self.unseen_writes.of_results.pop(version, None)
        if (storage := self.store.storage_of(version)) is not None:
            self.was_changed(storage, _UNSEEN, is_certain=bool(version.readers))

    def end_audit(self) -> None:
        """Checks all results at the end of forward, since a write may follow the last read."""
        for version in list(self.unseen_writes.of_results):
            if self.unseen_writes.result_differs(version):
                self._take_change(version)
        self.unseen_writes.end_forward()
        self.manager.limits.history.was_audited = self.has_ended = True

    def append(self, entry: Entry) -> int:
        self.store.log.entries.append(entry)
        return len(self.store.log.entries) - 1

    def adopt(self, returned: Any, operands: Sequence[Tensor], made: list[StorageVersion]) -> Any:
        """Adds a version to `made` for each new storage, and returns the op's `results`."""
        store, number = self.store, len(self.store.log.entries)
        given = [tensor.untyped_storage() for tensor in operands]

        def result(tensor: Tensor) -> Value | None:
            storage = tensor.untyped_storage()
            if store.version_of(storage) or storage in given:
                return None
            made.append(version := store.new_version(Layout.of(tensor), storage.nbytes(), number))
            version.offset = int(tensor.storage_offset())
            version.counter = counter_of(tensor)
            store.adopt(storage, version)
            return version.value

        if isinstance(returned, Tensor):
            return result(returned)
        return only_values(map_leaves(result, returned, Tensor))

    def adopt_any(self, results: list[Tensor], operands: list[Tensor]) -> list[StorageVersion]:
        """Returns the new storages' versions, for results that may be subclasses or sparse."""
        made: list[StorageVersion] = []
        self.adopt(parts_of(results), parts_of(operands), made)
        return made

    def log_unseen(self, op: Op, made: list[StorageVersion], cause: str) -> None:
        """Logs and counts storages that were allocated where the dispatch mode could not see."""
        memory = OpMemory(op, made[0].device, is_measured=True)
        number = self.append(Entry(memory, op.origin, (), tuple(made), cause))
        self.manager.count(number, 0, fits=True)

    def record(self, entry: Entry, rerun: Rerun) -> int:
        """Logs an op that is safe to rerun, unless the options or its operands rule that out."""
        store, options, number = self.store, self.options, self.append(entry)
        store.in_hand.clear()
        if options.save and self.is_named(rerun.op, options.save):
            entry.pinned = NAMED_BY_SAVE
        must_rerun = bool(options.recompute) and self.is_named(rerun.op, options.recompute)
        is_lost = bool(rerun.op.writes) and any(
            not c.can_rebuild and c.successor in entry.made for c in entry.reads
        )
        if entry.pinned or is_lost or not self.may_drop:
            return number
        entry.can_rerun, self.reruns[number], depth = True, rerun, 0
        self.manager.forward_time += entry.memory.time
        for version in entry.reads:
            if not version.can_rebuild or self._is_carried(version, number):
                store.hold(version)
            version.readers.append(number)
            if not version.proxies:
                depth = max(depth, 1 if version in store.held else version.depth)
        for version in entry.made:
            version.can_rebuild, version.must_rerun, version.depth = True, must_rerun, depth + 1
            if version in store.held and must_rerun:
                store.let_go(version)
            elif version in store.held:
                store.unscored[version.device].append(version)
        for version in (*entry.reads, *entry.made) if self.unseen_writes.is_audited else ():
            self.unseen_writes.note_result(version)
        return number

    def _is_carried(self, version: StorageVersion, number: int) -> bool:
        """Returns whether the version looks like a residual stream or the state of a loop.

        Autograd may save nothing of such a chain. Unless some of it is held, every rerun starts
        from the call's inputs.
        """
        if version.proxies or version.must_rerun or not self.options.has_limit:
            return False
        is_reused = bool(version.readers) and number - version.maker >= _FAR
        return version.depth >= (2 if is_reused else _DEEP)

    def is_named(self, op: Op, patterns: Sequence[Any]) -> bool:
        named = [pattern for pattern in patterns if matches(op, pattern)]
        self.manager.limits.history.matched.update(named)
        return bool(named)


def only_values(results: Any) -> Any:
    """Returns the results with None in the place of everything that is not a `Value`."""
    if isinstance(results, list | tuple):
        return [only_values(item) for item in results] if leaves(results, Value) else None
    return results if isinstance(results, Value) else None
