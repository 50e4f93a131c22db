"""Frees saved storages down to a level, by dropping them or by parking them on the host."""

import gc
import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from tracesplit.live.eviction import EvictionQueue, Victim
from tracesplit.live.limits import StepLimits
from tracesplit.live.log import StorageVersion
from tracesplit.live.offloading import Offloader
from tracesplit.live.store import DeviceBytes, Store

_SPARES_FOR_EACH_OP = 8
_PATIENCE = 6
"""Once reruns have cost this many forwards, a share or "min" stops seeking the lowest peak."""
_FEW_RERUNS = 2000
"""The cost of fewer reruns than this changes no decision."""
_LONGEST_SEGMENT = 0.25
"""A value is parked, at any cost in time, if its rebuild would take this share of the budget."""
_FEW_WAITING = 4
"""Forward under a share retires waiting versions only when there are more than this many.

A share is out of reach early in any forward. Retiring the first state of a loop at that point would
pin each later state in turn.
"""


class Evictor:
    def __init__(self, store: Store, limits: StepLimits) -> None:
        self.store, self.limits = store, limits
        self.queues: dict[torch.device, EvictionQueue] = {}
        self.waiting: list[tuple[int, int, StorageVersion]] = []
        """A heap of versions held only for reruns. The top one is the first that backward passes.
        """
        self.serial = itertools.count()
        self.position: int | None = None
        """The entry that backward has come down to, or None during forward."""
        self.held_at_boundary = self.reruns = 0
        self.forward_time = self.rerun_time = 0.0
        self.last_resorts: deque[Callable[[], Any]] = deque()
        """Functions that each drop all that a checkpoint or a large traced part has saved."""
        self.offloader: Offloader | None = None
        self.has_side_stream = False

    def clear(self, device: torch.device, level: float, is_optional: bool = False) -> bool:
        """Drops versions until at most `level` bytes are live, and returns whether it got there.

        If that `is_optional`, it takes no step that would make later drops harder.
        """
        pool = self.store.pools[device]
        if pool.live <= level or self.drop_unplanned(pool, level):
            return True
        is_firm = self.is_firm()
        for effort in range(3 - is_optional if is_firm else 1):
            if effort == 2 and self.limits.is_bytes and gc.isenabled() and self.position is None:
                gc.collect(0)  # Forward collects less often, and a cycle may hold tensors.
            if effort:
                self.tidy(thoroughly=True)
            if effort == 2:
                self.retire_waiting(pool, level)
            queue = self.queue(device)
            queue.refresh(thoroughly=bool(effort))
            while pool.live > level and (victim := queue.pop()):
                is_too_costly = not is_firm and not self.is_frugal(victim, pool)
                if self.parks(victim, is_too_costly):
                    continue
                if is_too_costly:
                    queue.push(victim)
                    break
                queue.drop(victim)
                self.store.sweep()
            self.park_the_rest(device, lambda: pool.live > level)
            while pool.live > level and self.last_resorts:
                self.last_resorts.popleft()()
                self.tidy(thoroughly=True)
            if pool.live <= level:
                return True
        return False

    def drop_down_to(self, device: torch.device, level: int) -> None:
        """Drops versions between the passes, in use or not, until at most `level` is held."""
        pool, queue = self.store.pools[device], self.queue(device)
        self.tidy(thoroughly=True)
        self.drop_unplanned(pool, pool.live - (pool.held - level))
        pool.unscored += pool.unplanned
        pool.unplanned.clear()
        queue.refresh(thoroughly=True)
        while pool.held > level and (victim := queue.pop()):
            if not self.parks(victim):
                queue.drop(victim)
        self.park_the_rest(device, lambda: pool.held > level)
        while pool.held > level and self.last_resorts:
            self.last_resorts.popleft()()
            self.tidy(thoroughly=True)
        for version in list(queue.busy):
            if pool.held > level and version.can_rebuild:
                self.store.let_go(version)
        self.store.sweep()

    def droppable(self, device: torch.device) -> int:
        """Returns the held bytes that could be freed, by dropping or by parking."""
        store, offloader = self.store, self.offloader
        held = [each for each in store.held if each.device == device and each not in store.parked]
        fixed = (each for each in held if not each.can_rebuild)
        parkable = offloader and min(
            sum(v.size for v in filter(offloader.can_park, fixed)), offloader.pool.free
        )
        return sum(each.size for each in held if each.can_rebuild) + (parkable or 0)

    def drop_unplanned(self, pool: DeviceBytes, level: float) -> bool:
        """Drops versions that the plan does not keep, and returns whether that was enough."""
        store, busy = self.store, []
        while pool.live > level and pool.unplanned:
            if (version := pool.unplanned.popleft()) in store.held and version.can_rebuild:
                if store.is_busy(version):
                    busy.append(version)
                elif not version.is_precious:
                    store.let_go(version)
                    store.sweep()
        pool.unplanned.extendleft(reversed(busy))
        return pool.live <= level

    def parks(self, victim: Victim, is_too_costly: bool = False) -> bool:
        """Parks the victim on the host if that beats dropping it, and returns whether it did."""
        offloader, version = self.offloader, victim.version
        if offloader is None or not offloader.can_park(version):
            return False
        is_too_costly |= victim.joined_size > _LONGEST_SEGMENT * self.limits.hard_limit
        if is_better := is_too_costly or offloader.seconds(version) < victim.seconds:
            offloader.park(version)
        return is_better

    def park_the_rest(self, device: torch.device, is_needed: Callable[[], bool]) -> None:
        """Parks what cannot be dropped."""
        if self.offloader is not None and is_needed():
            for version in self.offloader.candidates(device):
                self.offloader.park(version)
                if not is_needed():
                    return

    def stop_offloading(self, device: torch.device) -> None:
        """Another stream is in use, which does not wait for the copies to and from the host."""
        if self.offloader is not None and self.store.parked:
            torch.accelerator.synchronize(device)
        self.offloader, self.has_side_stream = None, True

    def is_firm(self) -> bool:
        """Returns whether to drop at any cost in time. A first step at "min" has no target yet."""
        return self.limits.is_bytes or (self.limits.share > 0 and self.has_patience())

    def has_patience(self) -> bool:
        return not self.reruns_exceed(_PATIENCE)

    def reruns_exceed(self, forwards: float) -> bool:
        return self.reruns >= _FEW_RERUNS and self.rerun_time >= forwards * self.forward_time

    def is_frugal(self, victim: Victim, pool: DeviceBytes) -> bool:
        """Returns whether dropping the victim is likely to lower the step's peak.

        This is the square-root rule of checkpointing: the peak is lowest when one rerun segment is
        as large as all checkpoints together.
        """
        if self.position is None and self.has_patience():
            return victim.joined_size <= pool.held
        even = 0 if self.has_patience() else math.isqrt(pool.eager_peak * victim.version.size)
        return pool.held > 2 * max(self.held_at_boundary, even)

    def queue(self, device: torch.device) -> EvictionQueue:
        if device not in self.queues:
            self.queues[device] = EvictionQueue(self.store, device)
        if self.position is not None:
            self.queues[device].move_to(self.position)
        return self.queues[device]

    def tidy(self, thoroughly: bool = False) -> None:
        """Drops the versions that were held for reruns which no longer need them."""
        store = self.store
        store.sweep()
        if not store.spare:
            return
        count = len(store.spare) if thoroughly else min(len(store.spare), _SPARES_FOR_EACH_OP)
        for _ in range(count):
            version = store.spare.popleft()
            if version.proxies or (version not in store.held and version not in store.inputs):
                continue
            if version in store.held:
                if store.is_busy(version):
                    store.spare.append(version)
                    continue
                store.note_unused(version)
            if version.can_rebuild and not self.is_ahead(version):
                store.let_go(version)
            elif version.can_rebuild or not store.retire(version):
                heapq.heappush(self.waiting, (-version.readers[0], next(self.serial), version))
        store.sweep()

    def is_ahead(self, version: StorageVersion) -> bool:
        """Returns whether backward has yet to pass an op that read the version."""
        readers = version.readers
        return bool(readers) and (self.position is None or readers[0] < self.position)

    def retire_waiting(self, pool: DeviceBytes, level: float) -> None:
        """Retires waiting versions. This is a last resort, as it pins their dependants for good."""
        store = self.store
        versions = {c: None for *_, c in self.waiting if c in store.held and not c.can_rebuild}
        if self.position is None and not self.limits.is_bytes and len(versions) <= _FEW_WAITING:
            return
        for version in sorted(versions, key=lambda version: -version.size):
            if pool.live > level and version in store.held and not version.can_rebuild:
                store.retire(version, at_any_price=True)
                store.sweep()

    def move_to(self, position: int) -> None:
        self.position = position
        while self.waiting and -self.waiting[0][0] >= position:
            self.store.spare.append(heapq.heappop(self.waiting)[2])
