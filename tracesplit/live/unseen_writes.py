"""Notices memory that changes without a watched op, so that no rerun reads the wrong contents.

NumPy, another thread and a C++ extension can all write to a tensor unseen. Each input gets a
`Checksum` when it is first read. The call's own results get one only in an *audited* step: the
first step, and all later ones once such a write has been found.
"""

import threading

import torch
from torch import Tensor, UntypedStorage

from tracesplit import compat
from tracesplit.kernels.checksums import SMALL, Checksum, VersionStamp
from tracesplit.live.limits import LiveHistory
from tracesplit.live.log import Entry, StorageVersion
from tracesplit.live.store import Store

MOST_COPIED = 64 * 2**20
"""The largest input that is copied to the host because it is likely to change."""


class UnseenWrites:
    def __init__(self, store: Store, history: LiveHistory) -> None:
        self.store, self.history = store, history
        self.is_audited = history.has_unseen_writes or not history.was_audited
        self.protected: set[int] = set()
        """The ids of the inputs' storages that autograd has saved."""
        self.of_inputs: dict[StorageVersion, Checksum] = {}
        self.of_results: dict[StorageVersion, Checksum] = {}
        self.checked: set[tuple[StorageVersion, int]] = set()
        """The inputs that were found unchanged, each with the id of the backward that checked it.
        """

    def note_input(self, version: StorageVersion, tensor: Tensor, storage: UntypedStorage) -> None:
        if not version.nbytes or not storage.nbytes():
            return
        has_threads = self.is_audited and threading.active_count() > 1
        may_change = self.history.has_unseen_writes or has_threads or not storage.resizable()
        most = MOST_COPIED if may_change and not is_weight(tensor) else SMALL
        self.of_inputs[version] = Checksum(tensor, most, is_saved=id(storage) in self.protected)

    def input_differs(self, version: StorageVersion, tensor: Tensor) -> bool:
        """Returns whether an input that forward reads again is seen to have changed."""
        if (checksum := self.of_inputs.get(version)) is None:
            return False
        is_borrowed = not tensor.untyped_storage().resizable() and not is_weight(tensor)
        is_doubtful = checksum.is_copy or is_borrowed or self.is_audited
        return is_doubtful and self._differs(checksum, tensor)

    def note_result(self, version: StorageVersion) -> None:
        if version not in self.of_results and (tensor := self._memory(version)) is not None:
            self.of_results[version] = Checksum(tensor, 0)

    def result_differs(self, version: StorageVersion) -> bool:
        checksum = self.of_results.get(version)
        tensor = None if checksum is None else self._memory(version)
        return checksum is not None and tensor is not None and self._differs(checksum, tensor)

    def check_input(self, version: StorageVersion, reader: Entry | None = None) -> None:
        """Checks an input before a rerun reads it. A changed one is restored, or this raises."""
        checksum, stamp = self.of_inputs.get(version), self.store.inputs.get(version)
        key = version, compat.backward_id()
        if checksum is None or stamp is None or key in self.checked:
            return
        tensor = stamp.tensor
        if checksum.is_of(tensor) and checksum.differs(tensor):
            self._note_write(checksum, tensor)
            place = f"{reader.memory.op.name} at {reader.origin.source}" if reader else "an op"
            is_saved = id(tensor.untyped_storage()) in self.protected
            tensor = checksum.restored(tensor, f"The input {version.layout} of {place}", is_saved)
        if not checksum.is_partial:
            self.store.inputs[version] = VersionStamp(tensor)
        if key[1] >= 0:
            self.checked.add(key)

    def end_forward(self) -> None:
        """Frees the checksums and copies that served only against writes during forward."""
        self.of_results.clear()
        inputs = self.store.inputs
        for version, checksum in list(self.of_inputs.items()):
            is_large_copy = version.nbytes > SMALL and checksum.is_copy and version in inputs
            is_read = is_large_copy and version.readers
            if is_read and inputs[version].tensor.untyped_storage().resizable():
                self.check_input(version)
                self.of_inputs[version] = Checksum(inputs[version].tensor)

    def _differs(self, checksum: Checksum, tensor: Tensor) -> bool:
        if differs := checksum.differs(tensor):
            self._note_write(checksum, tensor)
        return differs

    def _note_write(self, checksum: Checksum, tensor: Tensor) -> None:
        is_always_copied = tensor.nbytes <= SMALL or not tensor.untyped_storage().resizable()
        self.history.has_unseen_writes |= not (checksum.is_copy and is_always_copied)

    def _memory(self, version: StorageVersion) -> Tensor | None:
        if version.is_blank or not version.nbytes or version.device.type == "meta":
            return None
        storage = self.store.storage_of(version)
        if storage is None or not storage.nbytes():
            return None
        with compat.no_dispatch():
            dtype = torch.uint8 if storage.nbytes() % 4 else torch.int32
            return torch.empty(0, dtype=dtype, device=version.device).set_(storage)


def is_weight(tensor: Tensor) -> bool:
    """Returns whether the tensor is a parameter, a view of one, or needs a gradient."""
    return tensor.requires_grad or compat.is_parameter(tensor)
