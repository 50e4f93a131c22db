"""Saves and restores the modes, hooks and flags that torch keeps for each thread."""

from collections.abc import Callable
from typing import Any

import torch

from tracesplit.compat import autograd_graph, modes
from tracesplit.compat.backends import is_profiling, stop_profiler
from tracesplit.compat.binding import needed
from tracesplit.compat.compilers import dynamo_state

_python_dispatch = needed("torch.utils._python_dispatch")
_DISPATCH_KEYS = needed("torch._C.DispatchKey.__members__")
_included_keys = needed("torch._C._dispatch_tls_local_include_set")
_excluded_keys = needed("torch._C._dispatch_tls_local_exclude_set")
_set_included = needed("torch._C._dispatch_tls_set_dispatch_key_included")
_set_excluded = needed("torch._C._dispatch_tls_set_dispatch_key_excluded")
_push_function_mode = needed("torch._C._push_on_torch_function_stack")
_pop_function_mode = needed("torch._C._pop_torch_function_stack")

_MODE_FLAGS = [name for name in vars(_python_dispatch) if name.startswith("_is_in_")]
_THREAD_FLAGS: tuple[tuple[Callable[[], Any], Callable[[Any], Any]], ...] = (
    (torch.is_grad_enabled, needed("torch._C._set_grad_enabled")),
    (needed("torch._C._is_multithreading_enabled"), needed("torch._C._set_multithreading_enabled")),
    (needed("torch._C._get_torch_function_state"), needed("torch._C._set_torch_function_state")),
    (needed("torch._C._only_lift_cpu_tensors"), needed("torch._C._set_only_lift_cpu_tensors")),
    (lambda: dynamo_state.is_disabled, lambda flag: setattr(dynamo_state, "is_disabled", flag)),
    (is_profiling, lambda _: stop_profiler()),
)
"""The getter and the setter of each flag."""


def saved_thread_state() -> Callable[[], None]:
    """Returns a function that sets this thread's state back to what it is at this call."""
    flags = [get() for get, _ in _THREAD_FLAGS]
    for_ops, for_functions = modes.dispatch_modes(), modes.function_modes()
    hooks = autograd_graph.saved_tensor_hooks()
    included, excluded = _included_keys(), _excluded_keys()
    mode_flags = {name: getattr(_python_dispatch, name) for name in _MODE_FLAGS}

    def restore() -> None:
        while modes.dispatch_mode_count():
            modes.pop_dispatch_mode(None)
        for mode in for_ops:
            modes.push_dispatch_mode(mode)
        while modes.function_mode_count():
            _pop_function_mode()
        for mode in for_functions:
            _push_function_mode(mode)
        while autograd_graph.saved_tensor_hooks() not in (None, hooks):
            autograd_graph.pop_saved_tensor_hooks()
        if autograd_graph.saved_tensor_hooks() != hooks:
            autograd_graph.push_saved_tensor_hooks(*hooks)
        for name, key in _DISPATCH_KEYS.items():
            if name.startswith("Autocast") or name in ("Python", "PythonTLSSnapshot", "Meta"):
                _set_included(key, included.has(key))
                _set_excluded(key, excluded.has(key))
        for (get, put), flag in zip(_THREAD_FLAGS, flags, strict=True):
            if get() != flag:
                put(flag)
        vars(_python_dispatch).update(mode_flags)
        for flag in (mode_flags[name] for name in _MODE_FLAGS if "compile_internals" in name):
            _python_dispatch.set_is_in_mode_without_ignore_compile_internals(flag)
        modes.cached_fake_mode.cache_clear()

    return restore
