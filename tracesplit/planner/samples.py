"""Further versions of a trace whose chunks cannot be smaller, as when each is one whole image.

Convolutions can then work tile by tile, and the body of the loop over the chunks can be planned as
a step of its own, in which the partitioner drops and reruns values.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from tracesplit import costs, partitioner, rewrites
from tracesplit.ir import Joint, Op
from tracesplit.ir.dataflow import producers
from tracesplit.ir.loops import Loop, Sweep, unrolled
from tracesplit.ir.resizing import Resizer
from tracesplit.kernels.traits import traits_of
from tracesplit.reconstructor import written


def finer(versions: Sequence[Joint], settled: Resizer) -> Iterator[Joint]:
    """Yields such versions. `versions` are the recorded trace, and then its chunked ones."""
    whole = versions[0]
    tiled = whole.replace(
        forward=rewrites.tiled(whole.forward), backward=rewrites.tiled(whole.backward)
    )
    if tiled.ops != whole.ops:
        yield tiled
    looped = [each for each in versions[1:] if any(map(_convolves, each.ops))]
    if looped:
        smallest = min(looped, key=lambda each: costs.price(settled(each)).problem.floor)
        yield _with_bodies(smallest, lambda ops: _rescheduled(ops, settled, 0.5))
        yield _with_bodies(smallest, lambda ops: _rescheduled(rewrites.tiled(ops), settled, 0))


def _convolves(op: Op) -> bool:
    return isinstance(op.target, Loop) and any(
        traits_of(each.target).is_convolution for each in unrolled([op])
    )


def _with_bodies(joint: Joint, change: Callable[[Sequence[Op]], tuple[Op, ...]]) -> Joint:
    def changed(op: Op) -> Op:
        if not isinstance(loop := op.target, Loop) or not _convolves(op):
            return op
        sweeps = tuple(Sweep(count, change(ops)) for count, ops in loop.sweeps)
        return op.replace(target=dataclasses.replace(loop, sweeps=sweeps))

    return joint.replace(
        forward=tuple(map(changed, joint.forward)), backward=tuple(map(changed, joint.backward))
    )


def _rescheduled(ops: Sequence[Op], settled: Resizer, share: float) -> tuple[Op, ...]:
    """Returns the ops with reruns that bring their peak down to a share, or as low as it goes."""
    made = producers(ops)
    inputs = tuple(dict.fromkeys(value for op in ops for value in op.reads if value not in made))
    is_late = (traits_of(op.target).is_backward for op in ops)
    boundary = next((position for position, flag in enumerate(is_late) if flag), len(ops))
    body = Joint(
        inputs, tuple(ops[:boundary]), (), (), tuple(ops[boundary:]), (), (), frozenset(inputs)
    )
    body = rewrites.tighten(body)
    problem = costs.price(settled(body)).problem
    eager = partitioner.eager_plan(problem)
    plan = partitioner.best_plan(problem, int(share * eager.peak)) or eager
    return written(costs.price(body), plan.schedule)
