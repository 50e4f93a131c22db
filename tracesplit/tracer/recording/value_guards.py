"""Lets a traced program read a tensor's value into Python, as `if loss > 0` does.

A trace has no data. So the slice, which is the ops that the value depends on, runs on the real
inputs. The trace then gets an op that checks on later calls whether the value is still the same.

A loop may read a value at every step, and each slice would then start from the inputs again. So
when a slice needs a value from before the previous read, that value's *role* is noted: its op, its
line, and how many such ops came between it and that read. From then on each slice also computes
the latest value of each noted role, and keeps it for the next slice.
"""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

import torch

from tracesplit.errors import Untraceable
from tracesplit.ir import Op, Resizer, Value, interpreter
from tracesplit.ir.nodes import Expectation
from tracesplit.ir.randomness import Draws, keyed, preserved
from tracesplit.tracer.recording.inputs import Inputs
from tracesplit.tracer.recording.trace_options import Shrink

_Tensors = dict[Value, torch.Tensor]
_MOST_KEPT = 4
"""The kept values may total this many times the largest, as eager may have freed them."""
_SMALL = 1024
"""A value of at most this many bytes that Python has read is always kept."""


class ValueGuards:
    def __init__(self, shrink: Shrink | None = None) -> None:
        self.shrink = shrink
        self.count = 0
        self.ops: list[Op] = []
        self.reads_before: list[int] = []
        """The number of reads that came before each op."""
        self.position: dict[Value, int] = {}
        """The index of the op that defines each value."""
        self.role: dict[Value, Hashable] = {}
        self.latest: dict[Hashable, Value] = {}
        self.carried: set[Hashable] = set()
        """The roles whose values a slice has needed from before the previous read."""
        self.kept: _Tensors = {}
        self.small: _Tensors = {}
        self.has_collective = False
        self.undrawn: list[int] = []
        """The indices of the random ops that no slice has run yet."""
        self.draws = Draws([])
        """Private copies of the generators, in the state in which the slices have left them."""

    def read(self, reader: Op, ops: Sequence[Op], inputs: Inputs) -> tuple[object, Op]:
        """Returns the reader's result on the real data, and an op that checks it later."""
        fresh = self.catch_up(ops)
        if self.has_collective:
            raise Untraceable(
                "A tensor's value is read after a collective, so ranks could retrace at different "
                "times and hang. Read it before the collective, or outside the compiled function"
            )
        needed: dict[int, Op] = {}
        self.add_slice(needed, reader.reads)
        self.note_carried(needed)
        keep = self.to_keep(fresh)
        self.add_slice(needed, keep)
        piece = [needed[at] for at in sorted(needed)]

        sources = {value for op in (*piece, reader) for value in op.reads}
        known = {value: inputs.real(value) for value in sources if value not in self.position}
        if any(tensor.is_meta for tensor in known.values()):
            raise Untraceable(
                "The program reads a value that depends on a tensor on the meta device, which has "
                "no data. Create that tensor on a real device"
            )
        known |= {value: self.small[value] for value in sources if value in self.small}
        env = self.run_within_budget(piece, known, [*keep, *reader.reads], reader, inputs)
        with interpreter.plain_kernels():
            result = interpreter.call(reader, env)
        self.kept = {value: env[value] for value in keep}
        self.small |= {v: env[v] for v in reader.reads if v.nbytes <= _SMALL and v in self.position}
        self.count += 1
        return result, reader.with_modes(expects=Expectation(self.count - 1, repr(result)))

    def catch_up(self, ops: Sequence[Op]) -> list[Value]:
        """Indexes the ops since the previous read, and returns the values that they define."""
        fresh: list[Value] = []
        for op in ops[len(self.ops) :]:
            self.has_collective |= op.modes.awaited
            self.position.update(dict.fromkeys(op.defines, len(self.ops)))
            if op.generator is not None:
                self.undrawn.append(len(self.ops))
            self.ops.append(keyed(op))
            self.reads_before.append(self.count)
            fresh += op.defines
        later: Counter[Hashable] = Counter()
        for value in reversed(fresh):
            op = self.ops[self.position[value]]
            kind = op.target, op.origin.source
            self.role[value] = role = kind, later[kind]
            self.latest[role] = value
            later[kind] += 1
        return fresh

    def to_keep(self, fresh: list[Value]) -> list[Value]:
        """Returns the latest values of the carried roles, newest first, as many as fit."""
        values = [value for value in reversed(fresh) if self.role[value] in self.carried]
        values += [value for value in self.kept if self.latest[self.role[value]] is value]
        limit = _MOST_KEPT * max((value.nbytes for value in values), default=0)
        totals = itertools.accumulate(value.nbytes for value in values)
        return [value for value, total in zip(values, totals, strict=True) if total <= limit]

    def add_slice(self, needed: dict[int, Op], wanted: Iterable[Value]) -> None:
        """Adds the ops that the values depend on. A random op also needs all earlier ones."""
        pending = list(wanted)
        while pending:
            value = pending.pop()
            at = self.position.get(value)
            if at is None or at in needed or value in self.small or value in self.kept:
                continue
            added = {at: keyed(self.ops[at], is_rerun=True)}
            while self.ops[at].generator is not None and self.undrawn and self.undrawn[0] <= at:
                first = self.undrawn.pop(0)
                added[first] = self.ops[first]
            needed |= added
            pending += [value for op in added.values() for value in op.reads]

    def note_carried(self, needed: dict[int, Op]) -> None:
        for at, op in needed.items():
            for value in op.reads:
                if self.reads_before[self.position.get(value, at)] < self.reads_before[at]:
                    self.carried.add(self.role[value])

    def run_within_budget(
        self, ops: list[Op], known: _Tensors, wanted: list[Value], reader: Op, inputs: Inputs
    ) -> _Tensors:
        if self.shrink is None:
            return self.run(ops, known, set(wanted), inputs)
        with_plain_sizes = Resizer(tuple(inputs.symbols.values))
        ops, known, plain, self.kept = with_plain_sizes((ops, known, wanted, self.kept))
        ops = list(self.shrink(ops, dict.fromkeys(plain), reader))
        env = self.run(ops, known, set(plain), inputs)
        return {value: env[own] for value, own in zip(wanted, plain, strict=True)}

    def run(self, ops: list[Op], known: _Tensors, keep: set[Value], inputs: Inputs) -> _Tensors:
        """Runs a slice on real tensors, and leaves the user's generators as they were."""
        generators = [generator for generator, _ in inputs.generators]
        with interpreter.plain_kernels(), preserved(generators):
            for generator, own in zip(generators, self.draws.generators, strict=False):
                generator.set_state(own.get_state())
            self.draws.generators = generators
            env = interpreter.run(ops, known, keep, self.draws, self.kept)
            self.draws.generators = [generator.clone_state() for generator in generators]
        return env
