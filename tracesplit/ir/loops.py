"""An op that runs other ops on one chunk of rows after another."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from tracesplit.ir.nodes import Op, Value


class Sweep(NamedTuple):
    """Ops that run `count` times. Each view's `step` moves it on to the next chunk."""

    count: int  # type: ignore[assignment]
    ops: tuple[Op, ...]


@dataclass(frozen=True, eq=False)
class Loop:
    """The target of an op that loops over chunks. The printer writes it out as a function.

    Chunks of another length, such as the last, have a sweep of their own.
    """

    parameters: tuple[Value, ...]
    setup: tuple[Op, ...]
    """The ops that allocate the results and the running sums, which the sweeps write into."""
    sweeps: tuple[Sweep, ...]
    finish: tuple[Op, ...]
    results: tuple[Value, ...]

    __name__ = "loop"

    def __call__(self, *args: Any) -> Any:
        raise NotImplementedError("A loop runs as generated code, or in the interpreter.")

    @property
    def ops(self) -> tuple[Op, ...]:
        return (*self.setup, *(op for sweep in self.sweeps for op in sweep.ops), *self.finish)


def unrolled(ops: Iterable[Op]) -> Iterator[Op]:
    """Yields the ops, with each loop replaced by the ops inside it."""
    for op in ops:
        yield from op.target.ops if isinstance(op.target, Loop) else (op,)
