"""One round of eviction, which lowers a plan's peak by dropping what is cheapest to rebuild.

A round visits each place where the schedule is over a limit. There it drops storages that only wait
for a later use, starting with the least rerun time for each byte. The round only estimates what it
gains, and the simulator then gives the true figures.
"""

import bisect
import copy
import heapq
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tracesplit.partitioner.plan import Trial
from tracesplit.partitioner.policy import Policy
from tracesplit.partitioner.simulator import Instance

# A rebuild longer than this is not priced further, which keeps a round linear in the step.
_LONGEST_REBUILD = 256
# After a round has visited `_EFFORT` storages for each task, it prices short rebuilds only.
_EFFORT, _SHORT_REBUILD = 4, 16


class _Gap(NamedTuple):
    """The positions of two consecutive uses of an instance, between which it could be dropped."""

    start: int
    end: int
    instance: Instance


@dataclass
class _Move:
    """One way to drop an instance for one gap."""

    cost: float
    """The extra seconds."""
    gain: int
    """The bytes freed."""
    packs: bool = False
    kept: list[Instance] = field(default_factory=list)
    """The instances that the rebuild reads, which must stay until then."""
    dropped: list[int] = field(default_factory=list)
    """The storages that the rebuild computes again on its way."""


def evict(trial: Trial, limit: int, between_passes: bool = False) -> Policy | None:
    """Returns a policy that comes closer to the limit, or None if nothing more can be dropped.

    The limit is on the peak, or with `between_passes` on the bytes saved for backward.
    """
    return _Round(trial, limit, between_passes).run()


class _Round:
    def __init__(self, trial: Trial, limit: int, between_passes: bool) -> None:
        self.trial = trial
        self.problem = trial.simulation.problem
        self.limit = limit
        self.between_passes = between_passes
        self.memory = trial.simulation.memory
        self.policy = trial.policy.copy()
        self.could_keep = False
        """Whether the last rebuild that was priced reruns something smaller than it frees."""
        self.evicted: set[int] = set()
        self.relied_on: set[int] = set()
        """The ids of the instances that this round's rebuilds read, which it may not evict."""
        self.effort = _EFFORT * self.problem.length + 20 * _LONGEST_REBUILD
        self.unpacked = {p.packed: p for p in self.problem.packings}
        host_bytes = self.problem.host_bytes
        self.free_on_host = self.problem.host_limit - sum(
            host_bytes.get(s, 0) for s in self.policy.packed
        )

    def hot_spots(self) -> Iterator[tuple[int, int]]:
        """Yields the fullest position of each run of positions above the limit, with its bytes."""
        if self.between_passes:
            yield self.trial.schedule.boundary, self.trial.plan.saved
            return
        position = 0
        for is_over, group in itertools.groupby(self.memory, self.limit.__lt__):
            run = list(group)
            if is_over:
                yield position + run.index(max(run)), max(run)
            position += len(run)

    def gaps(self, spots: list[int]) -> list[list[tuple[int, _Gap]]]:
        """Lists each gap under the first hot spot that it spans, with the number that it spans."""
        by_spot: list[list[tuple[int, _Gap]]] = [[] for _ in spots]
        problem, indices = self.problem, self.trial.indices
        # A storage is rebuilt before its reader's other reruns, so a later task must be its reader.
        earliest = [indices[spot] - self.between_passes for spot in spots]
        first_spot, last_spot = spots[0] - self.between_passes, spots[-1]
        for instance in self.trial.simulation.instances:
            if instance.birth >= last_spot:
                break
            is_brief = instance.death - instance.birth < 2 - self.between_passes
            if is_brief or instance.death <= first_spot or not instance.uses:
                continue
            packing = self.unpacked.get(instance.storage)
            storage = packing.storage if packing else instance.storage
            can_go = storage in problem.rebuildable or storage in problem.host_bytes
            if not can_go or (packing and packing.host):
                continue
            if instance.death == len(indices) and not self.between_passes:
                continue
            start = instance.birth
            for end in instance.uses:
                first = bisect.bisect_right(spots, start)
                count = bisect.bisect_left(earliest, indices[end]) - first
                if count > 0 and not (packing and start != instance.birth):
                    by_spot[first].append((count, _Gap(start, end, instance)))
                start = end
        return by_spot

    def run(self) -> Policy | None:
        spots = [spot for spot in self.hot_spots() if spot[0] < len(self.memory)]
        if not spots:
            return None
        queue: list[tuple[float, int, int, int, _Gap, _Move | None]] = []
        freed: list[tuple[int, int]] = []
        serial = itertools.count()
        for (spot, used), arrivals in zip(spots, self.gaps([s for s, _ in spots]), strict=True):
            for count, gap in arrivals:
                entry = (self.least_ratio(gap) / count, -gap.end, next(serial), count, gap, None)
                heapq.heappush(queue, entry)
            earliest = self.trial.indices[spot] - self.between_passes
            freed = [(until, gain) for until, gain in freed if until > earliest]
            excess = used - self.limit - sum(gain for _, gain in freed)
            while excess > 0 and queue:
                *_, count, gap, move = heapq.heappop(queue)
                until = self.trial.indices[gap.end]
                if until <= earliest or (move and move.packs and not self.has_host_room(gap)):
                    continue
                if move is None:
                    for option in self.options(gap, spot):
                        ratio = option.cost / option.gain / count
                        heapq.heappush(queue, (ratio, -gap.end, next(serial), count, gap, option))
                elif id(gap.instance) not in self.evicted:
                    # `apply` skips a move that needs what an earlier one drops, and the next round
                    # takes it up. Its gain counts all the same, or worse moves would be made now.
                    self.apply(move, gap, spot)
                    freed.append((until, move.gain))
                    excess -= move.gain
        return self.policy if self.evicted else None

    def has_host_room(self, gap: _Gap) -> bool:
        return self.problem.host_bytes.get(gap.instance.storage, 0) <= self.free_on_host

    def least_ratio(self, gap: _Gap) -> float:
        """Returns a lower bound on seconds per byte, so that most gaps are never priced in full."""
        problem, storage = self.problem, gap.instance.storage
        if storage in self.unpacked:
            return 0.0
        time = problem.tasks[problem.producer[storage]].time
        if packing := problem.packing_of.get(storage):
            time = min(time, problem.tasks[packing.unpack].time)
        return time / max(problem.sizes[storage], 1)

    def options(self, gap: _Gap, spot: int) -> list[_Move]:
        """Returns the ways to free the gap's storage: by packing it, or by rebuilding it."""
        problem, storage = self.problem, gap.instance.storage
        tasks, size = problem.tasks, problem.sizes[storage]
        moves, refund = [], 0.0
        if packing := self.unpacked.get(storage):
            storage, refund = packing.storage, tasks[packing.pack].time + tasks[packing.unpack].time
        elif packing := problem.packing_of.get(storage):
            readers = (self.trial.schedule.order[p] for p in gap.instance.uses if p >= gap.end)
            if all(map(packing.serves, readers)):
                unpack = tasks[packing.unpack].time
                if storage in self.trial.policy.packed:
                    return [_Move(unpack, size)]
                if problem.resumed is None and self.has_host_room(gap):
                    gain = size - problem.sizes[packing.packed]
                    moves.append(_Move(unpack + tasks[packing.pack].time, gain, packs=True))
        if storage not in problem.rebuildable:
            return moves
        self.could_keep = False
        first = self.rebuild(storage, size, gap, spot, keep_below=size // 16)
        second = (
            self.rebuild(storage, size, gap, spot, size) if self.could_keep else copy.copy(first)
        )
        for move in filter(None, (first, second)):
            move.cost = max(move.cost - refund, 0.0)
            moves.append(move)
        return [move for move in moves if move.gain > 0]

    def rebuild(
        self, storage: int, size: int, gap: _Gap, spot: int, keep_below: int
    ) -> _Move | None:
        """Prices the rebuild of `storage` at the end of the gap. Returns None if that is too long.

        An input of the rebuild that is already freed at `spot` is kept if it is smaller than
        `keep_below`, and is otherwise rebuilt too.
        """
        problem, trial = self.problem, self.trial
        first = problem.producer[storage]
        move = _Move(problem.tasks[first].time, size)
        deadline = trial.position_of(trial.indices[gap.end] + 1)
        seen, pending = set(problem.tasks[first].writes), [first]
        early_bytes, early_time = 0, 0.0
        longest = _LONGEST_REBUILD if self.effort > 0 else _SHORT_REBUILD
        while pending:
            reader = pending.pop()
            for source in problem.tasks[reader].reads:
                if source in seen:
                    continue
                seen.add(source)
                self.effort -= 1
                instances = trial.instances_of.get(source, ())
                before = len(instances)
                while before and instances[before - 1].birth >= deadline:
                    before -= 1
                last = instances[before - 1] if before else None
                if last and self.is_unusable(last, reader, gap):
                    last = None
                source_size = problem.sizes[source]
                if last and last.death >= spot:
                    move.kept.append(last)
                elif source in trial.policy.packed and problem.packing_of[source].serves(reader):
                    move.cost += problem.tasks[problem.packing_of[source].unpack].time
                elif last and (source_size < keep_below or source not in problem.rebuildable):
                    move.kept.append(last)
                    move.gain -= source_size
                elif len(seen) > longest or source not in problem.rebuildable:
                    return None
                else:
                    self.could_keep |= bool(last) and source_size < size
                    task = problem.tasks[problem.producer[source]]
                    pending.append(problem.producer[source])
                    move.dropped.append(source)
                    seen.update(task.writes)
                    if before < len(instances):  # The source is rerun later anyway.
                        early_time += task.time
                        early_bytes += source_size * (instances[before].death > deadline)
                    else:
                        move.cost += task.time
        if early_bytes and not self.between_passes:
            # Rerunning earlier is free, unless holding the results that long passes the limit.
            overflow = self.memory[gap.end] + early_bytes - self.limit
            move.cost += early_time * min(max(overflow / early_bytes, 0.0), 1.0)
        return move

    def is_unusable(self, instance: Instance, reader: int, gap: _Gap) -> bool:
        """Returns whether the caller may have changed the instance, or it lacks what is read."""
        problem, (order, boundary) = self.problem, self.trial.schedule
        if instance.storage in problem.volatile and instance.birth < boundary <= gap.end:
            return True
        if (packing := problem.packing_of.get(instance.storage)) is None:
            return False
        is_unpacked = instance.birth >= 0 and order[instance.birth] == packing.unpack
        return is_unpacked and not packing.serves(reader)

    def apply(self, move: _Move, gap: _Gap, spot: int) -> None:
        trial, instance = self.trial, gap.instance
        if id(instance) in self.relied_on or any(id(i) in self.evicted for i in move.kept):
            return
        self.evicted.add(id(instance))
        index = max(trial.index_at(gap.start) + 1, trial.indices[spot])
        if packing := self.unpacked.get(instance.storage):
            self.policy.packed.discard(packing.storage)
        else:
            self.policy.drop(instance.storage, index)
        if move.packs:
            self.policy.packed.add(instance.storage)
            self.free_on_host -= self.problem.host_bytes.get(instance.storage, 0)
        until = trial.indices[gap.end]
        for kept in move.kept:
            self.relied_on.add(id(kept))
            self.policy.keep(kept.storage, trial.index_at(kept.birth), until)
        for storage in move.dropped:
            self.policy.drop(storage, index)
