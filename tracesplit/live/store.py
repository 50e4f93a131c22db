"""Tracks which of a step's storages exist, which of them are held, and how many bytes they take.

A storage is tracked through a weak reference, so it counts until the allocator has it back, whoever
uses it. To *hold* a storage is to keep a strong reference for backward. The store has one
invariant: everything that a rerunnable entry reads is held, or can be rebuilt.
"""

import threading
import weakref
from collections import defaultdict, deque
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage

from tracesplit import compat
from tracesplit.errors import TraceSplitError
from tracesplit.ir import Layout, Value
from tracesplit.kernels.checksums import VersionStamp
from tracesplit.kernels.devices import rounded
from tracesplit.live.log import INPUT, Lifetime, Log, StorageVersion

FREED = (
    "Backward needs a tensor whose storage has been freed since forward. "
    "With FSDP2, compile each block, and wrap it afterwards."
)


@dataclass(slots=True)
class DeviceBytes:
    """The bytes that a step has allocated on one device."""

    live: int = 0
    held: int = 0
    eager: int = 0
    """The bytes that eager would have allocated at this point."""
    peak: int = 0
    eager_peak: int = 0


class Block(weakref.ref[UntypedStorage]):
    """A weak reference to one allocation, which passes from each version to the next."""

    __slots__ = ("is_eagers", "key", "lifetime", "version")
    version: StorageVersion
    key: int
    lifetime: Lifetime
    is_eagers: bool
    """Whether eager would have this allocation too, even if autograd had not saved it."""


class Store:
    def __init__(self) -> None:
        self.log = Log()
        self.lock = threading.RLock()
        self.pools: dict[torch.device, DeviceBytes] = defaultdict(DeviceBytes)
        self.by_storage: dict[int, Block] = {}
        self.blocks: dict[StorageVersion, Block] = {}
        self.held: dict[StorageVersion, UntypedStorage] = {}
        self.inputs: dict[StorageVersion, Tensor] = {}
        self.stamps: dict[StorageVersion, VersionStamp] = {}
        """The version stamps of tensors that reruns read and that the caller can change."""
        self.spare: deque[StorageVersion] = deque()
        """The versions that are held only for reruns, as autograd has no proxy for them."""
        self.unscored: dict[torch.device, list[StorageVersion]] = defaultdict(list)
        """The newly held versions that each device's eviction queue has yet to score."""
        self.in_hand: dict[Value, StorageVersion] = {}
        """The operands of the op being recorded. A copy among them is in use without a tensor."""
        self.proxies = 0
        self.is_idle = False
        """Whether neither pass is running, so that `release` has to sweep by itself."""
        self.freed: deque[Block] = deque()
        self.released: deque[StorageVersion] = deque()

    def sweep(self) -> None:
        """Accounts for freed storages and released proxies.

        A finalizer can run at any point, so it only adds to a queue, which is emptied here.
        """
        while self.released:
            version = latest(self.released.popleft())
            self._count_proxies(version, version.proxies - 1)
            if version.proxies or version not in self.held:
                continue
            if version.can_rebuild:
                self.let_go(version)
            elif not self.retire(version):
                self.spare.append(version)
        while self.freed:
            block = self.freed.popleft()
            self._set_eagers(block, False)
            self.pools[block.version.device].live -= block.version.size
            block.lifetime.died = len(self.log.samples)
            del self.blocks[block.version]
            self.stamps.pop(block.version, None)
            if self.by_storage.get(block.key) is block:
                del self.by_storage[block.key]

    def release(self, version: StorageVersion) -> None:
        """Notes that autograd has freed a proxy."""
        self.released.append(version)
        if self.is_idle and self.lock.acquire(blocking=False):
            self.is_idle = False
            self.sweep()
            if not self.proxies:
                self.clear()
            self.is_idle = True
            self.lock.release()

    def version_of(self, storage: UntypedStorage) -> StorageVersion | None:
        block = self.by_storage.get(id(storage))
        return block.version if block is not None and block() is storage else None

    def storage_of(self, version: StorageVersion) -> UntypedStorage | None:
        block = self.blocks.get(version)
        return None if block is None else block()

    def new_version(self, layout: Layout, nbytes: int, maker: int) -> StorageVersion:
        value = Value(f"t{len(self.log.lifetimes)}", layout, nbytes)
        return StorageVersion(value, layout.device, rounded(nbytes, layout.device), maker)

    def adopt(
        self, storage: UntypedStorage, version: StorageVersion, is_rerun: bool = False
    ) -> None:
        """Starts to count a storage that has just been allocated."""
        block = Block(storage, self.freed.append)
        block.version, block.key, block.is_eagers = version, id(storage), not is_rerun
        block.lifetime = Lifetime(version, len(self.log.samples), None, is_rerun)
        self.log.lifetimes.append(block.lifetime)
        self.by_storage[block.key] = self.blocks[version] = block
        pool = self.pools[version.device]
        pool.live += version.size
        pool.eager += 0 if is_rerun or version.proxies else version.size

    def reassign(self, old: StorageVersion, new: StorageVersion) -> None:
        """Notes that the storage of `old` holds the contents of `new`."""
        self.let_go(old)
        self.stamps.pop(old, None)
        block = self.blocks[old]
        is_eagers, now = block.is_eagers, len(self.log.samples)
        self._set_eagers(block, False)
        self.pools[old.device].live += new.size - old.size
        block.version, block.lifetime.died = new, now
        block.lifetime = Lifetime(new, now, None, block.lifetime.is_rerun)
        self.log.lifetimes.append(block.lifetime)
        self.blocks[new] = self.blocks.pop(old)
        self._set_eagers(block, is_eagers)

    def supersede(
        self, old: StorageVersion, maker: int, nbytes: int | None = None
    ) -> StorageVersion:
        """Returns a storage's next version. As in eager, saved tensors see the change."""
        nbytes = old.value.nbytes if nbytes is None else nbytes
        new = self.new_version(old.value.layout, nbytes, maker)
        new.offset, new.counter, proxies, old.successor = old.offset, old.counter, old.proxies, new
        self._count_proxies(old, 0)
        self.reassign(old, new)
        self._count_proxies(new, proxies)
        if proxies:
            self.hold(new)
        return new

    def add_input(self, tensor: Tensor, layout: Layout) -> StorageVersion:
        value = Value("input", layout, layout.span)
        version = StorageVersion(value, layout.device, 0, INPUT, depth=0)
        self.stamps[version] = stamp = VersionStamp(compat.sharing_version(tensor))
        self.inputs[version] = stamp.tensor
        return version

    def add_proxy(self, version: StorageVersion) -> None:
        self._count_proxies(version, version.proxies + 1)
        if not (version.must_rerun and version.can_rebuild):
            self.hold(version)

    def hold(self, version: StorageVersion) -> None:
        if version in self.held or (storage := self.storage_of(version)) is None:
            return
        self.held[version], version.was_held = storage, True
        self.pools[version.device].held += version.size
        if version.can_rebuild:
            self.unscored[version.device].append(version)
        if not version.proxies:
            self.spare.append(version)

    def let_go(self, version: StorageVersion) -> None:
        if self.inputs.pop(version, None) is not None:
            del self.stamps[version]
        if self.held.pop(version, None) is not None:
            self.pools[version.device].held -= version.size

    def is_busy(self, version: StorageVersion) -> bool:
        """Returns whether a held version is in use, so that dropping it would free nothing."""
        return version.value in self.in_hand or compat.is_in_use(self.held[version])

    def note_unused(self, version: StorageVersion) -> None:
        """Notes that eager would have freed this held version by this point."""
        self._set_eagers(self.blocks[version], False)

    def retire(self, version: StorageVersion, at_any_price: bool = False) -> bool:
        """Drops a version that cannot be rebuilt, and holds what was made from it instead.

        Returns False, and changes nothing, if a dropped value depends on the version, or if the
        dependants are larger than it and `at_any_price` is not set.
        """
        entries, passed, dependants, size = self.log.entries, set(), [], 0
        pending = list(version.readers)
        while pending:
            number = pending.pop()
            if number in passed or not entries[number].can_rerun:
                continue
            passed.add(number)
            for made in entries[number].made:
                if made in self.held or (not made.proxies and self.storage_of(made) is not None):
                    dependants.append(made)
                    size += made.size
                elif made.proxies:
                    return False
                else:
                    pending += made.readers
            if size > version.size and not at_any_price:
                return False
        for number in passed:
            entries[number].can_rerun = False
            for made in entries[number].made:
                made.can_rebuild = False
        for dependant in dependants:
            if dependant.readers:
                self.hold(dependant)
        version.readers.clear()
        if not version.proxies:
            self.let_go(version)
        return True

    def tensor_of(self, version: StorageVersion) -> Tensor | None:
        """Returns a tensor in the version's layout, or None if its storage is gone."""
        if version in self.inputs:
            return self.inputs[version]
        if (storage := self.storage_of(version)) is None:
            return None
        return on_storage(storage, version.value.layout, version.offset)

    def clear(self) -> None:
        """Drops everything that is held, once autograd has no proxy left."""
        for version in (*self.held, *self.inputs):
            version.can_rebuild = False
            version.readers.clear()
            self.let_go(version)

    def _count_proxies(self, version: StorageVersion, count: int) -> None:
        block = self.blocks.get(version)
        if block is None or not block.is_eagers:
            self.pools[version.device].eager += version.size * (bool(count) - bool(version.proxies))
        self.proxies += count - version.proxies
        version.proxies = count

    def _set_eagers(self, block: Block, is_eagers: bool) -> None:
        if not (version := block.version).proxies:
            self.pools[version.device].eager += version.size * (is_eagers - block.is_eagers)
        block.is_eagers = is_eagers


def latest(version: StorageVersion) -> StorageVersion:
    while version.successor is not None:
        version = version.successor
    return version


def on_storage(storage: UntypedStorage, layout: Layout, offset: int) -> Tensor:
    if layout.span and storage.nbytes() < offset * layout.dtype.itemsize + layout.span:
        raise TraceSplitError(FREED)
    empty = torch.empty(0, dtype=layout.dtype, device=layout.device)
    return empty.set_(storage, offset, layout.shape, layout.stride)


def bytes_of(storage: UntypedStorage, start: int, count: int) -> Tensor:
    return on_storage(storage, Layout((count,), (1,), torch.uint8, storage.device), start)
