"""Lets a traced call free its saved tensors when an unexpected call needs the shared budget.

The evicted call's backward then starts by running the whole forward again. Checksums of the freed
tensors show whether that gave the same values, so the inputs need no checks of their own.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tracesplit import compat
from tracesplit.errors import changed_input
from tracesplit.ir import primitives
from tracesplit.ir.modes import Diverged
from tracesplit.ir.randomness import preserved
from tracesplit.kernels.checksums import SMALL, Checksum, differing
from tracesplit.runtime.replay import Replay
from tracesplit.runtime.step import Step, run_generated
from tracesplit.tracer import Bound


def evictable_forward(step: Step, bound: Bound) -> tuple[Any, Callable[[], int]]:
    """Returns the results of `Step.forward`, and a function that evicts the saved tensors.

    That function frees as many as it can, and returns the bytes freed.
    """
    again = ForwardAgain(step, bound)
    results = _, saved, _, rng = step.forward(bound)
    if compat.saved_tensor_hooks() is not None or not step.is_repeatable:
        return results, lambda: 0
    rng.eviction = Eviction(step, bound, saved, again)
    reference = weakref.ref(rng.eviction)
    return results, lambda: eviction.drop() if (eviction := reference()) else 0


class ForwardAgain:
    """Runs a forward a second time, with the random numbers of the first. Make it before that."""

    def __init__(self, step: Step, bound: Bound) -> None:
        places = [at for at, _ in step.convention.arguments.generators if at is not None]
        self.step, self.generators, self.floats = step, step.generators(bound), bound.floats
        self.seeded = [bound[at] for at in places]
        self.states = [generator.clone_state() for generator in self.seeded]

    def __call__(self, inputs: list[Tensor]) -> Any:
        """Returns the outputs' storages, the saved tensors and the reserve."""
        step = self.step
        with preserved(self.seeded), compat.no_torch_function(), torch.no_grad():
            for generator, state in zip(self.seeded, self.states, strict=True):
                generator.set_state(state.get_state())
            rng = Replay(self.generators, step.convention.settings, self.floats)
            try:
                return run_generated(step.dtype, step.function(step.passes.forward), inputs, rng)
            except Diverged:
                raise changed_input("An input") from None


class Eviction:
    def __init__(
        self, step: Step, bound: list[Any], saved: list[Tensor], again: ForwardAgain
    ) -> None:
        self.step, self.again = step, again
        self.inputs = [bound[position] for position in step.positions]
        kept = {*step.joint.inputs, *step.joint.outputs, *step.joint.reserve}
        kept.update(form.packed for form in step.joint.forms if form.is_on_host)
        self.own = {i: saved[i] for i, value in enumerate(step.passes.saved) if value not in kept}
        """The saved tensors that only backward refers to, by their index."""
        self.dropped: dict[int, Checksum] = {}

    def drop(self) -> int:
        freed = 0
        with compat.no_torch_function():
            for index, tensor in self.own.items():
                if tensor.nbytes > SMALL and compat.is_only_user(tensor):
                    freed += tensor.untyped_storage().nbytes()
                    self.dropped[index], tensor.data = Checksum(tensor), tensor.new_empty(0)
        return freed

    def restore(self) -> None:
        """Reruns forward to refill the tensors that were dropped."""
        mutated = self.step.convention.effects.mutated
        if not self.dropped:
            return
        with compat.no_torch_function(), torch.no_grad():
            pairs = zip(self.step.joint.inputs, self.inputs, strict=True)
            inputs = [primitives.copy_storage(t) if v in mutated else t for v, t in pairs]
            new = self.again(inputs)[1]
            if any(differing([(old, new[index]) for index, old in self.dropped.items()])):
                raise changed_input("An input")
            for index in self.dropped:
                self.own[index].data = new[index]
