"""Everything that is switched on while a program is traced, and off again whatever happens."""

import contextlib
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from tracesplit import _torch
from tracesplit.errors import TraceError, Untraceable
from tracesplit.ir import primitives
from tracesplit.ir.randomness import held_during_fork
from tracesplit.ir.trees import leaves, map_arguments, map_leaves
from tracesplit.tracer import questions, upsampling
from tracesplit.tracer.checks import ONE_HOT, check_classes
from tracesplit.tracer.hollow import Hollow, active
from tracesplit.tracer.patches import Patch, patched
from tracesplit.tracer.profiling import ProfileHook
from tracesplit.tracer.recorder import LIBRARY_RNN, Recorder, Recording
from tracesplit.tracer.state.code import Owner, owner_of
from tracesplit.tracer.symbols.integers import as_integer

LOCK = held_during_fork(threading.RLock())
"""One trace at a time: tracing patches torch, and changes the user's objects until it ends."""

_RAW_DATA = (
    "The program reads a tensor's data outside torch, and a trace has no data. "
    "Use torch ops, or wrap that code with torch.library.custom_op"
)
_HOOK = (
    "The program registers a gradient hook or retains a gradient. End the compiled function at "
    "that tensor and hook it outside, or use a torch.autograd.Function"
)
_BACKWARD = "The program runs backward itself. Return the loss, and call backward() on it outside"
_GRAD = "The program uses a tensor's .grad. Do that outside the compiled function"

_REFUSED: dict[Any, str] = {
    **dict.fromkeys((Tensor.numpy, Tensor.__array__, Tensor.__dlpack__), _RAW_DATA),
    **dict.fromkeys((Tensor.data_ptr, Tensor.apply_, Tensor.map_, Tensor.map2_), _RAW_DATA),
    **dict.fromkeys((Tensor.register_hook, Tensor.retain_grad), _HOOK),
    **dict.fromkeys(_torch.PACKING, "The program uses a PackedSequence, which the data shapes"),
    Tensor.register_post_accumulate_grad_hook: _HOOK,
    **dict.fromkeys((Tensor.backward, torch.autograd.backward), _BACKWARD),
    **dict.fromkeys((Tensor.grad.__get__, Tensor.grad.__set__), _GRAD),  # type: ignore[union-attr]
}
_NEEDS_NO_SWAP = frozenset({Hollow, int, float, bool, type(None)})
_QUESTIONS = _torch.ABOUT_STORAGE | _torch.ABOUT_TENSOR
_CALLERS = {
    ("torch.nn.modules.module", "_apply"): "The program moves or casts a module, as with .to(). "
    "Do that before the call",
    ("torch.nn.modules.module", "zero_grad"): "The program clears gradients. Do that outside",
    ("torch.utils.module_tracker", None): "FlopCounterMode or a ModuleTracker is on, and hooks the "
    "gradients of every module. Count on the uncompiled model",
}
"""Parts of torch that do what is refused, for a reason of their own."""
_RNNS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_PLAIN_CONTEXTS = (type(None), contextlib.nullcontext, _torch.SELECTIVE_CHECKPOINT)
_FROM_PYTHON_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)

_SYMPTOMS = {
    "data is not allocated yet": _RAW_DATA,
    "not supported for tensor subclasses": _RAW_DATA,
    "already associated to a python object": "The program makes a tensor subclass that has no "
    "__tensor_flatten__. Use plain tensors inside the compiled function",
    "Parameter from an instance of type Hollow": "The program creates a parameter. Create it first",
    "no rule registered for H": "The program uses a higher-order op. Compile the code around it",
    "Multiple dispatch failed": "A tensor subclass cannot run this op on traced tensors",
}
"""Errors that hollow tensors cause inside torch, and that eager would not raise."""


class _Swapping(TorchFunctionMode):
    """Replaces real tensors before autograd sees them."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder = self.recorder
        # A subclass works out shapes on fake tensors of its own, and then reads them.
        if _torch.in_fake_mode() or (args and _torch.is_fake(args[0])):
            return func(*args, **(kwargs or {}))
        if problem := _REFUSED.get(func):
            recorder.refuse(_cause_in_torch() or problem)
        if func in _RNNS and isinstance(args[1], Tensor) and not args[1].is_floating_point():
            recorder.refuse(_REFUSED[_torch.PACKING[0]])
        # The composite would leave a hollow dropout state in a cache that outlives the trace.
        if func in _RNNS and torch.backends.cudnn.is_acceptable(args[0]):
            recorder.refuse(LIBRARY_RNN)
        kwargs = kwargs or {}
        if kwargs or not _NEEDS_NO_SWAP.issuperset(map(type, args)):
            with ProfileHook(None):
                args, kwargs = map_arguments(_swap, args, kwargs, Tensor)
        if func is Tensor.tolist and type(args[0]) is Hollow:
            return _tolist(args[0])
        if func in _QUESTIONS and type(args[0]) is Hollow:
            with recorder.working():
                return questions.answer(recorder, func, args[0])
        if func is torch.autograd.grad:
            with recorder.working():
                questions.check_targets(recorder, leaves(args[1], Tensor))
        if func is ONE_HOT:
            check_classes(*args, **kwargs)
        if func is Tensor.storage_offset and type(args[0]) is Hollow:
            recorder.inputs.guard_offset(recorder.slot(args[0]).input)
        if func in (torch.tensor_split, Tensor.tensor_split):
            args = (args[0], *(_tolist(a) if type(a) is Hollow else a for a in args[1:]))
        if func in _FROM_PYTHON_DATA and args and isinstance(args[-1], list | tuple):
            args, kwargs = _from_values(args, kwargs)
        return recorder.inputs.original(func(*args, **kwargs))


def _cause_in_torch() -> str | None:
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        module = frame.f_globals.get("__name__", "")
        if cause := _CALLERS.get((module, frame.f_code.co_name)) or _CALLERS.get((module, None)):
            return cause
    return None


def _swap(tensor: Tensor) -> Tensor:
    recorder = cast(Recorder | None, active.recorder)
    if recorder is None or type(tensor) is Hollow:
        return tensor
    try:
        with _torch.no_torch_function():
            return recorder.inputs.swap(tensor)
    except Untraceable as problem:
        recorder.refuse(str(problem))


def _tolist(tensor: Tensor) -> Any:
    recorder = cast(Recorder, active.recorder)
    with recorder.working():
        return recorder.read_value(recorder.draft(primitives.tolist, (tensor,), {}))


def _from_values(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """`torch.tensor([a, b])` reads its tensors' data directly, so hand it their values."""
    tensors = leaves(args[-1], Tensor)
    if tensors and len(args) == 1 and kwargs.get("dtype") is None:
        with _torch.no_dispatch_modes():
            zeros = map_leaves(lambda t: torch.zeros((), dtype=t.dtype), args[-1], Tensor)
            kwargs = {**kwargs, "dtype": torch.tensor(zeros).dtype}
    return (*args[:-1], map_leaves(lambda t: t.item(), args[-1], Tensor)), kwargs


def _traced_apply(original: Callable[..., Any]) -> Callable[..., Any]:
    """`autograd.Function.apply`, which torch function modes do not see."""

    def apply(function: type, *args: Any, **kwargs: Any) -> Any:
        recorder = cast(Recorder | None, active.recorder)
        if recorder is None:
            return original(function, *args, **kwargs)
        with recorder.kept_whole(function is CheckpointFunction):
            if function is CheckpointFunction:
                return _inlined(*args)
            if _is_users(function):
                with ProfileHook(None):
                    function = _torch.with_originals(function, recorder.inputs.original, _swapped)
            return original(
                function, *_swapped(args), **{k: _swapped(v) for k, v in kwargs.items()}
            )

    return apply


def _is_users(function: Any) -> bool:
    code = getattr(function.forward, "__code__", None)
    return code is None or owner_of(code.co_filename) is not Owner.TORCH


def _swapped(things: Any) -> Any:
    """Autograd looks at tensors, and at those in a tuple of arguments or results."""
    if isinstance(things, tuple) and any(isinstance(thing, Tensor) for thing in things):
        return tuple(_swap(thing) if isinstance(thing, Tensor) else thing for thing in things)
    return _swap(things) if isinstance(things, Tensor) else things


def _inlined(*args: Any) -> Any:
    # The planner decides what to recompute. An alias sums the region's gradients first, as eager.
    run, _, *inner = args
    needs_grad = [isinstance(arg, Tensor) and arg.requires_grad for arg in inner]
    with torch.set_grad_enabled(torch.is_grad_enabled() and any(needs_grad)):
        return run(
            *(a.view_as(a) if grad else a for a, grad in zip(inner, needs_grad, strict=True))
        )


def _inline_checkpoint(original: Callable[..., Any]) -> Callable[..., Any]:
    def steps(*args: Any, **kwargs: Any) -> Any:
        recorder = cast(Recorder | None, active.recorder)
        if recorder is None:
            return original(*args, **kwargs)
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        around_forward = given["context_fn"]()[0] if "context_fn" in given else None
        if not isinstance(around_forward, _PLAIN_CONTEXTS):
            recorder.refuse("The program gives checkpoint a context_fn, which may change results")
        return around(recorder)

    def around(recorder: Recorder) -> Iterator[None]:
        with recorder.kept_whole(is_checkpoint=True):
            yield

    return steps


def _swapping_first(original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda tensor, *rest: original(_swap(tensor), *rest)


def _unaware(original: Callable[..., Any]) -> Callable[..., Any]:
    """Modules leave their fast paths if any mode is on. Ours must not change their branch."""

    def has_torch_function(args: Any) -> bool:
        if active.recorder is None or _torch.function_mode_count() != 1:
            return original(args)
        return any(isinstance(arg, Tensor) and _torch.is_wrapper_subclass(arg) for arg in args)

    return has_torch_function


_PATCHES: tuple[Patch, ...] = (
    (*_torch.FUNCTION_APPLY, _traced_apply),
    (*_torch.CHECKPOINT_STEPS, _inline_checkpoint),
    *((owner, name, _swapping_first) for owner, name in _torch.TRANSFORM_ENTRIES),
    (torch.SymInt, "__init__", as_integer),
    *upsampling.PATCHES,
    (torch.overrides, "has_torch_function", _unaware),
)
"""Ways into autograd that bypass the modes. A patch acts only on the tracing thread."""


@contextlib.contextmanager
def intercepting(recorder: Recorder) -> Iterator[None]:
    if active.recorder is recorder:
        yield
        return
    recorder.refusal, recorder.settings = None, _torch.kernel_settings()
    recorder.streams.allow_current()
    try:
        with (
            LOCK,
            patched(_PATCHES),
            _torch.dynamo_disabled(),
            _torch.no_saved_tensor_hooks(),
            _torch.no_dispatch_modes(),
            torch.autograd.set_multithreading_enabled(False),
            torch.autograd.set_detect_anomaly(False),
            torch.enable_grad(),
            Recording(recorder),
            _Swapping(recorder),
            ProfileHook(recorder.note_waits),
        ):
            active.recorder, recorder.symbols.is_recording = recorder, True
            yield
    except Exception as error:
        if recorder.refusal is not None and recorder.refusal is not error:
            raise recorder.refusal from None
        problem = next((text for sign, text in _SYMPTOMS.items() if sign in str(error)), None)
        if problem is None or isinstance(error, TraceError):
            raise
        raise TraceError(f"{problem}.{recorder.origins.of_error(error)}") from error
    else:
        if recorder.refusal is not None:
            raise recorder.refusal
    finally:
        active.recorder, recorder.refusal, recorder.symbols.is_recording = None, None, False
        if _torch.any_autocast():
            torch.clear_autocast_cache()  # It holds casts of hollow parameters.
