"""Makes room for each op before it runs, and counts what it then took."""

import heapq
import itertools
import math
from typing import Any

import torch

from tracesplit.ir import Op, Origin
from tracesplit.kernels.devices import CPU, is_accelerator, warm_up_matmuls
from tracesplit.kernels.needs import Need
from tracesplit.live.eviction import Queue, Victim
from tracesplit.live.limits import Limits, refusal
from tracesplit.live.log import Cell, Moment
from tracesplit.live.scripts import Cue, Follower, Script
from tracesplit.live.store import Pool, Store
from tracesplit.options import format_bytes

_SCALARS = 64
"""Room for the tensors that torch makes of Python numbers, out of our sight."""
_SPARES_FOR_EACH_OP = 8
_PATIENCE = 6
"""Once reruns have taken this many forwards, a share or "min" stops going for the least."""
_GIVING_UP = 40
"""After this many, a limit in bytes is refused."""
_FEW_RERUNS = 2000
_FEW_PARKED = 4
"""A share is out of reach early in any forward. To give up the start of a loop's state then would
pin each later state in turn."""


class Room:
    def __init__(self, store: Store, limits: Limits) -> None:
        self.store, self.limits = store, limits
        self.queues: dict[torch.device, Queue] = {}
        self.parked: list[tuple[int, int, Cell]] = []
        """Spare cells that are worth holding, with the one that backward passes first on top."""
        self.serial = itertools.count()
        self.counts_host = True
        self.overhead = 0
        """Bytes on the host that have no storage which we could watch."""
        self.position: int | None = None
        self.held_at_turn = self.reruns = 0
        self.forward_time = self.rerun_time = 0.0
        self.script: Script | None = None
        """The one that this backward is writing."""
        self.follower: Follower | None = None
        self.peak_at: tuple[str, Origin] = "", Origin()

    def counted(self) -> dict[torch.device, Pool]:
        """The CPU counts only if it is alone."""
        return {d: pool for d, pool in self.store.pools.items() if self.counts_host or d != CPU}

    def fullest(self) -> Pool:
        return max(self.counted().values(), key=lambda pool: pool.peak, default=Pool())

    def unseen(self, device: torch.device) -> int:
        return self.overhead + _SCALARS if device == CPU else 0

    def cue(self, event: Any) -> None:
        """Backward has come to a place at which an unwatched one can drop cells too."""
        if self.script is not None:
            self.script.cues.append(Cue(event, [], self.fullest().live))
        elif self.follower is not None and not self.follower.follow(event):
            script, position, history = (
                self.follower.script,
                self.follower.position,
                self.limits.history,
            )
            self.follower = None
            self.fullest().live = max(self.fullest().live, script.cues[position - 1].live)
            history.scripts = {k: each for k, each in history.scripts.items() if each is not script}
            if self.limits.budget is not None:
                history.warn(
                    "script",
                    "Backward ran from other outputs than after the same forward before, and may "
                    "exceed the budget this once.",
                )

    def set_aside(self, nbytes: int, origin: Origin) -> None:
        self.overhead += nbytes
        self.make(Need(Op(torch.get_rng_state, ()), CPU), origin)

    def make(self, need: Need, origin: Origin, extra: int = 0, is_eagers: bool = True) -> bool:
        """Returns whether there is room for all that the op may take, and `extra` bytes."""
        device = need.device
        if self.follower is not None:
            return True
        if self.script is not None:
            self.script.has_guessed |= not need.is_measured
            self.script.is_repeatable &= not need.varies
        extra += self.unseen(device)
        self.counts_host &= not is_accelerator(device)
        self.tidy()
        if device == CPU and not self.counts_host:
            return True
        pool, limits = self.store.pools[device], self.limits
        coming = need.least * is_eagers
        if self.clear(device, limits.aim(pool, coming) - need.most - extra):
            return True
        needed, most = pool.live + need.least + extra, limits.most(pool, coming)
        if needed > most:
            limits.ceiling += limits.ask_for_room()
            if needed > limits.most(pool, coming):
                raise self.refusal(needed, limits.most(pool, coming), need.op.name, origin)
        return False

    def count(
        self, number: int, beyond: int, had_room: bool, surplus: int = 0, is_rerun: bool = False
    ) -> None:
        """An entry has run, and took `beyond` bytes more than it has left.

        Eager would not have taken `surplus` of its bytes.
        """
        entry = self.store.log.entries[number]
        need, origin, device = entry.need, entry.origin, entry.need.device
        if self.follower is not None or (device == CPU and not self.counts_host):
            return
        pool, limits = self.store.pools[device], self.limits
        unseen = self.unseen(device)
        live, eager = (
            pool.live + beyond + unseen,
            pool.eager + (0 if is_rerun else beyond - surplus),
        )
        pool.eager_peak = max(pool.eager_peak, eager)
        limits.surplus, limits.unseen = max(limits.surplus, surplus), unseen
        most = limits.most(pool)
        if not need.is_measured and not need.varies:  # An estimate is no cause for an error.
            live = int(max(min(live, most), pool.live))
        self.store.log.moments.append(Moment(number, live, eager, is_rerun))
        if live > pool.peak:
            pool.peak, self.peak_at = live, (need.op.name, origin)
        if live > most and not had_room:
            raise self.refusal(live, most, need.op.name, origin)
        if live > most:
            limits.history.warn(
                need.op.target,
                f"{need.op.name} took more memory than estimated, and passed the budget by "
                f"{format_bytes(live - most)}. Later calls allow for it.",
            )

    def refusal(self, *details: Any) -> Exception:
        self.limits.history.refusals += 1
        return refusal(*details)

    def publish(self) -> None:
        """Brings the log's figures up to date."""
        log, pools = self.store.log, self.counted()
        log.device = max(pools, key=lambda device: pools[device].peak, default=CPU)
        log.peak, log.unseen = self.fullest().peak, self.unseen(log.device)
        log.eager_peak = max((pool.eager_peak for pool in pools.values()), default=0)
        log.limit = self.limits.granted(self.fullest())

    def allow_for_blas(self, device: torch.device) -> None:
        """The workspace that a device's first matmul takes for good counts in that step."""
        self.store.pools[device].live += warm_up_matmuls(device)

    def clear(self, device: torch.device, level: float) -> bool:
        """Drops until at most `level` bytes are live. Returns whether it got there."""
        pool = self.store.pools[device]
        if pool.live <= level:
            return True
        queue, is_firm = self.queue(device), self.is_firm()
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
                if self.script is not None:
                    self.script.note_drop(victim.cell)
            if pool.live <= level:
                return True
        return False

    def is_firm(self) -> bool:
        """Whether to drop whatever it costs. The first step at "min" has no level to aim at."""
        return self.limits.is_bytes or (self.limits.share > 0 and self.has_patience())

    def has_patience(self) -> bool:
        return self.rerun_time < _PATIENCE * self.forward_time or self.reruns < _FEW_RERUNS

    def is_frugal(self, victim: Victim, pool: Pool) -> bool:
        """A chain takes the least where a stretch is as large as all that is held."""
        if self.position is None and self.has_patience():
            return victim.stretch_size <= pool.held
        even = 0 if self.has_patience() else math.isqrt(pool.eager_peak * victim.cell.size)
        return pool.held > 2 * max(self.held_at_turn, even)

    def queue(self, device: torch.device) -> Queue:
        store = self.store
        for each in {device, *(cell.device for cell in store.fresh)} - self.queues.keys():
            self.queues[each] = Queue(store)
        for cell in store.fresh:
            self.queues[cell.device].unscored.append(cell)
        store.fresh.clear()
        if self.position is not None:
            self.queues[device].move_to(self.position)
        return self.queues[device]

    def tidy(self, thoroughly: bool = False) -> None:
        """Lets go of what is held for reruns that no longer need it."""
        store = self.store
        store.sweep()
        if not store.spare:
            return
        count = len(store.spare) if thoroughly else min(len(store.spare), _SPARES_FOR_EACH_OP)
        for _ in range(count):
            cell = store.spare.popleft()
            if cell.proxies or (cell not in store.held and cell not in store.inputs):
                continue
            if cell in store.held:
                if store.is_busy(cell):
                    store.spare.append(cell)
                    continue
                store.note_unused(cell)
            if cell.can_rebuild and not self.is_ahead(cell):
                store.let_go(cell)
            elif cell.can_rebuild or not store.retire(cell):
                heapq.heappush(self.parked, (-cell.readers[0], next(self.serial), cell))
        store.sweep()

    def is_ahead(self, cell: Cell) -> bool:
        """Whether backward has yet to pass what was made from the cell."""
        return bool(cell.readers) and (self.position is None or cell.readers[0] < self.position)

    def retire_parked(self, pool: Pool, level: float) -> None:
        """The last resort, since what was made from them can then never be dropped."""
        store = self.store
        cells = {c: None for *_, c in self.parked if c in store.held and not c.can_rebuild}
        if self.position is None and not self.limits.is_bytes and len(cells) <= _FEW_PARKED:
            return
        for cell in sorted(cells, key=lambda cell: -cell.size):
            if pool.live > level and cell in store.held and not cell.can_rebuild:
                if store.retire(cell, at_any_price=True):
                    self.script = None
                store.sweep()

    def move_to(self, position: int) -> None:
        """Backward has come to what was saved at this entry."""
        self.position = position
        while self.parked and -self.parked[0][0] >= position:
            self.store.spare.append(heapq.heappop(self.parked)[2])

    def note_rerun(self, need: Need, origin: Origin) -> None:
        self.reruns += 1
        self.rerun_time += need.time
        is_endless = self.rerun_time > _GIVING_UP * self.forward_time > 0
        if is_endless and self.reruns > _FEW_RERUNS and self.limits.is_bytes:
            limit = self.limits.ceiling
            cause = f"or more, to finish with fewer than {_GIVING_UP} reruns of forward"
            raise self.refusal(int(limit) + 1, limit, need.op.name, origin, cause)

    def drop_down_to(self, device: torch.device, level: int) -> None:
        """Between the passes: drops until at most `level` bytes are held, in use or not."""
        pool, queue = self.store.pools[device], self.queue(device)
        self.tidy(thoroughly=True)
        queue.refresh(thoroughly=True)
        while pool.held > level and (victim := queue.pop()):
            queue.drop(victim)
        for cell in list(queue.busy):
            if pool.held > level and cell.can_rebuild:
                self.store.let_go(cell)
        self.store.sweep()
