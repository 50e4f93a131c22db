"""Asks for the room that each op needs before it runs, and counts what the op then took."""

import math
from typing import Any

import torch

from tracesplit.ir import Op, Origin
from tracesplit.ir.randomness import GENERATOR_STATE
from tracesplit.kernels.checksums import WORKSPACE
from tracesplit.kernels.devices import CPU, is_accelerator, warm_up_matmuls
from tracesplit.kernels.host_memory import trim_if_grown
from tracesplit.kernels.offloading import from_host
from tracesplit.kernels.op_memory import OpMemory
from tracesplit.kernels.traits import traits_of
from tracesplit.limits import format_bytes
from tracesplit.live.evictor import Evictor
from tracesplit.live.limits import StepLimits
from tracesplit.live.log import Entry, StorageVersion
from tracesplit.live.part_plans import PartCall
from tracesplit.live.records import RecordedBackward
from tracesplit.live.refusals import cure, offloading_cure, refusal
from tracesplit.live.store import DeviceBytes, Store

_SCALARS = 64
"""The bytes allowed for tensors that torch makes of Python numbers, which no op shows."""
_WORTH_A_CHECK = 2**19
"""The size of the process is checked after each op that takes more bytes than this."""
_MOST_FOR_BLAS = 0.5
"""A step makes room for the workspace of BLAS only up to this share of its budget."""
_GIVING_UP = 40
"""Once reruns have cost this many forwards, a limit in bytes is refused."""


class MemoryManager:
    def __init__(self, store: Store, limits: StepLimits) -> None:
        self.store, self.limits = store, limits
        self.evictor = Evictor(store, limits)
        self.counts_host = True
        self.overhead = self.generator_state = 0
        """The bytes on the host that have no storage which could be tracked."""
        self.recording: RecordedBackward | None = None
        """The record that this backward is making, if any."""
        self.followed: RecordedBackward | None = None
        """The record that this backward follows, in place of being watched."""
        self.points_passed = self.assumed = self.assumed_peak = 0
        """`assumed` are the bytes that are counted for a followed backward's own tensors."""
        self.reserved: tuple[torch.device, int] = CPU, 0
        """The bytes that are counted for the traced part whose backward is running."""
        self.has_parts = False
        self.awaited_calls: list[tuple[int, PartCall]] = []
        """The parts that ran live, each after the entry at which backward comes to it."""
        self.peak_at: tuple[str, Origin] = "", Origin()

    def counted(self) -> dict[torch.device, DeviceBytes]:
        """Returns the devices that the budget applies to. The CPU counts only if it is alone."""
        return {d: pool for d, pool in self.store.pools.items() if self.counts_host or d != CPU}

    def fullest(self) -> DeviceBytes:
        return max(self.counted().values(), key=lambda pool: pool.peak, default=DeviceBytes())

    def unseen(self, device: torch.device) -> int:
        return self.overhead + self.generator_state + _SCALARS if device == CPU else WORKSPACE

    def reach_point(self, event: Any) -> None:
        """Records a point, or counts the bytes that the followed backward had there."""
        if self.recording is not None:
            self.store.sweep()
            self.recording.note_point(event)
        if (followed := self.followed) is None:
            return
        for point in followed.points[self.points_passed : self.points_passed + 1]:
            if point.event == event:
                self.store.pools[followed.log.device].live += point.present - self.assumed
                self.points_passed, self.assumed = self.points_passed + 1, point.present
                return
        self.followed, followed.can_be_followed = None, False
        if self.limits.budget is not None:
            self.limits.history.warn(
                "replay",
                "Backward ran from other outputs than after the same forward before, and may "
                "exceed the budget this once.",
            )

    def leave_point(self) -> None:
        """Makes the room that the followed backward needed until its next point."""
        if (followed := self.followed) is not None:
            device, point = followed.log.device or CPU, followed.points[self.points_passed - 1]
            pool = self.store.pools[device]
            coming = point.most - point.present + self.unseen(device)
            if not self.evictor.clear(device, self.limits.target(pool, 0) - coming):
                followed.can_be_followed = False  # Only watching is precise enough for this limit.
            self.assumed_peak = max(self.assumed_peak, pool.live + coming)
            pool.peak = max(pool.peak, min(pool.live + coming, followed.log.peak))

    def reach_unpack(self, position: int, version: StorageVersion) -> None:
        """Notes that backward asks for a version that was saved at this entry."""
        self.move_to(position)
        self.reach_point((position, version.maker))

    def after_unpack(self, version: StorageVersion) -> None:
        self.store.in_hand = (version,)
        self.evictor.tidy(thoroughly=True)
        self.leave_point()
        self.store.in_hand = ()
        if version.size > _WORTH_A_CHECK and version.device == CPU:
            trim_if_grown()

    def begin_part(self, device: torch.device, nbytes: int) -> None:
        self.reserved = device, nbytes
        self.store.pools[device].live += nbytes

    def end_part(self, nbytes: float = math.inf) -> None:
        """Stops counting the running part's room, or as much of it as has become gradients."""
        device, reserved = self.reserved
        if freed := int(min(reserved, nbytes)):
            self.reserved = device, reserved - freed
            self.store.pools[device].live -= freed

    def note_literal(self, version: StorageVersion) -> None:
        """Makes forward keep room for such a tensor, which is allocated before any op shows it."""
        history = self.limits.history
        history.largest_literal = max(history.largest_literal, version.size)

    def allow_for_generator(self, origin: Origin) -> None:
        """Makes room for a copy of the CPU generator's state. One more may exist in backward."""
        self.generator_state = GENERATOR_STATE
        self.free_for(OpMemory(Op(torch.get_rng_state, ()), CPU), origin)

    def free_for(
        self, memory: OpMemory, origin: Origin, extra: int = 0, is_eagers: bool = True
    ) -> bool:
        """Drops versions until the op and `extra` bytes fit, and returns whether they surely do.

        Raises `BudgetError` if even the least that the op can take would pass the hard limit.
        """
        device, store, limits = memory.device, self.store, self.limits
        if store.spare or store.freed or store.released:
            self.evictor.tidy()
        if device != CPU:
            self.counts_host &= not is_accelerator(device)
        elif not self.counts_host:
            return True
        pool, coming = store.pools[device], memory.least * is_eagers
        extra += self.unseen(device)
        wanted = max(
            memory.most, limits.history.largest_literal if self.evictor.position is None else 0
        )
        level = limits.target(pool, coming) - extra
        if pool.live + wanted <= level:
            return True
        self.evictor.clear(device, level - wanted)
        if pool.live + memory.most <= level:
            return True
        needed = pool.live + memory.least + extra - self.tolerance(memory)
        if needed > limits.allowed(pool, coming):
            limits.hard_limit += limits.reclaim()
            if needed > limits.allowed(pool, coming):
                raise self.refusal(needed, limits.allowed(pool, coming), memory.op.name, origin)
        return False

    def tolerance(self, memory: OpMemory) -> int:
        """Returns the part of `unseen` that this op has no use for, and that must not refuse it."""
        if memory.device != CPU:
            return 0
        may_be_in_checkpoint = self.evictor.position is None or torch.is_grad_enabled()
        state = 0 if may_be_in_checkpoint else self.generator_state
        has_numbers = any(isinstance(arg, int | float | complex) for arg in memory.op.args)
        return state + _SCALARS * (not (has_numbers and traits_of(memory.op.target).is_pointwise))

    def count(
        self,
        number: int,
        beyond: int,
        fits: bool,
        surplus: int = 0,
        is_rerun: bool = False,
        is_part: bool = False,
    ) -> None:
        """Logs a run of an entry, which took `beyond` bytes more than it left allocated.

        Eager would not have taken `surplus` of the bytes. `fits` is what `free_for` returned.
        """
        log, limits = self.store.log, self.limits
        entry = log.entries[number]
        memory, device = entry.memory, entry.memory.device
        if not self.counts_host and device == CPU:
            return
        pool, unseen = self.store.pools[device], self.unseen(device)
        live, eager = pool.live + beyond + unseen, pool.eager
        if not (is_rerun or is_part):
            eager += beyond * (memory.is_measured or memory.varies) - surplus
        if eager > pool.eager_peak:
            pool.eager_peak = eager
        limits.unseen = unseen
        if surplus > limits.surplus:
            limits.surplus = surplus
        if live > limits.hard_limit:
            live = self.check_limit(entry, live, fits)
        log.samples.append((number, live, pool.held, eager, is_rerun))
        if memory.most > _WORTH_A_CHECK and device == CPU:
            trim_if_grown()
        if live > pool.peak:
            pool.peak, self.peak_at = live, (memory.op.name, entry.origin)

    def check_limit(self, entry: Entry, live: int, fits: bool) -> int:
        """Raises or warns if an op has passed the limit, and returns the bytes to log for it."""
        memory, limits, pool = entry.memory, self.limits, self.store.pools[entry.memory.device]
        most, live = limits.allowed(pool), live - self.tolerance(memory)
        if not memory.is_measured and not memory.varies:  # An estimate is no cause for an error.
            live = int(max(min(live, most - limits.persistent), pool.live))
        if live > most and not fits:
            raise self.refusal(live, most, memory.op.name, entry.origin)
        if live > most:
            self.warn_of_excess(memory, live - most)
        elif live > most - limits.persistent:
            self.warn_of_blas(limits.persistent)
        return live

    def refusal(self, needed: int, limit: float, op: str, at: Origin, cause: str = "") -> Exception:
        history = self.limits.history
        history.refusals += 1
        history.refusals_with_parts += self.has_parts
        advice = cure(self.store, needed, history.raw_functions, history.may_chunk)
        error = refusal(needed, limit, op, at, cause, self.limits.resident).adding(advice)
        return error.adding(
            offloading_cure(self.store, needed - limit, self.evictor.has_side_stream)
        )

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

    def fetch(self, version: StorageVersion) -> None:
        """Brings a version back from the host, if it is there."""
        if version in self.store.parked:
            memory = OpMemory(Op(from_host, ()), version.device, version.size, version.size)
            self.free_for(memory, self.store.log.entries[version.maker].origin, is_eagers=False)
        if version in self.store.parked:  # Making room may have dropped it.
            self.store.unpark(version)

    def drop_after_failure(self, device: torch.device) -> bool:
        """Drops values when a fragmented cache had no block for an op. Returns whether any went."""
        pool, self.recording = self.store.pools[device], None
        before = pool.live
        self.evictor.clear(device, before - pool.held / 2)
        return pool.live < before

    def move_to(self, position: int) -> None:
        """Notes that backward has come to the tensors that were saved at this entry."""
        self.evictor.move_to(position)
        while self.awaited_calls and self.awaited_calls[-1][0] >= position >= 0:
            call, pool = self.awaited_calls.pop()[1], self.fullest()
            call.backward, call.beside = len(self.store.log.samples), pool.live - pool.held

    def note_rerun(self, memory: OpMemory, origin: Origin) -> None:
        evictor = self.evictor
        evictor.reruns += 1
        evictor.rerun_time += memory.time
        if self.limits.is_bytes and evictor.forward_time and evictor.reruns_exceed(_GIVING_UP):
            limit = self.limits.hard_limit
            cause = f"or more, to finish with fewer than {_GIVING_UP} reruns of forward"
            raise self.refusal(int(limit) + 1, limit, memory.op.name, origin, cause)
