"""Frees enough memory for each op before it runs, and counts what the op then took."""

import heapq
import itertools
import math
from typing import Any

import torch

from tracesplit.ir import Op, Origin
from tracesplit.kernels.checksums import WORKSPACE
from tracesplit.kernels.devices import CPU, is_accelerator, warm_up_matmuls
from tracesplit.kernels.op_memory import OpMemory
from tracesplit.limits import format_bytes
from tracesplit.live.eviction import EvictionQueue, Victim
from tracesplit.live.eviction_replay import EvictionReplay, RecordedEvictions, ReplayPoint
from tracesplit.live.limits import StepLimits, refusal
from tracesplit.live.log import LogSample, StorageVersion
from tracesplit.live.store import DeviceBytes, Store

_SCALARS = 64
"""The bytes allowed for tensors that torch makes of Python numbers, which no op shows."""
_SPARES_FOR_EACH_OP = 8
_MOST_FOR_BLAS = 0.5
"""A step makes room for the workspace of BLAS only up to this share of its budget."""
_PATIENCE = 6
"""Once reruns have cost this many forwards, a share or "min" stops seeking the lowest peak."""
_GIVING_UP = 40
"""Once reruns have cost this many forwards, a limit in bytes is refused."""
_FEW_RERUNS = 2000
"""Neither of those two rules applies before this many reruns."""
_FEW_PARKED = 4
"""Forward under a share retires parked versions only when there are more than this many.

A share is out of reach early in any forward. Retiring the first state of a loop at that point would
pin each later state in turn.
"""


class MemoryManager:
    def __init__(self, store: Store, limits: StepLimits) -> None:
        self.store, self.limits = store, limits
        self.queues: dict[torch.device, EvictionQueue] = {}
        self.parked: list[tuple[int, int, StorageVersion]] = []
        """A heap of versions held only for reruns. The top one is the first that backward passes.
        """
        self.serial = itertools.count()
        self.counts_host = True
        self.overhead = 0
        """The bytes on the host that have no storage which could be tracked."""
        self.position: int | None = None
        """The entry that backward has come down to, or None during forward."""
        self.held_at_boundary = self.reruns = 0
        self.forward_time = self.rerun_time = 0.0
        self.recording: RecordedEvictions | None = None
        """The record of this backward's evictions, if it is making one."""
        self.replay: EvictionReplay | None = None
        self.peak_at: tuple[str, Origin] = "", Origin()

    def counted(self) -> dict[torch.device, DeviceBytes]:
        """Returns the devices that the budget applies to. The CPU counts only if it is alone."""
        return {d: pool for d, pool in self.store.pools.items() if self.counts_host or d != CPU}

    def fullest(self) -> DeviceBytes:
        return max(self.counted().values(), key=lambda pool: pool.peak, default=DeviceBytes())

    def unseen(self, device: torch.device) -> int:
        return self.overhead + _SCALARS if device == CPU else WORKSPACE

    def pass_point(self, event: Any) -> None:
        """Records a replay point, or drops what an earlier backward dropped at this one."""
        if self.recording is not None:
            self.recording.points.append(ReplayPoint(event, [], self.fullest().live))
        elif self.replay is not None and not self.replay.advance(event):
            recording, history = self.replay.recording, self.limits.history
            pool, last = self.fullest(), recording.points[self.replay.position - 1]
            self.replay, pool.live = None, max(pool.live, last.live)
            history.recordings = {k: r for k, r in history.recordings.items() if r is not recording}
            if self.limits.budget is not None:
                history.warn(
                    "replay",
                    "Backward ran from other outputs than after the same forward before, and may "
                    "exceed the budget this once.",
                )

    def set_aside(self, nbytes: int, origin: Origin) -> None:
        self.overhead += nbytes
        self.free_for(OpMemory(Op(torch.get_rng_state, ()), CPU), origin)

    def free_for(
        self, memory: OpMemory, origin: Origin, extra: int = 0, is_eagers: bool = True
    ) -> bool:
        """Drops versions until the op and `extra` bytes fit, and returns whether they surely do.

        Raises `BudgetError` if even the least that the op can take would pass the hard limit.
        """
        device = memory.device
        if self.replay is not None:
            return True
        if self.recording is not None:
            self.recording.has_guessed |= not memory.is_measured
            self.recording.is_repeatable &= not memory.varies
        extra += self.unseen(device)
        self.counts_host &= not is_accelerator(device)
        self.tidy()
        if device == CPU and not self.counts_host:
            return True
        pool, limits = self.store.pools[device], self.limits
        coming = memory.least * is_eagers
        if self.clear(device, limits.target(pool, coming) - memory.most - extra):
            return True
        needed, most = pool.live + memory.least + extra, limits.allowed(pool, coming)
        if needed > most:
            limits.hard_limit += limits.reclaim()
            if needed > limits.allowed(pool, coming):
                raise self.refusal(needed, limits.allowed(pool, coming), memory.op.name, origin)
        return False

    def count(
        self, number: int, beyond: int, fits: bool, surplus: int = 0, is_rerun: bool = False
    ) -> None:
        """Logs a run of an entry, which took `beyond` bytes more than it left allocated.

        Eager would not have taken `surplus` of the bytes. `fits` is what `free_for` returned.
        """
        entry = self.store.log.entries[number]
        memory, origin, device = entry.memory, entry.origin, entry.memory.device
        if self.replay is not None or (device == CPU and not self.counts_host):
            return
        pool, limits = self.store.pools[device], self.limits
        unseen = self.unseen(device)
        live = pool.live + beyond + unseen
        eager = pool.eager + (0 if is_rerun else beyond - surplus)
        pool.eager_peak = max(pool.eager_peak, eager)
        limits.surplus, limits.unseen = max(limits.surplus, surplus), unseen
        most = limits.allowed(pool)
        if not memory.is_measured and not memory.varies:  # An estimate is no cause for an error.
            live = int(max(min(live, most - limits.persistent), pool.live))
        self.store.log.samples.append(LogSample(number, live, eager, is_rerun))
        if live > pool.peak:
            pool.peak, self.peak_at = live, (memory.op.name, origin)
        if live > most and not fits:
            raise self.refusal(live, most, memory.op.name, origin)
        if live > most:
            self.warn_of_excess(memory, live - most)
        elif live > most - limits.persistent:
            self.warn_of_blas(limits.persistent)

    def refusal(self, *details: Any) -> Exception:
        self.limits.history.refusals += 1
        return refusal(*details)

    def publish(self) -> None:
        """Brings the log's figures up to date."""
        log, pools = self.store.log, self.counted()
        log.device = max(pools, key=lambda device: pools[device].peak, default=CPU)
        log.peak, log.unseen = self.fullest().peak, self.unseen(log.device)
        log.eager_peak = max((pool.eager_peak for pool in pools.values()), default=0)
        log.limit = self.limits.step_limit(self.fullest())

    def allow_for_blas(self, device: torch.device) -> None:
        """Counts the persistent workspace that a device's first matmul allocates.

        Only one step pays for it, so it is never the cause of an error.
        """
        nbytes = warm_up_matmuls(device)
        if nbytes > _MOST_FOR_BLAS * self.limits.hard_limit:
            self.warn_of_blas(nbytes)
        else:
            self.store.pools[device].live += nbytes
            self.limits.persistent += nbytes

    def warn_of_blas(self, nbytes: int) -> None:
        self.limits.history.warn(
            "blas",
            f"The device's BLAS has taken {format_bytes(nbytes)} of workspace for good, so this "
            "first step may exceed the budget by as much.",
        )

    def excuse(self, memory: OpMemory, taken: int) -> None:
        """Warns if a kernel's first run has passed the budget. That run is not counted."""
        pool = self.store.pools[memory.device]
        needed = pool.live + taken + self.unseen(memory.device)
        if (excess := needed - self.limits.allowed(pool)) > 0:
            self.warn_of_excess(memory, excess)

    def warn_of_excess(self, memory: OpMemory, excess: float) -> None:
        self.limits.history.warn(
            memory.op.target,
            f"{memory.op.name} took more memory than estimated, and passed the budget by "
            f"{format_bytes(excess)}. Later calls allow for it.",
        )

    def clear(self, device: torch.device, level: float) -> bool:
        """Drops versions until at most `level` bytes are live, and returns whether it got there."""
        pool = self.store.pools[device]
        if pool.live <= level:
            return True
        is_firm = self.is_firm()
        for effort in range(3 if is_firm else 1):
            if effort:
                self.tidy(thoroughly=True)
            if effort == 2:
                self.retire_parked(pool, level)
            queue = self.queue(device)
            queue.refresh(thoroughly=bool(effort))
            while pool.live > level and (victim := queue.pop()):
                if not is_firm and not self.is_frugal(victim, pool):
                    queue.push(victim)
                    break
                queue.drop(victim)
                self.store.sweep()
                if self.recording is not None:
                    self.recording.note_drop(victim.version)
            if pool.live <= level:
                return True
        return False

    def drop_after_failure(self, device: torch.device) -> bool:
        """Drops values when a fragmented cache had no block for an op. Returns whether any went."""
        pool, self.recording = self.store.pools[device], None
        before = pool.live
        if self.replay is None:
            self.clear(device, before - pool.held / 2)
        return pool.live < before

    def is_firm(self) -> bool:
        """Returns whether to drop at any cost in time. A first step at "min" has no target yet."""
        return self.limits.is_bytes or (self.limits.share > 0 and self.has_patience())

    def has_patience(self) -> bool:
        return self.rerun_time < _PATIENCE * self.forward_time or self.reruns < _FEW_RERUNS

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
                heapq.heappush(self.parked, (-version.readers[0], next(self.serial), version))
        store.sweep()

    def is_ahead(self, version: StorageVersion) -> bool:
        """Returns whether backward has yet to pass an op that read the version."""
        readers = version.readers
        return bool(readers) and (self.position is None or readers[0] < self.position)

    def retire_parked(self, pool: DeviceBytes, level: float) -> None:
        """Retires parked versions. This is a last resort, as it pins their dependants for good."""
        store = self.store
        versions = {c: None for *_, c in self.parked if c in store.held and not c.can_rebuild}
        if self.position is None and not self.limits.is_bytes and len(versions) <= _FEW_PARKED:
            return
        for version in sorted(versions, key=lambda version: -version.size):
            if pool.live > level and version in store.held and not version.can_rebuild:
                if store.retire(version, at_any_price=True):
                    self.recording = None
                store.sweep()

    def move_to(self, position: int) -> None:
        """Notes that backward has come to the tensors that were saved at this entry."""
        self.position = position
        while self.parked and -self.parked[0][0] >= position:
            self.store.spare.append(heapq.heappop(self.parked)[2])

    def note_rerun(self, memory: OpMemory, origin: Origin) -> None:
        self.reruns += 1
        self.rerun_time += memory.time
        is_endless = self.rerun_time > _GIVING_UP * self.forward_time > 0
        if is_endless and self.reruns > _FEW_RERUNS and self.limits.is_bytes:
            limit = self.limits.hard_limit
            cause = f"or more, to finish with fewer than {_GIVING_UP} reruns of forward"
            raise self.refusal(int(limit) + 1, limit, memory.op.name, origin, cause)

    def drop_down_to(self, device: torch.device, level: int) -> None:
        """Drops versions between the passes, in use or not, until at most `level` is held."""
        pool, queue = self.store.pools[device], self.queue(device)
        self.tidy(thoroughly=True)
        queue.refresh(thoroughly=True)
        while pool.held > level and (victim := queue.pop()):
            queue.drop(victim)
        for version in list(queue.busy):
            if pool.held > level and version.can_rebuild:
                self.store.let_go(version)
        self.store.sweep()
