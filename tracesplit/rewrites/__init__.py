"""Joint trace -> joint traces that compute the same in less memory.

Only `chunked` and `tiled` change any bit of a result. The others drop needless work, or offer the
partitioner chances that it is free to leave.
"""

from collections.abc import Sequence

from tracesplit.ir import Joint, Op
from tracesplit.rewrites.chunking import chunked
from tracesplit.rewrites.chunking.tiles import tiled
from tracesplit.rewrites.cleanup import (
    reordered,
    with_reserve,
    without_dead_ops,
    without_shape_reads,
)
from tracesplit.rewrites.convolutions import with_split_gradients
from tracesplit.rewrites.forms import with_forms
from tracesplit.rewrites.reuse import as_eager_sums, with_reuse
from tracesplit.rewrites.ties import with_held_choices, with_stable_ties

__all__ = [
    "as_eager_sums",
    "chunked",
    "simplify",
    "tighten",
    "tiled",
    "with_forms",
    "with_held_choices",
    "with_split_gradients",
    "with_stable_ties",
]


def simplify(joint: Joint, other_backward: Sequence[Op] = (), is_separate: bool = False) -> Joint:
    """Removes needless reads and ops. `other_backward`, from other outputs, remains possible."""
    joint = joint.replace(backward=without_shape_reads(joint.backward))
    if other_backward:
        joint = with_reserve(joint, without_shape_reads(other_backward), is_separate)
    return without_dead_ops(joint)


def tighten(joint: Joint) -> Joint:
    """Shortens lifetimes, and marks the buffers that results could take over."""
    return with_reuse(reordered(joint))
