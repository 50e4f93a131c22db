"""Autograd's engine, the nodes of its graph, its saved-tensor hooks, and custom Functions."""

import atexit
import contextlib
import sys
import time
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from tracesplit.compat.backends import accelerators_in_use
from tracesplit.compat.binding import (
    missing_for_live_calls,
    missing_for_traces,
    needed,
    needed_to_trace,
)
from tracesplit.compat.modules import pytree

sequence_number = needed("torch._C._autograd._get_sequence_nr")
keeps_graph = needed("torch._C._autograd._get_current_graph_task_keep_graph")
backward_id = needed("torch._C._current_graph_task_id")
wants_all_gradients = needed("torch.autograd._is_checkpoint_valid")
"""Returns whether the running backward is a plain `backward()`, which names no inputs."""
running_node = needed("torch._C._current_autograd_node")
_queue_callback = needed("torch.autograd.Variable._execution_engine.queue_callback")
allows_saved_tensor_hooks = needed("torch._C._autograd._saved_tensors_hooks_is_enabled")
push_saved_tensor_hooks = needed("torch._C._autograd._push_saved_tensors_default_hooks")
pop_saved_tensor_hooks = needed("torch._C._autograd._pop_saved_tensors_default_hooks")

needed("torch._C._functions.AccumulateGrad._sequence_nr")
_AccumulateGrad = needed("torch._C._functions.AccumulateGrad")
_will_execute = needed("torch._C._will_engine_execute_node")
_top_hooks = needed("torch._C._autograd._top_saved_tensors_default_hooks")
_run_engine = needed_to_trace("torch.autograd.graph._engine_run_backward")

CustomNode = needed("torch.autograd.function.BackwardCFunction")
needed("torch._C._FunctionBase.apply")
needed_to_trace("torch.utils.checkpoint.CheckpointFunction._backward_cls")
_FunctionBase = needed("torch._C._FunctionBase")
_is_forward_ad_enabled = needed("torch._C._is_fwd_grad_enabled")


_callbacks: weakref.WeakSet[Callable[[], None]] = weakref.WeakSet()


def after_backward(callback: Callable[[], None]) -> None:
    _callbacks.add(callback)
    _queue_callback(callback)


@atexit.register
def _let_device_threads_finish() -> None:
    """Waits until no device's thread holds a callback, for a second at most.

    That thread frees a backward's Python objects just after `backward()` has returned. If it asks
    for the GIL while Python shuts down, it is ended inside a C++ destructor, which aborts.
    """
    deadline = time.monotonic() + 1
    while _callbacks and time.monotonic() < deadline:
        time.sleep(0.01)
    if accelerators_in_use():
        time.sleep(0.05)  # The same destructor goes on to free the backward's thread-local state.


class AfterAnyBackward:
    """Calls `ends` once, with whether the running backward has failed.

    A backward that fails drops its callbacks uncalled, which is the only sign that it gives.
    """

    def __init__(self, ends: Callable[[bool], Any]) -> None:
        self.ends: Callable[[bool], Any] | None = ends
        after_backward(self)

    def __call__(self, has_failed: bool = False) -> None:
        ends, self.ends = self.ends, None
        if ends is not None:
            ends(has_failed)

    def __del__(self) -> None:
        self(has_failed=True)


def will_run(node: Any) -> bool:
    """Returns whether the running backward includes this node, which may be gone."""
    return node is not None and _will_execute(node)


def running_node_number() -> int | None:
    node = running_node()
    return None if node is None else node._sequence_nr()


def hook_count(handle: Any) -> int:
    """Returns how many hooks are registered in the same place as the handle's."""
    return len(handle.hooks_dict_ref() or ())


def saved_by(node: Any) -> Iterator[tuple[Any, Any]]:
    """Yields each tensor that the node has saved, with the handle that takes hooks for it."""
    for name in (name for name in dir(node) if name.startswith("_raw_saved_")):
        handles = getattr(node, name)
        for handle in handles if isinstance(handles, tuple) else [handles]:
            yield handle.data, handle


def is_leaf_node(node: Any) -> bool:
    return type(node) is _AccumulateGrad


def node_number(node: Any) -> int:
    return node._sequence_nr()


def run_backward(
    outputs: Sequence[Any], cotangents: Sequence[Any], inputs: Sequence[Any], create_graph: bool
) -> tuple[torch.Tensor | None, ...]:
    """Runs `autograd.grad`, but keeps the graph and leaves torch function modes in force."""
    return _run_engine(
        tuple(outputs), tuple(cotangents), True, create_graph, tuple(inputs), True, False
    )


def running_grad_calls() -> Iterator[tuple[Sequence[Any], Sequence[Any]]]:
    """Yields the outputs and inputs of each running backward, on any thread, that names inputs."""
    for top in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(top):
            code = frame.f_code
            if code is torch.autograd.grad.__code__:
                yield _roots(frame.f_locals["outputs"]), _roots(frame.f_locals["inputs"])
            elif code is torch.autograd.backward.__code__ and frame.f_locals["inputs"] is not None:
                yield _roots(frame.f_locals["tensors"]), _roots(frame.f_locals["inputs"])


def _roots(given: Any) -> list[Any]:
    edge = torch.autograd.graph.GradientEdge
    return pytree.tree_leaves(given, is_leaf=lambda item: isinstance(item, edge))


def saved_tensor_hooks() -> Any:
    return _top_hooks(True)


def has_unpack_hooks() -> bool:
    """Whether saved tensors come back one by one. A checkpoint rebuilds all of them at once."""
    hooks = _top_hooks(True)
    return hooks is not None and getattr(hooks[1], "__module__", "") != "torch.utils.checkpoint"


def packed_by_hooks(ctx: Any) -> list[tuple[Callable[[Any], Any], Any]]:
    """Returns the unpack hook and the packed object of each tensor that a Function has saved."""
    return [(handle.unpack_hook, handle.data) for handle in ctx._raw_saved_tensors]


@contextlib.contextmanager
def without_top_saved_tensor_hooks() -> Iterator[None]:
    hooks = saved_tensor_hooks()
    pop_saved_tensor_hooks()
    try:
        yield
    finally:
        push_saved_tensor_hooks(*hooks)


@contextlib.contextmanager
def no_saved_tensor_hooks() -> Iterator[None]:
    popped = []
    try:
        while hooks := saved_tensor_hooks():
            pop_saved_tensor_hooks()
            popped.append(hooks)
        yield
    finally:
        for hooks in reversed(popped):
            push_saved_tensor_hooks(*hooks)


def unboxed(grads: tuple[Any, ...]) -> list[Any]:
    """Returns the cotangents of a Function with `boxed_grads_call`, which older torch ignores."""
    return grads[0] if type(grads[0]) is list else list(grads)


def in_custom_forward() -> bool:
    """Returns whether a Function's forward is running. Torch turns forward AD off only there."""
    return not _is_forward_ad_enabled() and not torch.is_inference_mode_enabled()


def wraps_custom_op(function: type) -> bool:
    """Returns whether torch.library made this Function, to give an op its derivative."""
    return function.__name__.startswith("GeneratedBackwardFor_")


def direct_apply(function: Any) -> Callable[..., Any]:
    """Returns `function.apply` without the Python wrapper that serves function transforms."""
    if missing_for_live_calls:  # Other modules call this during `import tracesplit`.
        return function.apply
    return _FunctionBase.__dict__["apply"].__get__(None, function)


def name_node(function: Any, name: str) -> None:
    """Sets the name under which a Function's nodes show as `grad_fn`."""
    if not missing_for_traces:  # Other modules call this during `import tracesplit`.
        function._backward_cls.__name__ = function._backward_cls.__qualname__ = name


def with_originals(function: Any, original: Callable[[Any], Any], swap: Any) -> Any:
    """Returns a subclass of a Function whose code sees `original(t)` wherever autograd has `t`.

    `swap` maps the tensors that the code returns or saves back to those that autograd should see.
    """

    def taking_originals(method: Callable[..., Any]) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            result = method(
                *(tuple(map(original, a)) if type(a) is tuple else original(a) for a in args),
                **kwargs,
            )
            for name in ("to_save", "dirty_tensors", "non_differentiable"):
                if args and isinstance(args[0], CustomNode) and getattr(args[0], name):
                    setattr(args[0], name, swap(getattr(args[0], name)))
            return swap(result)

        return staticmethod(run)

    def saved_tensors(ctx: Any) -> tuple[Any, ...]:
        return tuple(map(original, _FunctionBase.saved_tensors.__get__(ctx)))

    base = torch.autograd.Function
    own = (n for n in ("forward", "setup_context") if getattr(function, n) is not getattr(base, n))
    methods = {name: taking_originals(getattr(function, name)) for name in own}
    subclass = type(function)(function.__name__, (function,), methods)
    subclass._backward_cls.saved_tensors = property(saved_tensors)
    return subclass
