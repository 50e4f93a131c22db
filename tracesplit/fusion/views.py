"""Views written as reshapes, slices and permutations. `as_strided` would end Inductor's fusion."""

import itertools

from torch import Tensor

from tracesplit.ir import Layout, View


def _by_stride(layout: Layout) -> list[int]:
    return sorted(range(len(layout.shape)), key=lambda dim: -layout.stride[dim])


def flattened(tensor: Tensor, layout: Layout) -> Tensor:
    """The elements in the order in which a storage with this dense layout holds them."""
    return tensor.to(layout.dtype).permute(_by_stride(layout)).contiguous().view(-1)


def viewed(flat: Tensor, view: View) -> Tensor:
    layout, offset = view.layout, view.offset // view.layout.dtype.itemsize
    moving = [d for d in _by_stride(layout) if layout.shape[d] > 1 and layout.stride[d]]
    lengths = [*(layout.shape[d] for d in moving), 1]
    steps = list(itertools.pairwise([len(flat), *(layout.stride[d] for d in moving), 1]))
    starts = [offset % outer // step for outer, step in steps]
    fits = (
        outer % step == 0 and start + length <= outer // step
        for (outer, step), start, length in zip(steps, starts, lengths, strict=True)
    )
    if not all(fits):
        return flat.as_strided(layout.shape, layout.stride, offset)
    tensor = flat.view([outer // step for outer, step in steps])
    tensor = tensor[tuple(slice(s, s + n) for s, n in zip(starts, lengths, strict=True))].squeeze(
        -1
    )
    tensor = tensor.permute([moving.index(dim) for dim in sorted(moving)])
    tensor = tensor[tuple(slice(None) if d in moving else None for d in range(len(layout.shape)))]
    return tensor.expand(layout.shape)
