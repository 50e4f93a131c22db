"""Views written as reshapes, slices and permutations. `as_strided` would end Inductor's fusion."""

import itertools

from torch import Tensor

from tracesplit.ir import Layout, View
from tracesplit.ir.resizing import Resizer
from tracesplit.ir.sizes import surely_at_most


def _by_stride(layout: Layout) -> list[int]:
    return sorted(range(len(layout.shape)), key=lambda dim: -layout.stride[dim])


def flattened(tensor: Tensor, layout: Layout) -> Tensor:
    """The elements in the order in which a storage with this dense layout holds them."""
    return tensor.to(layout.dtype).permute(_by_stride(layout)).contiguous().view(-1)


def viewed(flat: Tensor, view: View, sized: Resizer) -> Tensor:
    """`sized` turns formulas into the numbers or the symbols that `flat` has."""
    layout, offset = view.layout, view.offset // view.layout.dtype.itemsize
    moving = [d for d in _by_stride(layout) if layout.shape[d] > 1 and layout.stride[d]]
    lengths = [*(layout.shape[d] for d in moving), 1]
    strides = [view.value.layout.numel, *(layout.stride[d] for d in moving), 1]
    steps = list(itertools.pairwise(strides))
    starts = [offset % outer // step for outer, step in steps]
    fits = (
        outer % step == 0 and surely_at_most(start + length, outer // step)
        for (outer, step), start, length in zip(steps, starts, lengths, strict=True)
    )
    if not all(fits):
        return flat.as_strided(*sized((layout.shape, layout.stride, offset)))
    tensor = flat.view(sized([outer // step for outer, step in steps]))
    ranges = (slice(sized(s), sized(s + n)) for s, n in zip(starts, lengths, strict=True))
    tensor = tensor[tuple(ranges)].squeeze(-1).permute([moving.index(d) for d in sorted(moving)])
    tensor = tensor[tuple(slice(None) if d in moving else None for d in range(len(layout.shape)))]
    return tensor.expand(sized(layout.shape))
