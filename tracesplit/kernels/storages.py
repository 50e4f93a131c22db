"""The memory that a real tensor consists of, be it dense, sparse, nested or a subclass."""

import torch
from torch import Tensor

from tracesplit import compat
from tracesplit.ir import Layout
from tracesplit.kernels.devices import rounded


def layout_of(tensor: Tensor) -> Layout:
    """Returns the layout. A sparse or nested tensor gets that of a vector of what it stores."""
    if tensor.layout is torch.strided and not tensor.is_nested:
        return Layout.of(tensor)
    count = sum(part.numel() for part in parts_of([tensor]))
    return Layout.contiguous((count,), tensor.dtype, tensor.device)


def parts_of(tensors: list[Tensor]) -> list[Tensor]:
    """Returns the plain tensors that hold the data of these, which may be sparse or subclasses."""
    if all(map(compat.is_ordinary, tensors)):
        return tensors
    parts = []
    for tensor in tensors:
        if compat.intercepts_ops(type(tensor)):
            parts += parts_of([item for item in vars(tensor).values() if isinstance(item, Tensor)])
        elif tensor.layout is not torch.strided and not tensor.is_mkldnn:
            parts += compat.sparse_parts(tensor)
        if compat.has_memory(tensor):
            parts.append(compat.as_plain(tensor))
    return parts


def size_of(tensor: Tensor) -> int:
    """Returns the bytes of a dense tensor like this one, such as its gradient."""
    return rounded(tensor.numel() * tensor.itemsize, tensor.device)


def storages_of(tensors: list[Tensor]) -> list[torch.UntypedStorage]:
    return [part.untyped_storage() for part in parts_of(tensors)]
