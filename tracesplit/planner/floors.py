"""The options that would lower a step's smallest peak. Ops that have not run are estimated."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from tracesplit import costs, partitioner, rewrites
from tracesplit.ir import Joint
from tracesplit.ir.resizing import Resizer
from tracesplit.kernels import devices_of, offloading
from tracesplit.limits import format_bytes
from tracesplit.options import Options
from tracesplit.partitioner import Problem
from tracesplit.partitioner.frontier import SLOWEST
from tracesplit.planner.choice import Choice
from tracesplit.planner.samples import finer

_WORTH_IT = 0.95
_FINEST = 3


def lower_floors(
    choice: Choice, scalars: Sequence[str], limit: float = math.inf
) -> Iterator[tuple[dict[str, Any], int]]:
    """Yields options and their smallest peak, each below the last. `scalars` name the loss.

    It yields nothing if the gradients alone pass the `limit`.
    """
    joint = choice.eager.priced.joint.replace(stepping=choice.versions[-1].joint.stepping)
    are_kept = not (joint.stepping and joint.stepping.early)
    if are_kept and sum(value.nbytes for value in set(joint.gradient_values)) > limit:
        return
    joint = joint.replace(backward=tuple(op.replace(reuse=None) for op in joint.backward))
    alone = joint.replace(outputs=tuple(v for v in joint.outputs if not v.layout.shape))
    is_exact, best = choice.options.exact, choice.smallest.plan.peak
    best = min(best, choice.chosen.plan.peak) if limit == math.inf else best
    changes: list[dict[str, Any]] = [{"outputs": list(scalars)}] if scalars else []
    changes += [{"exact": False, **(changes[0] if changes else {})}] if is_exact else []
    can_offload = any(map(offloading.has_own_memory, devices_of(joint.ops)))
    if can_offload:  # Offloading keeps every bit, so an error names it first.
        more = [{"offload": math.inf}, *(each | {"offload": math.inf} for each in changes[-1:])]
        changes = [more[0], *changes, *more[1:]]
    for change in changes:
        options = dataclasses.replace(choice.options, **change)
        peak, host = _smallest(alone if "outputs" in change else joint, options)
        if "offload" in change:
            change = change | {"offload": f"{math.ceil(host / 2**20)}MiB"}
        is_new = "offload" not in change or host > choice.options.offload
        if is_new and (peak < _WORTH_IT * best or peak <= limit < best):
            best = peak
            yield change, peak


def described_floor(options: dict[str, Any], peak: int) -> str:
    spelled = " and ".join(f"{name}={value!r}" for name, value in options.items())
    return f"With {spelled} the smallest peak would be about {format_bytes(peak)}."


def _smallest(joint: Joint, options: Options) -> tuple[int, int]:
    """Returns the smallest peak, and the host memory that it takes.

    It tries only the finest versions, and only a few policies on a long step, to be quick.
    """

    def problem_of(version: Joint) -> Problem:
        priced = costs.price(rewrites.with_host_forms(rewrites.tighten(version), options.offload))
        return costs.with_overrides(priced, options.save, options.recompute).problem

    whole = rewrites.simplify(joint)
    problems = [problem_of(whole)]
    slowest = SLOWEST * problems[0].nominal_base_time  # The chunks have not been timed.

    def quick_enough(versions: Iterable[Joint]) -> Iterator[tuple[Joint, Problem]]:
        priced = ((each, problem_of(each)) for each in versions)
        return (pair for pair in priced if pair[1].nominal_base_time <= slowest)

    if not options.exact:
        finest = dict(islice(quick_enough(reversed(rewrites.chunked(whole, ()))), _FINEST))
        finest.update(quick_enough(finer([whole, *finest], Resizer(()))))
        problems += finest.values()
    lowest, *others = sorted(problems, key=lambda problem: problem.floor)
    peak = _least_peak(lowest)
    return min([peak, *(_least_peak(each) for each in others[:1] if 2 * each.floor < peak[0])])


def _least_peak(problem: Problem) -> tuple[int, int]:
    plans = partitioner.rough_plans(problem, 0)
    return min((plan.peak, sum(problem.parked_by(plan.schedule))) for plan in plans)
