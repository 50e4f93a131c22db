"""What no dispatch mode sees: raw pointers, custom Functions, and transforms that forbid hooks.

These places are patched while any live forward runs. A patch acts only where a watcher is on.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from tracesplit import _torch
from tracesplit.ir.randomness import GENERATOR_STATE
from tracesplit.kernels.needs import storages_of
from tracesplit.live import regions
from tracesplit.live.watcher import Watcher
from tracesplit.tracer.checks import check_classes
from tracesplit.tracer.patches import Patch

_REGISTER_HOOK = Tensor.register_hook
_RAW = "a raw pointer to its memory was taken"


def _watcher() -> Watcher | None:
    modes = _torch.dispatch_modes() if _torch.dispatch_mode_count() else ()
    return next((mode for mode in modes if isinstance(mode, Watcher)), None)


def is_watched() -> bool:
    """Whether this thread is inside a live call, or inside its backward."""
    return _watcher() is not None


def _exposing(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        watcher = _watcher()
        if watcher is not None and not (watcher.inside and watcher.inside.only_reads):
            with watcher.store.lock, _torch.no_torch_function():
                for storage in storages_of([self]) if isinstance(self, Tensor) else [self]:
                    watcher.recorder.may_change(storage, _RAW)
                    # A Function is done with it when it returns.
                    if watcher.inside is None and not _torch.in_custom_forward():
                        watcher.recorder.exposed.add(storage)
        return original(self, *args, **kwargs)

    return method


def _counting_state(original: Callable[..., Any]) -> Callable[..., Any]:
    """`checkpoint` takes the generator's state as a tensor, and takes one more in backward."""

    @functools.wraps(original)
    def get_rng_state() -> Tensor:
        if (watcher := _watcher()) is not None:
            with watcher.store.lock:
                watcher.room.set_aside(GENERATOR_STATE * 2, watcher.origin())
        return original()

    return get_rng_state


def _watching_hooks(original: Callable[..., Any]) -> Callable[..., Any]:
    """Puts a hook of ours first, so that what the program's hooks allocate is seen."""

    @functools.wraps(original)
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        watcher = _watcher()
        if watcher is not None and self.grad_fn is not None and not _torch.watches_gradient(self):
            _REGISTER_HOOK(self, watcher.before_hooks)
        return original(self, *args, **kwargs)

    return method


def _as_one_op(original: Callable[..., Any]) -> Callable[..., Any]:
    @_torch.hidden_from_dynamo
    def apply(function: type, *args: Any, **kwargs: Any) -> Any:
        if (watcher := _watcher()) is None:
            return original(function, *args, **kwargs)
        return regions.function(watcher, original, function, args, kwargs)

    return apply


def _stepping_aside(original: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.func.grad` raises under saved-tensor hooks. What it saves is kept, as in eager."""

    @contextlib.contextmanager
    def without_hooks(message: str) -> Iterator[None]:
        watcher = _watcher()
        with contextlib.ExitStack() as stack:
            if watcher is not None and watcher.has_hooks_on_top():
                stack.enter_context(_torch.without_top_saved_tensor_hooks())
            yield stack.enter_context(original(message))

    return without_hooks


def _with_dynamo(original: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.cond` needs Dynamo, which is otherwise off in a live call."""

    @contextlib.contextmanager
    def environment() -> Iterator[Any]:
        with torch.compiler.set_stance("default"), original() as backend:
            yield backend

    return environment


def _checking_classes(original: Callable[..., Any]) -> Callable[..., Any]:
    def one_hot(*args: Any, **kwargs: Any) -> Any:
        if is_watched():
            check_classes(*args, **kwargs)
        return original(*args, **kwargs)

    return one_hot


_ON_TENSORS = ("data_ptr", "numpy", "__dlpack__", "apply_", "map_", "map2_")

PATCHES: tuple[Patch, ...] = (
    *((Tensor, name, _exposing) for name in _ON_TENSORS),
    *((UntypedStorage, name, _exposing) for name in ("data_ptr", "resize_")),
    *((Tensor, name, _watching_hooks) for name in ("register_hook", "retain_grad")),
    (torch.nn.functional, "one_hot", _checking_classes),
    (torch, "get_rng_state", _counting_state),
    (*_torch.CONTROL_FLOW_CAPTURE, _with_dynamo),
    (*_torch.FUNCTION_APPLY, _as_one_op),
    (torch.autograd.graph, "disable_saved_tensors_hooks", _stepping_aside),
)
