"""The stages of an estimate: trace, count what stays on the device, and plan in four ways."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from tracesplit import progress, tracer
from tracesplit.errors import as_original_error
from tracesplit.estimating import wording
from tracesplit.estimating.contexts import Context, LongestContexts
from tracesplit.estimating.devices import Target
from tracesplit.estimating.plans import Found, RoughPlanner
from tracesplit.estimating.results import Estimate, Row
from tracesplit.kernels.devices import CPU, is_accelerator
from tracesplit.kernels.traits import traits_of
from tracesplit.options import Options, Training
from tracesplit.planner import planning
from tracesplit.tracer import Call, Program, SizeHistory
from tracesplit.tracer.python import fields
from tracesplit.tracer.symbols.table import Symbols
from tracesplit.training import inventory
from tracesplit.training.optimizers import parameters_of
from tracesplit.training.sizes import OptimizerSizes, bytes_by_device

_HOST = 64 * 2**30
"""The host memory for offloading, unless the options name it."""


class Question(NamedTuple):
    call: Call
    target: Target
    optimizer: Optimizer | None
    clips: bool
    options: Options
    given: dict[str, Any]
    """The options as the user spelled them, for the line of code."""
    context: Context | None = None
    """The command line gives a context, to get the longest one that would fit."""


class _Held(NamedTuple):
    """The bytes that are on the device throughout, but that no budget counts."""

    arguments: int
    closed_over: int
    """The tensors that are neither arguments, nor parameters or buffers."""


def estimated(question: Question) -> Estimate:
    target, host = question.target, question.options.offload or _HOST
    with torch.inference_mode(False), as_original_error(), planning(progress.TRACING):
        weights = inventory.weights_of(question.call, target.is_cuda)
        program = _traced(question, weights)
        _check_optimizer(question, program)
        progress.set_stage(progress.SEARCHING)
        training, held = _training(question, weights), _held(question, program, weights)
        resident = training.resident + held.closed_over
        room = target.room(resident + held.arguments)
        options = dataclasses.replace(question.options, training=training, offload=host)
        planner = RoughPlanner(program, question.call, target, options, room)
        contexts = LongestContexts.of(planner, question.context)
        rows = tuple(_rows(question, planner, training, held.closed_over, contexts))
    first = next((row for row in rows[1:] if row.fits), None)
    code = wording.code(first, question.call.function, question.optimizer) if first else ""
    assumptions = wording.assumptions(target, resident + room, host, question.clips)
    if target.is_cuda and any(traits_of(op.target).is_convolution for op in planner.joint.forward):
        assumptions += (wording.CONVOLUTIONS,)
    if contexts and rows[-1].longest_context == contexts.last_valid:
        assumptions += (wording.OTHER_PATH.format(contexts.last_valid),)
    return Estimate(rows, target.device.type, target.memory, resident + room, assumptions, code)


def _traced(question: Question, weights: Sequence[Any]) -> Program:
    """Meta tensors count as being where the real ones are, so that the two can be mixed."""
    modules = (each for each in weights if isinstance(each, nn.Module))
    devices = (weight.device for each in modules for weight in each.parameters())
    options = tracer.TraceOptions(
        question.options.outputs,
        needs_trace=True,
        only_loss=question.optimizer is not None,
        device=next(filter(is_accelerator, devices), CPU),
        is_like_cuda=question.target.is_cuda,
    )
    if (context := question.context) is not None:
        # A size becomes a symbol if an earlier call had another. Not every model can take one.
        symbols = Symbols(SizeHistory([{context.source: context.tokens + 1}]))
        with contextlib.suppress(Exception):
            program = tracer.trace(question.call, options, symbols)
            if not symbols.pins():
                return program
    return tracer.trace(question.call, options)


def _check_optimizer(question: Question, program: Program) -> None:
    if question.optimizer is None:
        return
    read = program.convention.arguments.tensors(program.convention.bind(question.call)).values()
    if set(read).isdisjoint(parameters_of(question.optimizer)):
        raise ValueError(
            "The step uses none of the optimizer's parameters. If the model was copied or moved "
            "to the meta device, build the optimizer after that."
        )


def _training(question: Question, weights: Sequence[Any]) -> Training:
    device = question.target.device
    if question.optimizer is not None:
        sizes = OptimizerSizes(question.optimizer, question.clips, device)
        return inventory.take(weights, sizes).training
    held = bytes_by_device(inventory.tensors_of(weights), device)[device]
    return Training(held, 0, {}, 0, 0, 0, 0, early_way=None)


def _held(question: Question, program: Program, weights: Sequence[Any]) -> _Held:
    call, convention, device = question.call, program.convention, question.target.device
    counted = inventory.tensors_of(weights)
    counted += parameters_of(question.optimizer) if question.optimizer else []
    arguments = fields.arguments_in(call.args, call.kwargs)
    with_arguments = [*counted, *arguments]
    every = [*with_arguments, *convention.arguments.tensors(convention.bind(call)).values()]
    least, more, most = (
        bytes_by_device(e, device)[device] for e in (counted, with_arguments, every)
    )
    return _Held(more - least, most - more)


def _rows(
    question: Question,
    planner: RoughPlanner,
    training: Training,
    closed_over: int,
    contexts: LongestContexts | None,
) -> Iterator[Row]:
    """Each row after eager's may take the plans of the row before it."""
    limit = planner.room + (training.resident if question.optimizer else 0)
    longest = 0

    def row(name: str, plans: list[Found], **options: Any) -> Row:
        nonlocal longest
        chosen, fits = planner.choose(plans)
        peak, gradients = chosen.plan.peak, chosen.gradients_at_peak()
        longest = max(longest, contexts.among(plans)) if contexts else 0
        options = {"budget": wording.spelled(limit, planner.room), **question.given, **options}
        return Row(
            name,
            weight_bytes=training.parameters + closed_over,
            state_bytes=training.state,
            gradient_bytes=gradients,
            activation_bytes=peak - gradients,
            total_bytes=training.resident + closed_over + peak,
            relative_time=chosen.plan.time / planner.base_time,
            fits=fits,
            options=None if name == "eager" else options,
            longest_context=longest if contexts else None,
        )

    yield row("eager", [planner.eager])
    exact, chunked = planner.exact_and_chunked()
    yield row("exact", exact)
    yield row("chunked", found := exact + chunked, exact=False)
    if question.target.is_cuda:
        host = wording.spelled(planner.options.offload, planner.options.offload)
        yield row("offloaded", found + planner.offloaded(found), exact=False, offload=host)
    else:
        yield row("offloaded", found, exact=False)
