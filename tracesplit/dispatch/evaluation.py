"""Decides whether a call with gradients off can run as plain PyTorch within a budget in bytes.

Most such calls need far less memory than training, and `generate` makes many small ones. So they
are not traced unless they must be. A dry run on hollow tensors gives the peak of one call, and that
figure also answers for later calls of nearby sizes.
"""

import functools
import math
from collections import deque
from typing import Any, NamedTuple

from tracesplit import compat, planner, progress, tracer
from tracesplit.dispatch.fallback import kind_of
from tracesplit.options import Options
from tracesplit.tracer import Call
from tracesplit.tracer.python import fields, objects

_POWER = 3
"""A call's memory is taken to grow at most with this power of its largest argument's growth."""
_MOST_KNOWN = 64


class Outline(NamedTuple):
    """All that is compared between two calls. Only calls of one `kind` are compared at all."""

    kind: Any
    shapes: list[tuple[int, ...]]
    """The shape of each tensor and array in the arguments, and the length of each text."""
    numbers: list[float]
    """The numbers among the arguments. Memory may grow with one, as with a size, or against it."""

    @staticmethod
    def of(call: Call) -> "Outline":
        given = (*call.args, *call.kwargs.values())
        with compat.no_torch_function():
            tensors = [tensor for _, tensor in fields.tensors_in(given)]
            shapes = [(t.numel(),) if t.is_nested else tuple(t.shape) for t in tensors]
            flags: list[Any] = [tensor.dtype for tensor in tensors]
        numbers = []
        for leaf in fields.leaves_in(given):
            if type(leaf) in (int, float) and 0 < leaf < math.inf:
                numbers.append(leaf)
            elif isinstance(leaf, str | bytes) and not (type(leaf) is str and leaf.isidentifier()):
                shapes.append((len(leaf),))
            elif objects.is_array(leaf):
                shapes.append(leaf.shape)
            else:
                flags.append(leaf if isinstance(leaf, int | float | str) else type(leaf))
        kind = kind_of(call), compat.any_autocast(), flags, [*map(len, shapes)], len(numbers)
        return Outline(kind, shapes, numbers)

    def growth_since(self, earlier: "Outline") -> float:
        """Returns the largest factor by which an argument has grown. No shrinking offsets that."""
        pairs = (zip(*each, strict=True) for each in zip(self.shapes, earlier.shapes, strict=True))
        factors = [math.prod(max(a / (b or 1), 1) for a, b in each) for each in pairs]
        factors += (max(a / b, b / a) for a, b in zip(self.numbers, earlier.numbers, strict=True))
        return min(max(factors, default=1), 2**64)


class PlainPeaks:
    """The peaks that earlier calls with gradients off had, or would have had, as plain PyTorch."""

    def __init__(self, options: Options) -> None:
        assert options.budget is not None and options.budget.nbytes is not None
        self.options, self.limit = options, options.budget.nbytes
        self.known: deque[tuple[Outline, float]] = deque(maxlen=_MOST_KNOWN)

    def fits(self, call: Call, outline: Outline) -> bool | None:
        """Returns None if only a real run can tell, since the call cannot be traced."""
        alike = [(other, peak) for other, peak in list(self.known) if other.kind == outline.kind]
        for other, peak in reversed(alike):
            if peak * outline.growth_since(other) ** _POWER <= self.limit:
                return True
        for other, peak in alike:
            if peak / other.growth_since(outline) ** _POWER > self.limit:
                return False
        if self.options.mode == "live" or compat.why_no_traces():
            return None
        with planner.planning(progress.TRACING):
            shrink = functools.partial(planner.shrunk, self.options)
            found = tracer.dry_run(call, tracer.DryRun(), shrink).peak
        if found is not None:
            self.note(outline, found)
        return None if found is None else found <= self.limit

    def note(self, outline: Outline, peak: float) -> None:
        self.known.append((outline, max(peak, 1)))
