"""Branches on tensor values: the slice that computes the value runs on the real inputs."""

import torch

from tracesplit.ir import Op, Value, interpreter, primitives
from tracesplit.ir.randomness import Draws, preserved
from tracesplit.tracer.inference import Untraceable
from tracesplit.tracer.inputs import Inputs

_LARGEST_KEPT = 1024


class ValueGuards:
    def __init__(self) -> None:
        self.expected: list[str] = []
        self.known: dict[Value, torch.Tensor] = {}

    def read(self, reader: Op, ops: list[Op], inputs: Inputs) -> tuple[object, Op]:
        """What `reader` returns on the real data, and the op that checks it on later calls."""
        if any(op.target is primitives.awaited for op in ops):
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
            found = interpreter.call(reader, env)
        self.known.update((value, env[value]) for value in small)
        args = (len(self.expected), repr(found), reader.target, *reader.args)
        self.expected.append(repr(found))
        return found, Op(primitives.expect, args, reader.kwargs)
