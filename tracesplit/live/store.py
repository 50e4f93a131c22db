"""Tracks which of a step's storages exist, which of them are held, and how many bytes they take.

A storage is tracked through a weak reference, so it counts until the allocator has it back, whoever
uses it. To *hold* a storage is to keep a strong reference for backward. The store has one
invariant: everything that a rerunnable entry reads is held, or can be rebuilt.
"""

import functools
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from tracesplit import compat
from tracesplit.errors import TraceSplitError
from tracesplit.ir import Layout
from tracesplit.kernels.checksums import VersionStamp
from tracesplit.kernels.devices import rounded
from tracesplit.live.log import INPUT, Absence, Lifetime, Log, StorageVersion

FREED = (
    "Backward needs a tensor whose storage has been freed since forward. "
    "With FSDP2, compile each block, and wrap it afterwards."
)


@dataclass(slots=True)
class DeviceBytes:
    """The bytes that a step has allocated on one device."""

    live: int = 0
    held: int = 0
    of_forward: int = 0
    """The part of `live` that forward's ops have made, in their first run or in a rerun."""
    eager: int = 0
    """The bytes that eager would have allocated at this point."""
    peak: int = 0
    eager_peak: int = 0
    unplanned: deque[StorageVersion] = field(default_factory=deque)
    """The held versions that the step's plan does not keep, oldest first."""
    unscored: list[StorageVersion] = field(default_factory=list)
    """The other newly held versions, which the eviction queue has yet to score."""


class Alias(VersionStamp):
    """A saved tensor without its history. It loses its data while its storage is not held."""

    __slots__ = ("place",)
    place: tuple[Layout, int] | None
    """The layout and the offset that the tensor had, or None while it has its data."""


class Store:
    def __init__(self) -> None:
        self.log = Log()
        self.lock = threading.RLock()
        self.pools: dict[Any, DeviceBytes] = defaultdict(DeviceBytes)
        self.by_storage: dict[int, Lifetime] = {}
        self.existing: dict[StorageVersion, Lifetime] = {}
        self.held: dict[StorageVersion, UntypedStorage] = {}
        self.aliases: dict[StorageVersion, list[Alias]] = {}
        """The saved tensors that lie on each held storage."""
        self.parked: dict[StorageVersion, tuple[Tensor, Absence]] = {}
        """The held versions whose storages have no memory, each with its contents on the host."""
        self.inputs: dict[StorageVersion, VersionStamp] = {}
        self.spare: deque[StorageVersion] = deque()
        """The versions that are held only for reruns, as autograd has no proxy for them."""
        self.in_hand: Collection[StorageVersion] = ()
        """The operands of the op that is about to run, which may have no tensor on them yet."""
        self.proxies = 0
        self.boundary = sys.maxsize
        """The number of forward's entries, once forward has ended."""
        self.is_idle = False
        """Whether no op is being watched, so that `release` has to sweep by itself."""
        self.freed: deque[Lifetime] = deque()
        self.released: deque[tuple[StorageVersion, bool]] = deque()
        self._on_free = self.freed.append

    def sweep(self) -> None:
        """Accounts for freed storages and released proxies.

        A finalizer can run at any point, so it only adds to a queue, which is emptied here.
        """
        while self.released:
            version, is_claim = self.released.popleft()
            if version.successor is not None and not is_claim:
                version = latest(version)
            self._add_proxies(version, -1, -is_claim)
            if version.proxies or version not in self.held:
                continue
            if version.can_rebuild and not version.is_kept:
                self.let_go(version, is_final=True)
            elif version.readers and self.is_busy(version):
                self.spare.append(version)  # Retiring it would pin its dependants and free nothing.
            elif version.can_rebuild or not self.retire(version):
                self.spare.append(version)
        while self.freed:
            if (lifetime := self.freed.popleft()).died is None:
                self._end(lifetime)

    def release(self, version: StorageVersion, is_claim: bool = False) -> None:
        """Notes that autograd has freed a proxy."""
        self.released.append((version, is_claim))
        if self.is_idle and self.lock.acquire(blocking=False):
            self.is_idle = False
            self.sweep()
            if not self.proxies:
                self.clear()
            self.is_idle = True
            self.lock.release()

    def version_of(self, storage: UntypedStorage) -> StorageVersion | None:
        lifetime = self.by_storage.get(id(storage))
        return lifetime.version if lifetime is not None and lifetime() is storage else None

    def storage_of(self, version: StorageVersion) -> UntypedStorage | None:
        lifetime = self.existing.get(version)
        return None if lifetime is None else lifetime()

    def adopt(
        self, storage: UntypedStorage, version: StorageVersion, is_rerun: bool = False
    ) -> Lifetime:
        """Starts to count a storage that has just been allocated."""
        lifetime = Lifetime(storage, self._on_free)
        lifetime.version, lifetime.born, lifetime.died = version, len(self.log.samples), None
        lifetime.key, lifetime.is_rerun, lifetime.is_eagers = id(storage), is_rerun, not is_rerun
        self.log.lifetimes.append(lifetime)
        self.by_storage[lifetime.key] = self.existing[version] = lifetime
        pool, size = self.pools[version.device], version.size
        pool.live += size
        if version.maker < self.boundary:
            pool.of_forward += size
        if not is_rerun and version.proxies == version.claims:
            pool.eager += size
        return lifetime

    def _end(self, lifetime: Lifetime) -> None:
        version, lifetime.died = lifetime.version, len(self.log.samples)
        pool, size = self.pools[version.device], version.size
        pool.live -= size
        if version.maker < self.boundary:
            pool.of_forward -= size
        if lifetime.is_eagers and version.proxies == version.claims:
            pool.eager -= size
        del self.existing[version]
        if self.by_storage.get(lifetime.key) is lifetime:
            del self.by_storage[lifetime.key]

    def reassign(self, old: StorageVersion, new: StorageVersion) -> None:
        """Notes that the storage of `old` holds the contents of `new`."""
        before = self.existing[old]
        storage = before()
        assert storage is not None
        self.let_go(old)
        self._end(before)
        self.adopt(storage, new, is_rerun=not before.is_eagers).is_rerun = before.is_rerun

    def supersede(
        self, old: StorageVersion, maker: int, nbytes: int | None = None
    ) -> StorageVersion:
        """Returns a storage's next version. As in eager, saved tensors see the change."""
        new = new_version(old.layout, old.nbytes if nbytes is None else nbytes, maker)
        new.shift, new.counter, old.successor = old.shift, old.counter, new
        moved, aliases = old.proxies - old.claims, self.aliases.pop(old, [])
        self._add_proxies(old, -moved)
        self.reassign(old, new)
        self._add_proxies(new, moved)
        if moved:
            self.hold(new)
            self.aliases[new] = aliases
        return new

    def add_input(self, tensor: Tensor, layout: Layout) -> StorageVersion:
        version = StorageVersion(layout, layout.span, layout.device, 0, INPUT, [], depth=0)
        self.inputs[version] = VersionStamp(compat.sharing_version(tensor))
        return version

    def add_proxy(self, version: StorageVersion, is_claim: bool = False) -> None:
        self._add_proxies(version, 1, is_claim)
        if version not in self.held and not (version.must_rerun and version.can_rebuild):
            self.hold(version)

    def attach(self, version: StorageVersion, alias: Alias) -> None:
        """Notes a saved tensor that has its data. It keeps that only while its version is held."""
        alias.place = None
        if version in self.held:
            self.aliases.setdefault(version, []).append(alias)
        else:
            _strip(alias)

    def hold(self, version: StorageVersion) -> None:
        lifetime = self.existing.get(version)
        if lifetime is None or version in self.held or (storage := lifetime()) is None:
            return
        self.held[version], version.was_held = storage, True
        self.pools[version.device].held += version.size
        if version.can_rebuild and not version.is_precious:
            self.offer(version)
        if not version.proxies:
            self.spare.append(version)

    def offer(self, version: StorageVersion) -> None:
        """Makes a held version that can be rebuilt a candidate for eviction."""
        pool = self.pools[version.device]
        (pool.unplanned if version.is_kept is False else pool.unscored).append(version)

    def let_go(self, version: StorageVersion, is_final: bool = False) -> None:
        """`is_final` says that no proxy is left, so that its aliases go away by themselves."""
        if self.held.pop(version, None) is None:
            self.inputs.pop(version, None)
            return
        if version in self.parked:  # Its storage is empty, and so counts as gone at once.
            self._stop_parking(version)
            self._end(self.existing[version])
        self.pools[version.device].held -= version.size
        aliases = self.aliases.pop(version, ())
        for alias in () if is_final else aliases:
            _strip(alias)

    def park(self, version: StorageVersion, copy: Tensor) -> None:
        """Frees the memory of a held version, whose contents have been copied to the host."""
        self.held[version].resize_(0)
        self.log.absences.append(absence := Absence(version, len(self.log.samples)))
        self.parked[version] = copy, absence
        self._count(version, -version.size)

    def unpark(self, version: StorageVersion) -> None:
        storage = self.held[version]
        with compat.no_dispatch(), compat.no_torch_function():
            storage.resize_(version.nbytes)
            bytes_of(storage, 0, version.nbytes).copy_(self.parked[version][0], non_blocking=True)
        self._stop_parking(version)
        if version.can_rebuild:
            self.offer(version)

    def _stop_parking(self, version: StorageVersion) -> None:
        self.parked.pop(version)[1].end = len(self.log.samples)
        self._count(version, version.size)

    def _count(self, version: StorageVersion, nbytes: int) -> None:
        pool = self.pools[version.device]
        pool.live, pool.held = pool.live + nbytes, pool.held + nbytes
        pool.of_forward += nbytes * (version.maker < self.boundary)

    def drop(self, version: StorageVersion) -> bool:
        """Lets go of a version if that is safe and frees it, and returns whether it did."""
        if can_go := version in self.held and version.can_rebuild and not self.is_busy(version):
            self.let_go(version)
        return can_go

    def is_used(self, version: StorageVersion, storage: UntypedStorage) -> bool:
        """Returns whether the program has a tensor on the version's storage."""
        return compat.users_of(storage) > len(self.aliases.get(version, ()))

    def is_busy(self, version: StorageVersion) -> bool:
        """Returns whether a held version is in use, so that dropping it would free nothing."""
        return self.is_used(version, self.held[version]) or version in self.in_hand

    def note_unused(self, version: StorageVersion) -> None:
        """Notes that eager would have freed this existing version by this point."""
        lifetime = self.existing[version]
        if lifetime.is_eagers and version.proxies == version.claims:
            self.pools[version.device].eager -= version.size
        lifetime.is_eagers = False

    def retire(self, version: StorageVersion, at_any_price: bool = False) -> bool:
        """Drops a version that cannot be rebuilt, and holds what was made from it instead.

        Returns False, and changes nothing, if a dropped value or a traced part depends on the
        version, or if the dependants are larger than it and `at_any_price` is not set.
        """
        if version.claims:
            return False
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

    def clear(self) -> None:
        """Drops everything that is held, once autograd has no proxy left."""
        for version in (*self.held, *self.inputs):
            version.can_rebuild = False
            version.readers.clear()
            self.let_go(version, is_final=True)

    def _add_proxies(self, version: StorageVersion, count: int, claims: int = 0) -> None:
        was_saved = version.proxies > version.claims
        version.proxies += count
        version.claims += claims
        self.proxies += count
        if was_saved != (version.proxies > version.claims):
            lifetime = self.existing.get(version)
            if lifetime is None or not lifetime.is_eagers:
                self.pools[version.device].eager += -version.size if was_saved else version.size


def new_version(layout: Layout, nbytes: int, maker: int) -> StorageVersion:
    return StorageVersion(layout, nbytes, layout.device, rounded(nbytes, layout.device), maker, [])


def latest(version: StorageVersion) -> StorageVersion:
    while version.successor is not None:
        version = version.successor
    return version


def _strip(alias: Alias) -> None:
    tensor = alias.tensor
    with compat.no_dispatch(), compat.no_torch_function():
        alias.place = Layout.of(tensor), int(tensor.storage_offset())
        tensor.data = _empty(tensor.dtype, tensor.device)


@functools.cache
def _empty(dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False), compat.no_transforms():
        return torch.empty(0, dtype=dtype, device=device)


def on_storage(storage: UntypedStorage, layout: Layout, offset: int) -> Tensor:
    shape, stride, dtype, device, _, _ = layout
    if not storage.nbytes() and layout.span:
        raise TraceSplitError(FREED)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, offset, shape, stride)


def bytes_of(storage: UntypedStorage, start: int, count: int) -> Tensor:
    return on_storage(storage, Layout((count,), (1,), torch.uint8, storage.device), start)
