"""The proxies that autograd holds in place of saved tensors, and the reruns that refill them."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from tracesplit import compat
from tracesplit.errors import TraceSplitError
from tracesplit.ir import Layout, Value, interpreter
from tracesplit.ir.modes import with_numeric_flags
from tracesplit.ir.randomness import GENERATOR_STATE, takes_generator
from tracesplit.kernels.checksums import VersionStamp, counter_of
from tracesplit.live import regions
from tracesplit.live.eviction import note_rerun
from tracesplit.live.log import Entry, StorageVersion
from tracesplit.live.recorder import Rerun
from tracesplit.live.store import FREED, Store, bytes_of, latest, on_storage
from tracesplit.live.watcher import OpWatcher
from tracesplit.tracer.recording import wrappers

Env = dict[Value, Tensor]
"""The tensors that exist during a rebuild."""


class Proxy:
    """A saved tensor whose storage the call allocated. The proxy does not keep the data alive."""

    __slots__ = ("layout", "offset", "original", "position", "stamp", "store", "version")

    def __init__(self, store: Store, version: StorageVersion, tensor: Tensor) -> None:
        self.store, self.version, self.position = store, version, len(store.log.entries)
        self.layout, self.offset = Layout.of(tensor), int(tensor.storage_offset())
        self.stamp = VersionStamp(compat.sharing_version(tensor))
        self.original = None if tensor.grad_fn else weakref.ref(tensor)
        """The tensor itself, if it is a leaf. Eager saves that object, whose `.data` may change."""
        with compat.no_dispatch():
            self.stamp.tensor.data = self.stamp.tensor.new_empty(0)
        store.stamps.setdefault(version, self.stamp)
        store.add_proxy(version)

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
        with compat.no_torch_function():
            if not compat.is_ordinary(tensor):
                return self._pack_other(tensor)
            with self.store.lock:
                version = self.store.version_of(tensor.untyped_storage())
                if version is None or not version.size:
                    self.unseen_writes.protected.add(tensor.untyped_storage())
                    is_leaf = tensor.grad_fn is None  # Keeping any other would form a cycle.
                    return VersionStamp(tensor if is_leaf else compat.sharing_version(tensor))
                return Proxy(self.store, self.recorder.current(version, tensor), tensor)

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
            if isinstance(packed, tuple):
                stamp, structure, inner = packed
                _check(stamp, structure.layout)
                return wrappers.unflatten(structure, map(self._value_of, inner))
            is_proxy = isinstance(packed, Proxy)
            _check(packed.stamp if is_proxy else packed, packed.layout if is_proxy else None)
            return self._value_of(packed)

    def _value_of(self, packed: Proxy | VersionStamp) -> Tensor:
        if isinstance(packed, VersionStamp):
            return packed.tensor
        store, manager, version = self.store, self.manager, latest(packed.version)
        in_backward = self.watcher.origins.in_backward
        with store.lock:
            was_idle, store.is_idle = store.is_idle, False
            if in_backward:
                manager.move_to(packed.position)
                self.watcher.unpacked.append(version)
            original = packed.original() if packed.original else None
            if original is not None and original.untyped_storage() is not store.storage_of(version):
                store.is_idle = was_idle
                return original
            if (storage := store.storage_of(version)) is None:
                storage = self._rebuild(version).untyped_storage()
            with compat.no_dispatch():
                tensor = compat.sharing_version(packed.stamp.tensor)
                tensor.data = on_storage(storage, packed.layout, packed.offset)
            if in_backward:
                manager.tidy(thoroughly=True)
                manager.pass_point((packed.position, version.maker))
            store.is_idle = was_idle
            return tensor

    def _rebuild(self, wanted: StorageVersion) -> Tensor:
        """Reruns, in forward's order, the ops between what still exists and the wanted version."""
        entries = self.store.log.entries
        self.manager.tidy(thoroughly=True)
        env: Env = {}
        numbers, pending = {wanted.maker}, [wanted.maker]
        while pending:
            entry = entries[pending.pop()]
            for version in entry.reads:
                if version.value not in env and not self._find(version, env, entry):
                    assert version.can_rebuild
                    if version.maker not in numbers:
                        numbers.add(version.maker)
                        pending.append(version.maker)
        uses = Counter(version.value for number in numbers for version in entries[number].reads)
        uses[wanted.value] += 1
        for number in sorted(numbers):
            entry = entries[number]
            uses.subtract(version.value for version in entry.reads)
            self._rerun(number, env, uses)
            for version in (*entry.reads, *entry.made):
                if not uses[version.value]:
                    env.pop(version.value, None)
        return env[wanted.value]

    def _find(self, version: StorageVersion, env: Env, reader: Entry) -> bool:
        """Puts the version into `env` and returns True, if it exists. Raises if it has changed."""
        if version in self.store.inputs:
            self.unseen_writes.check_input(version, _place(reader))
        with compat.no_dispatch():
            tensor = self.store.tensor_of(version)
        if tensor is None:
            return False
        if (stamp := self.store.stamps.get(version)) is not None and stamp.is_stale:
            raise RuntimeError(
                f"A tensor {version.value.layout} has been modified by an inplace operation since "
                f"forward, and backward needs it to rerun {_place(reader)}. Change it after "
                "backward, or pass in a clone."
            )
        if tensor.numel() and not tensor.untyped_storage().nbytes():
            raise TraceSplitError(FREED)
        env[version.value] = tensor
        return True

    def _rerun(self, number: int, env: Env, uses: Counter[Value]) -> None:
        store, manager = self.store, self.manager
        entry, rerun = store.log.entries[number], self.recorder.reruns[number]
        op, versions = rerun.op, {version.value: version for version in (*entry.reads, *entry.made)}
        manager.note_rerun(entry.memory, entry.origin)
        note_rerun(entry)
        # An in-place op may overwrite this rebuild's temporaries. Anything else is copied first.
        copied = {
            old for old, _ in op.writes if uses[old] or not self._is_temporary(versions[old], env)
        }
        extra = sum(versions[old].size for old in copied)
        sets_state = op.generator is not None and not takes_generator(op.target)
        beyond = GENERATOR_STATE * (sets_state and entry.memory.device.type == "cpu")
        manager.pass_point(number)
        fits = manager.free_for(entry.memory, entry.origin, extra + beyond, is_eagers=False)
        made = {}
        with self._conditions(rerun):
            for old, new in op.writes:
                made[new] = env[new] = _copy(env[old]) if old in copied else env.pop(old)
            call = op.reading(dict(op.writes)) if op.writes else op
            returned = interpreter.call(call, env, self.recorder.rng)
        results = dict(interpreter.pairs(op.results, returned))
        store.sweep()
        for value, tensor in (made | results).items():
            self._take_in(versions.get(value), value, tensor, number, env)
        beyond += max(entry.memory.most - sum(versions[value].size for value in results), 0)
        manager.count(number, beyond, fits, is_rerun=True)
        for value in made.keys() - versions.keys():
            del env[value]

    def _is_temporary(self, version: StorageVersion, env: Env) -> bool:
        block = self.store.blocks.get(version)
        if block is None or not block.lifetime.is_rerun or version in self.store.held:
            return False
        return compat.is_only_user(env[version.value])

    @contextlib.contextmanager
    def _conditions(self, rerun: Rerun) -> Iterator[None]:
        with with_numeric_flags(rerun.switches), compat.no_autocast():
            if isinstance(rerun.op.target, regions.RepeatedCall):
                inside = regions.inside(self.watcher, regions.Inside(regions.FUNCTION, True))
                with inside, compat.no_dispatch_modes(), compat.dispatch_mode(self.watcher):
                    yield
            else:
                with compat.no_transforms(), compat.no_dispatch(), compat.below_autograd():
                    yield

    def _take_in(
        self, version: StorageVersion | None, value: Value, tensor: Tensor, number: int, env: Env
    ) -> None:
        """Adds one result of a rerun to the store and to `env`."""
        store, storage = self.store, tensor.untyped_storage()
        if version is None or store.storage_of(version) is not None:  # This result was not needed.
            version = store.new_version(value.layout, storage.nbytes(), number)
        elif storage.nbytes() != value.nbytes:
            name = store.log.entries[number].memory.op.name
            raise TraceSplitError(
                f"{name} gave {Layout.of(tensor)} in a rerun, and {value.layout} in forward. "
                "Name it in save=, and not in recompute=."
            )
        if (before := store.version_of(storage)) is not None:
            store.note_unused(before)
            store.reassign(before, version)
        else:
            store.adopt(storage, version, is_rerun=True)
        if version.value is value:
            with compat.no_dispatch():
                env[value] = on_storage(storage, value.layout, version.offset)
            if version.proxies or (version.was_held and self.manager.is_ahead(version)):
                store.hold(version)
        elif value not in env and value.name:
            with compat.no_dispatch():
                env[value] = tensor


def _place(entry: Entry) -> str:
    return f"{entry.memory.op.name} at {entry.origin.source}"


def _copy(tensor: Tensor) -> Tensor:
    storage = tensor.untyped_storage()
    copy = bytes_of(storage, 0, storage.nbytes()).clone().untyped_storage()
    return on_storage(copy, Layout.of(tensor), int(tensor.storage_offset()))


def _check(stamp: VersionStamp, layout: Layout | None) -> None:
    if stamp.is_stale:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: {layout or stamp.tensor.dtype} is at version "
            f"{counter_of(stamp.tensor)}; expected version {stamp.counter} instead."
        )
