"""Records the evictions of a watched backward, so that a later one can repeat them unwatched.

Watching costs time for each op. If a forward ends exactly as a recorded one did, its backward will
allocate as that one did, so it is enough to drop the same versions. Each is dropped at the last
*replay point* before the op that needed the memory. Replay points are the events that can be seen
without a dispatch mode: the arrival of a cotangent, an unpacking, or a rerun.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tracesplit.live.log import Log, StorageVersion
from tracesplit.live.store import Store

MOST_RECORDINGS = 4


class ReplayPoint(NamedTuple):
    event: Any
    drops: list[tuple[int, int]]
    """The dropped versions, each as its entry's number and its index in `Entry.made`."""
    live: int


@dataclass(eq=False)
class RecordedEvictions:
    log: Log
    points: list[ReplayPoint] = field(default_factory=list)
    is_repeatable: bool = True
    """Whether nothing in this backward depended on its data."""
    has_guessed: bool = False
    """Whether an op's memory was only estimated, so that the next backward may drop less."""

    def note_drop(self, version: StorageVersion) -> None:
        place = self.log.entries[version.maker].made.index(version)
        self.points[-1].drops.append((version.maker, place))

    @property
    def is_worth_keeping(self) -> bool:
        return self.is_repeatable and not (self.has_guessed and any(c.drops for c in self.points))


class EvictionReplay:
    def __init__(self, recording: RecordedEvictions, store: Store) -> None:
        self.recording, self.store, self.position = recording, store, 0

    def advance(self, event: Any) -> bool:
        """Drops what was recorded for this event. Returns False if backward has departed."""
        points, store = self.recording.points, self.store
        if self.position == len(points) or points[self.position].event != event:
            return False
        for maker, place in points[self.position].drops:
            version = store.log.entries[maker].made[place]
            if version in store.held and not version.can_rebuild:
                return False
            store.let_go(version)
        self.position += 1
        return True


def state_of(store: Store) -> tuple[Any, ...]:
    """Returns a key that is equal for forwards with the same ops, sizes and held versions."""
    state: list[Any] = []
    for entry in store.log.entries:
        state += (entry.memory if entry.memory.has_run else None, entry.can_rerun)
        state += [version.maker for version in entry.reads]
        for version in entry.made:
            state += (version.size, version.proxies, version in store.held, version in store.blocks)
    return tuple(state)
