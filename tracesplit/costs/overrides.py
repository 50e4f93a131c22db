"""The options `save` and `recompute`, as changes to the partitioner's problem."""

import fnmatch
import functools
from collections.abc import Sequence
from typing import Any

from tracesplit.costs.pricing import PricedTrace
from tracesplit.ir import Op


def with_overrides(
    priced: PricedTrace, save: Sequence[Any], recompute: Sequence[Any]
) -> PricedTrace:
    """Forbids reruns of the ops that match `save`, and forces those that match `recompute`.

    An op that matches both is saved.
    """
    if not save and not recompute:
        return priced
    problem, forward = priced.problem, priced.joint.forward
    saved = {i for i, op in enumerate(forward) if any(matches(op, each) for each in save)}
    rerun = {i for i, op in enumerate(forward) if any(matches(op, each) for each in recompute)}
    tasks = [
        task._replace(
            rerunnable=task.rerunnable and i not in saved,
            reads_unsaved=task.reads_unsaved and not rerun,
        )
        for i, task in enumerate(problem.tasks)
    ]
    priced = priced.with_problem(tasks=tuple(tasks))
    dropped = {s for i in rerun for s in tasks[i].writes} & priced.problem.rebuildable
    return priced.with_problem(volatile=problem.volatile | dropped)


def overridden(op: Op, save: Sequence[Any], recompute: Sequence[Any]) -> bool:
    return any(matches(op, each) for each in (*save, *recompute))


def check_patterns(ops: Sequence[Op], option: str, patterns: Sequence[Any]) -> None:
    for pattern in patterns:
        if not any(matches(op, pattern) for op in ops):
            modules = [path for path in dict.fromkeys(op.origin.module for op in ops) if path]
            names = sorted({op.name.rpartition(".")[0] for op in ops} - {""})
            raise ValueError(
                f"{option}: {pattern!r} matches nothing in the call. "
                f"Its modules include {modules[:6]}, and its ops are {names}."
            )


def matches(op: Op, pattern: Any) -> bool:
    if isinstance(pattern, str):
        paths = op.origin.module, op.origin.submodule
        return any(_matches_text(path, op.name, pattern) for path in paths)
    target = getattr(op.target, "__wrapped__", op.target)
    return pattern is target or pattern is getattr(target, "overloadpacket", None)


@functools.lru_cache(maxsize=65536)
def _matches_text(module: str, op_name: str, pattern: str) -> bool:
    """Matches an op's name or a module's path. A module's pattern covers its submodules."""
    if pattern.startswith("aten."):
        return any(fnmatch.fnmatchcase(n, pattern) for n in (op_name, op_name.rpartition(".")[0]))
    parts = module.split(".")
    paths = [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
    return any(fnmatch.fnmatchcase(path, pattern) for path in paths)
