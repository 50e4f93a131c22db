"""Tries the custom ops that a trace has taken for pure. `kernels/custom_ops.py` has the trials."""

import contextlib
import sys

from torch import Tensor

from tracesplit.ir import Joint, Op, Resizer, Value
from tracesplit.kernels import Operands, custom_ops
from tracesplit.kernels.facts import Key
from tracesplit.kernels.measuring import as_measurement
from tracesplit.kernels.operands import Slice, operand
from tracesplit.kernels.traits import traits_of


class Trials:
    """One op of each kind stands for all. An op that raises in a trial has failed it."""

    def __init__(self, joint: Joint, inputs: dict[Value, Tensor], settle: Resizer) -> None:
        self.ops: dict[Op, Op] = {}
        """Each op to try, with numbers for its symbols, and the same op as it was traced."""
        if not any(map(_is_guess, joint.ops)) or any(each.is_meta for each in inputs.values()):
            return
        settled, at_hand = settle((joint, inputs))
        self.operands = Operands([settled], at_hand)
        pairs = [pair for pair in zip(settled.ops, joint.ops, strict=True) if _is_guess(pair[1])]
        kinds: dict[Key, tuple[Op, Op]] = {}
        for own, traced in sorted(pairs, key=lambda pair: self.operands.depth(pair[0])):
            kinds.setdefault(custom_ops.kind_of(traced), (own, traced))
        self.ops = dict(kinds.values())

    def find_rows(self) -> None:
        """Finds the ops that may be chunked. That needs no value which forward computes."""
        for own in self.ops:
            with contextlib.suppress(Exception):
                as_measurement(self._on_rows, own)

    def are_pure(self, limit: int | None) -> bool:
        """Runs the untried ops on real operands, which must be computed within `limit` bytes."""
        untried = [own for own, traced in self.ops.items() if custom_ops.purity(traced) is None]
        for own in untried:
            custom_ops.note_purity(self.ops[own], False)
        for piece, group in self.operands.slices(untried, limit or sys.maxsize) if untried else ():
            with contextlib.suppress(Exception):
                as_measurement(self._on_real_operands, piece, group)
        return all(map(custom_ops.purity, self.ops.values()))

    def _on_rows(self, own: Op) -> None:
        real = self.operands.at_hand
        inputs = [operand(own, v, real, False) if v.value in real else None for v in own.operands]
        custom_ops.examine_rows(self.ops[own], inputs)

    def _on_real_operands(self, piece: Slice, group: list[Op]) -> None:
        real = {**self.operands.at_hand, **self.operands.computed(piece)}
        for own in group:
            tensors = [operand(own, view, real, False) for view in own.operands]
            with contextlib.suppress(Exception):
                custom_ops.examine(self.ops[own], tensors)


def _is_guess(op: Op) -> bool:
    return not op.pinned and traits_of(op.target).is_custom
