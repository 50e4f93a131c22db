"""What the recorder must know of one ATen call, besides its tensors."""

from typing import Any

import torch
from torch import Tensor

from tracesplit import _torch
from tracesplit.ir import Op
from tracesplit.ir.trees import leaves
from tracesplit.kernels import op_table


def is_decomposed(op: Any, args: tuple[Any, ...]) -> bool:
    """Whether eager would run other ops in its place, for want of a kernel on this device."""
    if not _torch.is_composite(op):
        return False
    devices = [tensor.device for tensor in leaves(args, Tensor)]
    device = next((each for each in devices if each.type != "cpu"), torch.device("cpu"))
    return not _torch.has_kernel(op, device)


def reads_data(op: Any) -> bool:
    return op.namespace != "aten" or torch.Tag.data_dependent_output in op.tags


def without_generator(
    op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any], torch.Generator | None]:
    """Takes the generator out of a call. Arguments that followed it become keywords."""
    for position, arg in enumerate(args):
        if isinstance(arg, torch.Generator):
            named = list(op_table.bind(op, args, kwargs).items())
            args, kwargs = args[:position], dict(named[position:])
    kwargs = dict(kwargs)
    return args, kwargs, kwargs.pop("generator", None)


def in_its_modes(op: Op, usual: dict[str, Any], default_dtype: torch.dtype) -> Op:
    """Notes what the few ops that depend on more than their arguments depend on.

    The `usual` switches and the default dtype are those with which the recording began.
    """
    target: Any = op.target
    if (settings := _torch.kernel_settings()) != usual:
        changed = (item for item in settings.items() if item not in usual.items())
        op = op.with_modes(settings=tuple(changed))
    if target.namespace in op_table.COLLECTIVE_NAMESPACES:
        return op.with_modes(awaited=True)
    if op_table.short_name(target) in op_table.NEEDS_GRAD_MODE:
        return op.with_modes(grad_enabled=True).replace(generator=None)
    if torch.get_default_dtype() == default_dtype:
        return op
    takes_dtype = any(a.name == "dtype" for a in _torch.schema(target).arguments)
    if takes_dtype and (op.generator is not None or not op.operands):
        return op.replace(kwargs={**op.kwargs, "dtype": op.defines[0].layout.dtype})
    if op.generator is not None:
        return op
    return op.with_modes(default_dtype=torch.get_default_dtype())
