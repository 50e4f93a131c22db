"""The peak of a schedule at any size, quickly enough for every call.

Memory is a running sum of changes, one for each op. Few changes are distinct, so a call evaluates
those, and adds up each schedule's in one pass.
"""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from types import CodeType
from typing import NamedTuple

from tracesplit import partitioner
from tracesplit.ir.sizes import names_for, tuple_of
from tracesplit.partitioner import Problem, Schedule


class Table:
    """Distinct formulas, by number. Number 0 is zero."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {0: 0}
        self._sums: dict[tuple[tuple[int, int], ...], int] = {}
        self._code: CodeType | None = None

    def number(self, size: int) -> int:
        if size not in self._numbers:
            self._numbers[size], self._code = len(self._numbers), None
        return self._numbers[size]

    def of_sum(self, terms: tuple[tuple[int, int], ...]) -> int:
        """Returns the number of a sum, whose terms are a factor and a formula's number each."""
        if terms not in self._sums:
            formulas, counts = list(self._numbers), Counter(terms).items()
            total = sum(count * factor * formulas[n] for (factor, n), count in counts)
            self._sums[terms] = self.number(total)
        return self._sums[terms]

    def at(self, values: Sequence[int]) -> tuple[int, ...]:
        self._code = self._code or tuple_of(self._numbers)
        return eval(self._code, names_for(values))


class Curve(NamedTuple):
    """The memory of one schedule on each device, as the numbers of formulas in a table."""

    changes: tuple[tuple[int, ...], ...]
    """By how much the live bytes change at each op."""
    kept: tuple[int, ...]
    """These formulas give `SizedPlan.saved`. `SizedPlan.held` comes from `between_passes`."""
    between_passes: tuple[int, ...]
    """What is live between the passes, outputs included."""

    def peak(self, table: Sequence[int], until: int | None = None) -> int:
        """Returns the most bytes that are live at any position before `until`."""
        sums = (itertools.accumulate(map(table.__getitem__, each[:until])) for each in self.changes)
        return max([max(each, default=0) for each in sums])

    def saved(self, table: Sequence[int]) -> int:
        return max(map(table.__getitem__, self.kept))


def curve_of(
    general: Problem,
    plain: Problem,
    schedule: Schedule,
    table: Table,
    freed: Mapping[int, int] | None = None,
) -> Curve:
    """Returns a schedule's curve. `plain` is the general problem at any one size.

    Lifetimes are the same at all sizes, so one simulation gives them.

    `freed` gives positions after which storages die that would otherwise be held.
    """
    (order, boundary), curves, held, between = schedule, [], [], []
    for part, own in zip(general.by_pool or [general], plain.by_pool or [plain], strict=True):
        simulation = partitioner.simulate(own, schedule)
        reusing = [(at, dict(own.tasks[order[at]].reuses)[old]) for at, old in simulation.reused]
        deaths = [(i, (freed or {}).get(i.storage, i.death)) for i in simulation.instances]
        carried = [i.storage for i in simulation.instances if i.birth < boundary <= i.death]
        changes: list[list[tuple[int, int]]] = [[] for _ in range(len(order) + 2)]
        changes[0].append((1, table.number(part.overhead)))
        changes[boundary].append((1, table.number(part.incoming)))
        sizes = list(map(table.number, part.sizes))
        workspaces = [table.number(task.workspace) for task in part.tasks]
        spans = [(i.birth, min(death, i.death), 1, sizes[i.storage]) for i, death in deaths]
        spans += [(at, at, 1, workspaces[index]) for at, index in enumerate(order)]
        spans += [(at, at, -1, sizes[storage]) for at, storage in reusing]
        for first, last, sign, number in spans:
            if number:
                changes[first].append((sign, number))
                changes[last + 1].append((-sign, number))
        curves.append(tuple(table.of_sum(tuple(terms)) for terms in changes[:-1]))
        held.append(table.of_sum(tuple((1, sizes[storage]) for storage in simulation.kept)))
        between.append(table.of_sum((changes[0][0], *((1, sizes[each]) for each in carried))))
    return Curve(tuple(curves), tuple(held), tuple(between))
