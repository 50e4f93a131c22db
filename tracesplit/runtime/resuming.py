"""An unplanned backward: from other outputs, with other strides, or of a higher order.

It is traced from the retained autograd graph, and planned to start from what forward has kept.
"""

import dataclasses
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tracesplit import costs, partitioner, rewrites
from tracesplit.choice import Candidate, Choice
from tracesplit.errors import TraceSplitError
from tracesplit.ir import Joint, Op, Value
from tracesplit.ir.printer import load, print_trace
from tracesplit.reconstructor import reconstruct
from tracesplit.rewrites.cleanup import reordered
from tracesplit.rewrites.reuse import with_reuse
from tracesplit.tracer import LOCK, MOST_CORRECTIONS, Backward, Cotangents, Graph, Program, relearn


@dataclass(frozen=True, eq=False)
class Resumed:
    run: Callable[..., Iterator[None]]
    needs: tuple[Value, ...]
    backward: Backward
    peak: int
    history: "History | None"
    """With `create_graph`: this backward as the end of a longer forward."""


@dataclass(frozen=True, eq=False)
class History:
    """Ops that have run, with their autograd graph. `joint` has no backward yet."""

    joint: Joint
    graph: Graph
    choice: Choice
    limit: int | None
    known: dict[object, Resumed] = field(default_factory=dict)

    @staticmethod
    def of(program: Program, choice: Choice) -> "History":
        made = {value for op in program.forward for value in op.defines}
        forms = tuple(form for form in choice.chosen.model.joint.forms if form.value in made)
        joint = program.joint(Backward((), (), (), (), None, ())).replace(forms=forms)
        return History(joint, program.lineage.graph, choice, choice.limit("peak"))

    def backward(
        self,
        cotangents: Cotangents,
        leaves: Sequence[Tensor],
        kept: Mapping[Value, Tensor],
        create_graph: bool = False,
    ) -> Resumed:
        key = cotangents, frozenset(kept), create_graph
        with LOCK:
            if key in self.known:
                return self.known[key]
            backward, taken = self._confirmed(cotangents, leaves, kept, create_graph)
            model = costs.resumed(costs.model_of(self._joined(backward, key[1])), kept)
            resumed = self.known[key] = self._plan(backward, model, key[1])
        problem = model.problem
        live = problem.incoming + sum(problem.sizes[s] for s in problem.resumed or ())
        return dataclasses.replace(resumed, peak=max(resumed.peak, live + taken))

    def _confirmed(
        self,
        cotangents: Cotangents,
        leaves: Sequence[Tensor],
        kept: Mapping[Value, Tensor],
        create_graph: bool,
    ) -> tuple[Backward, int]:
        """The backward with its real kernels' layouts, and the most bytes that measuring took.

        A wrong layout changes how later ops round, so even an op that may not fit is measured.
        """
        backward, taken = self.graph.backward(cotangents, create_graph), [0]
        relearned: set[Any] = set()
        for _ in range(MOST_CORRECTIONS if self.choice.options.exact else 0):
            joint = self._joined(backward, frozenset(kept))
            device = costs.device_of(joint)
            at_hand = {**kept, **dict(zip(backward.cotangents, leaves, strict=True))}
            new = costs.measure(joint.backward, at_hand, device, sys.maxsize)
            wrong = [op for op in joint.backward if costs.cost_of(op, device).layouts is False]
            taken += [_working_set(op, at_hand, device) for op in new]
            taken += [_working_set(op, {}, device) for op in wrong]
            try:
                if not relearn(wrong, at_hand, relearned):
                    break
                backward = self.graph.backward(cotangents, create_graph, again=True)
            except Exception as error:  # The user's own op or backward can raise anything.
                warnings.warn(
                    f"tracesplit: Gradients may round differently from eager's. {wrong[0].name} "
                    f"has other strides than its fake kernel, and tracing again raised {error!r}.",
                    stacklevel=2,
                )
                break
        return backward, max(taken)

    def _joined(self, backward: Backward, kept: frozenset[Value]) -> Joint:
        forms = tuple(form for form in self.joint.forms if form.packed in kept)
        made = {value for op in self.joint.forward for value in op.defines}
        joint = self.joint.replace(
            cotangents=backward.cotangents,
            backward=backward.ops,
            gradients=backward.gradients,
            reserve=(*(kept & made), *(form.value for form in forms)),
            forms=forms,
        )
        if not self.choice.options.exact:
            joint = rewrites.with_stable_ties(joint, kept=kept)
        return with_reuse(reordered(rewrites.simplify(joint))).replace(reserve=())

    def _plan(self, backward: Backward, model: costs.Model, kept: frozenset[Value]) -> Resumed:
        _check_possible(model, kept)
        limit = None if backward.graph else self.limit
        plan = partitioner.resume(model.problem, limit, _cuts_like(self.choice.chosen, model))
        passes = reconstruct(model, plan.schedule, {})
        run = load(print_trace(passes.backward), "backward")
        return Resumed(run, passes.saved, backward, plan.peak, self._extended(backward))

    def _extended(self, backward: Backward) -> "History | None":
        if backward.graph is None:
            return None
        joint = self.joint.replace(
            inputs=(*self.joint.inputs, *backward.cotangents),
            forward=(*self.joint.forward, *backward.ops),
            owners=((),) * len(backward.graph.targets),
        )
        return dataclasses.replace(self, joint=joint, graph=backward.graph, limit=None, known={})


def _working_set(op: Op, at_hand: Mapping[Value, Tensor], device: torch.device) -> int:
    return costs.footprint(op, at_hand) + costs.cost_of(op, device).workspace


def _cuts_like(planned: Candidate, model: costs.Model) -> dict[int, tuple[int, ...]]:
    """The cuts with which the model's backward rebuilds each value where the planned one does."""
    (order, boundary), problem = planned.plan.schedule, planned.model.problem
    marks = _landmarks(planned.model)
    moments = {mark: index for index, mark in _landmarks(model).items()}
    cuts: dict[int, tuple[int, ...]] = defaultdict(tuple)
    rebuilt: list[Value] = []
    for index in order[boundary:]:
        if not problem.boundary <= index < problem.length:
            rebuilt += planned.model.ops[index].defines
        elif rebuilt:
            if (moment := moments.get(marks[index])) is not None:
                for value in rebuilt:
                    if value in model.number:
                        cuts[model.number[value]] += (moment,)
            rebuilt = []
    return cuts


def _landmarks(model: costs.Model) -> dict[int, tuple[frozenset[Value], int]]:
    """Backwards of one forward share no ops, so an op is known by what it reads from forward."""
    made = {value for op in model.joint.forward for value in op.defines}
    earlier: Counter[frozenset[Value]] = Counter()
    marks = {}
    for index, op in enumerate(model.joint.backward, model.problem.boundary):
        reads = frozenset(made.intersection(op.reads))
        marks[index] = reads, earlier[reads]
        earlier[reads] += 1
    return marks


def _check_possible(model: costs.Model, kept: frozenset[Value]) -> None:
    problem, inputs = model.problem, set(model.joint.inputs)
    for index in range(problem.boundary, problem.length):
        for value in model.ops[index].reads:
            storage = model.number.get(value)
            if storage is None:
                is_lost = value in inputs and value not in kept
            else:
                is_lost = problem.producer[storage] < problem.boundary and not (
                    storage in problem.rebuildable or problem.survives(storage, index)
                )
            if is_lost:
                raise TraceSplitError(
                    f"This backward needs {value.name}, which forward did not keep and which "
                    "cannot be computed again. Call the function without tracesplit for it."
                )
