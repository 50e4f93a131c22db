"""Dispatch modes, torch function modes and fake tensors, and the guards that switch them off."""

import contextlib
import functools
import logging
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tracesplit.compat.binding import needed, needed_to_trace
from tracesplit.compat.operators import OpOverload, has_autocast_rule
from tracesplit.compat.transforms import no_transforms

no_dispatch = needed("torch._C._DisableTorchDispatch")
no_dispatch_modes = needed("torch.utils._python_dispatch._disable_current_modes")
no_torch_function = needed("torch._C.DisableTorchFunction")
no_subclass_functions = needed("torch._C.DisableTorchFunctionSubclass")
has_subclass_functions = needed("torch._C._is_torch_function_enabled")
all_torch_functions = needed_to_trace("torch._C._EnableTorchFunction")
no_autocast = needed("torch._C._DisableAutocast")
below_autograd = needed("torch._C._AutoDispatchBelowADInplaceOrView")

function_modes = needed("torch.overrides._get_current_function_mode_stack")
function_mode_count = needed("torch._C._len_torch_function_stack")
disabled_torch_function = needed_to_trace("torch._C._disabled_torch_function_impl")

dispatch_modes = needed("torch.utils._python_dispatch._get_current_dispatch_mode_stack")
dispatch_mode_count = needed("torch._C._len_torch_dispatch_stack")
push_dispatch_mode = needed("torch._C._push_on_torch_dispatch_stack")
pop_dispatch_mode = needed("torch._C._pop_torch_dispatch_stack")
dispatch_keys = needed("torch._C._dispatch_keys")
autocast_device_types = needed("torch._C._autocast_supported_devices")
SELECTIVE_CHECKPOINT = needed_to_trace("torch.utils.checkpoint._CachingTorchDispatchMode")

_TorchDispatchMode: Any = needed("torch.utils._python_dispatch.TorchDispatchMode")
_is_any_autocast_but_mps = needed("torch._C._is_any_autocast_enabled")
_is_excluded = needed("torch._C._dispatch_tls_is_dispatch_key_excluded")
_keys_after = needed("torch._C._dispatch_keyset_full_after")
_MPS_AUTOCAST = needed("torch._C.DispatchKey.AutocastMPS")
_as_on_entry = needed("torch._C._RestorePythonTLSSnapshot")
_PYTHON = needed("torch._C.DispatchKey.Python")

_FakeTensor = needed("torch._subclasses.fake_tensor.FakeTensor")
_FakeTensorMode = needed("torch._subclasses.fake_tensor.FakeTensorMode")
_python_dispatcher = needed_to_trace("torch._C._EnablePythonDispatcher")
_get_dispatch_mode = needed_to_trace("torch._C._get_dispatch_mode")
_FAKE = needed_to_trace("torch._C._TorchDispatchModeKey.FAKE")


def any_autocast() -> bool:
    return _is_any_autocast_but_mps() or not _is_excluded(_MPS_AUTOCAST)


def autocast_inside(op: OpOverload) -> tuple[tuple[str, torch.dtype], ...]:
    """Returns the autocast under which eager would run a custom op's kernel. Call it in a mode.

    A dispatch mode runs with autocast off, while eager leaves it on unless the op has its own rule.
    """
    with _as_on_entry():
        kinds = filter(torch.is_autocast_enabled, autocast_device_types()) if any_autocast() else ()
        return tuple(
            (kind, torch.get_autocast_dtype(kind))
            for kind in kinds
            if not has_autocast_rule(op, kind)
        )


class DispatchMode(_TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping imports Dynamo, and adds two frames to every op.


@contextlib.contextmanager
def dispatch_mode(mode: Any) -> Iterator[None]:
    """Enters the mode. `with mode` would also set flags that Dynamo reads on every other thread."""
    push_dispatch_mode(mode)
    try:
        yield
    finally:
        pop_dispatch_mode(None)


def call_below_modes(
    op: OpOverload, tensors: Sequence[torch.Tensor], args: Any, kwargs: Any
) -> Any:
    """Runs the op's own kernel, so that the active modes see the ops which that kernel calls."""
    keys = functools.reduce(operator.or_, map(dispatch_keys, tensors))
    return op.redispatch(keys & _keys_after(_PYTHON), *args, **kwargs)


@functools.cache
def cached_fake_mode(takes_symbols: bool) -> Any:
    """Returns a mode that is reused, since making one reads the source of every frame."""
    mode = _FakeTensorMode(allow_fallback_kernels=False)
    if takes_symbols:
        mode.cache_enabled = False
    return mode


@contextlib.contextmanager
def fake_mode(takes_symbols: bool = False) -> Iterator[None]:
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, logger.disabled = logger.disabled, True  # Torch logs each error that it raises.
    try:
        with cached_fake_mode(takes_symbols):
            yield
    finally:
        logger.disabled = was_disabled


@contextlib.contextmanager
def symbolic_kernels() -> Iterator[None]:
    """Selects the fake kernels that are written in Python, because those take `SymInt`s."""
    with (
        no_transforms(),
        no_dispatch_modes(),
        no_autocast(),
        torch.no_grad(),
        fake_mode(takes_symbols=True),
        _python_dispatcher(),
    ):
        yield


def in_fake_mode() -> bool:
    return _get_dispatch_mode(_FAKE) is not None


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, _FakeTensor)


def is_dynamic_shape_error(error: BaseException) -> bool:
    return type(error).__name__ in ("DynamicOutputShapeException", "DataDependentOutputException")
