"""Measures a recording, and records it again until its layouts are those of the real kernels.

A fake kernel can be wrong about strides. Other strides change how later ops round, and can send
eager down another path, so a recording is never patched: it is made anew with what was learnt.
"""

import warnings
from collections.abc import Callable
from typing import Protocol, TypeVar

from tracesplit import kernels
from tracesplit.errors import RecordingFailed
from tracesplit.ir import Op
from tracesplit.kernels.facts import FACTS, Key
from tracesplit.planner.choice import Candidate

_MOST_RECORDINGS = 200
"""A wrong layout hides those after it, so each may take a recording of its own."""


class Planner(Protocol):
    """One recording on its way to a plan."""

    operands: kernels.Operands

    def measure(self) -> list[Op]:
        """Measures the new ops, and returns those whose fake kernels got a layout wrong."""

    def choose(self) -> Candidate: ...


AnyPlanner = TypeVar("AnyPlanner", bound=Planner)


def confirmed(record: Callable[[bool], AnyPlanner]) -> AnyPlanner:
    """Returns a measured planner. `record(again)` makes one, from a fresh recording if `again`."""
    FACTS.forget_if_full()
    planner = record(False)
    corrected: set[Key] = set()
    for _ in range(_MOST_RECORDINGS):
        wrong = planner.measure()
        try:
            keys = kernels.correct(wrong, planner.operands)
            if not keys:
                return planner
            if keys <= corrected:
                break
            corrected |= keys
            planner = record(True)
        except RecordingFailed as failure:
            _warn(wrong[0], f"tracing again raised {failure.error!r}")
            return planner
    _warn(wrong[0], "tracing again did not correct that")
    return planner


def _warn(op: Op, reason: str) -> None:
    warnings.warn(
        f"tracesplit: Gradients may round differently from eager's. {op.name} has other strides "
        f"than its fake kernel, and {reason}.",
        stacklevel=2,
    )
