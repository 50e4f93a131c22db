"""Plans a backward after its forward has run, when the forward was planned for another one."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from tracesplit.ir import Value
from tracesplit.planner import planning
from tracesplit.planner.confirming import confirmed
from tracesplit.planner.resuming import BackwardPlanner, FinishedForward
from tracesplit.reconstructor import Passes, reconstruct
from tracesplit.tracer import LOCK, Backward, Cotangents


@dataclass(frozen=True, eq=False)
class Resumed:
    """A backward that starts from what a forward has kept."""

    passes: Passes
    backward: Backward
    peak: int
    next_order: "Resumer | None"
    """The planner for the gradients' own derivatives, under `create_graph`."""


class Resumer:
    """A cache of the unplanned backwards of one forward, which plans each kind once."""

    def __init__(self, forward: FinishedForward) -> None:
        self.forward = forward
        self.natural = forward.autograd.natural
        """The cotangents that `ones_like` would give."""
        self.known: dict[object, Resumed] = {}

    def backward(
        self,
        cotangents: Cotangents,
        leaves: Sequence[Tensor],
        kept: Mapping[Value, Tensor],
        create_graph: bool = False,
        taken: int = 0,
    ) -> Resumed:
        """Plans a backward beside `taken` bytes of gradients that earlier backwards have left.

        Raises `RecordingFailed`. The first result's peak includes what planning has taken.
        """
        forward, key = self.forward, (cotangents, frozenset(kept), create_graph, taken)
        if forward.limit is not None:
            forward = dataclasses.replace(forward, limit=forward.limit - taken)
        working_sets: list[int] = []

        def record(again: bool) -> BackwardPlanner:
            backward = forward.autograd.backward(cotangents, create_graph, again)
            return BackwardPlanner(forward, backward, leaves, kept, working_sets)

        with LOCK:
            if key in self.known:
                return self.known[key]
            with planning():
                planner = confirmed(record)
                plan, priced = chosen = planner.choose()
                passes = reconstruct(priced, plan.schedule, {})
            longer = forward.followed_by(planner.backward)
            next_order = Resumer(longer) if longer else None
            resumed = Resumed(passes, planner.backward, plan.peak, next_order)
            self.known[key] = resumed
        return dataclasses.replace(resumed, peak=max(resumed.peak, planner.planning_peak(chosen)))
