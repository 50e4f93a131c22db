"""What a trace puts in place of the torch functions that `compat/patch_table.py` lists."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from tracesplit import compat
from tracesplit.errors import Untraceable
from tracesplit.ir import map_leaves
from tracesplit.ir.randomness import default_generator
from tracesplit.tracer.hollow import Hollow, active
from tracesplit.tracer.python.code import Owner, owner_of
from tracesplit.tracer.python.profiling import ProfileHook
from tracesplit.tracer.recording import like_cuda
from tracesplit.tracer.recording.inputs import overrides_functions
from tracesplit.tracer.recording.recorder import Recorder
from tracesplit.tracer.symbols.integers import as_integer

_PLAIN_CONTEXTS = (type(None), contextlib.nullcontext, compat.SELECTIVE_CHECKPOINT)


def stand_in_for(tensor: Tensor) -> Tensor:
    recorder = active.recorder
    if recorder is None or (type(tensor) is Hollow and not recorder.inputs.sealed):
        return tensor
    try:
        with compat.no_torch_function():
            return recorder.inputs.swap(tensor)
    except Untraceable as problem:
        recorder.refuse(str(problem))


def _traced_apply(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `autograd.Function.apply` so that autograd sees only stand-ins."""

    def apply(function: type, *args: Any, **kwargs: Any) -> Any:
        if (recorder := active.recorder) is None:
            return original(function, *args, **kwargs)
        if function is CheckpointFunction:
            run, repeats_draws, *inner = args
            with _checkpointed(recorder, repeats_draws):
                return _inlined(recorder, run, *inner)
        with recorder.kept_whole():
            if _is_users(function):
                with ProfileHook(None):
                    function = compat.with_originals(function, recorder.inputs.original, _swapped)
            result = original(
                function, *_swapped(args), **{k: _swapped(v) for k, v in kwargs.items()}
            )
        return _with_classes(recorder, result, args)

    return apply


def _with_classes(recorder: Recorder, result: Any, args: tuple[Any, ...]) -> Any:
    """Gives a Function's results the subclasses that its forward gave them."""
    subclassed = [each for each in args if overrides_functions(type(each))]
    if not subclassed and not recorder.inputs.disguises:
        return result

    def restored(tensor: Tensor) -> Tensor:
        if (original := recorder.inputs.original(tensor)) is not tensor or type(
            tensor
        ) is not Hollow:
            return original
        with recorder.working():
            stand_ins = map(recorder.inputs.stand_in_of, subclassed)
            if any(recorder.slot(each) is recorder.slot(tensor) for each in stand_ins):
                recorder.refuse("A custom Function returns a subclass that it was given. Clone it")
        return tensor

    return map_leaves(restored, result, Tensor)


def _is_users(function: Any) -> bool:
    code = getattr(function.forward, "__code__", None)
    return code is None or owner_of(code.co_filename) is not Owner.TORCH


def _swapped(things: Any) -> Any:
    """Swaps a tensor, or the tensors in a tuple. Autograd looks no deeper than that."""
    if isinstance(things, tuple) and any(isinstance(thing, Tensor) for thing in things):
        return tuple(stand_in_for(each) if isinstance(each, Tensor) else each for each in things)
    return stand_in_for(things) if isinstance(things, Tensor) else things


def _inlined(recorder: Recorder, run: Callable[..., Any], *inner: Any) -> Any:
    """Runs a reentrant checkpoint's region as ordinary code, for the planner to split.

    Each input gets an alias, so that its gradients from the region are summed first, as in eager.
    """
    needs_grad = [isinstance(arg, Tensor) and arg.requires_grad for arg in inner]
    with torch.set_grad_enabled(torch.is_grad_enabled() and any(needs_grad)):
        inputs = [a.view_as(a) if grad else a for a, grad in zip(inner, needs_grad, strict=True)]
        first = compat.sequence_number()
        recorder.reentrant.append(len(recorder.ops))
        try:
            result = run(*inputs)
        finally:
            recorder.reentrant_regions.append(range(recorder.reentrant.pop(), len(recorder.ops)))
    outputs = result if isinstance(result, tuple) else (result,)
    recorder.inputs.seal(
        range(first, compat.sequence_number()), [t for t in outputs if isinstance(t, Tensor)]
    )
    return result


def _inline_checkpoint(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the generator at whose `yield` a non-reentrant checkpoint runs its region."""

    def steps(*args: Any, **kwargs: Any) -> Any:
        if (recorder := active.recorder) is None:
            return original(*args, **kwargs)
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        around_forward = given["context_fn"]()[0] if "context_fn" in given else None
        if not isinstance(around_forward, _PLAIN_CONTEXTS):
            recorder.refuse("The program gives checkpoint a context_fn, which may change results")
        return around(recorder, given.get("preserve_rng_state", True))

    def around(recorder: Recorder, repeats_draws: bool) -> Iterator[None]:
        with _checkpointed(recorder, repeats_draws):
            yield

    return steps


@contextlib.contextmanager
def _checkpointed(recorder: Recorder, repeats_draws: bool) -> Iterator[None]:
    first, known = len(recorder.ops), len(recorder.inputs.generators)
    with recorder.kept_whole(is_checkpoint=True):
        yield
    for slot in {op.generator for op in recorder.ops[first:] if op.generator is not None}:
        generator = recorder.inputs.generators[slot][0]
        is_default = compat.identity(generator) == compat.identity(
            default_generator(generator.device)
        )
        was_made_inside = slot >= known and recorder.inputs.generators[slot][1] is None
        if not (repeats_draws if is_default else was_made_inside):
            recorder.refuse(
                "The program draws under checkpoint from a generator that is not restored, so "
                "eager's backward draws other numbers. Use the default one, with preserve_rng_state"
            )


def _swapping_first(original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda tensor, *rest: original(stand_in_for(tensor), *rest)


def _as_subclass(original: Callable[..., Any]) -> Callable[..., Any]:
    def as_subclass(tensor: Tensor, cls: type) -> Tensor:
        recorder = active.recorder
        if recorder is None or type(stand_in := stand_in_for(tensor)) is not Hollow:
            return original(tensor, cls)
        alias = torch.ops.aten.alias.default(stand_in)
        with recorder.working():
            return alias if cls is Tensor else recorder.inputs.disguised(alias, cls)

    return as_subclass


def _hiding_our_mode(original: Callable[..., Any]) -> Callable[..., Any]:
    """Hides the tracer's mode from modules, which leave their fast paths under any mode."""

    def has_torch_function(args: Any) -> bool:
        if active.recorder is None or compat.function_mode_count() != 1:
            return original(args)
        tensors = (arg for arg in args if isinstance(arg, Tensor))
        return any(compat.is_wrapper_subclass(t) or overrides_functions(type(t)) for t in tensors)

    return has_torch_function


def _scaled(size: int, factor: float) -> int:
    if factor == int(factor):
        return size * int(factor)
    return size // int(1 / factor) if factor in (0.5, 0.25, 0.125) else int(size * factor)


def _upsampling(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function behind `F.interpolate`, to compute the result's size in Python."""

    def upsample(*args: Any, **kwargs: Any) -> Any:
        is_open = active.recorder is not None and active.recorder.symbols.is_open
        if not is_open or kwargs or len(args) != 4 - ("nearest" in name):
            return original(*args, **kwargs)
        x, size, *align_corners, factors = args
        if size is None:
            size = list(map(_scaled, x.shape[2:], factors))
        return getattr(torch.ops.aten, name).default(x, size, *align_corners, *(factors or ()))

    return upsample


PATCHES = compat.patches_for(
    function_apply=_traced_apply,
    checkpoint=_inline_checkpoint,
    vmap_inputs=_swapping_first,
    grad_inputs=_swapping_first,
    symbolic_sizes=as_integer,
    subclass_results=_as_subclass,
    fast_paths=_hiding_our_mode,
    autocast=like_cuda.autocast,
)
PATCHES += tuple((*place, functools.partial(_upsampling, place[1])) for place in compat.UPSAMPLERS)
