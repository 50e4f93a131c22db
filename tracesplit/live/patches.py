"""Patches for what no dispatch mode sees: raw pointers, custom Functions, hooks and transforms.

The patches apply to the thread of a live forward, and each acts only where a watcher is on.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from tracesplit import compat
from tracesplit.ir import Op
from tracesplit.kernels.storages import storages_of
from tracesplit.live import checkpoints, regions
from tracesplit.live.log import FUNCTION, RAW_POINTER
from tracesplit.live.watcher import OpWatcher
from tracesplit.tracer.recording.checks import check_classes

_REGISTER_HOOK = Tensor.register_hook
_STATE = "it is the state of a generator"


def current_watcher() -> OpWatcher | None:
    modes = compat.dispatch_modes() if compat.dispatch_mode_count() else ()
    return next((mode for mode in modes if isinstance(mode, OpWatcher)), None)


def is_watched() -> bool:
    """Returns whether this thread is inside a live call, or inside its backward."""
    return current_watcher() is not None


def _exposing(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        watcher = current_watcher()
        if watcher is not None and not watcher.only_reads:
            with watcher.store.lock, compat.no_torch_function():
                watcher.recorder.raw_accesses += 1
                watcher.recorder.note_reads([self] if isinstance(self, Tensor) else [])
                if watcher.inside is not None and not watcher.inside.cause:
                    watcher.inside = regions.Inside(FUNCTION, False)
                for storage in storages_of([self]) if isinstance(self, Tensor) else [self]:
                    watcher.recorder.may_change(storage, RAW_POINTER)
                    # A custom Function is done with the pointer when it returns.
                    if watcher.inside is None and not compat.in_custom_forward():
                        watcher.recorder.expose(storage)
        return original(self, *args, **kwargs)

    return method


def _counting_state(original: Callable[..., Any]) -> Callable[..., Any]:
    """Counts the copy of the generator's state that `checkpoint` keeps, and those of its rerun."""

    @functools.wraps(original)
    def get_rng_state() -> Tensor:
        if (watcher := current_watcher()) is None:
            return original()
        with watcher.store.lock, compat.no_torch_function():
            watcher.manager.allow_for_generator(origin := watcher.origins.current())
            made = watcher.recorder.adopt_any([state := original()], [])
            if made:
                watcher.recorder.log_unseen(Op(original, (), origin=origin), made, _STATE)
        return state

    return get_rng_state


def _planning_checkpoints(original: Callable[..., Any]) -> Callable[..., Any]:
    def steps(*args: Any, **kwargs: Any) -> Any:
        if (watcher := current_watcher()) is None:
            return original(*args, **kwargs)
        return checkpoints.steps(watcher, original, *args, **kwargs)

    return steps


def _noting_higher_order(original: Callable[..., Any]) -> Callable[..., Any]:
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        if (watcher := current_watcher()) is not None:
            watcher.manager.limits.history.has_higher_order = True
        return original(*args, **kwargs)

    return run_backward


def _watching_hooks(original: Callable[..., Any]) -> Callable[..., Any]:
    """Registers the watcher's hook first, so that it sees what the program's hooks allocate."""

    @functools.wraps(original)
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        watcher = current_watcher()
        if watcher is not None and self.grad_fn is not None and not compat.watches_gradient(self):
            _REGISTER_HOOK(self, watcher.before_hooks)
            watcher.manager.limits.history.watches_gradients = True
        return original(self, *args, **kwargs)

    return method


def _as_one_op(original: Callable[..., Any]) -> Callable[..., Any]:
    @compat.hidden_from_dynamo
    def apply(function: type, *args: Any, **kwargs: Any) -> Any:
        if (watcher := current_watcher()) is None:
            return original(function, *args, **kwargs)
        return regions.function(watcher, original, function, args, kwargs)

    return apply


def _lifting_hooks(original: Callable[..., Any]) -> Callable[..., Any]:
    """Lifts the saved-tensor hooks for `torch.func.grad`, which raises under them.

    What that transform saves is then kept, as in eager.
    """

    def disable(*args: Any, **kwargs: Any) -> None:
        if (watcher := current_watcher()) is not None and watcher.has_hooks_on_top():
            watcher.lifted_hooks.enter_context(compat.without_top_saved_tensor_hooks())
        original(*args, **kwargs)

    return disable


def _restoring_hooks(original: Callable[..., Any]) -> Callable[..., Any]:
    def enable() -> None:
        original()
        if (watcher := current_watcher()) is not None:
            watcher.lifted_hooks.close()

    return enable


def _with_dynamo(original: Callable[..., Any]) -> Callable[..., Any]:
    """Turns Dynamo on for `torch.cond`, which needs it. A live call otherwise has it off."""

    @contextlib.contextmanager
    def environment() -> Iterator[Any]:
        with compat.dynamo_disabled(False), original() as backend:
            yield backend

    return environment


def _checked_one_hot(original: Callable[..., Tensor], *args: Any) -> Tensor:
    if is_watched():
        check_classes(*args)
    return original(*args)


def applied() -> contextlib.AbstractContextManager[None]:
    """Returns a context that applies the patches for the length of a live forward."""
    compat.wrap_under_modes("one_hot", _checked_one_hot)
    return compat.patched(_PATCHES)


_PATCHES = compat.patches_for(
    tensor_memory=_exposing,
    storage_memory=_exposing,
    gradient_hooks=_watching_hooks,
    generator_state=_counting_state,
    checkpoint=_planning_checkpoints,
    inner_backward=_noting_higher_order,
    control_flow=_with_dynamo,
    function_apply=_as_one_op,
    forbidden_hooks=_lifting_hooks,
    allowed_hooks=_restoring_hooks,
)
