"""Trace -> trace. Only `chunked` changes any bit of a result."""

from collections.abc import Sequence

from tracesplit.ir import Joint, Op
from tracesplit.rewrites.chunking import chunked
from tracesplit.rewrites.cleanup import (
    reordered,
    with_reserve,
    without_dead_ops,
    without_shape_reads,
)
from tracesplit.rewrites.forms import with_forms
from tracesplit.rewrites.reuse import as_eager_sums, in_place, with_reuse
from tracesplit.rewrites.ties import with_stable_ties

__all__ = ["as_eager_sums", "chunked", "in_place", "simplify", "tighten", "with_stable_ties"]


def simplify(joint: Joint, spare: Sequence[Op] = (), is_separate: bool = False) -> Joint:
    """Removes needless reads and ops. `spare` is a backward that must remain possible."""
    joint = joint.replace(backward=without_shape_reads(joint.backward))
    if spare:
        joint = with_reserve(joint, without_shape_reads(spare), is_separate)
    return without_dead_ops(joint)


def tighten(joint: Joint, allow_partial: bool) -> Joint:
    """Offers the partitioner shorter lifetimes, dead buffers and smaller forms."""
    return with_forms(with_reuse(reordered(joint)), allow_partial)
