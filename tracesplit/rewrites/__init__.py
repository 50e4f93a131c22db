"""Rewrites a joint trace into ones that compute the same in less memory.

Only `chunked` and `tiled` change any bit of a result. The others remove needless work, or give the
partitioner options that it is free to ignore.
"""

# ruff: noqa: F401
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
from tracesplit.rewrites.forms import with_forms, with_host_forms
from tracesplit.rewrites.reuse import as_eager_sums, with_reuse
from tracesplit.rewrites.ties import with_held_choices, with_stable_ties


def simplify(joint: Joint, other_backward: Sequence[Op] = (), is_separate: bool = False) -> Joint:
    """Removes needless reads and ops, but keeps what `other_backward` needs. See `with_reserve`."""
    joint = joint.replace(backward=without_shape_reads(joint.backward))
    if other_backward:
        joint = with_reserve(joint, without_shape_reads(other_backward), is_separate)
    return without_dead_ops(joint)


def tighten(joint: Joint) -> Joint:
    """Shortens lifetimes, and marks the buffers that results could take over."""
    return with_reuse(reordered(joint))
