"""The versions of a step's trace, among which a search chooses."""

from collections.abc import Sequence
from typing import NamedTuple

from tracesplit import costs, rewrites
from tracesplit.ir import Joint, Op, Resizer
from tracesplit.ir.dataflow import producers
from tracesplit.options import Options
from tracesplit.planner.samples import finer


class Drafts(NamedTuple):
    """Versions that `finished` has yet to be applied to."""

    whole: list[Joint]
    """The recorded trace, and perhaps one with each convolution's two gradients apart."""
    chunked: list[Joint]


class Rewriter:
    def __init__(self, options: Options, other_backward: Sequence[Op]) -> None:
        """`other_backward` is a backward from other outputs, which must stay possible."""
        self.options, self.other_backward = options, other_backward
        self.overridden: set[Op] = set()
        """The ops that `save` or `recompute` names."""

    def drafts(
        self, joint: Joint, is_divisible: bool, settled: Resizer, is_brief: bool = False
    ) -> Drafts:
        save, recompute, is_exact = self.options.save, self.options.recompute, self.options.exact
        costs.check_patterns(joint.forward, "save", save)
        costs.check_patterns(joint.forward, "recompute", recompute)
        if not is_exact:
            joint = rewrites.with_stable_ties(joint, self.other_backward)
        joint = rewrites.simplify(joint, self.other_backward, is_divisible)
        self.overridden = {op for op in joint.forward if costs.overridden(op, save, recompute)}
        chunked = [] if is_exact else rewrites.chunked(joint, self.overridden, is_brief)
        if not is_exact and not self.overridden:
            chunked += finer([joint, *chunked], settled)
        return Drafts([joint, *filter(None, [rewrites.with_split_gradients(joint)])], chunked)

    def finished(self, version: Joint) -> Joint:
        """Shortens lifetimes, and adds the other forms in which values may be saved."""
        if self.options.executor == "inductor":
            version = rewrites.with_held_choices(version)
        version = rewrites.with_forms(rewrites.tighten(version), not self.other_backward)
        named = producers(self.overridden)
        version = version.replace(forms=tuple(f for f in version.forms if f.value not in named))
        return self.offloading(version, self.options.offload)

    def offloading(self, version: Joint, limit: float) -> Joint:
        rerun = (op for op in self.overridden if not costs.overridden(op, self.options.save, ()))
        return rewrites.with_host_forms(version, limit, producers(rerun))
