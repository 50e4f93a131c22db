"""Makes versions of a trace in which the ops around large values run on a chunk of rows at a time.

Those values then never exist whole. Only rounding changes, and the planner picks a version.

`preparation` rewrites ops into ones that can be chunked. `regions` starts from a large value, the
seed, and finds the ops around it that treat the same rows independently. It relies on `dimensions`
for how each op carries rows, and on `rows` for where those lie in a storage. `grouping` sorts a
region's ops into loops, and `folding` puts one op for each loop into the trace. Last, `bodies`
writes each loop out for a chunk size. The regions whose seeds are about equally large form a tier,
and each version has one tier more than the one before.
"""

import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

from tracesplit.ir import Joint, Op, Value
from tracesplit.rewrites.chunking.bodies import loop_of
from tracesplit.rewrites.chunking.dimensions import Dimensions
from tracesplit.rewrites.chunking.folding import PendingLoop, in_each_pass, in_one_sweep
from tracesplit.rewrites.chunking.one_sweep import scaled
from tracesplit.rewrites.chunking.preparation import prepared
from tracesplit.rewrites.chunking.regions import Edges, Region, Scale, best_region
from tracesplit.rewrites.cleanup import with_reserve, without_dead_ops

_SMALLEST = 32 * 1024
"""The bytes of the smallest value that is worth a loop."""
_TIERS = 3
_SAME_TIER = 0.6
"""A seed joins a tier if it has more than this share of the bytes of the tier's first seed."""
_NEARLY_HALF, _NEARLY_ALL = 0.4, 0.9
"""A region grows from a seed through the values that have at least this share of its elements.
`_NEARLY_HALF` lets a gated MLP's two halves join their product. Where that joins more ops than one
loop can take, `_NEARLY_ALL` is tried."""
_FINER = 4
"""The ratio between one chunk size and the next."""
_MOST_CHUNKS = 256


def chunked(joint: Joint, fixed: Collection[Op], is_brief: bool = False) -> list[Joint]:
    """Returns versions with ever more regions chunked, largest first, each at a few chunk sizes.

    The ops in `fixed` stay as they are. `is_brief` leaves out the versions that seldom win.
    """
    start = without_dead_ops(prepared(joint, _SMALLEST, fixed))
    tiers = list(itertools.islice(_Tiers(start, fixed, allow_one_sweep=True), _TIERS - is_brief))
    versions = [_with_loops(tier, nbytes) for tier in tiers for nbytes in tier.chunk_sizes]
    if tiers and not is_brief and any(op.target is scaled for op in tiers[-1].joint.backward):
        # Gradients that are made early are held for longer, so the smallest plan may not want them.
        apart = list(_Tiers(start, fixed, allow_one_sweep=False))
        versions += [_with_loops(tier, tier.chunk_sizes[-1]) for tier in apart[:1] + apart[1:][-1:]]

    def with_whole_ops(version: Joint) -> Joint:
        """Keeps what an unplanned backward, as with `create_graph`, needs to run unchunked."""
        extra = with_reserve(joint.replace(backward=version.backward), joint.backward, False)
        return version.replace(reserve=tuple(dict.fromkeys((*joint.reserve, *extra.reserve))))

    return [with_whole_ops(version) for version in versions]


class _Tier(NamedTuple):
    joint: Joint
    size: int
    """The bytes of the largest value in the regions that this tier adds."""
    chunk_sizes: list[int]


class _Tiers:
    """Turns regions into pending loops, largest first, and yields the trace after each tier."""

    def __init__(self, joint: Joint, fixed: Collection[Op], allow_one_sweep: bool) -> None:
        self.joint = joint
        self.folds = (in_one_sweep, in_each_pass) if allow_one_sweep else (in_each_pass,)
        self.dimensions: dict[Op, Dimensions | None] = dict.fromkeys(fixed)
        self.edges = Edges(joint, self.dimensions)
        made = (value for op in reversed(joint.forward) for value in op.defines)
        self.seeds = sorted(made, key=lambda value: -value.nbytes)
        self.tried: set[Value] = set()

    def __iter__(self) -> Iterator[_Tier]:
        for _ in range(_TIERS):
            size = 0
            while (seed := self.next_seed()) and seed.nbytes > size * _SAME_TIER:
                if self.fold(seed):
                    size = size or seed.nbytes
            if not size:
                return
            # Chunks far smaller than the values that stay whole would only cost time.
            finest = max(seed.nbytes // _FINER if seed else 0, size // _MOST_CHUNKS, _SMALLEST // 8)
            sizes = [size // _FINER]
            while sizes[-1] > finest:
                sizes.append(sizes[-1] // _FINER)
            yield _Tier(self.joint, size, sizes)

    def next_seed(self) -> Value | None:
        for value in self.seeds:
            op = self.edges.producer.get(value)
            if value.nbytes < _SMALLEST:
                break
            if value not in self.tried and op is not None and self.edges.dimensions(op):
                return value
        return None

    def fold(self, seed: Value) -> bool:
        for region in self.regions(seed):
            for fold in self.folds:
                if folded := fold(self.joint, region, self.edges):
                    self.tried.add(seed)
                    self.joint, self.edges = folded, Edges(folded, self.dimensions)
                    return True
        self.tried.update(self.edges.around(seed, Scale(seed.layout.numel * _NEARLY_ALL)))
        return False

    def regions(self, seed: Value) -> Iterator[Region]:
        half = seed.layout.numel * _NEARLY_HALF
        scales = [Scale(half), Scale(seed.layout.numel * _NEARLY_ALL)]
        views = (
            view
            for value in self.edges.around(seed, scales[0])
            for op in self.edges.readers[value]
            for view in op.operands
            if view.value is value
        )
        if any(view.layout.numel <= half for view in views):  # Ops may read one sequence each.
            scales.insert(0, Scale(half, seed.layout.shape[-1]))
        regions = (best_region(self.edges, self.edges.around(seed, s), s) for s in scales)
        return filter(None, regions)


def _with_loops(tier: _Tier, nbytes: int) -> Joint:
    """Returns the tier's trace with each pending loop written out for chunks of `nbytes`."""

    def finished(op: Op) -> Op:
        if not isinstance(pending := op.target, PendingLoop):
            return op
        # A loop from an earlier tier gets larger chunks: few values are live beside it, so it has
        # the room, and matmuls on few rows are slow.
        whole = pending.group.largest.nbytes
        own = max(nbytes * _FINER, whole // _MOST_CHUNKS) if whole > tier.size else nbytes
        return op.replace(target=loop_of(pending.group, pending.results, own))

    joint = tier.joint
    forward, backward = (  # A loop without results would count as an effect, and stay.
        tuple(finished(op) for op in ops if op.defines or not isinstance(op.target, PendingLoop))
        for ops in (joint.forward, joint.backward)
    )
    return without_dead_ops(joint.replace(forward=forward, backward=backward))
