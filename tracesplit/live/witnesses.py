"""Notices inputs that change between the passes, with a new version or without.

As in a traced call, small ones are copied to the host, and large ones that autograd has not saved
get a checksum.
"""

import weakref

from torch import UntypedStorage

from tracesplit import _torch
from tracesplit.errors import changed_input
from tracesplit.kernels.checksums import SMALL, Witness
from tracesplit.live.log import Cell, Entry
from tracesplit.live.store import Stamp, Store


class Witnesses:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.protected: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        """The inputs that autograd has saved."""
        self.taken: dict[Cell, Witness] = {}
        self.heard: set[tuple[Cell, int]] = set()
        """With the backward in which each was found unchanged."""

    def take(self) -> None:
        """At the end of forward."""
        for cell, tensor in self.store.inputs.items():
            is_wanted = tensor.nbytes <= SMALL or tensor.untyped_storage() not in self.protected
            if cell.readers and is_wanted and tensor.numel() and tensor.untyped_storage().nbytes():
                self.taken[cell] = Witness(tensor)

    def hear(self, cell: Cell, reader: Entry) -> None:
        """Before a rerun reads the input. It may put an old copy in its place."""
        store, witness, key = self.store, self.taken.get(cell), (cell, _torch.backward_id())
        if witness is None or key in self.heard or cell not in store.inputs:
            return
        tensor = store.inputs[cell]
        if witness.sees_change(tensor):
            if witness.copy is None:
                place = f"{reader.need.op.name} at {reader.origin.source}"
                raise changed_input(f"The input {cell.value.layout} of {place}")
            tensor = store.inputs[cell] = witness.restored(tensor)
        store.stamps[cell] = Stamp.of(tensor)
        self.heard.add(key)
