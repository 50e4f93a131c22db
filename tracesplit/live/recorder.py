"""Writes ops into the log, with what it takes to run them again where that is safe."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from tracesplit import compat
from tracesplit.costs.overrides import matches
from tracesplit.errors import TraceSplitError
from tracesplit.ir import Layout, Op, Origin, primitives
from tracesplit.ir.randomness import Draws
from tracesplit.kernels.checksums import ALIGNMENT, SMALL, counter_of
from tracesplit.kernels.op_memory import OpMemory
from tracesplit.kernels.storages import parts_of, storages_of
from tracesplit.live.log import INPUT, NAMED_BY_SAVE, UNSEEN, Entry, StorageVersion
from tracesplit.live.memory_manager import MemoryManager
from tracesplit.live.reruns import Operand, Rebuilder, Rerun
from tracesplit.live.store import bytes_of, latest, new_version
from tracesplit.live.unseen_writes import MOST_COPIED, UnseenWrites, is_weight
from tracesplit.options import Options

_COPY = "it is a copy of a tensor that may change"

_FAR = 3
"""A value that is read again this many entries after its making looks like a residual."""
_DEEP = 12
"""The longest chain of unsaved values that may pass before one of them is held."""
_HEAVY, _SLIGHT = 0.5, 1 / 16
"""A small value is dropped last if rebuilding it takes half the budget, as a frozen encoder's
output may. Late in backward, the gradients leave no room for that."""


class LiveRecorder:
    def __init__(self, manager: MemoryManager, options: Options) -> None:
        self.manager, self.store, self.options = manager, manager.store, options
        self.entries, self.has_limit = manager.store.log.entries, options.has_limit
        self.may_drop = (options.has_limit or bool(options.recompute)) and torch.is_grad_enabled()
        self.has_patterns = bool(options.save or options.recompute)
        self.unseen_writes = UnseenWrites(self.store, manager.limits.history)
        self.rebuilder = Rebuilder(manager, self.unseen_writes)
        self.generators: list[torch.Generator] = []
        self.rng = Draws(self.generators)
        self.inputs: dict[int, dict[Any, StorageVersion]] = {}
        """The inputs by their storage's id and then by place, as a batch may be a slice of a large
        storage. An id is valid while the store has one of the versions under it."""
        self.exposed: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        """The storages that may change at any time, so that nothing is rerun from them."""
        self.may_be_unstable = False
        """Whether any storage has been exposed or handed to NumPy."""
        self.raw_accesses = 0
        """How often code has reached a tensor's memory without an op."""
        self.changed_inputs = 0
        """How often an op has written to a storage that the call did not allocate."""
        self.literals: dict[bytes, bytes] = {}
        """The contents of the tensors that were made from Python data, so equal ones are shared."""
        self.plan: Sequence[tuple[tuple[bool, bool], ...]] = ()
        """For each entry's versions, `is_kept` and `is_reused`. Empty if there is no plan."""
        self.has_ended = False
        self.origin = Origin()
        """The origin of the op that is running."""
        self.first_reads: dict[int, int] | None = None
        """If weights may be stepped in backward: autograd's next sequence number at the time when
        forward first read each storage, by the storage's id."""
        if (training := options.training) is not None and training.early_way is not None:
            self.first_reads = {}
            manager.limits.for_optimizer = training.least_workspace + training.batch

    def note_reads(self, tensors: list[Tensor]) -> None:
        if self.first_reads is not None and not self.has_ended:
            for storage in storages_of(tensors):
                self.first_reads.setdefault(id(storage), compat.sequence_number())

    def expose(self, storage: UntypedStorage) -> None:
        self.exposed.add(storage)
        self.may_be_unstable = True

    def is_stable(self, tensors: Sequence[Tensor]) -> bool:
        """Returns whether a rerun could count on finding these plain operands unchanged.

        A mask that NumPy can write to is stable, since it is copied when it is read, as inputs are.
        """
        for tensor in tensors if self.may_be_unstable else ():
            storage = tensor.untyped_storage()
            is_copied = not (storage.resizable() or tensor.requires_grad)
            if storage in self.exposed and not (is_copied and storage.nbytes() <= MOST_COPIED):
                return False
        return True

    def operands_of(
        self,
        tensors: Sequence[Tensor],
        layouts: Sequence[Layout],
        overwritten: StorageVersion | None = None,
    ) -> list[Operand]:
        """Returns the version that each tensor lies on, and its place there."""
        by_storage, is_audited = self.store.by_storage, self.unseen_writes.is_audited
        operands: list[Operand] = []
        self.store.in_hand = in_hand = []
        for tensor, layout in zip(tensors, layouts, strict=True):
            storage, offset = tensor.untyped_storage(), tensor.storage_offset()
            lifetime, version = by_storage.get(id(storage)), None
            if lifetime is not None and lifetime() is storage:
                version = lifetime.version
                is_doubtful = is_audited or version.is_blank or not storage.resizable()
                if is_doubtful or (self.may_drop and compat.version(tensor) > version.counter):
                    if not (version.is_blank and version is overwritten):
                        version = self.current(version, tensor)
                    if not (storage.resizable() or tensor.requires_grad):
                        version = None
            if version is None:
                version, offset = self._input(tensor, storage, (offset, layout)), 0
            in_hand.append(version)
            operands.append((version, layout, offset))  # type: ignore[arg-type]
        return operands

    def _input(self, tensor: Tensor, storage: UntypedStorage, place: Any) -> StorageVersion:
        store, places = self.store, self.inputs.setdefault(id(storage), {})
        stamp = store.inputs.get(known := places.get(place)) if places else None  # type: ignore[arg-type]
        if stamp is not None and stamp.tensor.untyped_storage() is storage and not stamp.is_stale:
            assert known is not None
            if not self.unseen_writes.input_differs(known, tensor):
                return known
            if not self.unseen_writes.of_inputs[known].is_copy:
                store.retire(known, at_any_price=True)
        places[place] = version = store.add_input(tensor, place[1])
        if self.may_drop:
            self.unseen_writes.note_input(version, tensor, storage)
        return version

    def pop_inputs(self, storage: UntypedStorage) -> list[StorageVersion]:
        """Returns the input versions that lie on the storage, which later ops will not share."""
        stamps, places = self.store.inputs, self.inputs.pop(id(storage), {})
        known = (version for version in places.values() if version in stamps)
        return [each for each in known if stamps[each].tensor.untyped_storage() is storage]

    def copy_written_input(self, tensor: Tensor) -> StorageVersion | None:
        """Keeps a small buffer that the op is about to change, so that reruns can change a copy."""
        versions = self.pop_inputs(tensor.untyped_storage())
        is_small = len(versions) == 1 and 0 < versions[0].nbytes <= SMALL
        if not (is_small and self.may_drop) or is_weight(tensor):
            return None
        self._keep_copy(versions[0])
        return versions[0]

    def _keep_copy(self, version: StorageVersion) -> None:
        """Copies the version, and makes later reruns read the copy."""
        store, layout, stamp = self.store, version.layout, self.store.inputs.get(version)
        if stamp is None:
            storage, start, lead = store.held[version], 0, 0
        else:
            storage = stamp.tensor.untyped_storage()
            start = int(stamp.tensor.storage_offset()) * layout.dtype.itemsize
            lead = start % ALIGNMENT
        size = new_version(layout, version.nbytes + lead, INPUT).size
        memory = OpMemory(Op(primitives.copy_storage, (size,)), layout.device, size, size)
        fits = self.manager.free_for(memory, self.origin)
        with compat.no_dispatch():
            copy = bytes_of(storage, start - lead, version.nbytes + lead).clone().untyped_storage()
        number = self.append(Entry(memory, self.origin, (), (), _COPY))
        if stamp is None:
            self.entries[number].made = (store.supersede(version, number),)
        else:
            self.entries[number].made, version.maker = (version,), number
            version.size, version.shift = size, lead // layout.dtype.itemsize
            store.let_go(version)
        store.adopt(copy, version, is_rerun=True)
        store.hold(version)
        self.manager.limits.copies += size
        self.manager.count(number, 0, fits)

    def before_change(self, storage: UntypedStorage) -> StorageVersion | None:
        """Makes reruns independent of the storage's contents, which are about to change.

        Returns the storage's version, or None if the call did not allocate the storage.
        """
        store, versions = self.store, self.pop_inputs(storage)
        if (own := store.version_of(storage)) is not None and not own.can_rebuild:
            versions.append(own)
        for version in versions:
            if not store.retire(version):
                self.unseen_writes.check_input(version)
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
        maker, new = self.entries[old.maker], self.store.supersede(old, len(self.entries))
        memory = OpMemory(maker.memory.op, old.device)
        self.append(Entry(memory, maker.origin, (old,), (new,), cause))
        return new

    def current(self, version: StorageVersion, tensor: Tensor) -> StorageVersion:
        """Returns the version that an op reads, which is a new one after an unseen write."""
        if version.is_blank:  # Some raw kernel has filled it.
            self.raw_accesses += 1
            return self.pin(version, UNSEEN)
        storage, counter = tensor.untyped_storage(), counter_of(tensor)
        is_changed = counter > version.counter or self.unseen_writes.result_differs(version)
        # Handing memory to NumPy marks its storage, on whichever thread that happens.
        is_lent = not storage.resizable() and storage not in self.exposed
        if self.has_ended or not (is_changed or is_lent):
            return version
        if is_changed:
            self._take_change(version)
        if is_lent:
            self.may_change(storage, UNSEEN)
            self.expose(storage)
        version = latest(version)
        version.counter = max(version.counter, counter)
        return version

    def _take_change(self, version: StorageVersion) -> None:
        self.raw_accesses += 1
        self.unseen_writes.of_results.pop(version, None)
        if (storage := self.store.storage_of(version)) is not None:
            self.was_changed(storage, UNSEEN, is_certain=bool(version.readers))

    def audit(self, versions: Sequence[StorageVersion]) -> None:
        """Checks results that have a checksum, since a write may follow their last read."""
        for version in versions:
            if self.unseen_writes.result_differs(version):
                self._take_change(version)

    def end_forward(self) -> None:
        self.audit(list(self.unseen_writes.of_results))
        self.unseen_writes.end_forward()
        self.manager.limits.history.was_audited = self.has_ended = True
        self.plan = ()

    def append(self, entry: Entry) -> int:
        self.entries.append(entry)
        return len(self.entries) - 1

    def adopt(
        self, results: Sequence[Tensor], operands: Sequence[Tensor]
    ) -> list[StorageVersion | None]:
        """Returns a version for each plain result that has a new storage, and None for the rest."""
        store, number = self.store, len(self.entries)
        given = [tensor.untyped_storage() for tensor in operands]
        versions: list[StorageVersion | None] = []
        for tensor in results:
            storage, version = tensor.untyped_storage(), None
            if not (store.version_of(storage) or storage in given):
                version = new_version(Layout.of(tensor), storage.nbytes(), number)
                version.counter = counter_of(tensor)
                store.adopt(storage, version)
            versions.append(version)
        return versions

    def adopt_any(self, results: list[Tensor], operands: list[Tensor]) -> list[StorageVersion]:
        """Returns the new storages' versions, for results that may be subclasses or sparse."""
        return list(filter(None, self.adopt(parts_of(results), parts_of(operands))))

    def log_unseen(self, op: Op, made: list[StorageVersion], cause: str) -> None:
        """Logs and counts storages that were allocated where the dispatch mode could not see."""
        memory = OpMemory(op, made[0].device, is_measured=True)
        number = self.append(Entry(memory, op.origin, (), tuple(made), cause))
        self.manager.count(number, 0, fits=True)

    def record(self, entry: Entry, rerun: Rerun) -> int:
        """Logs an op that is safe to rerun, unless the options or its operands rule that out."""
        store, number, must_rerun = self.store, len(self.entries), False
        self.entries.append(entry)
        store.in_hand = ()
        if self.has_patterns:
            op = Op(entry.memory.op.target, (), origin=entry.origin)
            entry.pinned = NAMED_BY_SAVE if self.is_named(op, self.options.save) else ""
            must_rerun = self.is_named(op, self.options.recompute)
        is_lost = rerun.writes and any(new and not old.can_rebuild for old, new in rerun.writes)
        if entry.pinned or is_lost or not self.may_drop:
            return number
        entry.can_rerun, self.rebuilder.reruns[number], depth = True, rerun, 0
        self.manager.evictor.forward_time += entry.memory.time
        need = entry.memory.most
        for version in entry.reads:
            store.log.structure.append(version.maker)
            if not version.proxies and version.maker != INPUT:
                if not version.can_rebuild or self._is_carried(version, number):
                    store.hold(version)
                depth = max(depth, 1 if version in store.held else version.depth)
                need = max(need, version.need)
            version.readers.append(number)
        planned = self.plan[number] if number < len(self.plan) else ()
        for index, version in enumerate(entry.made):
            version.can_rebuild, version.must_rerun, version.depth = True, must_rerun, depth + 1
            version.need = need
            if need > _HEAVY * self.manager.limits.hard_limit and version.size < _SLIGHT * need:
                version.is_precious = True
                self.manager.evictor.last_resorts.append(functools.partial(store.drop, version))
            if index < len(planned):
                version.is_kept, version.is_reused = planned[index]
            if version in store.held:  # It had proxies as the storage's previous version.
                store.let_go(version) if must_rerun else store.offer(version)
            elif version.is_kept and not must_rerun:
                store.hold(version)
        for version in (*entry.reads, *entry.made) if self.unseen_writes.is_audited else ():
            self.unseen_writes.note_result(version)
        return number

    def _is_carried(self, version: StorageVersion, number: int) -> bool:
        """Returns whether an unplanned version looks like a residual stream or a loop's state.

        Autograd may save nothing of such a chain. Unless some of it is held, every rerun starts
        from the call's inputs.
        """
        if version.is_kept is not None or version.must_rerun or not self.has_limit:
            return False
        is_reused = bool(version.readers) and number - version.maker >= _FAR
        return version.depth >= (2 if is_reused else _DEEP)

    def is_named(self, op: Op, patterns: Sequence[Any]) -> bool:
        named = [pattern for pattern in patterns if matches(op, pattern)]
        self.manager.limits.history.matched.update(named)
        return bool(named)
