"""The versions of a `train_step`'s trace: one for each way in which the optimizer may run."""

import itertools
from collections.abc import Iterable

from torch import Tensor

from tracesplit import compat
from tracesplit.ir import Joint, Stepping
from tracesplit.ir.layouts import span_of
from tracesplit.kernels.traits import traits_of
from tracesplit.options import Training, Way
from tracesplit.tracer import Bound, Program


def steppings(training: Training, joint: Joint, program: Program, bound: Bound) -> list[Stepping]:
    """Returns the way that keeps all gradients, and then the one that frees them, if it is safe."""
    kept = Stepping(training.norms, training.least_workspace)
    arguments, is_twice = program.convention.arguments, training.early_way is Way.IN_SECOND_BACKWARD
    sources = [bound[each.position] for each in arguments.differentiable]
    # An argument's own history may lead to the same parameters, and is not planned.
    are_leaves = all(source.is_leaf for source in sources)
    if training.early_way is None or training.is_early_last_resort or not are_leaves:
        return [kept]
    if is_twice and not _can_repeat_backward(joint, sources):
        return [kept]
    shared = _overlapping(arguments.tensors(bound).values())
    early = {
        slot: training.workspaces[id(source)]
        for slot, source in enumerate(sources)
        if joint.gradients[slot] and id(source) in training.workspaces and id(source) not in shared
    }
    order = tuple(dict.fromkeys((*program.autograd.arrivals, *range(len(sources)))))
    late = frozenset(shared & training.workspaces.keys())
    freeing = Stepping(
        overhead=training.norms + training.batch,
        after_backward=max((training.workspaces[key] for key in late), default=0),
        early=tuple(early.items()),
        late=late,
        order=order,
        backwards=2 if is_twice else 1,
    )
    return [kept, freeing] if early else [kept]


def way_of(joint: Joint) -> Way:
    if joint.stepping is None or not joint.stepping.early:
        return Way.AFTER_BACKWARD
    return Way.IN_BACKWARD if joint.stepping.backwards == 1 else Way.IN_SECOND_BACKWARD


def _can_repeat_backward(joint: Joint, sources: list[Tensor]) -> bool:
    """Returns whether a second backward gives the same gradients, and repeats no effect."""
    return not any(any(compat.gradient_hooks(each)) for each in sources) and not any(
        op.generator is not None
        or op.modes.awaited
        or (op.pinned and traits_of(op.target).is_custom)
        for op in joint.backward
    )


def _overlapping(tensors: Iterable[Tensor]) -> set[int]:
    """Returns the ids of the inputs that share memory, since stepping one changes another."""
    spans = sorted((compat.address(each), span_of(each), id(each)) for each in tensors)
    ends = itertools.accumulate(((start + size, key) for start, size, key in spans), max)
    pairs = zip(ends, spans[1:], strict=False)
    return {k for (end, one), (start, _, other) in pairs if 0 < start < end for k in (one, other)}
