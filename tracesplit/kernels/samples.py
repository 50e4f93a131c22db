"""Made-up operands, on which a kernel can run before the program does."""

import torch
from torch import Tensor

from tracesplit.ir import Layout, primitives


def sample(layout: Layout, integer: int = 0) -> Tensor:
    """A tensor with harmless contents. Masks are all true, where workspace tends to be largest."""
    shape, stride, dtype, device, conj, neg = layout
    flat = torch.empty(layout.span // dtype.itemsize, dtype=dtype, device=device)
    if dtype.is_floating_point or dtype.is_complex:
        flat.fill_(0.5)
    else:
        flat.fill_(True if dtype == torch.bool else integer)
    return primitives.strided(flat, shape, stride, 0, dtype, conj, neg)
