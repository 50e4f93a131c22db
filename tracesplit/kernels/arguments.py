"""What one call of an op does, where that depends on its arguments as well as on its traits."""

from typing import Any

import torch

from tracesplit.kernels.traits import FILLS, OpTraits

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_NUMBERS = (int, float, complex)


def _by_name(traits: OpTraits, args: Args, kwargs: Kwargs) -> Kwargs:
    return dict(zip(traits.arguments, args, strict=False)) | kwargs


def written(traits: OpTraits, args: Args, kwargs: Kwargs) -> list[Any]:
    """Returns the arguments that the call changes in place."""
    if not traits.written:
        return []
    named = _by_name(traits, args, kwargs)
    if traits.is_batch_norm and not named["training"]:
        return []
    return [named.get(name) for name in traits.written]


def is_random(traits: OpTraits, args: Args, kwargs: Kwargs) -> bool:
    if traits.may_draw and "dropout_p" in traits.arguments:
        return _by_name(traits, args, kwargs).get("dropout_p", 0.0) != 0.0
    return traits.may_draw


def reads_offset(traits: OpTraits, args: Args, kwargs: Kwargs) -> bool:
    """Whether the call names an absolute place in its operand's storage."""
    return traits.takes_offset and _by_name(traits, args, kwargs).get("storage_offset") is not None


def fill_value(traits: OpTraits, args: Args, kwargs: Kwargs) -> Any:
    """Returns what an op such as `zeros_like` fills its result with, or None for `empty_like`."""
    fill = FILLS[traits.name]
    return _by_name(traits, args, kwargs)[fill] if isinstance(fill, str) else fill


def scalar_bytes(traits: OpTraits, args: Args) -> int:
    """Returns the size of the Python numbers that the call takes in the place of tensors."""
    given = [args[i] for i in traits.tensor_positions if i < len(args)]
    return sum([16 if isinstance(n, complex) else 8 for n in given if isinstance(n, _NUMBERS)])


def without_generator(
    traits: OpTraits, args: Args, kwargs: Kwargs
) -> tuple[Args, Kwargs, torch.Generator | None]:
    """Takes the generator out of a call. The arguments that followed it become keywords."""
    for position, arg in enumerate(args):
        if isinstance(arg, torch.Generator):
            named = list(_by_name(traits, args, kwargs).items())
            args, kwargs = args[:position], dict(named[position:])
    kwargs = dict(kwargs)
    return args, kwargs, kwargs.pop("generator", None)
