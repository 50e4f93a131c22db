"""Parks a live call's saved storages on the host, where that is quicker than to rebuild them.

A parked storage stays held, and the tensors that autograd has saved stay on it. It only has no
memory, until something asks for its contents.
"""

import weakref
from collections.abc import Iterator

import torch
from torch import Tensor, UntypedStorage

from tracesplit import compat
from tracesplit.kernels import offloading
from tracesplit.kernels.devices import now
from tracesplit.kernels.facts import FACTS
from tracesplit.live.log import StorageVersion
from tracesplit.live.store import Store, bytes_of


class Offloader:
    def __init__(
        self, store: Store, pool: offloading.HostPool, exposed: weakref.WeakSet[UntypedStorage]
    ) -> None:
        """The `exposed` storages must keep their address, since the program has a pointer to it."""
        self.store, self.pool, self.exposed = store, pool, exposed

    def can_park(self, version: StorageVersion) -> bool:
        if not could_park(self.store, version) or version.nbytes > self.pool.free:
            return False
        return self.store.held[version] not in self.exposed

    def candidates(self, device: torch.device) -> Iterator[StorageVersion]:
        """Yields what can be parked, oldest first, since backward needs those last."""
        for version in sorted(self.store.held, key=lambda version: version.maker):
            if version.device == device and self.can_park(version):
                yield version

    def seconds(self, version: StorageVersion) -> float:
        """Returns the time of both copies. One storage of each order of size is timed."""
        key = "offloading", version.device, version.nbytes.bit_length()
        if (for_each_byte := FACTS.get(key)) is None:
            times = []
            for _ in range(2):  # The first copy may have to pin its memory.
                start = now([version.device])
                self._copy(version)
                times.append(now([version.device]) - start)
            FACTS.put(key, for_each_byte := 2 * min(times) / version.nbytes)
        return for_each_byte * version.nbytes

    def park(self, version: StorageVersion) -> None:
        self.store.park(version, self._copy(version))

    def _copy(self, version: StorageVersion) -> Tensor:
        with compat.no_dispatch(), compat.no_torch_function():
            data = bytes_of(self.store.held[version], 0, version.nbytes)
            return offloading.parked(data, self.pool)


def could_park(store: Store, version: StorageVersion) -> bool:
    """Returns whether parking the version would free its memory, if the host had room for it."""
    if version not in store.held or version in store.parked or version.nbytes < offloading.SMALLEST:
        return False
    is_movable = offloading.has_own_memory(version.device) and store.held[version].resizable()
    return is_movable and not store.is_busy(version)
