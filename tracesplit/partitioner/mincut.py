"""Finds what to hold at one point of a step, for the least rerun time + price x bytes held.

The problem is a min-cut. Nodes on the sink's side are needed after that point. A storage there is
either held, which cuts the arc from its producer, or computed again, which cuts the arc from the
source to its producer.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import networkx as nx
from networkx.algorithms.flow import boykov_kolmogorov, build_residual_network

from tracesplit.partitioner.problem import Problem

_SOURCE, _SINK = -1, -2
_TICKS_PER_SECOND = 1e12  # Flows on floats go wrong by rounding, so capacities are integers.

_Arc = tuple[int, int, int | None]
"""An arc's tail, head and capacity, which is None if it may not be cut."""


class Cut(NamedTuple):
    value: float
    """The rerun time + price x bytes held."""
    saved: frozenset[int]
    packed: frozenset[int]


def min_cut(
    problem: Problem,
    block: range,
    later_readers: dict[int, Sequence[int]],
    price: float,
    free: Collection[int] = (),
    required: Collection[int] = (),
) -> Cut:
    """Returns the best cut through the tasks of `block`, whose own inputs cost nothing.

    `later_readers` lists, for each storage, the tasks that read it after the point of the cut.
    `required` storages are held whole, and `free` ones are held at no cost.
    """
    nodes: dict[tuple[str, int], int] = {}
    arcs: list[_Arc] = []

    def node(kind: str, number: int) -> int:
        return nodes.setdefault((kind, number), len(nodes))

    def arc(tail: int, head: int, seconds: float | None = None) -> None:
        arcs.append((tail, head, None if seconds is None else int(seconds * _TICKS_PER_SECOND)))

    def read(storage: int, reader: int, head: int) -> None:
        if storage not in free and storage not in required and problem.producer[storage] in block:
            packing = problem.packing_of.get(storage)
            arc(node("form" if packing and packing.serves(reader) else "whole", storage), head)

    for index in block:
        task = problem.tasks[index]
        rerun = node("task", index)
        can_rerun = task.rerunnable and index < problem.boundary
        arc(_SOURCE, rerun, task.time if can_rerun else None)
        for storage in task.reads:
            read(storage, index, rerun)
        for storage in task.writes:
            whole = node("whole", storage)
            cost = None if storage in problem.volatile else price * problem.sizes[storage]
            arc(rerun, whole, cost)
            if packing := problem.packing_of.get(storage):
                time = problem.tasks[packing.pack].time + problem.tasks[packing.unpack].time
                arc(whole, node("form", storage), time + price * problem.sizes[packing.packed])
            for reader in later_readers.get(storage, ()):
                read(storage, reader, _SINK)

    ticks, needed = _solve(arcs)
    wanted = {key for key, number in nodes.items() if number in needed}
    whole_storages = {number for kind, number in wanted if kind == "whole"}
    saved = {s for s in whole_storages if ("task", problem.producer[s]) not in wanted}
    packed = {number for kind, number in wanted if kind == "form"} - whole_storages
    return Cut(ticks / _TICKS_PER_SECOND, frozenset(saved), frozenset(packed))


def _solve(arcs: list[_Arc]) -> tuple[int, set[int]]:
    """Returns the capacity of the minimum cut, and the nodes on its sink's side."""
    graph: nx.DiGraph[int] = nx.DiGraph()
    graph.add_nodes_from((_SOURCE, _SINK))
    unbounded = sum(capacity or 0 for _, _, capacity in arcs) + 1
    for tail, head, capacity in arcs:
        graph.add_edge(tail, head, capacity=unbounded if capacity is None else capacity)
    residual = build_residual_network(graph, "capacity")
    options: dict[str, Any] = {"flow_func": boykov_kolmogorov, "residual": residual}
    value, (_, sink_side) = nx.minimum_cut(graph, _SOURCE, _SINK, **options)
    # Graphs refer to themselves, and the collector is off while planning.
    graph.clear()
    residual.clear()
    return int(value), sink_side


def readers_from(problem: Problem, start: int) -> dict[int, Sequence[int]]:
    """Maps each storage to the tasks from index `start` on that read it."""
    readers: dict[int, list[int]] = {}
    for index in range(start, problem.length):
        for storage in problem.tasks[index].reads:
            readers.setdefault(storage, []).append(index)
    return dict(readers)


def prices(problem: Problem, count: int) -> list[float]:
    """Returns prices in seconds per byte, spaced geometrically over the range where reruns pay."""
    ratios = sorted(
        (task.time / size, size)
        for task in problem.tasks[: problem.boundary]
        if (size := sum(problem.sizes[s] for s in task.writes)) and task.time
    )
    if not ratios:
        return []
    largest = max(size for _, size in ratios)
    relevant = [ratio for ratio, size in ratios if size * 64 >= largest]
    low, high = relevant[len(relevant) // 8] * 1.5, relevant[-1] * 4
    return [low * (high / low) ** (step / (count - 1)) for step in range(count)]
