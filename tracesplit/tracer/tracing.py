"""Runs a callable once on hollow tensors, and gathers what the tracer's parts have seen."""

import contextlib
import contextvars
import sys
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any

import torch

from tracesplit import _torch
from tracesplit.errors import (
    Irreversible,
    NotYet,
    RecordingFailed,
    TraceError,
    TraceSplitError,
    as_original_error,
)
from tracesplit.ir import Joint, Op
from tracesplit.ir.interpreter import needed_for
from tracesplit.ir.modes import set_switches
from tracesplit.tracer import arrays, fields, questions, wrappers
from tracesplit.tracer.brief import Brief
from tracesplit.tracer.changing_integers import Integers
from tracesplit.tracer.convention import (
    Argument,
    Arguments,
    Branch,
    Convention,
    Effects,
    GeneratorArgument,
    Returns,
)
from tracesplit.tracer.hollow import Hollow
from tracesplit.tracer.inputs import Input, Inputs
from tracesplit.tracer.interception import LOCK, intercepting
from tracesplit.tracer.late_reads import LateReads
from tracesplit.tracer.lineage import lineage_of
from tracesplit.tracer.observer import Observer
from tracesplit.tracer.origins import Origins
from tracesplit.tracer.outputs import Boundary
from tracesplit.tracer.profiling import can_borrow, without_profiler
from tracesplit.tracer.program import Program
from tracesplit.tracer.recorder import Recorder
from tracesplit.tracer.state import effects, guards, objects
from tracesplit.tracer.state.snapshot import Snapshot
from tracesplit.tracer.switches import ambient, first_change
from tracesplit.tracer.symbols.table import History, Symbols
from tracesplit.tracer.templates import Encoder
from tracesplit.tracer.value_guards import ValueGuards

Call = tuple[tuple[Any, ...], dict[str, Any], Callable[..., Any]]
"""The arguments, the keyword arguments and the function."""

_FUNCTION_MODES = objects.Probe(lambda: tuple(_torch.function_modes()))


def trace(
    call: Call,
    device: torch.device | None = None,
    brief: Brief | None = None,
    symbols: Symbols | None = None,
) -> Program:
    """Traces forward and backward. The arguments and all other state are left as they were.

    Tensors on the meta device count as being on `device`.
    """
    if not can_borrow():
        raise NotYet(
            "A profiler holds Python's profile hook, which tracing needs. Make the first calls "
            "before torch.profiler starts, or do without with_stack=True."
        )
    with LOCK:
        brief = brief or Brief()
        tracing = _Tracing(call, device, symbols or Symbols(History()), brief)
        return without_profiler(tracing.run, call, brief.outputs)


def rehearse(call: Call, used: set[int]) -> None:
    """Traces as far as it can, and adds to `used` the id of each input that an op has read."""
    with LOCK, contextlib.suppress(TraceError):
        tracing = _Tracing(call, None, Symbols(History()), Brief(may_go_live=True))
        inputs = tracing.recorder.inputs.by_real
        try:
            if can_borrow():
                without_profiler(tracing.rehearse, call)
        except Exception as error:  # The real call raises it again.
            if isinstance(error, Irreversible):
                raise TraceSplitError(str(error)) from error
        finally:
            read = {value for op in tracing.recorder.ops for value in op.reads}
            used.update(key for key, each in inputs.items() if not read.isdisjoint(each.values))


class _Tracing:
    def __init__(
        self, call: Call, device: torch.device | None, symbols: Symbols, brief: Brief
    ) -> None:
        with _torch.no_torch_function():
            self.snapshot = snapshot = Snapshot(call)
            if _torch.function_mode_count():
                snapshot.hold(_FUNCTION_MODES, "the function modes")
        origins = Origins(snapshot.module_paths)
        self.recorder = Recorder(Inputs(snapshot, device, symbols), origins, brief)
        self.recorder.integers = self.integers = Integers(snapshot, symbols)
        self.observer = Observer(snapshot, self.recorder)
        self.exports, self.may_go_live = guards.Exports(), brief.may_go_live

    def run(self, call: Call, outputs: Collection[str] | None) -> Program:
        switches = _torch.numeric_switches(False)
        try:
            try:
                with intercepting(self.recorder):
                    contextvars.copy_context().run(self.forward, call, outputs)
                    self.backward()
            finally:
                try:
                    self.undo(switches)
                except KeyboardInterrupt:
                    self.undo(switches)
                    raise
            with _torch.no_torch_function():
                return self.program()
        finally:
            self.recorder.integers = None
            self.recorder.origins.close()
            self.snapshot.close()

    def rehearse(self, call: Call) -> None:
        switches, self.recorder.integers = _torch.numeric_switches(False), None
        self.recorder.origins.top = sys._getframe()
        try:
            with intercepting(self.recorder), self.observer.watching():
                contextvars.copy_context().run(call[2], *call[0], **call[1])
        finally:
            self.undo(switches)
            self.recorder.origins.close()
            self.snapshot.close()

    def undo(self, switches: tuple[Any, ...]) -> None:
        self.observer.follower.close()
        with _torch.no_torch_function():
            set_switches(switches)
            effects.undo(self.snapshot)
            self.observer.outside.check(self.snapshot)

    def forward(self, call: Call, outputs: Collection[str] | None) -> None:
        recorder, integers = self.recorder, self.integers
        integers.catch_up()
        recorder.origins.top = sys._getframe()
        switches, context = ambient(), contextvars.copy_context()
        with self.observer.watching():
            result = call[2](*integers.args, **integers.kwargs)
        recorder.integers = None
        outside = self.observer.outside
        if name := first_change(switches, ambient()) or outside.changed_variable(context):
            recorder.refuse(f"The program leaves {name} changed. Set it outside the call")
        with recorder.working():
            _check_memoised(self.snapshot, recorder)
            arrays.check_borrowed(recorder)
            self.changes = effects.changes(self.snapshot)
            made = [result, *(change.contents for change in self.changes)]
            questions.about_ids(recorder, self.snapshot, self.observer.identified.values(), made)
            self.counters = self.observer.follower.counters()
            integers.forget(self.counters)
            encoder = Encoder(self.snapshot, recorder.inputs, self.exports)
            result = fields.selected(result, outputs)
            self.scalar_fields = fields.scalars_among_others(result)
            self.result = encoder.encode(result)
            self.replays = [
                effects.replay_of(change, encoder.encode, self.exports, self.counters)
                for change in self.changes
            ]
            if self.may_go_live:
                arrays.check_aliases(recorder, encoder)
            recorder.borrowed.clear()
            self.boundary = Boundary(recorder, self.exports)
            with _torch.no_transforms():
                self.used = self.boundary.collect(encoder.tensors)
                self.lineage, self.autograd, self.differentiable = lineage_of(self.boundary)

    def backward(self) -> None:
        late = LateReads(self.snapshot)
        self.observer.on_call = late.note
        with as_original_error(), self.observer.watching():
            try:
                self.autograd.backward(self.lineage.usual)
            except RecordingFailed:
                if any(y.is_visible and y.is_differentiable for y in self.boundary.outputs):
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
            self.counters &= self.observer.follower.counters()
            if self.may_go_live:
                _check_quiet_changes(self.recorder, self.autograd.backward(self.lineage.usual).ops)
            self.late_reads = late.places(self.exports)
            self.observer.on_call = None

    def program(self) -> Program:
        recorder, exports, boundary = self.recorder, self.exports, self.boundary
        inputs = list(recorder.inputs.by_real.values())
        arguments, changes = self.arguments(inputs), self.effects(inputs)
        read = {each.node: each.offset_matters for each in inputs}
        symbols = recorder.symbols
        if self.observer.int_test:
            symbols.pin_all(self.observer.int_test)
        formulas = guards.Formulas(
            {each.node: each.layout for each in inputs if each.is_plain},
            self.integers.places,
            symbols.expressions(),
            symbols.sources,
        )
        has_effects, asked = bool(self.replays), recorder.inputs.questions
        guard = guards.generate(
            self.snapshot, exports, read, self.counters, has_effects, formulas, asked
        )
        convention = Convention(
            guard,
            tuple(
                Branch(op.modes.expects.text, op.origin) for op in recorder.ops if op.modes.expects
            ),
            arguments,
            Returns(tuple(boundary.outputs), tuple(self.used), self.result, self.scalar_fields),
            changes,
            self.lineage,
            recorder.default_dtype,
            self.late_reads,
            _torch.settings(),
            frozenset(value for each in inputs if each.is_viewed for value in each.values),
            frozenset(value for each in inputs if each.is_operand for value in each.values),
        )
        forward = self.forward_trace(arguments, [each for each in inputs if each.is_literal])
        recorder.inputs.close()
        recorder.guards = ValueGuards()  # The old one holds real tensors.
        regions = [recorder.ops[each.start : each.stop] for each in recorder.checkpoints]
        made = tuple(frozenset(value for op in ops for value in op.defines) for ops in regions)
        kept = frozenset(recorder.kept_by_live)
        return Program(forward, convention, self.autograd, symbols, kept, made)

    def arguments(self, inputs: list[Input]) -> Arguments:
        exports = self.exports

        def argument(each: Input) -> Argument:
            structure = wrappers.flatten(each.twin)[1]
            return Argument(each.node.path, exports.of(each.node), each.values, structure)

        return Arguments(
            plain=tuple(argument(each) for each in inputs if each.is_plain),
            subclasses=tuple(argument(each) for each in inputs if not each.is_plain),
            differentiable=tuple(map(argument, self.differentiable)),
            generators=tuple(
                GeneratorArgument(exports.of(node) if node else None, generator.device)
                for generator, node in self.recorder.inputs.generators
            ),
        )

    def effects(self, inputs: list[Input]) -> Effects:
        exports = self.exports
        return Effects(
            replays=tuple(self.replays),
            sites=tuple((part.kind, exports.of(part)) for part, _ in self.changes),
            mutated=frozenset(self.boundary.mutated),
            updates=tuple(self.boundary.updates),
            flags=tuple(
                (exports.of(each.node), each.twin.requires_grad)
                for each in inputs
                if each.twin.is_leaf and each.twin.requires_grad != each.node.thing.requires_grad
            ),
        )

    def forward_trace(self, arguments: Arguments, literals: list[Input]) -> Joint:
        given = dict.fromkeys(argument.values[0] for argument in arguments.plain)
        returned = (view.value for output in self.boundary.outputs for view in output.views)
        return Joint(
            inputs=tuple(given),
            forward=tuple(self.recorder.ops),
            outputs=tuple(dict.fromkeys(value for value in returned if value not in given)),
            cotangents=(),
            backward=(),
            gradients=(),
            owners=tuple(argument.values for argument in arguments.differentiable),
            protected=frozenset(each.values[0] for each in literals),
            literals=tuple(each.values[0] for each in literals),
            scalar_bytes=self.recorder.scalar_bytes,
        )


def _check_quiet_changes(recorder: Recorder, backward: Iterable[Op]) -> None:
    """After a second call, eager's backward would read that call's change, and a trace its own."""
    read = {value for op in backward if "_norm" not in op.name for value in op.reads}
    for each in (each for each in recorder.inputs.by_real.values() if each.is_plain):
        now = recorder.slot(each.twin).value
        is_quiet = _torch.version(each.twin) == each.version
        if now in read and now not in each.values and is_quiet and not each.is_literal:
            raise TraceError(
                f"The program changes {each.node.path} through .data, and its backward reads it. "
                "Use a clone of it."
            )


def _check_memoised(snapshot: Snapshot, recorder: Recorder) -> None:
    """A trace recomputes what an `lru_cache` would keep, which is the same only for a constant."""
    inputs = {
        v for each in recorder.inputs.by_real.values() if not each.is_literal for v in each.values
    }
    for node in snapshot.nodes:
        if type(node.thing) is objects.CACHE:
            cached = objects.instances_in(node.thing, Hollow)
            ops = needed_for(recorder.ops, [recorder.slot(tensor).value for tensor in cached])
            if any(op.generator is not None or not inputs.isdisjoint(op.reads) for op in ops):
                recorder.refuse(
                    f"{node.path} caches a tensor that is random or made from other tensors. "
                    "Call it once before the compiled function, or pass its result in"
                )
