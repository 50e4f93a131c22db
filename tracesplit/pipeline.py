"""tracer -> rewrites -> costs -> partitioner -> reconstructor -> runtime."""

import contextlib
import dataclasses
import gc
from collections.abc import Iterator
from typing import Any

import torch

from tracesplit import fusion, progress, tracer
from tracesplit.errors import BudgetError, TraceError
from tracesplit.options import Options
from tracesplit.planning import Planner
from tracesplit.progress import Progress
from tracesplit.reconstructor import reconstruct
from tracesplit.runtime.step import Step, input_labels
from tracesplit.tracer import Call, Cotangents, Program


@contextlib.contextmanager
def _planning() -> Iterator[Progress]:
    was_enabled = gc.isenabled()
    gc.disable()  # Planning makes many small objects, and collections would double its time.
    try:
        with progress.shown() as shown:
            yield shown
    finally:
        if was_enabled:
            gc.enable()


def prepare(call: Call, options: Options, device: torch.device | None = None) -> Step:
    """Traces and plans a call. Nothing of it runs."""
    with _planning() as shown:
        planner = _measured(call, options, device, shown)
        try:
            return _step(planner, shown)
        except BudgetError as error:
            raise error.adding(_way_out(call, planner, device, shown)) from None


def replan(program: Program, cotangents: Cotangents, found: list[Any], options: Options) -> Step:
    """Plans a traced call for other cotangents."""
    with _planning() as shown:
        planner = Planner(program, cotangents, found, options)
        shown.stage = "measuring ops"
        planner.measure()
        return _step(planner, shown)


def _measured(
    call: Call, options: Options, device: torch.device | None, shown: Progress
) -> Planner:
    relearned: set[Any] = set()
    for _ in range(tracer.MOST_CORRECTIONS):
        shown.stage = progress.TRACING
        program = tracer.trace(call, device, options.outputs)
        found = objects_of(program, call)
        shown.stage = "measuring ops"
        planner = Planner(program, program.lineage.usual, found, options)
        # Other strides could have sent eager down another path, so the call is traced again.
        if not tracer.relearn(planner.measure(), planner.inputs, relearned):
            break
    return planner


def _step(planner: Planner, shown: Progress) -> Step:
    shown.stage = "searching for plans"
    choice = planner.choose()
    plan, model = choice.chosen
    passes = reconstruct(model, plan.schedule, input_labels(planner.program))
    if planner.options.executor == "inductor" and planner.has_data:
        shown.stage = "compiling kernels"
        fusion.require_compiler(planner.device)
        passes = fusion.fused(passes, plan.peak, planner.inputs, planner.device)
    return Step(planner.program, planner.cotangents, choice, passes)


def objects_of(program: Program, call: Call) -> list[Any]:
    found = program.guard.check(call)
    if isinstance(found, int):
        raise TraceError(
            f"The program's state changes by itself: {program.guard.reasons[found]} since it was "
            "traced a moment ago. Keep other threads from changing it during a call."
        )
    return found


def _way_out(call: Call, refused: Planner, device: torch.device | None, shown: Progress) -> str:
    """Names the options with which limits that were refused would be met."""
    options, scalars = refused.options, refused.program.scalar_fields
    changes: list[dict[str, Any]] = [{"outputs": scalars}] if scalars else []
    if options.exact:
        changes += [{"exact": False}, *({"exact": False, **each} for each in changes)]
    for change in changes:
        with contextlib.suppress(BudgetError):
            other = dataclasses.replace(refused.in_bytes(), **change)
            _measured(call, other, device, shown).choose()
            spelled = {**change, "outputs": list(scalars)} if "outputs" in change else change
            return f"It can be met with {' and '.join(f'{k}={v!r}' for k, v in spelled.items())}."
    return ""
