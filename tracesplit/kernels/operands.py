"""Operands on which a kernel can run before the program does.

Made-up values serve where any values are valid and typical, as for a matmul. Made-up indices,
offsets, pivots or seeds could end the process with a device-side assert, or give a false cost.
Those are computed from the call's own inputs, by the slice of the trace that leads to them.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from tracesplit.ir import Joint, Layout, Op, Value, View, dataflow, interpreter, primitives
from tracesplit.ir.loops import Loop, unrolled
from tracesplit.ir.operators import argument
from tracesplit.ir.randomness import Draws, default_generator, keyed, preserved
from tracesplit.kernels.devices import CPU, devices_of
from tracesplit.kernels.traits import traits_of

_SHARED_RUN = 16
"""Ops share one slice while their real operands take at most 1/16 of the largest value's bytes."""


def sample(layout: Layout, integer: int = 1) -> Tensor:
    """Returns a made-up tensor. Halves and ones are safe as divisors and as probabilities."""
    shape, stride, dtype, device, conj, neg = layout
    flat = torch.empty(layout.span // dtype.itemsize, dtype=dtype, device=device)
    flat.fill_(0.5 if layout.is_float else integer)
    return primitives.strided(flat, shape, stride, 0, dtype, conj, neg)


def _takes_any_values(op: Op) -> bool:
    traits = traits_of(op.target)
    return traits.overload is None or traits.is_pointwise or traits.takes_any_integers


def must_be_real(op: Op) -> list[Value]:
    """Returns the values on which the op may crash, unless they are the program's own."""
    if _takes_any_values(op):
        return []
    views = [view for view in op.operands if not view.layout.is_float]
    return list(dict.fromkeys(view.value for view in views if not takes_full_mask(op, view)))


def takes_full_mask(op: Op, view: View) -> bool:
    """Whether the operand is a mask that can be measured as all true, when workspace is largest."""
    traits = traits_of(op.target)
    if view.layout.dtype != torch.bool or not traits.is_aten or _takes_any_values(op):
        return False
    name, whole = traits.family, op.operands[0].layout
    if name == "masked_scatter":
        return argument(op, "source").layout.numel >= whole.numel
    if name == "masked_scatter_backward":
        return math.prod(argument(op, "sizes")) >= whole.numel
    if traits.is_put and name != "put":
        masks = [i.layout if i and i.layout.dtype == torch.bool else None for i in op.args[1]]
        trailing = len(whole.shape) - sum(len(mask.shape) if mask else 1 for mask in masks)
        values = argument(op, "values").layout.shape
        is_single = sum(index is not None for index in op.args[1]) == 1
        return is_single and math.prod(values[: max(len(values) - trailing, 0)]) == 1
    return True


def should_be_real(op: Op) -> Sequence[Value]:
    """Returns `must_be_real`, and the values that decide the op's work or whether it raises."""
    traits = traits_of(op.target)
    if traits.depends_on_floats or (traits.overload and not traits.is_aten):
        return op.reads
    return must_be_real(op)


def operand(op: Op, view: View, real: Mapping[Value, Tensor], is_written: bool) -> Tensor:
    """Returns a tensor for the view: a real one where that helps, but a copy if it is written."""
    if view.value not in real:
        return sample(view.layout, 0 if view.value in must_be_real(op) else 1)
    if takes_full_mask(op, view) or (is_written and view.value not in should_be_real(op)):
        return sample(view.layout)
    tensor = primitives.apply_view(view, real[view.value].detach())
    return primitives.copy_storage(tensor) if is_written else tensor


def _picks_valid_indices(op: Op) -> bool:
    """Whether the op's integers are valid indices for any floats, as those of `topk` are.

    The result of a cast or a comparison can be anything.
    """
    traits = traits_of(op.target)
    return traits.is_aten and not traits.is_pointwise and not traits.is_copy


def _sources(ops: Sequence[Op]) -> set[Value]:
    """Returns the values that the ops read and do not make."""
    return {value for op in ops for value in op.reads}.difference(dataflow.producers(ops))


class Slice(NamedTuple):
    """The ops that compute the `wanted` values, and the peak bytes of running them."""

    wanted: frozenset[Value]
    ops: tuple[Op, ...]
    peak: int


_NOTHING = Slice(frozenset(), (), 0)


class Operands:
    """Supplies the real operands for the ops in several versions of one trace."""

    def __init__(self, versions: Sequence[Joint], at_hand: Mapping[Value, Tensor]) -> None:
        """`at_hand` are the real tensors that exist already."""
        self.versions = versions
        self.at_hand = at_hand

    @cached_property
    def _ops(self) -> list[Op]:
        """Returns all ops, producers first. If versions share a value, the first one makes it."""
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
    def _blanks(self) -> set[Op]:
        """Returns the ops that allocate a loop's integer results, which a slice would not fill."""
        targets = (op.target for joint in self.versions for op in joint.ops)
        setup = (op for loop in targets if isinstance(loop, Loop) for op in loop.setup)
        return {op for op in setup if not op.results.layout.is_float}

    @cached_property
    def _gradients(self) -> set[Value]:
        """Returns backward's floats. These are always made up, since real ones take a step."""
        made = dataflow.producers(unrolled(op for joint in self.versions for op in joint.backward))
        values = (*made, *(value for joint in self.versions for value in joint.cotangents))
        in_forward = dataflow.producers(unrolled(op for j in self.versions for op in j.forward))
        return {value for value in values if value.layout.is_float and value not in in_forward}

    def to_compute(self, values: Iterable[Value]) -> list[Value]:
        return [v for v in values if v not in self.at_hand and v not in self._gradients]

    def depth(self, op: Op) -> int:
        """Returns how far into the trace the op's real operands lie, and so how slow they are."""
        makers = map(self.producer.get, self.to_compute(should_be_real(op)))
        return max((self._position[maker] for maker in makers if maker), default=-1)

    def slices(self, ops: Sequence[Op], limit: int) -> Iterator[tuple[Slice, list[Op]]]:
        """Yields groups of ops, each with a slice that computes their real operands in `limit`.

        If that slice needs more bytes, or a collective, an op gets the indices that made-up floats
        lead to. Failing that, an op on the CPU gets zeros, since a bad index only raises there.
        Any other op is left out.
        """
        wanted = {op: self.to_compute(should_be_real(op)) for op in ops}
        yield _NOTHING, [op for op in ops if not wanted[op]]
        for group in self._groups([op for op in ops if wanted[op]], wanted):
            shared = self._slice([value for op in group for value in wanted[op]], limit)
            if shared:
                yield shared, group
                continue
            for op in group:
                indices = self.to_compute(must_be_real(op))
                own = self._slice(wanted[op], limit) or self._slice(indices, limit)
                if own := own or self._slice(indices, limit, makes_up_floats=True):
                    yield own, [op]
                elif devices_of([op]) == (CPU,):
                    yield _NOTHING, [op]

    def _groups(self, ops: list[Op], wanted: Mapping[Op, list[Value]]) -> Iterator[list[Op]]:
        if not ops:
            return
        values = (value for op in self.versions[-1].ops for value in (*op.defines, *op.reads))
        largest = max(value.nbytes for value in values)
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

    def _slice(
        self, wanted: Collection[Value], limit: int, makes_up_floats: bool = False
    ) -> Slice | None:
        needed: set[Op] = set()
        pending = list(wanted)
        while pending:
            op = self.producer.get(pending.pop())
            # Other ranks would not join a collective.
            if op is None or op.modes.awaited or op in self._blanks:
                return None
            if op not in needed:
                needed.add(op)
                reads = self.to_compute(op.reads)
                if makes_up_floats and any(value.layout.is_float for value in reads):
                    if not _picks_valid_indices(op):
                        return None
                    reads = [value for value in reads if not value.layout.is_float]
                pending += reads
        ops = tuple(sorted(needed, key=self._position.__getitem__))
        live = peak = sum(value.nbytes for value in _sources(ops) if value not in self.at_hand)
        for op, dead in zip(ops, dataflow.dead_after(ops, set(wanted)), strict=True):
            live += sum(value.nbytes for value in op.defines)
            peak = max(peak, live)
            live -= sum(value.nbytes for value in dead if value not in self.at_hand)
        return Slice(frozenset(wanted), ops, peak) if peak <= limit else None

    def computed(self, piece: Slice) -> dict[Value, Tensor]:
        """Runs a slice. Its random ops draw any numbers, and advance no generator."""
        at_hand = self.at_hand
        known = {v: at_hand[v] if v in at_hand else sample(v.layout) for v in _sources(piece.ops)}
        devices = list({value.layout.device for op in piece.ops for value in op.defines})

        def on_default_generator(op: Op) -> Op:
            slot = devices.index(op.defines[0].layout.device)
            return op if op.generator is None else keyed(op.replace(generator=slot))

        ops = [*map(on_default_generator, piece.ops)]
        generators = [*map(default_generator, devices)]
        with preserved(generators):
            return interpreter.run(ops, known, piece.wanted, Draws(generators))
