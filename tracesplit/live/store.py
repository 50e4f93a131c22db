"""Which of a step's storages exist, which of those we hold, and what they add up to.

A storage is watched through a weak reference, so it counts until the allocator has it back,
whoever holds it. The store keeps one promise: all that a rerunnable entry reads is held, or can be
rebuilt.
"""

import threading
import weakref
from collections import defaultdict, deque
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage

from tracesplit import _torch
from tracesplit.errors import TraceSplitError
from tracesplit.ir import Layout, Value
from tracesplit.kernels.devices import rounded
from tracesplit.live.log import INPUT, Cell, Life, Log

FREED = (
    "Backward needs a tensor whose storage has been freed since forward. "
    "With FSDP2, compile each block, and wrap it afterwards."
)


@dataclass(slots=True)
class Pool:
    """One device's bytes."""

    live: int = 0
    held: int = 0
    eager: int = 0
    """What eager would have live."""
    peak: int = 0
    eager_peak: int = 0


class Block(weakref.ref[UntypedStorage]):
    """One allocation, which each version of its contents takes over from the one before."""

    __slots__ = ("cell", "is_eagers", "key", "life")
    cell: Cell
    key: int
    life: Life
    is_eagers: bool
    """Eager has it too, even where autograd has not saved it."""


@dataclass(slots=True)
class Stamp:
    """A version counter that is shared with the caller's tensor, and what it must still say."""

    alias: Tensor
    version: int

    @staticmethod
    def of(tensor: Tensor) -> "Stamp":
        return Stamp(_torch.sharing_version(tensor), _torch.version(tensor))

    @property
    def is_stale(self) -> bool:
        return _torch.version(self.alias) != self.version


class Store:
    def __init__(self) -> None:
        self.log = Log()
        self.lock = threading.RLock()
        self.pools: dict[torch.device, Pool] = defaultdict(Pool)
        self.by_storage: dict[int, Block] = {}
        self.blocks: dict[Cell, Block] = {}
        self.held: dict[Cell, UntypedStorage] = {}
        self.inputs: dict[Cell, Tensor] = {}
        self.stamps: dict[Cell, Stamp] = {}
        """For what reruns read and the caller can change."""
        self.spare: deque[Cell] = deque()
        """Held only for reruns, as autograd has no proxy for them."""
        self.fresh: list[Cell] = []
        """Newly held, and not yet known to the eviction queue."""
        self.in_hand: dict[Value, Cell] = {}
        """What the op being recorded reads. It may be a copy, of which there is no tensor."""
        self.proxies = 0
        self.is_idle = False
        """Neither pass is running, so nothing else would sweep."""
        self.freed: deque[Block] = deque()
        self.released: deque[Cell] = deque()

    def sweep(self) -> None:
        """Takes in what has died. That can happen at any moment, so it is only queued then."""
        while self.released:
            cell = latest(self.released.popleft())
            self._count_proxies(cell, cell.proxies - 1)
            if cell.proxies or cell not in self.held:
                continue
            if cell.can_rebuild:
                self.let_go(cell)
            elif not self.retire(cell):
                self.spare.append(cell)
        while self.freed:
            block = self.freed.popleft()
            self._set_eagers(block, False)
            self.pools[block.cell.device].live -= block.cell.size
            block.life.died = len(self.log.moments)
            del self.blocks[block.cell]
            self.stamps.pop(block.cell, None)
            if self.by_storage.get(block.key) is block:
                del self.by_storage[block.key]

    def release(self, cell: Cell) -> None:
        """Autograd has let go of a proxy."""
        self.released.append(cell)
        if self.is_idle and self.lock.acquire(blocking=False):
            self.is_idle = False
            self.sweep()
            if not self.proxies:
                self.clear()
            self.is_idle = True
            self.lock.release()

    def cell_of(self, storage: UntypedStorage) -> Cell | None:
        block = self.by_storage.get(id(storage))
        return block.cell if block is not None and block() is storage else None

    def storage_of(self, cell: Cell) -> UntypedStorage | None:
        block = self.blocks.get(cell)
        return None if block is None else block()

    def new_cell(self, layout: Layout, nbytes: int, maker: int) -> Cell:
        value = Value(f"t{len(self.log.lives)}", layout, nbytes)
        return Cell(value, layout.device, rounded(nbytes, layout.device), maker)

    def adopt(self, storage: UntypedStorage, cell: Cell, is_rerun: bool = False) -> None:
        """Starts to count a storage that has just been allocated."""
        block = Block(storage, self.freed.append)
        block.cell, block.key, block.is_eagers = cell, id(storage), not is_rerun
        block.life = Life(cell, len(self.log.moments), None, is_rerun)
        self.log.lives.append(block.life)
        self.by_storage[block.key] = self.blocks[cell] = block
        pool = self.pools[cell.device]
        pool.live += cell.size
        pool.eager += 0 if is_rerun or cell.proxies else cell.size

    def reassign(self, old: Cell, new: Cell) -> None:
        """The storage of `old` now has the contents of `new`."""
        self.let_go(old)
        self.stamps.pop(old, None)
        block = self.blocks[old]
        is_eagers, moment = block.is_eagers, len(self.log.moments)
        self._set_eagers(block, False)
        self.pools[old.device].live += new.size - old.size
        block.cell, block.life.died = new, moment
        block.life = Life(new, moment, None, block.life.is_rerun)
        self.log.lives.append(block.life)
        self.blocks[new] = self.blocks.pop(old)
        self._set_eagers(block, is_eagers)

    def supersede(self, old: Cell, maker: int, nbytes: int | None = None) -> Cell:
        """The next version of a storage. As in eager, what autograd has saved sees the change."""
        nbytes = old.value.nbytes if nbytes is None else nbytes
        new = self.new_cell(old.value.layout, nbytes, maker)
        new.offset, proxies, old.successor = old.offset, old.proxies, new
        self._count_proxies(old, 0)
        self.reassign(old, new)
        self._count_proxies(new, proxies)
        if proxies:
            self.hold(new)
        return new

    def add_input(self, tensor: Tensor, layout: Layout) -> Cell:
        cell = Cell(Value("input", layout, layout.span), layout.device, 0, INPUT, depth=0)
        self.stamps[cell] = stamp = Stamp.of(tensor)
        self.inputs[cell] = stamp.alias
        return cell

    def add_proxy(self, cell: Cell) -> None:
        self._count_proxies(cell, cell.proxies + 1)
        if not (cell.is_shunned and cell.can_rebuild):
            self.hold(cell)

    def hold(self, cell: Cell) -> None:
        if cell in self.held or (storage := self.storage_of(cell)) is None:
            return
        self.held[cell], cell.was_held = storage, True
        self.pools[cell.device].held += cell.size
        if cell.can_rebuild:
            self.fresh.append(cell)
        if not cell.proxies:
            self.spare.append(cell)

    def let_go(self, cell: Cell) -> None:
        if self.inputs.pop(cell, None) is not None:
            del self.stamps[cell]
        if self.held.pop(cell, None) is not None:
            self.pools[cell.device].held -= cell.size

    def is_busy(self, cell: Cell) -> bool:
        """Whether letting go of a held cell would free nothing."""
        return cell.value in self.in_hand or _torch.is_in_use(self.held[cell])

    def note_unused(self, cell: Cell) -> None:
        """Eager would have freed this held cell by now."""
        self._set_eagers(self.blocks[cell], False)

    def retire(self, cell: Cell, at_any_price: bool = False) -> bool:
        """Lets go of a cell that cannot be rebuilt, and holds what was made from it in its place.

        It declines if something that was dropped depends on the cell, or if that takes more room.
        """
        entries, passed, heirs, size = self.log.entries, set(), [], 0
        pending = list(cell.readers)
        while pending:
            number = pending.pop()
            if number in passed or not entries[number].can_rerun:
                continue
            passed.add(number)
            for made in entries[number].made:
                if made in self.held or (not made.proxies and self.storage_of(made) is not None):
                    heirs.append(made)
                    size += made.size
                elif made.proxies:
                    return False
                else:
                    pending += made.readers
            if size > cell.size and not at_any_price:
                return False
        for number in passed:
            entries[number].can_rerun = False
            for made in entries[number].made:
                made.can_rebuild = False
        for heir in heirs:
            if heir.readers:
                self.hold(heir)
        cell.readers.clear()
        if not cell.proxies:
            self.let_go(cell)
        return True

    def tensor_of(self, cell: Cell) -> Tensor | None:
        """A tensor in the layout of the cell's value, if its storage exists."""
        if cell in self.inputs:
            return self.inputs[cell]
        storage = self.storage_of(cell)
        return None if storage is None else on_storage(storage, cell.value.layout, cell.offset)

    def clear(self) -> None:
        """For when no proxy is left."""
        for cell in (*self.held, *self.inputs):
            cell.can_rebuild = False
            cell.readers.clear()
            self.let_go(cell)

    def _count_proxies(self, cell: Cell, count: int) -> None:
        block = self.blocks.get(cell)
        if block is None or not block.is_eagers:
            self.pools[cell.device].eager += cell.size * (bool(count) - bool(cell.proxies))
        self.proxies += count - cell.proxies
        cell.proxies = count

    def _set_eagers(self, block: Block, is_eagers: bool) -> None:
        if not block.cell.proxies:
            self.pools[block.cell.device].eager += block.cell.size * (is_eagers - block.is_eagers)
        block.is_eagers = is_eagers


def latest(cell: Cell) -> Cell:
    while cell.successor is not None:
        cell = cell.successor
    return cell


def on_storage(storage: UntypedStorage, layout: Layout, offset: int) -> Tensor:
    if layout.span and storage.nbytes() < offset * layout.dtype.itemsize + layout.span:
        raise TraceSplitError(FREED)
    empty = torch.empty(0, dtype=layout.dtype, device=layout.device)
    return empty.set_(storage, offset, layout.shape, layout.stride)
