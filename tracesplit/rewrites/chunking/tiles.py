"""Runs a convolution on a few tiles at a time, so that its workspace is only theirs.

A tile is a range of the first spatial dimension of one sample. It reads that range of the input
with its halo, the rows around it that the kernel reaches.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tracesplit.ir import Op

aten = torch.ops.aten

_BACKWARD = aten.convolution_backward.default
_TILES = 16
_SMALL, _LARGE = 32 * 1024, 256 * 1024
"""An op is tiled if its largest value has at least `_LARGE` bytes. From `_SMALL` bytes on, it is
tiled unless another op's is far larger."""


class Geometry(NamedTuple):
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int

    def of_tile(self) -> tuple[Any, ...]:
        """Returns `convolution`'s arguments after the bias. A tile's rows are already padded."""
        padding = [0, *self.padding[1:]]
        return self.stride, padding, self.dilation, False, [0] * len(padding), self.groups


class _Tile(NamedTuple):
    sample: int
    rows: slice
    """The tile's rows in the result."""
    reach: slice
    """The rows of the input that the tile reads."""
    inside: slice
    """The place of those input rows in the padded tile."""


class _Tiling:
    """Tiles are stacked in batches of at least two, since one small sample gets a slow kernel."""

    def __init__(
        self, source: Sequence[int], rows: int, weight: Tensor, geometry: Geometry
    ) -> None:
        samples, stride = source[0], geometry.stride[0]
        self.step = -(-rows // -(-2 * _TILES // samples))
        self.slots = max(samples // _TILES, 2)
        self.length = (self.step - 1) * stride + geometry.dilation[0] * (weight.shape[2] - 1) + 1
        tiles = []
        for sample, first in itertools.product(range(samples), range(0, rows, self.step)):
            start = first * stride - geometry.padding[0]
            low, high = (min(max(row, 0), source[2]) for row in (start, start + self.length))
            inside = slice(max(low - start, 0), max(low - start, 0) + high - low)
            own = slice(first, min(first + self.step, rows))
            tiles.append(_Tile(sample, own, slice(low, high), inside))
        self.batches = [tiles[at : at + self.slots] for at in range(0, len(tiles), self.slots)]

    def blank(self, like: Tensor, shape: Sequence[int], rows: int) -> Tensor:
        return like.new_zeros((self.slots, shape[1], rows, *shape[3:]))

    def inputs(self, source: Tensor, tiles: list[_Tile]) -> Tensor:
        batch = self.blank(source, source.shape, self.length)
        for slot, tile in zip(batch, tiles, strict=False):
            slot[:, tile.inside] = source[tile.sample, :, tile.reach]
        return batch

    def gradients(self, gradient: Tensor, tiles: list[_Tile]) -> Tensor:
        batch = self.blank(gradient, gradient.shape, self.step)
        for slot, tile in zip(batch, tiles, strict=False):
            slot[:, : tile.rows.stop - tile.rows.start] = gradient[tile.sample, :, tile.rows]
        return batch


def in_tiles(
    source: Tensor, weight: Tensor, bias: Any, geometry: Any, shape: Any, stride: Any
) -> Tensor:
    geometry, result = Geometry(*geometry), source.new_empty_strided(shape, stride)
    tiling = _Tiling(source.shape, shape[2], weight, geometry)
    for tiles in tiling.batches:
        batch = aten.convolution(tiling.inputs(source, tiles), weight, bias, *geometry.of_tile())
        for slot, (sample, rows, _, _) in enumerate(tiles):
            result[sample, :, rows] = batch[slot, :, : rows.stop - rows.start]
        del batch
    return result


def input_gradient_in_tiles(
    gradient: Tensor, weight: Tensor, geometry: Any, shape: Any, stride: Any
) -> Tensor:
    geometry, result = Geometry(*geometry), gradient.new_empty_strided(shape, stride).zero_()
    tiling = _Tiling(shape, gradient.shape[2], weight, geometry)
    rest = tiling.blank(gradient, shape, tiling.length), weight, None, *geometry.of_tile()
    for tiles in tiling.batches:
        batch = _BACKWARD(tiling.gradients(gradient, tiles), *rest, [True, False, False])[0]
        for slot, tile in enumerate(tiles):
            result[tile.sample, :, tile.reach].add_(batch[slot, :, tile.inside])
        del batch
    return result


def weight_gradient_in_tiles(
    gradient: Tensor, source: Tensor, weight: Tensor, geometry: Any, stride: Any
) -> Tensor:
    geometry, wide = Geometry(*geometry), torch.promote_types(weight.dtype, torch.float32)
    total = weight.new_empty_strided(weight.shape, stride, dtype=wide).zero_()
    tiling = _Tiling(source.shape, gradient.shape[2], weight, geometry)
    rest = weight, None, *geometry.of_tile(), [False, True, False]
    for tiles in tiling.batches:
        operands = tiling.gradients(gradient, tiles), tiling.inputs(source, tiles)
        total += _BACKWARD(*operands, *rest)[1]
        del operands
    return total.to(weight.dtype)


def _of_channels(tensor: Tensor, channels: slice) -> Tensor:
    return tensor[:, channels].contiguous() if tensor.dim() > 1 else tensor[channels]


def norm_gradient_in_tiles(*operands: Any) -> list[Tensor | None]:
    """Runs batch norm's backward on a few channels at a time. The CPU's makes its result twice."""
    *given, strides = operands
    source, mask = given[1], given[-1]
    result, sums = source.new_empty_strided(source.shape, strides), []
    step = -(-source.shape[1] // _TILES)
    for first in range(0, source.shape[1], step):
        channels = slice(first, first + step)
        parts = [_of_channels(t, channels) if torch.is_tensor(t) else t for t in given]
        result[:, channels], *own = aten.native_batch_norm_backward(*parts)
        sums.append(own)
        del parts
    columns = zip(mask[1:], zip(*sums, strict=True), strict=True)
    return [result, *(torch.cat(column) if is_wanted else None for is_wanted, column in columns)]


def tiled(ops: Sequence[Op]) -> tuple[Op, ...]:
    """Returns the ops, with large convolutions and batch norm's backward run in tiles."""
    sizes = {
        op: max(int(value.nbytes) for value in (*op.reads, *op.defines))
        for op in ops
        if op.target in _RULES and not op.has_modes and not op.pinned
    }
    least = min(max(max(sizes.values(), default=0) // 4, _SMALL), _LARGE)
    parts = (_RULES[op.target](op) if sizes.get(op, 0) >= least else [op] for op in ops)
    return tuple(itertools.chain.from_iterable(parts))


def _norm_backward(op: Op) -> Iterator[Op]:
    if op.results[0] is not None and op.results[0].layout.device.type == "cpu":
        op = op.replace(target=norm_gradient_in_tiles, args=(*op.args, op.results[0].layout.stride))
    yield op


def _convolution(op: Op) -> Iterator[Op]:
    is_forward = op.target is aten.convolution.default
    stride, padding, dilation, is_transposed, _, groups = op.args[3 if is_forward else 4 :][:6]
    rank = len(op.args[0].layout.shape) - 2
    geometry = (*([*each] * (rank // len(each)) for each in (stride, padding, dilation)), groups)
    if is_transposed:
        yield op
    elif is_forward:
        yield op.replace(target=in_tiles, args=(*op.args[:3], geometry, *op.results.layout[:2]))
    else:
        (gradient, source, weight), (for_input, for_weight, for_bias) = op.args[:3], op.results
        if for_bias:
            dims = [0, *range(2, rank + 2)]
            yield op.replace(target=aten.sum.dim_IntList, args=(gradient, dims), results=for_bias)
        if for_weight:
            args: Any = gradient, source, weight, geometry, for_weight.layout.stride
            yield op.replace(target=weight_gradient_in_tiles, args=args, results=for_weight)
        if for_input:
            args = gradient, weight, geometry, *for_input.layout[:2]
            yield op.replace(target=input_gradient_in_tiles, args=args, results=for_input)


_RULES: dict[Any, Callable[[Op], Iterator[Op]]] = {
    aten.convolution.default: _convolution,
    _BACKWARD: _convolution,
    aten.native_batch_norm_backward.default: _norm_backward,
}
