"""Branches on tensor values: the slice that computes the value runs on the real inputs."""

import torch

from tracesplit.errors import Untraceable
from tracesplit.ir import Op, Value, interpreter
from tracesplit.ir.nodes import Expectation
from tracesplit.ir.randomness import Draws, preserved
from tracesplit.tracer.inputs import Inputs

_LARGEST_KEPT = 1024


class ValueGuards:
    def __init__(self) -> None:
        self.count = 0
        self.known: dict[Value, torch.Tensor] = {}

    def read(self, reader: Op, ops: list[Op], inputs: Inputs) -> tuple[object, Op]:
        """What `reader` returns on the real data, and the op that checks it on later calls."""
        if any(op.modes.awaited for op in ops):
            raise Untraceable(
                "A tensor's value is read after a collective, so ranks could retrace at different "
                "times and hang. Read it before the collective, or outside the compiled function"
            )
        known = inputs.real_tensors() | self.known
        needed = interpreter.needed_for(ops, reader.reads, known)
        sources = {value for op in (*needed, reader) for value in op.reads}
        if any(known[value].is_meta for value in sources & known.keys()):
            raise Untraceable(
                "The program reads a value that depends on a tensor on the meta device, which has "
                "no data. Create that tensor on a real device"
            )
        small = {v for v in reader.reads if v.nbytes <= _LARGEST_KEPT and v not in known}
        generators = inputs.real_generators()
        with interpreter.plain_kernels(), preserved(generators):
            env = interpreter.run(needed, known, set(reader.reads), Draws(generators))
            result = interpreter.call(reader, env)
        self.known.update((value, env[value]) for value in small)
        self.count += 1
        return result, reader.with_modes(expects=Expectation(self.count - 1, repr(result)))
