"""Writes ops into the log, with what is needed to run them again where that is safe."""

import weakref
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from tracesplit import _torch
from tracesplit.costs.overrides import matches
from tracesplit.errors import TraceSplitError
from tracesplit.ir import Layout, Op, Origin, Value, View, primitives
from tracesplit.ir.randomness import Draws
from tracesplit.ir.trees import leaves, map_arguments, map_leaves
from tracesplit.kernels.needs import Need
from tracesplit.live.log import INPUT, Cell, Entry
from tracesplit.live.room import Room
from tracesplit.live.store import on_storage
from tracesplit.options import Options

_BLANK = "it was filled by something that torch cannot see"
_COPY = "it is a copy of a tensor that may change"
NAMED_BY_SAVE = "named by save="

_SMALL = 16 * 1024
_ALIGNMENT = 64
"""Some kernels round differently at another alignment."""
_FAR = 3
_DEEP = 12


class Rerun(NamedTuple):
    """An op as it was called, with the global switches that pick its kernel."""

    op: Op
    switches: tuple[Any, ...]


class Recorder:
    def __init__(self, room: Room, options: Options, arguments: Collection[int]) -> None:
        """`arguments` are the ids of the storages that the call was given."""
        self.arguments = arguments
        self.room, self.store, self.options = room, room.store, options
        self.may_drop = options.has_limit or bool(options.recompute)
        self.reruns: dict[int, Rerun] = {}
        self.generators: list[torch.Generator] = []
        self.rng = Draws(self.generators)
        self.inputs: weakref.WeakKeyDictionary[UntypedStorage, dict[Any, Cell]]
        self.inputs = weakref.WeakKeyDictionary()
        """By storage, and then by place, since a batch may be a small part of a large storage."""
        self.exposed: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        """Storages that may change at any moment, so that nothing is rerun from them."""
        self.origin = Origin()
        """Of the op that is running."""

    def is_stable(self, tensors: Sequence[Tensor]) -> bool:
        """Whether a rerun could count on finding these operands as they are."""
        if not all(map(_torch.is_ordinary, tensors)):
            return False
        return not self.exposed or not any(t.untyped_storage() in self.exposed for t in tensors)

    def draft(
        self,
        target: Any,
        args: Any,
        kwargs: Any,
        like: Sequence[View],
        overwritten: Cell | None = None,
    ) -> tuple[Op, dict[Value, Cell]]:
        """The call in the IR, without its results, and the cells that it reads.

        `like` has the layout of each tensor in the call.
        """
        reads: dict[Value, Cell] = {}
        self.store.in_hand = in_hand = {}
        operands = iter(like)

        def view_of(tensor: Tensor) -> View:
            storage, layout = tensor.untyped_storage(), next(operands).layout
            offset = int(tensor.storage_offset()) * layout.dtype.itemsize
            if (cell := self.store.cell_of(storage)) is None:
                cell, offset = self._input(tensor, storage, (offset, layout)), 0
            else:
                cell = self.filled(cell) if cell.is_blank and cell is not overwritten else cell
                offset -= cell.offset * cell.value.layout.dtype.itemsize
            reads[cell.value] = in_hand[cell.value] = cell
            return View(cell.value, layout, offset)

        args, kwargs = map_arguments(view_of, args, kwargs, Tensor)
        return Op(target, args, kwargs, origin=self.origin), reads

    def _input(self, tensor: Tensor, storage: UntypedStorage, place: Any) -> Cell:
        store, places = self.store, self.inputs.setdefault(storage, {})
        cell = places.get(place)
        if cell in store.held or (cell in store.inputs and not store.stamps[cell].is_stale):
            return cell
        cell = store.add_input(tensor, place[1])
        # Buffers and arrays can change with no new version, as BatchNorm's do in a later call.
        is_array = not storage.resizable()
        is_weight = tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)
        is_buffer = (
            id(storage) not in self.arguments or tensor.dim() <= 1 or is_array
        ) and not is_weight
        if self.may_drop and is_buffer and 0 < cell.value.nbytes <= _SMALL:
            self._keep_copy(cell)
            if is_array:
                return cell
        places[place] = cell
        return cell

    def _keep_copy(self, cell: Cell) -> None:
        """From now on reruns read a copy of the cell."""
        store, layout = self.store, cell.value.layout
        with _torch.no_dispatch():
            source = store.tensor_of(cell)
            assert source is not None
            start = int(source.storage_offset()) * layout.dtype.itemsize
            lead = start % _ALIGNMENT if cell in store.inputs else start
            nbytes = cell.value.nbytes + lead * (cell in store.inputs)
            size = store.new_cell(layout, nbytes, INPUT).size
            need = Need(Op(primitives.copy_storage, ()), layout.device, size, size)
            had_room = self.room.make(need, self.origin)
            flat = Layout((nbytes,), (1,), torch.uint8, layout.device)
            copy = on_storage(source.untyped_storage(), flat, start - lead).clone()
        number = self.append(Entry(need, self.origin, (), (), _COPY))
        if cell in store.inputs:
            store.log.entries[number].made, cell.maker = (cell,), number
            store.let_go(cell)
        else:
            store.log.entries[number].made = (store.supersede(cell, number),)
        cell.size, cell.offset = size, lead // layout.dtype.itemsize
        store.adopt(copy.untyped_storage(), cell, is_rerun=True)
        store.hold(cell)
        store.in_hand[cell.value] = cell
        self.room.limits.copies += size
        self.room.count(number, 0, had_room)

    def before_change(self, storage: UntypedStorage) -> Cell | None:
        """Sees to it that no rerun depends on what the storage has now. Gives its cell, if ours."""
        store = self.store
        if (own := store.cell_of(storage)) is not None:
            cells = [] if own.can_rebuild else [own]
        else:
            cells = [cell for cell in self.inputs.pop(storage, {}).values() if cell in store.inputs]
        for cell in cells:
            if not store.retire(cell):
                self._keep_copy(cell)
        return store.cell_of(storage)

    def may_change(self, storage: UntypedStorage, cause: str) -> None:
        """Something that is no op may be about to write to the storage."""
        self.store.sweep()
        if (cell := self.before_change(storage)) is not None and cell.can_rebuild:
            self.pin(cell, cause)

    def was_changed(self, storage: UntypedStorage, cause: str, is_certain: bool) -> None:
        """As `may_change`, when it is too late for a copy. An input's stamp tells by itself."""
        if (cell := self.store.cell_of(storage)) is None:
            return
        if cell.can_rebuild:
            self.pin(cell, cause)
        elif is_certain and not self.store.retire(cell, at_any_price=True):
            raise TraceSplitError(
                f"A custom Function at {self.origin.source} has changed its input in place, "
                "unseen, and dropped values were to be rebuilt from that. Give it a clone."
            )

    def pin(self, old: Cell, cause: str) -> Cell:
        """Gives the storage a version that is never rebuilt."""
        entries = self.store.log.entries
        maker, new = entries[old.maker], self.store.supersede(old, len(entries))
        self.append(Entry(Need(maker.need.op, old.device), maker.origin, (old,), (new,), cause))
        return new

    def filled(self, cell: Cell) -> Cell:
        """For a cell that is being read. If it is blank, some raw kernel has written to it."""
        return self.pin(cell, _BLANK) if cell.is_blank else cell

    def append(self, entry: Entry) -> int:
        self.store.log.entries.append(entry)
        return len(self.store.log.entries) - 1

    def adopt(self, returned: Any, operands: Sequence[Tensor], made: list[Cell]) -> Any:
        """Adds a cell for each new storage. Gives the `results` of an op that returned these."""
        store, number = self.store, len(self.store.log.entries)
        given = [tensor.untyped_storage() for tensor in operands]

        def result(tensor: Tensor) -> Value | None:
            storage = tensor.untyped_storage()
            if store.cell_of(storage) or storage in given:
                return None
            made.append(cell := store.new_cell(Layout.of(tensor), storage.nbytes(), number))
            cell.offset = int(tensor.storage_offset())
            store.adopt(storage, cell)
            return cell.value

        if isinstance(returned, Tensor):
            return result(returned)
        return only_values(map_leaves(result, returned, Tensor))

    def record(self, entry: Entry, rerun: Rerun) -> int:
        """Adds an entry that nothing but the options, or what it reads, keeps from a rerun."""
        store, options, number = self.store, self.options, self.append(entry)
        store.in_hand.clear()
        if options.save and self.is_named(rerun.op, options.save):
            entry.pinned = NAMED_BY_SAVE
        is_shunned = bool(options.recompute) and self.is_named(rerun.op, options.recompute)
        is_lost = bool(rerun.op.writes) and any(
            not c.can_rebuild and c.successor in entry.made for c in entry.reads
        )
        if entry.pinned or is_lost or not self.may_drop:
            return number
        entry.can_rerun, self.reruns[number], depth = True, rerun, 0
        self.room.forward_time += entry.need.time
        for cell in entry.reads:
            if not cell.can_rebuild or self._is_carried(cell, number):
                store.hold(cell)
            cell.readers.append(number)
            if not cell.proxies:
                depth = max(depth, 1 if cell in store.held else cell.depth)
        for cell in entry.made:
            cell.can_rebuild, cell.is_shunned, cell.depth = True, is_shunned, depth + 1
            if cell in store.held:
                store.let_go(cell) if is_shunned else store.fresh.append(cell)
        return number

    def _is_carried(self, cell: Cell, number: int) -> bool:
        """Whether it looks like a residual stream or the state of a loop.

        Autograd may save nothing of such a chain. Unless some of it is held, every rerun starts
        from the call's inputs.
        """
        if cell.proxies or cell.is_shunned or not self.options.has_limit:
            return False
        is_reused = bool(cell.readers) and number - cell.maker >= _FAR
        return cell.depth >= (2 if is_reused else _DEEP)

    def is_named(self, op: Op, patterns: Sequence[Any]) -> bool:
        named = [pattern for pattern in patterns if matches(op, pattern)]
        self.room.limits.history.matched.update(named)
        return bool(named)


def only_values(results: Any) -> Any:
    """With None in place of all that is no value."""
    if isinstance(results, list | tuple):
        return [only_values(item) for item in results] if leaves(results, Value) else None
    return results if isinstance(results, Value) else None
