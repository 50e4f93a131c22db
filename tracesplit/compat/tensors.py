"""The private parts of tensors and storages."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from tracesplit.compat.binding import missing_for_live_calls, needed, needed_to_trace
from tracesplit.compat.modes import below_autograd, dispatch_keys, no_dispatch

for _name in ("_version", "_base", "_backward_hooks", "_is_zerotensor", "_indices", "_values"):
    needed(f"torch.Tensor.{_name}")
needed("torch.Tensor._post_accumulate_grad_hooks")
needed("torch.UntypedStorage._cdata")
needed_to_trace("torch.Tensor._has_symbolic_sizes_strides")

version = operator.attrgetter("_version")
view_base = operator.attrgetter("_base")
gradient_hooks = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
has_symbols = operator.attrgetter("_has_symbolic_sizes_strides")
address = needed("torch._C.TensorBase.data_ptr")
"""The original `Tensor.data_ptr`, which bypasses the patch of a live call."""
set_conj = needed("torch._C._set_conj")
set_neg = needed("torch._C._set_neg")
is_wrapper_subclass = needed("torch.utils._python_dispatch.is_traceable_wrapper_subclass")
make_subclass = needed_to_trace("torch.Tensor._make_subclass")
make_wrapper = needed_to_trace("torch.Tensor._make_wrapper_subclass")
share_storage = needed_to_trace("torch._functionalize_unsafe_set")
get_view_kind = needed_to_trace("torch._C._autograd._get_creation_meta")
set_view_kind = needed_to_trace("torch._C._autograd._set_creation_meta")

ABOUT_STORAGE = {
    needed_to_trace(f"torch.Tensor.{name}")
    for name in ("_version.__get__", "is_inference", "is_shared", "is_pinned")
}
"""The queries that a view answers as its base does, as a torch function mode receives them."""
ABOUT_TENSOR = {
    needed_to_trace(f"torch.Tensor.{name}")
    for name in ("_base.__get__", "_is_view", "retains_grad.__get__")
}
"""The queries that each tensor answers for itself."""

_set_versions = needed("torch._C._autograd._unsafe_set_version_counter")
_use_count = needed("torch._C._storage_Use_Count")
_has_storage = needed("torch._C._has_storage")
_storage_address = needed("torch._C.StorageBase.data_ptr")
_setting_excluded = needed("torch._C._SetExcludeDispatchKeyGuard")
_including = needed_to_trace("torch._C._IncludeDispatchKeyGuard")
_preserving_keys = needed_to_trace("torch._C._PreserveDispatchKeyGuard")
_VERSIONING = needed("torch._C.DispatchKey.ADInplaceOrView")
_META = needed("torch._C.DispatchKey.Meta")

_ORDINARY_KEYS: set[int] = set()
"""The dispatch keys of a plain tensor on each device that has been seen."""


def _note_keys_of(device: torch.device) -> None:
    with torch.inference_mode(False):
        _ORDINARY_KEYS.add(dispatch_keys(torch.empty(0, device=device)).raw_repr())


if not missing_for_live_calls:
    _note_keys_of(torch.device("cpu"))


def is_parameter(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor is a parameter or a view of one."""
    return isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter)


def hook_unseen(tensor: torch.Tensor, hook: Callable[..., None]) -> None:
    """Registers a gradient hook that only the tensor's node holds, so the tensor shows none."""
    tensor.register_hook(hook)
    tensor._backward_hooks = None


def watches_gradient(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and (tensor.retains_grad or bool(tensor._backward_hooks))


def take_layout(tensor: torch.Tensor, view: torch.Tensor) -> None:
    """Gives a hollow tensor the layout of a view of it. Only the meta kernel takes symbols."""
    # In torch 2.11, the guard that includes the key leaves a part of it behind.
    with _preserving_keys(), no_dispatch(), below_autograd(), _including(_META):
        place = view.untyped_storage(), view.storage_offset(), view.shape, view.stride()
        torch.ops.aten.set_.source_Storage_storage_offset(tensor, *place)


def set_version(tensor: torch.Tensor, number: int) -> None:
    _set_versions((tensor,), (number,))


def identity(thing: Any) -> int:
    """Identifies a storage or generator, whichever Python object stands for it."""
    return thing._cdata


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Returns whether a tensor is plain and dense: no subclass, batch, or lazy conj or neg."""
    keys = dispatch_keys(tensor).raw_repr()
    if keys not in _ORDINARY_KEYS and not tensor.is_cpu:
        _note_keys_of(tensor.device)
    return keys in _ORDINARY_KEYS


def intercepts_ops(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def users_of(storage: torch.UntypedStorage) -> int:
    """Returns how many tensors have this storage. Torch also counts the Python object."""
    return _use_count(storage._cdata) - 1


def is_only_user(tensor: torch.Tensor) -> bool:
    """Returns whether no other tensor has this tensor's storage."""
    return _use_count(tensor.untyped_storage()._cdata) <= 2


def has_memory(tensor: torch.Tensor) -> bool:
    """Returns False for a wrapper subclass or a lazy zero, whose storage has only a size."""
    if not _has_storage(tensor) or tensor._is_zerotensor():
        return False
    try:
        return _storage_address(tensor.untyped_storage()) != 0
    except RuntimeError:
        return False


def as_plain(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor on the same storage that has plain sizes and strides."""
    if not tensor.is_nested:
        return tensor
    with no_dispatch():
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return empty.set_(tensor.untyped_storage())


def sharing_version(tensor: torch.Tensor) -> torch.Tensor:
    """Returns an alias without history that shares the version counter, even below autograd."""
    with no_dispatch(), _setting_excluded(_VERSIONING, False):
        return tensor.detach()


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    with below_autograd(), no_dispatch():
        if tensor.layout == torch.sparse_coo:
            return tensor._indices(), tensor._values()
        if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            return tensor.crow_indices(), tensor.col_indices(), tensor.values()
        return tensor.ccol_indices(), tensor.row_indices(), tensor.values()
