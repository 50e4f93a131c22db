"""Rebuilds a dropped storage, by running the ops that led to it again."""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, UntypedStorage

from tracesplit import compat
from tracesplit.errors import TraceSplitError
from tracesplit.ir import Layout, leaves
from tracesplit.ir.modes import with_numeric_flags
from tracesplit.ir.trees import map_arguments
from tracesplit.kernels.checksums import counter_of
from tracesplit.live.eviction import note_rerun
from tracesplit.live.log import Entry, StorageVersion
from tracesplit.live.memory_manager import MemoryManager
from tracesplit.live.store import FREED, bytes_of, new_version, on_storage
from tracesplit.live.unseen_writes import UnseenWrites

Operand = tuple[StorageVersion, Layout, int]
"""A tensor that an op read: its version, its layout, and its offset in the storage."""
Env = dict[StorageVersion, UntypedStorage]
"""The storages that exist during a rebuild."""


class Slot:
    """The class of the placeholder for a tensor among an op's arguments."""


SLOT = Slot()


@dataclass(eq=False, slots=True)
class Rerun:
    """What it takes to run an op again. It holds no tensor."""

    target: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    operands: list[Operand]
    """One operand for each `SLOT` in the arguments."""
    settings: tuple[Any, ...]
    """The backend flags that selected its kernel."""
    results: Sequence[StorageVersion | None] = ()
    """The version of each tensor that it returns, or None where that tensor is not new."""
    writes: Sequence[tuple[StorageVersion, StorageVersion | None]] = ()
    """Each version that it overwrites, with the next one. An input's copy has no next version."""
    workspace: int = 0
    """The bytes that it takes beyond those of its first run."""
    is_kernel: bool = True
    """Otherwise the target is Python that sets the modes which it needs by itself."""


class Rebuilder:
    def __init__(self, manager: MemoryManager, unseen_writes: UnseenWrites) -> None:
        self.manager, self.store, self.unseen_writes = manager, manager.store, unseen_writes
        self.reruns: dict[int, Rerun] = {}
        """The rerun of each entry that may have one, by the entry's number."""

    def rebuild(self, wanted: StorageVersion) -> UntypedStorage:
        """Reruns, in forward's order, the ops between what still exists and the wanted version."""
        entries = self.store.log.entries
        self.manager.evictor.tidy(thoroughly=True)
        env: Env = {}
        uses = Counter({wanted: 1})
        numbers, pending = {wanted.maker}, [wanted.maker]
        while pending:
            entry = entries[pending.pop()]
            for version in entry.reads:
                uses[version] = uses.get(version, 0) + 1
                if version not in env and not self._find(version, env, entry):
                    assert version.can_rebuild
                    if version.maker not in numbers:
                        numbers.add(version.maker)
                        pending.append(version.maker)
        for number in sorted(numbers):
            entry = entries[number]
            for version in entry.reads:
                uses[version] -= 1
            self._rerun(number, env, uses)
            for version in entry.reads + entry.made:
                if not uses.get(version):
                    env.pop(version, None)
        return env[wanted]

    def tensor_of(self, operand: Operand, reader: int) -> Tensor:
        """Returns a tensor as the entry with this number read it, and rebuilds that if needed."""
        version, env = operand[0], {}  # type: ignore[var-annotated]
        if not self._find(version, env, self.store.log.entries[reader]):
            env[version] = self.rebuild(version)
        with compat.no_dispatch():
            return self._tensor(operand, env, {})

    def _find(self, version: StorageVersion, env: Env, reader: Entry) -> bool:
        """Returns whether the version exists, and adds it to `env`. Raises if it has changed."""
        store = self.store
        store.in_hand = env
        self.manager.fetch(version)
        store.in_hand = ()
        if version in store.inputs:
            self.unseen_writes.check_input(version, reader)
            stamp = store.inputs[version]
            is_stale, storage = stamp.is_stale, stamp.tensor.untyped_storage()
        elif (own := store.storage_of(version)) is not None:
            aliases, storage = store.aliases.get(version), own
            is_stale = aliases is not None and counter_of(aliases[0].tensor) > version.counter
        else:
            return False
        if is_stale:
            raise RuntimeError(
                f"A tensor {version.layout} has been modified by an inplace operation since "
                f"forward, and backward needs it to rerun {reader.memory.op.name} at "
                f"{reader.origin.source}. Change it after backward, or pass in a clone."
            )
        if storage.nbytes() < version.nbytes:
            raise TraceSplitError(FREED)
        env[version] = storage
        return True

    def _rerun(self, number: int, env: Env, uses: Counter[StorageVersion]) -> None:
        store, manager = self.store, self.manager
        entry, rerun = store.log.entries[number], self.reruns[number]
        manager.note_rerun(entry.memory, entry.origin)
        note_rerun(entry)
        # An in-place op may overwrite this rebuild's temporaries. Anything else is copied first.
        copied = [old for old, _ in rerun.writes if uses[old] or not self._is_temporary(old, env)]
        extra = rerun.workspace + sum([old.size for old in copied])
        store.in_hand = env
        fits = manager.free_for(entry.memory, entry.origin, extra, is_eagers=False)
        store.in_hand = ()
        made = self._run(rerun, env, copied)
        store.sweep()
        beyond = entry.memory.most
        for version, storage in made:
            self._take_in(version, storage, number, env)
        for result in rerun.results:
            beyond -= 0 if result is None else result.size
        manager.count(number, max(beyond, 0) + rerun.workspace, fits, is_rerun=True)

    def _run(
        self, rerun: Rerun, env: Env, copied: list[StorageVersion]
    ) -> list[tuple[StorageVersion, UntypedStorage]]:
        """Calls the op, and returns each storage that it has made or changed, with its version."""
        transforms = compat.no_transforms() if compat.transforms_active() else _NOTHING
        with transforms, compat.no_dispatch(), compat.no_autocast():
            written = {
                old: _copy(env[old]) if old in copied else env.pop(old) for old, _ in rerun.writes
            }
            operands = iter([self._tensor(each, env, written) for each in rerun.operands])
            args, kwargs = map_arguments(lambda _: next(operands), rerun.args, rerun.kwargs, Slot)
            if rerun.is_kernel:
                with compat.below_autograd():
                    returned = with_numeric_flags(rerun.settings, rerun.target, *args, **kwargs)
        if not rerun.is_kernel:
            returned = with_numeric_flags(rerun.settings, rerun.target, *args, **kwargs)
        made = [(new, written[old]) for old, new in rerun.writes if new is not None]
        for version, result in zip(rerun.results, leaves(returned, _RESULTS), strict=False):
            if version is not None:
                storage = result.untyped_storage() if isinstance(result, Tensor) else result
                made.append((version, storage))
        return made

    def _tensor(self, operand: Operand, env: Env, written: Env) -> Tensor:
        version, layout, offset = operand
        if (stamp := self.store.inputs.get(version)) is not None:
            return stamp.tensor
        storage = written[version] if version in written else env[version]
        return on_storage(storage, layout, offset + version.shift)

    def _is_temporary(self, version: StorageVersion, env: Env) -> bool:
        lifetime = self.store.existing.get(version)
        if lifetime is None or not lifetime.is_rerun or version in self.store.held:
            return False
        return not compat.users_of(env[version])

    def _take_in(
        self, version: StorageVersion, storage: UntypedStorage, number: int, env: Env
    ) -> None:
        """Adds one result of a rerun to the store and to `env`."""
        store = self.store
        if store.storage_of(version) is not None:  # The op's other results were the needed ones.
            spare = new_version(version.layout, version.nbytes, number)
            spare.size = version.size
            if store.version_of(storage) is None:
                store.adopt(storage, spare, is_rerun=True)
            return
        if storage.nbytes() != version.nbytes:
            name = store.log.entries[number].memory.op.name
            raise TraceSplitError(
                f"{name} gave {storage.nbytes():,} bytes in a rerun, and {version.nbytes:,} in "
                "forward. Name it in save=, and not in recompute=."
            )
        if (before := store.version_of(storage)) is not None:
            store.note_unused(before)
            store.reassign(before, version)
        else:
            store.adopt(storage, version, is_rerun=True)
        env[version], version.is_kept = storage, None
        is_reused = version.is_reused or version.was_held
        if version.proxies or (is_reused and self.manager.evictor.is_ahead(version)):
            store.hold(version)


_NOTHING = contextlib.nullcontext()
_RESULTS: Any = Tensor, UntypedStorage


def _copy(storage: UntypedStorage) -> UntypedStorage:
    return bytes_of(storage, 0, storage.nbytes()).clone().untyped_storage()
