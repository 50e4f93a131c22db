"""Lets a traced call give up what it has saved, for a later call that nobody expected.

Its backward then starts by running the whole forward again. Checksums show that this has given the
same values, so nothing about the inputs needs to be watched in the usual case.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tracesplit import _torch
from tracesplit.errors import changed_input
from tracesplit.ir import primitives
from tracesplit.ir.modes import Diverged
from tracesplit.ir.randomness import preserved
from tracesplit.kernels.checksums import SMALL, Witness
from tracesplit.runtime.step import Step, plainly
from tracesplit.runtime.witnesses import Replay


def forward_that_can_yield(step: Step, bound: list[Any]) -> tuple[Any, Callable[[], int]]:
    """The results of `Step.forward`, and a function that frees what it can and gives the bytes."""
    generators = step.convention.arguments.generators
    states = {at: bound[at].clone_state() for at, _ in generators if at is not None}
    results = _, saved, _, rng = step.forward(bound)
    if _torch.saved_tensor_hooks() is not None or not step.is_repeatable:
        return results, int
    rng.eviction = Eviction(step, bound, saved, states)
    reference = weakref.ref(rng.eviction)
    return results, lambda: eviction.drop() if (eviction := reference()) else 0


class Eviction:
    def __init__(
        self, step: Step, bound: list[Any], saved: list[Tensor], states: dict[int, Any]
    ) -> None:
        self.step, self.states = step, states
        self.inputs = [bound[position] for position in step.positions]
        self.generators = [
            torch.Generator(device) if at is None else bound[at]
            for at, device in step.convention.arguments.generators
        ]
        self.seeded = [bound[at] for at in states]
        kept = {*step.joint.inputs, *step.joint.outputs, *step.joint.reserve}
        self.own = {i: saved[i] for i, value in enumerate(step.passes.saved) if value not in kept}
        self.dropped: dict[int, Witness] = {}

    def drop(self) -> int:
        freed = 0
        with _torch.no_torch_function():
            for index, tensor in self.own.items():
                if tensor.nbytes > SMALL and _torch.is_only_user(tensor):
                    freed += tensor.untyped_storage().nbytes()
                    self.dropped[index], tensor.data = Witness(tensor), tensor.new_empty(0)
        return freed

    def restore(self) -> None:
        """Before backward reads the saved tensors."""
        step, mutated = self.step, self.step.convention.effects.mutated
        if not self.dropped:
            return
        with preserved(self.seeded), _torch.no_torch_function(), torch.no_grad():
            for generator, state in zip(self.seeded, self.states.values(), strict=True):
                generator.set_state(state.get_state())
            pairs = zip(step.joint.inputs, self.inputs, strict=True)
            inputs = [primitives.copy_storage(t) if v in mutated else t for v, t in pairs]
            rng = Replay(self.generators, step.convention.settings)
            try:
                saved = plainly(step.dtype, step.function(step.passes.forward), inputs, rng)[1]
            except Diverged:
                raise changed_input("An input") from None
            if any(witness.differs(saved[index]) for index, witness in self.dropped.items()):
                raise changed_input("An input")
            for index in self.dropped:
                self.own[index].data = saved[index]
