"""Lossless packed forms of saved values. The partitioner decides where they are worth using.

A mask is packed into bits, and pooling's indices into a narrower dtype. A partial form holds only
what backward reads of a value: the signs of a ReLU's result, or one view of a larger storage.
With `offload`, any other value can be held as a copy on the host.
"""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from tracesplit.ir import Form, Joint, Layout, Op, Value, View, dataflow, primitives, surely_at_most
from tracesplit.ir.operators import new_value
from tracesplit.ir.scalars import has_scalars
from tracesplit.kernels import offloading
from tracesplit.kernels.devices import CPU

aten = torch.ops.aten

_SMALLEST = 256
"""The bytes of the smallest value that is worth packing."""
_GATHER_BITS = 0x0102040810204080
"""Multiplying eight bytes of 0 or 1 by this collects them as the bits of the top byte."""

_POOLED_DIMS = {
    aten.max_pool2d_with_indices.default: 2,
    aten.max_pool3d_with_indices.default: 3,
    aten.adaptive_max_pool2d.default: 2,
    aten.adaptive_max_pool3d.default: 3,
}
_DRAWS_BITS = (aten.bernoulli_.float, aten.bernoulli_.Tensor)


def pack_bits(mask: Tensor) -> Tensor:
    """Returns one bit for each element, in storage order, which is set if it is nonzero."""
    count = mask.numel()
    flags = mask.new_empty(math.ceil(count / 8) * 8, dtype=torch.bool)
    flags[count:].zero_()
    flags[:count].copy_(mask.as_strided((count,), (1,)))
    return flags.view(torch.int64).mul_(_GATHER_BITS).bitwise_right_shift_(56).to(torch.uint8)


def unpack_bits(bits: Tensor, layout: Layout, divisor: float | None) -> Tensor:
    """Returns the bits as zeros and ones, divided by `divisor` as dropout divides its mask."""
    # The result comes first, so that the workspace beyond it never grows as the size shrinks.
    flat = bits.new_empty(layout.numel, dtype=layout.dtype)
    numbers = torch.arange(256, dtype=torch.uint8, device=bits.device).unsqueeze(1)
    table = ((numbers >> numbers[:8, 0]) & 1).to(layout.dtype)
    if divisor is not None:
        table.div_(divisor)
    whole, rest = divmod(layout.numel, 8)
    torch.index_select(table, 0, bits[:whole].int(), out=flat[: whole * 8].view(whole, 8))
    if rest:
        flat[-rest:].copy_(table.index_select(0, bits[whole:].int())[0, :rest])
    return flat.as_strided(layout.shape, layout.stride)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    result = primitives.filled(tensor.shape, tensor.stride(), None, dtype, tensor.device)
    return result.copy_(tensor)


def scatter_back(part: Tensor, whole: Layout, stride: tuple[int, ...], offset: int) -> Tensor:
    """Returns a storage in which only the view is filled. Equal strides keep the bits eager's."""
    tensor = primitives.filled(whole.shape, whole.stride, None, whole.dtype, whole.device)
    primitives.strided(tensor, part.shape, stride, offset).copy_(part)
    return tensor


def with_forms(joint: Joint, allow_partial: bool) -> Joint:
    """Adds a packed form for each saved value that has one, and partial ones if allowed."""
    producer, readers = dataflow.producers(joint.forward), dataflow.readers(joint.backward)
    forms = []
    for value, op in producer.items():
        is_packable = value.nbytes >= _SMALLEST and value.whole.covers_storage
        if op.pinned or value not in readers or not is_packable:
            continue
        form = _mask(value, op, producer) or _indices(value, op)
        if form is None and allow_partial:
            form = _relu_mask(value, op, readers[value]) or _compact(value, op, readers[value])
        if form is not None:
            forms.append(form)
    return joint.replace(forms=tuple(forms))


def with_host_forms(joint: Joint, limit: float, never_saved: Collection[Value] = ()) -> Joint:
    """Adds a copy on the host for each value that could be saved, and has no form yet."""
    if not limit:
        return joint
    read = {value for op in joint.ops for value in op.reads}.difference(never_saved)
    taken, forms = {*joint.outputs, *joint.reserve, *(form.value for form in joint.forms)}, []
    for value, op in dataflow.producers(joint.forward).items():
        layout = value.layout
        is_worth_it = value.nbytes >= offloading.SMALLEST and value in read and value not in taken
        if is_worth_it and layout.span == value.nbytes and offloading.has_own_memory(layout.device):
            block = Layout.contiguous((value.nbytes,), torch.uint8, CPU)
            pack, unpack = (offloading.to_host, value.whole), (offloading.from_host, layout)
            forms.append(_form(value, op, block, pack, unpack))
    return joint.replace(forms=(*joint.forms, *forms), host_limit=limit)


def _form(
    value: Value,
    producer: Op,
    layout: Layout,
    pack: tuple[Any, ...],
    unpack: tuple[Any, ...],
    serves: Callable[[Op], bool] | None = None,
) -> Form:
    """`pack` and `unpack` are a function and its arguments, after the packed value in `unpack`."""
    packed = new_value(f"{value.name}__packed", layout)
    return Form(
        value,
        Op(pack[0], pack[1:], results=packed, origin=producer.origin),
        Op(unpack[0], (packed.whole, *unpack[1:]), results=value, origin=producer.origin),
        serves,
    )


def _bits(
    value: Value, op: Op, divisor: float | None = None, serves: Callable[[Op], bool] | None = None
) -> Form:
    layout = value.layout
    small = Layout.contiguous(((layout.numel + 7) // 8,), torch.uint8, layout.device)
    return _form(value, op, small, (pack_bits, value.whole), (unpack_bits, layout, divisor), serves)


def _fills(op: Op, value: Value, targets: tuple[Any, ...]) -> bool:
    """Whether the op is one of `targets`, and writes all of the value."""
    if op.target not in targets:
        return False
    written = op.args[0]
    return not op.writes or (written.covers_storage and written.layout.dtype == value.layout.dtype)


def _mask(value: Value, op: Op, producer: dict[Value, Op]) -> Form | None:
    if value.layout.dtype == torch.bool or _fills(op, value, _DRAWS_BITS):
        return _bits(value, op)
    if _fills(op, value, (aten.div_.Scalar,)) and not has_scalars([op]):
        drawn = op.args[0].value
        if drawn in producer and _fills(producer[drawn], drawn, _DRAWS_BITS) and op.args[1] > 0:
            return _bits(value, op, op.args[1])
    return None


def _indices(value: Value, op: Op) -> Form | None:
    if op.target not in _POOLED_DIMS or value is not op.results[1]:
        return None
    places = math.prod(op.args[0].layout.shape[-_POOLED_DIMS[op.target] :])
    for dtype in (torch.uint8, torch.int16, torch.int32):
        if surely_at_most(places - 1, torch.iinfo(dtype).max):
            small = value.layout._replace(dtype=dtype)
            return _form(value, op, small, (cast, value.whole, dtype), (cast, torch.int64))
    return None


def _reads_only_sign(value: Value, reader: Op) -> bool:
    if reader.target is not aten.threshold_backward.default:
        return False
    gradient, result, threshold = reader.args
    is_only_result = result.value is value and gradient.value is not value
    return is_only_result and threshold == 0 and result.layout.dtype == value.layout.dtype


def _reads_only(view: View, reader: Op) -> bool:
    views = (other for other in reader.operands if other.value is view.value)
    return not reader.writes and all(other == view for other in views)


def _relu_mask(value: Value, op: Op, readers: list[Op]) -> Form | None:
    serves = functools.partial(_reads_only_sign, value)
    is_relu = _fills(op, value, (aten.relu.default, aten.relu_.default))
    return _bits(value, op, serves=serves) if is_relu and any(map(serves, readers)) else None


def _compact(value: Value, op: Op, readers: list[Op]) -> Form | None:
    view: View = next(view for view in readers[0].operands if view.value is value)
    layout = view.layout
    small = Layout.contiguous(layout.shape, layout.dtype, layout.device)
    if not 0 < small.span * 2 <= value.nbytes or layout[2:] != value.layout[2:]:
        return None
    if any(step == 0 and n > 1 for n, step in zip(layout.shape, layout.stride, strict=True)):
        return None
    pack = (primitives.relaid, view, small.stride)
    unpack = (scatter_back, value.layout, layout.stride, view.offset)
    return _form(value, op, small, pack, unpack, functools.partial(_reads_only, view))
