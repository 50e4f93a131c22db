"""Operands on which a kernel can run before the program does.

Made-up values serve where any values are valid and typical, as for a matmul. Made-up indices,
offsets, pivots or seeds could end the process with a device-side assert, or give a false cost.
Those are computed from the call's own inputs, by the slice of the trace that leads to them.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tracesplit import _torch
from tracesplit.ir import Joint, Layout, Op, Value, View, dataflow, interpreter, primitives
from tracesplit.ir.loops import unrolled
from tracesplit.ir.operators import family
from tracesplit.ir.randomness import Draws, default_generator, preserved
from tracesplit.kernels import op_table

_SHARED_RUN = 16
"""Ops share a run of the slice while their operands take at most the largest's bytes over this."""


def sample(layout: Layout, integer: int = 1) -> Tensor:
    """Halves and ones are safe to divide by, and to take as probabilities."""
    shape, stride, dtype, device, conj, neg = layout
    flat = torch.empty(layout.span // dtype.itemsize, dtype=dtype, device=device)
    flat.fill_(0.5 if _is_float(layout) else integer)
    return primitives.strided(flat, shape, stride, 0, dtype, conj, neg)


def _is_float(layout: Layout) -> bool:
    return layout.dtype.is_floating_point or layout.dtype.is_complex


def must_be_real(op: Op) -> list[Value]:
    """The values that the op may crash on, unless they are the program's own."""
    target: Any = op.target
    if not isinstance(target, _torch.OpOverload) or torch.Tag.pointwise in target.tags:
        return []
    if target.namespace == "aten" and family(op) in op_table.TAKES_ANY_INTEGERS:
        return []
    return list(dict.fromkeys(view.value for view in op.operands if not _is_float(view.layout)))


def should_be_real(op: Op) -> Sequence[Value]:
    """Also the values that decide how much work the op does, or whether it raises."""
    target: Any = op.target
    if isinstance(target, _torch.OpOverload) and (
        target.namespace != "aten" or op_table.depends_on_floats(family(op))
    ):
        return op.reads
    return must_be_real(op)


def operand(op: Op, view: View, real: Mapping[Value, Tensor], is_written: bool) -> Tensor:
    """The real tensor if there is one, and never one that the op could spoil."""
    if view.value not in real or (is_written and view.value not in should_be_real(op)):
        return sample(view.layout)
    tensor = primitives.apply_view(view, real[view.value].detach())
    return primitives.copy_storage(tensor) if is_written else tensor


class Slice(NamedTuple):
    """The ops that compute some values."""

    wanted: frozenset[Value]
    ops: tuple[Op, ...]
    peak: int


class Operands:
    def __init__(self, versions: Sequence[Joint], at_hand: Mapping[Value, Tensor]) -> None:
        """`at_hand` are the real tensors that exist already."""
        self.versions = versions
        self.at_hand = at_hand

    @cached_property
    def _ops(self) -> list[Op]:
        """Each after those that it reads from. Where versions share a value, the first makes it."""
        forms = (form for joint in self.versions for form in joint.forms if form.serves is None)
        unpacking = [form.unpack for form in forms if form.packed in self.at_hand]
        return [*unpacking, *unrolled(op for joint in self.versions for op in joint.ops)]

    @cached_property
    def _position(self) -> dict[Op, int]:
        return {op: position for position, op in reversed(list(enumerate(self._ops)))}

    @cached_property
    def producer(self) -> dict[Value, Op]:
        return dataflow.producers(reversed(self._ops))

    @cached_property
    def _gradients(self) -> set[Value]:
        """They are always made up: cotangents can be anything, and real ones would take a step."""
        made = dataflow.producers(unrolled(op for joint in self.versions for op in joint.backward))
        values = (*made, *(value for joint in self.versions for value in joint.cotangents))
        in_forward = dataflow.producers(unrolled(op for j in self.versions for op in j.forward))
        return {value for value in values if _is_float(value.layout) and value not in in_forward}

    def to_compute(self, values: Iterable[Value]) -> list[Value]:
        return [v for v in values if v not in self.at_hand and v not in self._gradients]

    def depth(self, op: Op) -> int:
        """How far into the trace the op's real operands lie. Among equal ops, less is quicker."""
        makers = map(self.producer.get, self.to_compute(should_be_real(op)))
        return max((self._position[maker] for maker in makers if maker), default=-1)

    def slices(self, ops: Sequence[Op], ceiling: int) -> Iterator[tuple[Slice, list[Op]]]:
        """The ops in groups, each with the slice that gives their real operands in `ceiling` bytes.

        An op is left out if what must be real cannot be had.
        """
        wanted = {op: self.to_compute(should_be_real(op)) for op in ops}
        yield Slice(frozenset(), (), 0), [op for op in ops if not wanted[op]]
        for group in self._groups([op for op in ops if wanted[op]], wanted):
            shared = self._slice([value for op in group for value in wanted[op]], ceiling)
            if shared:
                yield shared, group
                continue
            for op in group:
                own = self._slice(wanted[op], ceiling)
                if own := own or self._slice(self.to_compute(must_be_real(op)), ceiling):
                    yield own, [op]

    def _groups(self, ops: list[Op], wanted: Mapping[Op, list[Value]]) -> Iterator[list[Op]]:
        if not ops:
            return
        largest = max(
            value.nbytes for op in self.versions[-1].ops for value in (*op.defines, *op.reads)
        )
        group: list[Op] = []
        held = 0
        for op in sorted(ops, key=self.depth):
            nbytes = sum(value.nbytes for value in wanted[op])
            if group and held + nbytes > largest // _SHARED_RUN:
                yield group
                group, held = [], 0
            group.append(op)
            held += nbytes
        yield group

    def _slice(self, wanted: Collection[Value], ceiling: int) -> Slice | None:
        needed: set[Op] = set()
        pending = list(wanted)
        while pending:
            op = self.producer.get(pending.pop())
            if op is None or op.modes.awaited:  # Other ranks would not join a collective.
                return None
            if op not in needed:
                needed.add(op)
                pending += self.to_compute(op.reads)
        ops = tuple(sorted(needed, key=self._position.__getitem__))
        live = peak = 0
        for op, dead in zip(ops, dataflow.dead_after(ops, set(wanted)), strict=True):
            live += sum(value.nbytes for value in op.defines)
            peak = max(peak, live)
            live -= sum(value.nbytes for value in self.to_compute(dead))
        return Slice(frozenset(wanted), ops, peak) if peak <= ceiling else None

    def computed(self, piece: Slice) -> dict[Value, Tensor]:
        """Runs a slice. Its random ops draw any numbers, and advance no generator."""
        reads = {value for op in piece.ops for value in op.reads}
        known = {value: self.at_hand[value] for value in reads if value in self.at_hand}
        known |= {
            value: sample(value.layout)
            for value in reads - known.keys()
            if value in self._gradients
        }
        devices = {value.layout.device for op in piece.ops for value in op.defines}
        ops = [op.replace(generator=None) for op in piece.ops]
        with preserved([*map(default_generator, devices)]):
            return interpreter.run(ops, known, piece.wanted, Draws(()))
