"""Runs a callable once on hollow tensors, and gathers what the tracer's parts have seen."""

import sys
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch

from tracesplit import _torch
from tracesplit.ir import primitives
from tracesplit.tracer import effects, fields, guards, wrappers
from tracesplit.tracer.inputs import Input, Inputs
from tracesplit.tracer.interception import LOCK, intercepting
from tracesplit.tracer.lineage import lineage_of
from tracesplit.tracer.observer import Observer
from tracesplit.tracer.origins import Origins
from tracesplit.tracer.outputs import Boundary
from tracesplit.tracer.program import Program, Source
from tracesplit.tracer.recorder import Recorder
from tracesplit.tracer.snapshot import Snapshot
from tracesplit.tracer.templates import Encoder

Call = tuple[tuple[Any, ...], dict[str, Any], Callable[..., Any]]
"""The arguments, the keyword arguments and the function."""


def trace(
    call: Call,
    device: torch.device | None = None,
    outputs: Collection[str] | None = None,
) -> Program:
    """Traces forward and backward. The arguments and all other state are left as they were.

    Tensors on the meta device count as being on `device`. `outputs` are the fields to return.
    """
    with LOCK:
        tracing = _Tracing(call, device)
        try:
            try:
                with intercepting(tracing.recorder):
                    tracing.forward(call, outputs)
                    tracing.backward()
            finally:
                with _torch.no_torch_function():
                    effects.undo(tracing.snapshot)
                    tracing.hidden.check(tracing.snapshot, tracing.observer.users_names)
            with _torch.no_torch_function():
                return tracing.program()
        finally:
            tracing.recorder.origins.close()
            tracing.snapshot.close()


class _Tracing:
    def __init__(self, call: Call, device: torch.device | None) -> None:
        with _torch.no_torch_function():
            self.snapshot = snapshot = Snapshot(call)
        origins = Origins(snapshot.module_paths)
        self.recorder = Recorder(Inputs(snapshot, device), origins)
        self.observer = Observer(snapshot, self.recorder)
        self.hidden = effects.HiddenState()
        self.exports = guards.Exports()

    def forward(self, call: Call, outputs: Collection[str] | None) -> None:
        args, kwargs, function = call
        recorder = self.recorder
        recorder.origins.top = sys._getframe()
        with self.observer.watching():
            result = function(*args, **kwargs)
        with recorder.working():
            effects.check_memoised(self.snapshot, recorder)
            self.changes = effects.changes(self.snapshot)
            self.counters = self.observer.counters()
            encoder = Encoder(self.snapshot, recorder.inputs, self.exports)
            result = fields.selected(result, outputs)
            self.scalar_fields = fields.scalars_among_others(result)
            self.result = encoder.encode(result)
            self.effects = [effects.replay_of(c, encoder, self.counters) for c in self.changes]
            self.boundary = Boundary(recorder, self.exports)
            with _torch.no_transforms():
                self.returned = self.boundary.collect(encoder.tensors)
                self.lineage, self.sources = lineage_of(self.boundary)

    def backward(self) -> None:
        with self.observer.watching():
            try:
                self.lineage.graph.backward(self.lineage.usual)
            except RuntimeError:
                if any(y.is_visible and y.is_differentiable for y in self.boundary.outputs):
                    raise
                # Only side effects have history, and eager fails only if they are differentiated.
                self.lineage = replace(self.lineage, usual=(None,) * len(self.lineage.usual))
            self.lineage.spare_ops(self.lineage.usual)
        with self.recorder.working():
            if path := effects.first_difference(self.changes, effects.changes(self.snapshot)):
                self.recorder.refuse(
                    f"A backward changes {path}, which a trace cannot repeat. "
                    "Change it in forward, or in a hook on a parameter"
                )

    def source(self, each: Input) -> Source:
        structure = wrappers.flatten(each.twin)[1]
        return Source(each.node.path, self.exports.of(each.node), each.values, structure)

    def program(self) -> Program:
        recorder, exports, boundary = self.recorder, self.exports, self.boundary
        found = list(recorder.inputs.found.values())
        inputs = tuple(self.source(each) for each in found if each.is_plain)
        subclasses = tuple(self.source(each) for each in found if not each.is_plain)
        generators = tuple(
            exports.of(node) if node else generator.device
            for generator, node in recorder.inputs.generators
        )
        flags = tuple(
            (exports.of(each.node), each.twin.requires_grad)
            for each in found
            if each.twin.is_leaf and each.twin.requires_grad != each.node.thing.requires_grad
        )
        read = {each.node: each.offset_matters for each in found}
        program = Program(
            guard=guards.generate(self.snapshot, exports, read, self.counters, bool(self.effects)),
            inputs=inputs,
            subclasses=subclasses,
            sources=tuple(map(self.source, self.sources)),
            generators=generators,
            forward=tuple(recorder.ops),
            expected=tuple(recorder.guards.expected),
            branches=tuple(op.origin for op in recorder.ops if op.target is primitives.expect),
            outputs=tuple(boundary.outputs),
            returned=tuple(self.returned),
            result=self.result,
            scalar_fields=self.scalar_fields,
            effects=tuple(self.effects),
            sites=tuple((part.kind, exports.of(part)) for part, _ in self.changes),
            mutated=tuple(boundary.mutated),
            updates=tuple(boundary.updates),
            flags=flags,
            literals=frozenset(each.values[0] for each in found if each.is_literal),
            retained=recorder.scalar_bytes + sum(e.layout.span for e in found if e.is_literal),
            lineage=self.lineage,
            default_dtype=recorder.default_dtype,
        )
        recorder.inputs.close()
        recorder.guards.known.clear()
        return program
