"""The transforms of `torch.func`, above all vmap, and forward-mode differentiation."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch

from tracesplit.compat.binding import needed, needed_to_trace

no_transforms = needed("torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack")
transforms_active = needed("torch._C._are_functorch_transforms_active")
is_transformed = needed("torch._C._functorch.is_functorch_wrapped_tensor")
is_batched = needed("torch._C._functorch.is_batchedtensor")
unwrapped = needed("torch._C._functorch.get_unwrapped")
add_batch_dim = needed_to_trace("torch._C._functorch._add_batch_dim")
is_legacy_batched = needed_to_trace("torch._C._functorch.is_legacy_batchedtensor")

needed("torch.autograd.forward_ad._current_level")
_transform_stack = needed("torch._C._functorch.get_interpreter_stack")
_as_vmap = needed("torch._C._functorch.CVmapInterpreterPtr")
_VMAP = needed("torch._C._functorch.TransformType.Vmap")
_batch_dim = needed_to_trace("torch._C._functorch.maybe_get_bdim")
_level = needed_to_trace("torch._C._functorch.maybe_get_level")
_current_level = needed_to_trace("torch._C._functorch.current_level")
_remove_batch_dim = needed_to_trace("torch._C._functorch._remove_batch_dim")
_pop_transform = needed_to_trace("torch._C._functorch.pop_dynamic_layer_stack")
_push_transform = needed_to_trace("torch._C._functorch.push_dynamic_layer_stack")
_legacy_add_dim = needed_to_trace("torch._add_batch_dim")
_legacy_remove_dim = needed_to_trace("torch._remove_batch_dim")
_legacy_enter = needed_to_trace("torch._C._vmapmode_increment_nesting")
_legacy_leave = needed_to_trace("torch._C._vmapmode_decrement_nesting")


def innermost(tensor: torch.Tensor) -> torch.Tensor:
    while is_transformed(tensor):
        tensor = unwrapped(tensor)
    return tensor


def batch_position(tensor: torch.Tensor) -> tuple[int, int]:
    """Returns the batch dimension and the vmap level, or (-1, -1) for a plain tensor."""
    return _batch_dim(tensor), _level(tensor)


def vmap_levels() -> tuple[tuple[int, int, str], ...] | None:
    """Returns each vmap's level, batch size and randomness, or None under another transform."""
    levels = []
    for layer in _transform_stack() or ():
        if layer.key() != _VMAP:
            return None
        vmap = _as_vmap(layer)
        levels.append((vmap.level(), vmap.batchSize(), str(vmap.randomness())))
    return tuple(levels)


def forward_ad_active() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def _legacy_level(tensor: torch.Tensor) -> int:
    """Returns the innermost level. Removing an absent level adds a dimension of the given size."""
    levels = (n for n in range(1, 64) if _legacy_remove_dim(tensor, n, 0, 0).shape[0])
    return max(levels, default=1)


@contextlib.contextmanager
def outside_vmap(
    tensors: Sequence[torch.Tensor | None],
) -> Iterator[tuple[Callable[..., torch.Tensor], Callable[..., torch.Tensor]]]:
    """Leaves the innermost vmap. Yields functions that move its dimension to the front, and back.

    `is_grads_batched` uses an older vmap than `torch.vmap`.
    """
    if batched := [t for t in tensors if t is not None and is_legacy_batched(t)]:
        # Torch counts the nesting by thread, and an accelerator's backward runs on another thread.
        level = max(map(_legacy_level, batched))
        is_nested = _legacy_enter() > 1
        for _ in range(1 + is_nested):
            _legacy_leave()
        try:
            yield (
                lambda tensor: _legacy_remove_dim(tensor, level, 1, 0),
                lambda tensor: _legacy_add_dim(tensor, 0, level),
            )
        finally:
            if is_nested:
                _legacy_enter()
    else:
        level = _current_level()
        layer = _pop_transform()
        try:
            yield (
                lambda tensor: _remove_batch_dim(tensor, level, 1, 0),
                lambda tensor: add_batch_dim(tensor, 0, level),
            )
        finally:
            _push_transform(layer)
