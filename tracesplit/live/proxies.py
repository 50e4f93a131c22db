"""What autograd holds in place of saved tensors, and how their values come back."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tracesplit import _torch
from tracesplit.errors import TraceSplitError
from tracesplit.ir import Layout, Value, interpreter
from tracesplit.ir.modes import with_switches
from tracesplit.ir.randomness import GENERATOR_STATE, takes_generator
from tracesplit.live import regions
from tracesplit.live.eviction import note_rerun
from tracesplit.live.log import Cell, Entry
from tracesplit.live.recorder import Rerun
from tracesplit.live.store import FREED, Stamp, Store, latest, on_storage
from tracesplit.live.watcher import Watcher
from tracesplit.live.witnesses import Witnesses
from tracesplit.tracer import wrappers


class Proxy:
    """A saved tensor whose storage the call has made. Its stamp has no data."""

    __slots__ = ("cell", "layout", "offset", "original", "position", "stamp", "store")

    def __init__(self, store: Store, cell: Cell, tensor: Tensor) -> None:
        self.store, self.cell, self.position = store, cell, len(store.log.entries)
        self.layout, self.offset = Layout.of(tensor), int(tensor.storage_offset())
        self.stamp = Stamp.of(tensor)
        self.original = None if tensor.grad_fn else weakref.ref(tensor)
        """Eager saves the object, whose `.data` may be assigned."""
        with _torch.no_dispatch():
            self.stamp.alias.data = self.stamp.alias.new_empty(0)
        store.stamps.setdefault(cell, self.stamp)
        store.add_proxy(cell)

    def __del__(self) -> None:
        self.store.release(self.cell)


class Proxies:
    """The saved-tensor hooks. They switch off autograd's check of versions, so it is made here."""

    def __init__(self, watcher: Watcher) -> None:
        self.watcher, self.recorder = watcher, watcher.recorder
        self.store, self.room = watcher.store, watcher.room
        self.witnesses = Witnesses(self.store)

    @_torch.hidden_from_dynamo
    def pack(self, tensor: Tensor) -> Any:
        with _torch.no_torch_function():
            if not _torch.is_ordinary(tensor):
                return self._pack_other(tensor)
            with self.store.lock:
                cell = self.store.cell_of(tensor.untyped_storage())
                if cell is None or not cell.size:
                    self.witnesses.protected.add(tensor.untyped_storage())
                    is_leaf = tensor.grad_fn is None  # Any other would be in a cycle.
                    return Stamp(tensor, _torch.version(tensor)) if is_leaf else Stamp.of(tensor)
                return Proxy(self.store, self.recorder.filled(cell), tensor)

    def _pack_other(self, tensor: Tensor) -> Any:
        """A wrapper subclass is taken apart. Any other tensor is kept as it is."""
        stamp = Stamp(tensor.detach(), _torch.version(tensor))
        if not _torch.is_wrapper_subclass(tensor) or tensor.is_nested:
            return stamp
        inner, structure = wrappers.flatten(tensor)
        packed = [Stamp(t, 0) if t.is_inference() else self.pack(t) for t in inner]
        if stamp.alias is tensor or not any(isinstance(each, Proxy) for each in packed):
            return stamp
        for name in structure.inner:  # type: ignore[union-attr]
            setattr(stamp.alias, name, None)
        return stamp, structure, packed

    def unpack(self, packed: Any) -> Tensor:
        with _torch.no_torch_function():
            if isinstance(packed, tuple):
                stamp, structure, inner = packed
                _check(stamp, structure.layout)
                return wrappers.unflatten(structure, map(self._value_of, inner))
            is_proxy = isinstance(packed, Proxy)
            _check(packed.stamp if is_proxy else packed, packed.layout if is_proxy else None)
            return self._value_of(packed)

    def _value_of(self, packed: Proxy | Stamp) -> Tensor:
        if isinstance(packed, Stamp):
            return packed.alias
        store, room, cell = self.store, self.room, latest(packed.cell)
        in_backward = self.watcher.origins.in_backward
        with store.lock:
            was_idle, store.is_idle = store.is_idle, False
            if in_backward:
                room.move_to(packed.position)
                self.watcher.unpacked.append(cell)
            original = packed.original() if packed.original else None
            if original is not None and original.untyped_storage() is not store.storage_of(cell):
                store.is_idle = was_idle
                return original
            if (storage := store.storage_of(cell)) is None:
                storage = self._rebuild(cell).untyped_storage()
            with _torch.no_dispatch():
                tensor = _torch.sharing_version(packed.stamp.alias)
                tensor.data = on_storage(storage, packed.layout, packed.offset)
            if in_backward:
                room.tidy(thoroughly=True)
                room.cue((packed.position, cell.maker))
            store.is_idle = was_idle
            return tensor

    def _rebuild(self, wanted: Cell) -> Tensor:
        """Reruns, in forward's order, all that lies between the cell and what still exists."""
        entries = self.store.log.entries
        self.room.tidy(thoroughly=True)
        env: dict[Value, Tensor] = {}
        numbers, pending = {wanted.maker}, [wanted.maker]
        while pending:
            entry = entries[pending.pop()]
            for cell in entry.reads:
                if cell.value not in env and not self._find(cell, env, entry):
                    assert cell.can_rebuild
                    if cell.maker not in numbers:
                        numbers.add(cell.maker)
                        pending.append(cell.maker)
        uses = Counter(cell.value for number in numbers for cell in entries[number].reads)
        uses[wanted.value] += 1
        for number in sorted(numbers):
            entry = entries[number]
            uses.subtract(cell.value for cell in entry.reads)
            self._rerun(number, env, uses)
            for cell in (*entry.reads, *entry.made):
                if not uses[cell.value]:
                    env.pop(cell.value, None)
        return env[wanted.value]

    def _find(self, cell: Cell, env: dict[Value, Tensor], reader: Entry) -> bool:
        self.witnesses.hear(cell, reader)
        with _torch.no_dispatch():
            tensor = self.store.tensor_of(cell)
        if tensor is None:
            return False
        if (stamp := self.store.stamps.get(cell)) is not None and stamp.is_stale:
            raise RuntimeError(
                f"A tensor {cell.value.layout} has been modified by an inplace operation since "
                f"forward, and backward needs it to rerun {reader.need.op.name} at "
                f"{reader.origin.source}. Change it after backward, or pass in a clone."
            )
        if tensor.numel() and not tensor.untyped_storage().nbytes():
            raise TraceSplitError(FREED)
        env[cell.value] = tensor
        return True

    def _rerun(self, number: int, env: dict[Value, Tensor], uses: Counter[Value]) -> None:
        store, room = self.store, self.room
        entry, rerun = store.log.entries[number], self.recorder.reruns[number]
        op, cells = rerun.op, {cell.value: cell for cell in (*entry.reads, *entry.made)}
        room.note_rerun(entry.need, entry.origin)
        note_rerun(entry)
        # An op overwrites a temporary of this rebuild, and a copy of anything else.
        copied = {
            old for old, _ in op.writes if uses[old] or not self._is_temporary(cells[old], env)
        }
        extra = sum(cells[old].size for old in copied)
        sets_state = op.generator is not None and not takes_generator(op.target)
        beyond = GENERATOR_STATE * (sets_state and entry.need.device.type == "cpu")
        room.cue(number)
        had_room = room.make(entry.need, entry.origin, extra + beyond, is_eagers=False)
        made = {}
        with self._conditions(rerun):
            for old, new in op.writes:
                made[new] = env[new] = _copy(env[old]) if old in copied else env.pop(old)
            call = op.reading(dict(op.writes)) if op.writes else op
            returned = interpreter.call(call, env, self.recorder.rng)
        results = dict(interpreter.pairs(op.results, returned))
        store.sweep()
        for value, tensor in (made | results).items():
            self._take_in(cells.get(value), value, tensor, number, env)
        beyond += max(entry.need.most - sum(cells[value].size for value in results), 0)
        room.count(number, beyond, had_room, is_rerun=True)
        for value in made.keys() - cells.keys():
            del env[value]

    def _is_temporary(self, cell: Cell, env: dict[Value, Tensor]) -> bool:
        block = self.store.blocks.get(cell)
        if block is None or not block.life.is_rerun or cell in self.store.held:
            return False
        return _torch.is_only_user(env[cell.value])

    @contextlib.contextmanager
    def _conditions(self, rerun: Rerun) -> Iterator[None]:
        with with_switches(rerun.switches), _torch.no_autocast():
            if isinstance(rerun.op.target, regions.Again):
                inside = regions.inside(self.watcher, regions.Inside(regions.FUNCTION, True))
                with inside, _torch.no_dispatch_modes(), _torch.dispatch_mode(self.watcher):
                    yield
            else:
                with _torch.no_transforms(), _torch.no_dispatch(), _torch.below_autograd():
                    yield

    def _take_in(
        self, cell: Cell | None, value: Value, tensor: Tensor, number: int, env: dict[Value, Tensor]
    ) -> None:
        store, storage = self.store, tensor.untyped_storage()
        if cell is None or store.storage_of(cell) is not None:  # A result that nobody misses.
            cell = store.new_cell(value.layout, storage.nbytes(), number)
        elif storage.nbytes() != value.nbytes:
            name = store.log.entries[number].need.op.name
            raise TraceSplitError(
                f"{name} gave {Layout.of(tensor)} in a rerun, and {value.layout} in forward. "
                "Name it in save=, and not in recompute=."
            )
        if (before := store.cell_of(storage)) is not None:
            store.note_unused(before)
            store.reassign(before, cell)
        else:
            store.adopt(storage, cell, is_rerun=True)
        if cell.value is value:
            with _torch.no_dispatch():
                env[value] = on_storage(storage, value.layout, cell.offset)
            if cell.proxies or (cell.was_held and self.room.is_ahead(cell)):
                store.hold(cell)
        elif value not in env and value.name:
            with _torch.no_dispatch():
                env[value] = tensor


def _copy(tensor: Tensor) -> Tensor:
    storage = tensor.untyped_storage()
    flat = Layout((storage.nbytes(),), (1,), torch.uint8, tensor.device)
    copy = on_storage(storage, flat, 0).clone().untyped_storage()
    return on_storage(copy, Layout.of(tensor), int(tensor.storage_offset()))


def _check(stamp: Stamp, layout: Layout | None) -> None:
    if not stamp.alias.is_inference() and stamp.is_stale:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: {layout or stamp.alias.dtype} is at version "
            f"{_torch.version(stamp.alias)}; expected version {stamp.version} instead."
        )
