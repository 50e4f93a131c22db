"""The saved-tensor hooks of a live call, and the proxies that autograd holds in their name."""

import weakref
from typing import Any

from torch import Tensor

from tracesplit import compat
from tracesplit.ir import Layout
from tracesplit.kernels.checksums import VersionStamp, counter_of
from tracesplit.live.log import INPUT, StorageVersion
from tracesplit.live.store import Alias, Store, latest, on_storage
from tracesplit.live.watcher import OpWatcher
from tracesplit.tracer.recording import wrappers


class Proxy:
    """A saved tensor whose storage the call allocated. The store may drop its data."""

    __slots__ = ("alias", "original", "position", "store", "version")

    def __init__(self, store: Store, version: StorageVersion, tensor: Tensor) -> None:
        self.store, self.version, self.position = store, version, len(store.log.entries)
        self.alias = Alias(compat.sharing_version(tensor))
        self.original = weakref.ref(tensor) if tensor.is_leaf else None
        """The tensor itself, if it is a leaf. Eager saves that object, whose `.data` may change."""
        store.add_proxy(version)
        store.attach(version, self.alias)

    def __del__(self) -> None:
        self.store.release(self.version)


class Proxies:
    """The saved-tensor hooks. Autograd checks no versions under hooks, so `unpack` does that."""

    def __init__(self, watcher: OpWatcher) -> None:
        self.watcher, self.recorder = watcher, watcher.recorder
        self.store, self.manager = watcher.store, watcher.manager
        self.unseen_writes = watcher.recorder.unseen_writes

    @compat.hidden_from_dynamo
    def pack(self, tensor: Tensor) -> Any:
        store = self.store
        with compat.no_torch_function():
            if not compat.is_ordinary(tensor):
                return self._pack_other(tensor)
            with store.lock:
                version = store.version_of(storage := tensor.untyped_storage())
                if version is None or not version.size:
                    self.unseen_writes.protected.add(id(storage))
                    store.log.structure.append(INPUT)
                    # Keeping a tensor that is no leaf would form a cycle.
                    return VersionStamp(
                        tensor if tensor.is_leaf else compat.sharing_version(tensor)
                    )
                store.log.structure.append(version.maker)
                return Proxy(store, self.recorder.current(version, tensor), tensor)

    def _pack_other(self, tensor: Tensor) -> Any:
        """Packs a wrapper subclass by its inner tensors, and keeps any other tensor as it is."""
        stamp = VersionStamp(tensor.detach())
        if not compat.is_wrapper_subclass(tensor) or tensor.is_nested:
            return stamp
        inner, structure = wrappers.flatten(tensor)
        packed = [VersionStamp(t) if t.is_inference() else self.pack(t) for t in inner]
        if stamp.tensor is tensor or not any(isinstance(each, Proxy) for each in packed):
            return stamp
        for name in structure.inner:  # type: ignore[union-attr]
            setattr(stamp.tensor, name, None)
        return stamp, structure, packed

    def unpack(self, packed: Any) -> Tensor:
        with compat.no_torch_function():
            if type(packed) is Proxy:
                _check(packed.alias, packed.version.layout)
                return self._value_of(packed)
            if type(packed) is VersionStamp:
                _check(packed, None)
                return packed.tensor
            stamp, structure, inner = packed
            _check(stamp, structure.layout)
            tensors = (self.unpack(p) if type(p) is Proxy else p.tensor for p in inner)
            return wrappers.unflatten(structure, tensors)

    def _value_of(self, proxy: Proxy) -> Tensor:
        store, manager, version = self.store, self.manager, latest(proxy.version)
        in_backward = self.watcher.origins.in_backward
        with store.lock:
            was_idle, store.is_idle = store.is_idle, False
            try:
                if in_backward:
                    manager.reach_unpack(proxy.position, version)
                    self.watcher.unpacked.append(version)
                manager.fetch(version)
                leaf = None if proxy.original is None else proxy.original()
                if leaf is not None and leaf.untyped_storage() is not store.storage_of(version):
                    return leaf  # Its `.data` has been assigned.
                # Autograd may use the very tensor that it gets, so the alias must not go out.
                tensor = compat.sharing_version(proxy.alias.tensor)
                if proxy.alias.place is not None:
                    self._refill(tensor, version, proxy.alias.place)
                if in_backward:
                    manager.after_unpack(version)
                return tensor
            finally:
                store.is_idle = was_idle

    def _refill(self, tensor: Tensor, version: StorageVersion, place: tuple[Layout, int]) -> None:
        if (storage := self.store.storage_of(version)) is None:
            storage = self.recorder.rebuilder.rebuild(version)
        with compat.no_dispatch():
            tensor.data = on_storage(storage, *place)


def is_stale(packed: Any) -> bool:
    """Returns whether a packed tensor has been changed in place."""
    if type(packed) is Proxy:
        return packed.alias.is_stale
    return (packed if type(packed) is VersionStamp else packed[0]).is_stale


def _check(stamp: VersionStamp, layout: Layout | None) -> None:
    if stamp.is_stale:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: {layout or stamp.tensor.dtype} is at version "
            f"{counter_of(stamp.tensor)}; expected version {stamp.counter} instead."
        )
