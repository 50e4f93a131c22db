"""A backward that has been watched need not be watched again.

Watching costs time for each op. If a forward ends exactly as a recorded one did, its backward will
allocate as that one did, so it is enough to drop the same cells. They are dropped at the last *cue*
before the op that needed the room: a cotangent's arrival, an unpacking, or a rerun.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tracesplit.live.log import Cell, Log
from tracesplit.live.store import Store

MOST_SCRIPTS = 4


class Cue(NamedTuple):
    event: Any
    drops: list[tuple[int, int]]
    """Each as its entry, and its place among what that made."""
    live: int


@dataclass(eq=False)
class Script:
    log: Log
    cues: list[Cue] = field(default_factory=list)
    is_repeatable: bool = True
    """Nothing in this backward depended on its data."""
    has_guessed: bool = False
    """Room was made for an estimate, so the next backward may drop less."""

    def note_drop(self, cell: Cell) -> None:
        self.cues[-1].drops.append((cell.maker, self.log.entries[cell.maker].made.index(cell)))

    @property
    def is_worth_keeping(self) -> bool:
        return self.is_repeatable and not (self.has_guessed and any(c.drops for c in self.cues))


class Follower:
    def __init__(self, script: Script, store: Store) -> None:
        self.script, self.store, self.position = script, store, 0

    def follow(self, event: Any) -> bool:
        """Drops what the script drops here. Returns False if this backward has left the script."""
        cues, store = self.script.cues, self.store
        if self.position == len(cues) or cues[self.position].event != event:
            return False
        for maker, place in cues[self.position].drops:
            cell = store.log.entries[maker].made[place]
            if cell in store.held and not cell.can_rebuild:
                return False
            store.let_go(cell)
        self.position += 1
        return True


def state_of(store: Store) -> tuple[Any, ...]:
    """Equal for two forwards that ran the same ops on the same sizes, and have kept the same."""
    state: list[Any] = []
    for entry in store.log.entries:
        state += (entry.need if entry.need.has_run else None, entry.can_rerun)
        state += [cell.maker for cell in entry.reads]
        for cell in entry.made:
            state += (cell.size, cell.proxies, cell in store.held, cell in store.blocks)
    return tuple(state)
