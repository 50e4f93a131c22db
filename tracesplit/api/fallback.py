"""`mode="auto"`: which calls that miss the cache run live, and which are traced."""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property
from typing import Any, Protocol

from torch import Tensor

from tracesplit import _torch, costs, partitioner
from tracesplit._torch import pytree
from tracesplit.options import Options
from tracesplit.planner import Choice
from tracesplit.tracer import Call, Program

_MOST_UNUSED = 4
"""With this many traces that no later call has used, the next miss runs live."""
_MARGIN = 1.2
"""A live call cannot reuse buffers, and chooses without seeing ahead."""


def kind_of(call: Call) -> tuple[Any, ...]:
    """Calls of one kind are taken to meet the same refusal."""
    args, kwargs, function = call
    given = frozenset(name for name, item in kwargs.items() if item is not None)
    return len(args), given, getattr(getattr(function, "__self__", function), "training", None)


def size_of(call: Call) -> int:
    with _torch.no_torch_function():
        leaves = pytree.tree_leaves(call[:2])
        return max(sum(leaf.numel() for leaf in leaves if isinstance(leaf, Tensor)), 1)


class LiveOutlook:
    """What a trace says about running such a call live."""

    def __init__(self, program: Program, choice: Choice, call: Call) -> None:
        self.kept, self.choice, self.size = program.kept_by_live, choice, size_of(call)

    @cached_property
    def floor(self) -> int:
        """The smallest peak without a trace's rewrites, and with all that it would keep."""
        choice, inside = self.choice, self.kept
        priced = costs.with_overrides(choice.eager.priced, choice.options.save, ())
        opaque = {priced.number[value] for value in inside if value in priced.number}
        problem = priced.problem.pinning(lambda task: not opaque.isdisjoint(task.writes))
        return (partitioner.best_plan(problem, 0) or choice.eager.plan).peak

    def fits(self, options: Options, size: int) -> bool:
        choice, budget = self.choice, options.budget
        if (options.saved_budget is not None or options.shared) and self.kept:
            return False
        if budget is None or budget == "min":
            is_free = budget is None and options.shared is None
            return is_free or (options.shared is not None and options.exact) or _is_whole(choice)
        eager = choice.eager.plan.peak
        if isinstance(budget, Fraction):
            return budget >= 1 or self.floor * _MARGIN <= budget * eager
        growth = _MARGIN * max(size / self.size, 1) ** 2  # As attention grows with a length.
        return eager * growth <= budget or self.floor * growth <= budget


def _is_whole(choice: Choice) -> bool:
    return choice.options.shared is None and choice.chosen.priced is choice.versions[0]


class Traced(Protocol):
    uses: int
    outlook: LiveOutlook


class Fallback:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.refused: dict[tuple[Any, ...], str] = {}
        """By kind of call, why it cannot be traced."""
        self.erratic: dict[tuple[Any, ...], str] = {}
        """Kinds whose branches keep changing. Trying their traces would waste part of a forward."""
        self.too_large: float = math.inf
        """The size of a call that ran live by choice, and did not fit."""
        self.latest_choice: float = math.inf
        self.refusals = 0

    def note_refusals(self, count: int) -> None:
        """Of live calls so far. The latest may have been refused in its backward."""
        if count > self.refusals:
            self.refusals, self.too_large = count, min(self.too_large, self.latest_choice)
            self.erratic.clear()

    def prefers_live(self, call: Call, traces: Sequence[Traced], is_full: bool) -> bool:
        """For a call that no trace fits."""
        if not is_full and sum(trace.uses <= 1 for trace in traces) < _MOST_UNUSED:
            return False
        size = size_of(call)
        largest = max(reversed(traces), key=lambda trace: trace.outlook.size)
        return size < self.too_large and largest.outlook.fits(self.options, size)


def warning(cause: str, options: Options) -> str:
    gains = ["skip your Python", "reuse buffers", "refuse a budget before the step"]
    gains += [] if options.exact else ["chunk large values"]
    gains += ["fuse kernels"] if options.executor == "inductor" else []
    gains += [] if options.has_limit else ["save memory with no budget given"]
    return (
        f"This call runs live, with eager's results. {cause} A trace would "
        f'{", ".join(gains[:-1])} and {gains[-1]}. Pass mode="live" to silence this.'
    )
