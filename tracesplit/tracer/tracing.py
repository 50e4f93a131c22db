"""Runs a callable once on hollow tensors, and builds a `Program` from what was seen.

The recorder sees the ops, and the observer sees the Python state. Forward and backward both run
under them. Then all changes to the state are undone, and the guard is written.
"""

import contextlib
import contextvars
import functools
import sys
from dataclasses import dataclass, field, replace

import torch

from tracesplit import compat, progress
from tracesplit.errors import (
    Irreversible,
    NotYet,
    RecordingFailed,
    TraceError,
    TraceSplitError,
    as_original_error,
)
from tracesplit.ir.modes import set_numeric_flags
from tracesplit.tracer import aliasing
from tracesplit.tracer.caches import CacheShims
from tracesplit.tracer.convention import Arguments, Branch, Convention, Effects, Returns
from tracesplit.tracer.interrupts import RestoredIfInterrupted
from tracesplit.tracer.lineage import lineage_of
from tracesplit.tracer.outputs import OutputCollector
from tracesplit.tracer.program import Program, forward_trace
from tracesplit.tracer.python import effects, fields, guards, paths, references
from tracesplit.tracer.python.calls import Call
from tracesplit.tracer.python.changing_numbers import NumberSymbols
from tracesplit.tracer.python.global_state import PRIORITIES, first_change, global_state
from tracesplit.tracer.python.guard_writer import GuardWriter
from tracesplit.tracer.python.late_reads import LateReadFinder
from tracesplit.tracer.python.observer import Observer
from tracesplit.tracer.python.origins import Origins
from tracesplit.tracer.python.profiling import can_borrow_hook, without_profiler
from tracesplit.tracer.python.snapshot import Snapshot
from tracesplit.tracer.recording import questions
from tracesplit.tracer.recording.inputs import Inputs, overrides_functions
from tracesplit.tracer.recording.interception import LOCK, intercepting
from tracesplit.tracer.recording.recorder import Recorder
from tracesplit.tracer.recording.storages import EagerMemory
from tracesplit.tracer.recording.trace_options import Shrink, TraceOptions
from tracesplit.tracer.recording.value_guards import ValueGuards
from tracesplit.tracer.symbols.table import SizeHistory, Symbols
from tracesplit.tracer.templates import TemplateEncoder

_FUNCTION_MODES = references.Probe(lambda: tuple(compat.function_modes()))


class _Reordered(TraceError):
    """On some GPUs, a process's first attention reorders the kernels. A second trace will pass."""


def trace(
    call: Call,
    options: TraceOptions | None = None,
    symbols: Symbols | None = None,
) -> Program:
    """Traces forward and backward, and leaves the arguments and all other state as they were."""
    if not can_borrow_hook():
        raise NotYet(
            "A profiler holds Python's profile hook, which tracing needs. Make the first calls "
            "before torch.profiler starts, or do without with_stack=True."
        )
    with LOCK, RestoredIfInterrupted():
        options, symbols = options or TraceOptions(), symbols or Symbols(SizeHistory())
        start = functools.partial(_Tracing, call, symbols, options)
        with contextlib.suppress(_Reordered):
            return without_profiler(start().run, call, options)
        return without_profiler(start().run, call, options)


@dataclass
class DryRun:
    """What tracing a forward has shown, as far as it got."""

    used: set[int] = field(default_factory=set)
    """The ids of the inputs that some op read."""
    weights: list[torch.nn.Module | torch.nn.Parameter] = field(default_factory=list)
    """The modules and parameters that the call can reach, with the outer ones first."""
    peak: int | None = None
    """The most memory that eager's forward would take. It is None if tracing has failed."""


def dry_run(
    call: Call,
    found: DryRun,
    shrink: Shrink | None = None,
    is_like_cuda: bool = False,
    device: torch.device | None = None,
) -> DryRun:
    """Fills in `found`, even if the call ends with an exception that is no `Exception`."""
    with LOCK, contextlib.suppress(TraceError), RestoredIfInterrupted():
        options = TraceOptions(
            may_go_live=True,
            shrink=shrink,
            device=device,
            is_like_cuda=is_like_cuda,
            has_gradients=torch.is_grad_enabled(),
        )
        tracing = _Tracing(call, Symbols(SizeHistory()), options)
        inputs = tracing.recorder.inputs.by_real
        try:
            if can_borrow_hook():
                without_profiler(tracing.dry_run, call, found)
        except Exception as error:  # The real call raises it again.
            if isinstance(error, Irreversible):
                raise TraceSplitError(str(error)) from error
        finally:
            read = {value for op in tracing.recorder.ops for value in op.reads}
            found.used.update(k for k, each in inputs.items() if not read.isdisjoint(each.values))
    return found


class _Tracing:
    """One run of the tracer. `forward` and `backward` leave their findings in attributes."""

    def __init__(self, call: Call, symbols: Symbols, options: TraceOptions) -> None:
        with compat.no_torch_function():
            self.snapshot = snapshot = Snapshot(call)
            if compat.function_mode_count():
                snapshot.hold(_FUNCTION_MODES, "the function modes")
        origins = Origins(lambda module: paths.module_paths(snapshot.find(module)))
        self.recorder = Recorder(Inputs(snapshot, options.device, symbols), origins, options)
        self.numbers = NumberSymbols(snapshot, symbols)
        self.observer = Observer(snapshot, self.recorder)
        self.caches = CacheShims(self.recorder, self.observer)
        self.recorder.on_new_state.append(self.caches.catch_up)
        self.exports = guards.Exports()
        self.backend_flags = compat.numeric_flags(False)

    def how_far(self) -> str:
        which = "backward" if self.recorder.origins.in_backward else "forward"
        return f"{len(self.recorder.ops):,} ops of {which}"

    def run(self, call: Call, options: TraceOptions) -> Program:
        progress.set_how_far(progress.TRACING, self.how_far)
        try:
            try:
                with intercepting(self.recorder):
                    contextvars.copy_context().run(self.forward, call, options)
                    self.backward()
            finally:
                try:  # Ctrl-C must not leave the user's objects half restored.
                    self.undo()
                except KeyboardInterrupt:
                    self.undo()
                    raise
            with compat.no_torch_function():
                return self.program()
        finally:
            self.close()

    def dry_run(self, call: Call, found: DryRun) -> None:
        self.recorder.origins.top = sys._getframe()
        self.recorder.memory = memory = EagerMemory(self.recorder.storages)
        try:
            with intercepting(self.recorder), self.observer.watching():
                contextvars.copy_context().run(call.run)
            found.peak = None if self.recorder.refusal else memory.peak
        finally:
            kinds = torch.nn.Module, torch.nn.Parameter
            things = (node.thing for node in self.snapshot.nodes)
            found.weights = [thing for thing in things if issubclass(type(thing), kinds)]
            self.undo()
            self.close()

    def close(self) -> None:
        """Lets go of all real tensors. The tracer's objects form cycles, and so are freed late."""
        self.recorder.on_new_state.clear()
        self.recorder.guards = ValueGuards()
        self.recorder.origins.close()
        self.snapshot.close()

    def undo(self) -> None:
        """Puts all state back. Raises if the program made a change that shows only afterwards."""
        self.observer.follower.close()
        with compat.no_torch_function():
            set_numeric_flags(self.backend_flags)
            self.caches.close()
            effects.undo(self.snapshot)
            self.observer.hidden_changes.undo_and_refuse(self.snapshot)

    def forward(self, call: Call, options: TraceOptions) -> None:
        """Runs the call, and describes its result and its effects while those are in place."""
        recorder, numbers = self.recorder, self.numbers
        recorder.on_new_state.append(numbers.catch_up)
        recorder.note_state()
        recorder.origins.top = sys._getframe()
        state, context = global_state(), contextvars.copy_context()
        with self.observer.watching():
            result = call.function(*numbers.args, **numbers.kwargs)
        recorder.on_new_state.remove(numbers.catch_up)
        checker = self.observer.checker
        if name := first_change(state, global_state()) or checker.changed_variable(context):
            problem = f"The program leaves {name} changed. Set it outside the call"
            recorder.refuse(problem, _Reordered if name == PRIORITIES else TraceError)
        with recorder.working():
            aliasing.check_borrowed(recorder)
            aliasing.check_written_arrays(recorder, self.snapshot)
            questions.about_shared_weights(recorder)
            self.changes = effects.changes(self.snapshot)
            checker.note_dropped(self.changes)
            made = [result, *(change.contents for change in self.changes)]
            questions.about_ids(recorder, self.snapshot, self.observer.identified.values(), made)
            self.counters = self.observer.follower.counters(self.changes)
            numbers.forget(self.counters)
            encoder = TemplateEncoder(self.snapshot, recorder.inputs, self.exports)
            result = fields.selected(result, options.outputs)
            loss = fields.loss_of(result) if options.only_loss else None
            self.scalar_fields = fields.scalars_among_others(result)
            self.result = encoder.encode(result)
            self.replays = [
                effects.replay_of(change, encoder.encode, self.exports, self.counters)
                for change in self.changes
            ]
            aliasing.check_aliases(recorder, encoder)
            recorder.borrowed.clear()
            self.escaping = encoder.tensors
            self.collector = OutputCollector(recorder, self.exports)
            with compat.no_transforms():
                tensors = [t if loss is None or t is loss else t.detach() for t in encoder.tensors]
                self.used = self.collector.collect(tensors)
                self.lineage, self.autograd, self.differentiable = lineage_of(self.collector)

    def backward(self) -> None:
        """Records the usual backward, and finds the Python state that it reads."""
        late = LateReadFinder(self.snapshot)
        self.observer.on_call = late.note
        with as_original_error(), self.observer.watching():
            try:
                self.autograd.backward(self.lineage.usual)
            except RecordingFailed:
                if any(y.is_visible and y.is_differentiable for y in self.collector.outputs):
                    raise
                # Only side effects have history, and eager fails only if they are differentiated.
                self.lineage = replace(self.lineage, usual=(None,) * len(self.lineage.usual))
            self.lineage.other_backward(self.autograd, self.lineage.usual)
        with self.recorder.working():
            if path := effects.first_difference(self.changes, effects.changes(self.snapshot)):
                self.recorder.refuse(
                    f"A backward changes {path}, which a trace cannot repeat. "
                    "Change it in forward, or in a hook on a parameter"
                )
            self.counters &= self.observer.follower.counters(self.changes)
            self.late_reads = late.places(self.exports)
            # A backward that is recorded after the guard may use these numbers in other ways.
            self.numbers.pin(late.reads, late.floats)
            ops = self.autograd.backward(self.lineage.usual).ops
            aliasing.check_late_tensors(self.recorder, ops, late.tensors)
            if self.autograd.stateful and self.recorder.may_go_live:
                self.recorder.refuse(
                    f"{self.autograd.stateful[0]} changes what its ctx holds, so a second backward "
                    "would differ from the first. Keep that state outside the ctx"
                )
            encoder = TemplateEncoder(self.snapshot, self.recorder.inputs, self.exports)
            self.checks = self.caches.checks(encoder, self.escaping)
            self.observer.on_call = None

    def program(self) -> Program:
        recorder, convention = self.recorder, self.convention()
        forward = forward_trace(recorder, convention)
        recorder.inputs.close()
        recorder.symbols.has_guard = True
        regions = [recorder.ops[each.start : each.stop] for each in recorder.checkpoints]
        made = tuple(frozenset(value for op in ops for value in op.defines) for ops in regions)
        kept = frozenset(recorder.kept_by_live)
        modules_at = recorder.origins.modules_at.get
        return Program(forward, convention, self.autograd, recorder.symbols, kept, made, modules_at)

    def convention(self) -> Convention:
        recorder, exports, collector = self.recorder, self.exports, self.collector
        inputs = list(recorder.inputs.by_real.values())
        arguments = Arguments.of(
            recorder.inputs, self.differentiable, self.autograd.targets, exports
        )
        changes = Effects(
            replays=tuple(self.replays),
            sites=tuple((part.kind, exports.of(part)) for part, _ in self.changes),
            mutated=frozenset(collector.mutated),
            updates=tuple(collector.updates),
            flags=tuple(
                (exports.of(each.node), each.stand_in.requires_grad)
                for each in inputs
                if each.stand_in.is_leaf
                and each.stand_in.requires_grad != each.node.thing.requires_grad
            ),
        )
        # The guard returns the exports, so it is written after the last one has been added.
        read = {each.node: each.offset_matters for each in inputs}
        layouts = {each.node: each.layout for each in inputs if each.is_plain}
        numbers, counters, symbols = self.numbers.places, self.counters, recorder.symbols
        writer = GuardWriter(
            self.snapshot,
            exports,
            symbols,
            read,
            layouts,
            numbers,
            counters,
            self.observer.hooks.may_grow,
        )
        return Convention(
            writer.write(recorder.inputs.questions, self.checks, has_effects=bool(self.replays)),
            tuple(
                Branch(op.modes.expects.text, op.origin) for op in recorder.ops if op.modes.expects
            ),
            arguments,
            Returns(tuple(collector.outputs), tuple(self.used), self.result, self.scalar_fields),
            changes,
            self.lineage,
            recorder.default_dtype,
            self.late_reads,
            compat.settings(),
            frozenset(value for each in inputs if each.is_viewed for value in each.values),
            frozenset(value for each in inputs if each.is_operand for value in each.values),
            any(overrides_functions(type(each.node.thing)) for each in inputs),
        )
