"""Turns the log of a live step into a problem for the partitioner."""

import bisect
import itertools
from collections import defaultdict

from tracesplit.live.log import Entry, Lifetime, Log, StorageVersion
from tracesplit.partitioner import Problem, Task

_RERUN_OVERHEAD = 2e-5
"""The seconds that Python takes to rerun an op."""


def lasts(lifetime: Lifetime, log: Log) -> bool:
    """Returns whether the storage still existed at the end of the step."""
    return lifetime.died is None or lifetime.died >= len(log.samples)


def problem_of(log: Log) -> Problem:
    """Returns the log as a problem for the partitioner.

    If the program kept a storage past its last use, the op at which it let go counts as a reader.
    """
    versions = [version for entry in log.entries for version in entry.made]
    number = {version: i for i, version in enumerate(versions)}
    firsts = [i for i, sample in enumerate(log.samples) if not sample[-1]]
    workspace = {log.samples[i][0]: log.entries[log.samples[i][0]].memory.most for i in firsts}
    late: dict[int, list[StorageVersion]] = defaultdict(list)
    held = {number[version] for version in log.outputs}
    for lifetime in log.lifetimes:
        version = lifetime.version
        if lifetime.is_rerun or version.was_held or version.successor or version not in number:
            continue
        born, died = lifetime.born, lifetime.died
        if died is None or lasts(lifetime, log) or born < log.first_of_backward < died:
            held.add(number[version])
        elif (at := bisect.bisect_left(firsts, died) - 1) >= 0:
            last = log.samples[firsts[at]][0]
            if last > version.maker:
                late[last].append(version)

    def size(version: StorageVersion) -> int:
        return version.size if version.device == log.device else 0

    def task(index: int, entry: Entry) -> Task:
        reads = [c for c in dict.fromkeys((*entry.reads, *late[index])) if c in number]
        reuses = [(c, c.successor) for c in reads if c.successor in entry.made]
        fresh = sum(size(c) for c in entry.made if all(c is not new for _, new in reuses))
        return Task(
            reads=tuple(number[version] for version in reads),
            writes=tuple(number[version] for version in entry.made),
            time=entry.memory.time + _RERUN_OVERHEAD,
            check_time=_RERUN_OVERHEAD,
            workspace=max(workspace.get(index, 0) - fresh, 0) * (entry.memory.device == log.device),
            rerunnable=not entry.pinned,
            reuses=tuple((number[old], number[new]) for old, new in reuses if new),
        )

    tasks = list(itertools.starmap(task, enumerate(log.entries)))
    if len(tasks) == log.boundary:  # Backward has not run. It will read these in reverse.
        tasks += [Task((number[v],), (), 0.0) for v in reversed(log.wanted) if v in number]
    return Problem(
        sizes=tuple(map(size, versions)),
        tasks=tuple(tasks),
        boundary=log.boundary,
        held=frozenset(held),
        overhead=log.unseen,
    )
