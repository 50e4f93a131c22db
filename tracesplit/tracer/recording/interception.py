"""Sends a program's torch calls to the recorder, and refuses those that no trace can repeat."""

import contextlib
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tracesplit import compat
from tracesplit.errors import TraceError
from tracesplit.ir import leaves, map_leaves, primitives
from tracesplit.ir.trees import map_arguments
from tracesplit.tracer.hollow import Hollow, active
from tracesplit.tracer.python import objects
from tracesplit.tracer.python.profiling import ProfileHook
from tracesplit.tracer.recording import like_cuda, questions
from tracesplit.tracer.recording.calls import LIBRARY_RNN, Recording
from tracesplit.tracer.recording.checks import check_classes
from tracesplit.tracer.recording.inputs import overrides_functions
from tracesplit.tracer.recording.recorder import Recorder
from tracesplit.tracer.recording.replacements import PATCHES, stand_in_for
from tracesplit.tracer.symbols.floats import Real, pinned, takes_scalars
from tracesplit.tracer.symbols.integers import Integer

LOCK = compat.held_during_fork(threading.RLock())
"""Allows one trace at a time, since tracing changes the user's objects until it ends."""

_RAW_DATA = (
    "The program reads a tensor's data outside torch, and a trace has no data. "
    "Use torch ops, or wrap that code with torch.library.custom_op"
)
_HOOK = (
    "The program registers a gradient hook or retains a gradient. End the compiled function at "
    "that tensor and hook it outside, or use a torch.autograd.Function"
)
_BACKWARD = "The program runs backward itself. Return the loss, and call backward() on it outside"
_SUBCLASS_IN_BACKWARD = (
    "A backward uses a tensor subclass, whose __torch_function__ may be off when it runs. "
    "Use .as_subclass(torch.Tensor) in forward"
)
_GRAD = "The program uses a tensor's .grad. Do that outside the compiled function"

_REFUSED: dict[Any, str] = {
    **dict.fromkeys((Tensor.numpy, Tensor.__array__, Tensor.__dlpack__), _RAW_DATA),
    **dict.fromkeys((Tensor.data_ptr, Tensor.apply_, Tensor.map_, Tensor.map2_), _RAW_DATA),
    **dict.fromkeys((Tensor.register_hook, Tensor.retain_grad), _HOOK),
    **dict.fromkeys(compat.PACKING, "The program uses a PackedSequence, which the data shapes"),
    Tensor.register_post_accumulate_grad_hook: _HOOK,
    **dict.fromkeys((Tensor.backward, torch.autograd.backward), _BACKWARD),
    **dict.fromkeys((Tensor.grad.__get__, Tensor.grad.__set__), _GRAD),  # type: ignore[union-attr]
}
_NEEDS_NO_SWAP = frozenset({Hollow, int, float, bool, type(None)})
_QUESTIONS = compat.ABOUT_STORAGE | compat.ABOUT_TENSOR
_CALLERS = {
    ("torch.nn.modules.module", "_apply"): "The program moves or casts a module, as with .to(). "
    "Do that before the call",
    ("torch.nn.modules.module", "zero_grad"): "The program clears gradients. Do that outside",
    ("torch.utils.module_tracker", None): "FlopCounterMode or a ModuleTracker is on, and hooks the "
    "gradients of every module. Count on the uncompiled model",
}
"""Better messages for refused calls that torch itself makes, by module and function."""
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_ONE_HOT = torch.nn.functional.one_hot
_RNNS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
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
"""Parts of errors that only hollow tensors cause in torch, each with what to tell the user."""


class _Swapping(TorchFunctionMode):
    """Replaces real tensors by their stand-ins before autograd sees them."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder = self.recorder
        # A subclass works out shapes on fake tensors of its own, and then reads them.
        if compat.in_fake_mode() or (args and compat.is_fake(args[0])):
            return func(*args, **(kwargs or {}))
        if any(map(overrides_functions, types)) and compat.has_subclass_functions():
            if recorder.origins.in_backward and recorder.inputs.disguises:
                recorder.refuse(_SUBCLASS_IN_BACKWARD)
            return NotImplemented  # The subclass goes first, and calls the function again.
        if problem := _REFUSED.get(func):
            recorder.refuse(_cause_in_torch() or problem)
        if func in _RNNS and isinstance(args[1], Tensor) and not args[1].is_floating_point():
            recorder.refuse(_REFUSED[compat.PACKING[0]])
        # The composite would leave a hollow dropout state in a cache that outlives the trace.
        if func in _RNNS and torch.backends.cudnn.is_acceptable(args[0]):
            recorder.refuse(LIBRARY_RNN)
        kwargs = kwargs or {}
        if kwargs or recorder.inputs.sealed or not _NEEDS_NO_SWAP.issuperset(map(type, args)):
            with ProfileHook(None):
                args, kwargs = map_arguments(stand_in_for, args, kwargs, Tensor)
        if recorder.for_cuda:
            func, args, kwargs = like_cuda.adapted(func, args, kwargs, recorder.for_cuda)
        if recorder.symbols.floats and not _keeps_floats(func, (*args, *kwargs.values())):
            args, kwargs = map_arguments(pinned, args, kwargs, Real)
        if func is Tensor.tolist and type(args[0]) is Hollow:
            return _tolist(args[0])
        if func in _QUESTIONS and type(args[0]) is Hollow:
            with recorder.working():
                return questions.answer(recorder, func, args[0])
        if func == _SET_DATA:
            with recorder.working():
                if questions.is_assigned_already(recorder, *args):
                    return None
        if func is torch.autograd.grad:
            with recorder.working():
                questions.check_targets(recorder, leaves(args[1], Tensor))
        if func is _ONE_HOT:
            check_classes(*args, **kwargs)
        if func is Tensor.storage_offset and type(args[0]) is Hollow:
            recorder.inputs.guard_offset(recorder.slot(args[0]).input)
        if func in (torch.tensor_split, Tensor.tensor_split):
            args = (args[0], *(_tolist(a) if type(a) is Hollow else a for a in args[1:]))
        if func in _FROM_PYTHON_DATA and args and isinstance(args[-1], list | tuple):
            args, kwargs = _from_values(args, kwargs)
        recorder.symbols.mentioned.clear()
        try:
            return recorder.inputs.original(func(*args, **kwargs))
        except Exception:  # The program may catch the error, and read its message.
            for size in recorder.symbols.mentioned:
                recorder.symbols.pin(size)
            map_arguments(pinned, args, kwargs, Real)
            raise


def _keeps_floats(func: Any, args: tuple[Any, ...]) -> bool:
    """Returns whether a symbolic float may go into this call. A subclass could read or cache it."""
    is_plain = all(type(tensor) is Hollow for tensor in leaves(args, Tensor))
    return is_plain and takes_scalars(getattr(func, "__name__", ""))


def _cause_in_torch() -> str | None:
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        module = frame.f_globals.get("__name__", "")
        if cause := _CALLERS.get((module, frame.f_code.co_name)) or _CALLERS.get((module, None)):
            return cause
    return None


def _tolist(tensor: Tensor) -> Any:
    recorder = cast(Recorder, active.recorder)
    with recorder.working():
        return recorder.read_value(recorder.call_of(primitives.tolist, (tensor,), {}))


def _from_values(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Replaces the tensors in `torch.tensor([a, b])` by values, as it reads their data directly."""
    tensors = leaves(args[-1], Tensor)
    if tensors and len(args) == 1 and kwargs.get("dtype") is None:
        with compat.no_dispatch_modes():
            zeros = map_leaves(lambda t: torch.zeros((), dtype=t.dtype), args[-1], Tensor)
            kwargs = {**kwargs, "dtype": torch.tensor(zeros).dtype}
    return (*args[:-1], map_leaves(lambda t: t.item(), args[-1], Tensor)), kwargs


@contextlib.contextmanager
def intercepting(recorder: Recorder) -> Iterator[None]:
    """Records this thread's torch calls. A refusal is raised even if the program has caught it."""
    if active.recorder is recorder:
        yield
        return
    if missing := compat.why_no_traces():
        raise TraceError(missing)
    recorder.refusal, recorder.settings = None, compat.kernel_settings()
    recorder.streams.allow_current()
    try:
        with (
            LOCK,
            compat.patched(PATCHES, alone=True),
            compat.dynamo_disabled(),
            compat.all_torch_functions(),
            compat.no_saved_tensor_hooks(),
            compat.no_dispatch_modes(),
            torch.autograd.set_multithreading_enabled(False),
            torch.autograd.set_detect_anomaly(False),
            torch.set_grad_enabled(recorder.has_gradients),
            compat.dispatch_mode(Recording(recorder)),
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
        for cache in recorder.caches:  # A backward that is recorded later fills the real caches.
            if objects.instances_in(cache, Hollow | Integer | Real):
                cache.cache_clear()
        # That cache holds casts of hollow parameters. A live call around a part needs its own.
        if compat.any_autocast() and not compat.patches_in_force():
            torch.clear_autocast_cache()
