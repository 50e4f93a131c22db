"""Op memory: the bytes that an op takes when a live call runs it on the program's own data.

Before an op's first run, a meta kernel gives the size of its results and an estimate gives its
workspace. That first run is then measured. No op runs on made-up data here, because the budget may
have no room for that.
"""

import contextlib
import dataclasses
import operator
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tracesplit import compat
from tracesplit.ir import Layout, Op, Value, View, leaves, map_leaves, primitives
from tracesplit.ir.interpreter import plain_kernels
from tracesplit.ir.operators import new_value
from tracesplit.ir.randomness import default_generator, preserved
from tracesplit.ir.trees import SEQUENCES, map_arguments
from tracesplit.kernels import arguments, devices
from tracesplit.kernels.devices import CPU, rounded
from tracesplit.kernels.estimates import estimate, generous_workspace
from tracesplit.kernels.facts import FACTS
from tracesplit.kernels.storages import layout_of
from tracesplit.kernels.traits import traits_of

_META = torch.device("meta")
_PLAIN = {int, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
_describe_ordinary = operator.attrgetter("shape", "dtype", "device")
_INDEX_BYTES = 8
_MOST_DIMENSIONS = 5
"""A smaller integer among an op's arguments may name a dimension, and not a size."""
_WORTH_TIMING = 2e-4
"""An op on the CPU is timed if it is estimated to take this many seconds."""
_MOST_CORRECTION = 4
"""The cap on a correction. A small op's fixed workspace can be any multiple of its estimate, but
that says little about a large op."""
_RNN_RESERVE = 16
"""A fused RNN keeps up to this many times its results or its input, unseen by a meta kernel."""


@dataclass(eq=False, slots=True)
class OpMemory:
    """The memory of one op, shared by all its calls on operands with the same layouts."""

    op: Op
    """One such call, on values that stand for no tensor."""
    device: torch.device
    least: int = 0
    """The bytes that the call is certain to take."""
    most: int = 0
    """The bytes to make room for."""
    time: float = 0.0
    varies: bool = False
    """Whether the memory depends on the data, so that one measurement does not bound the next."""
    is_for_its_data: bool = False
    """Whether this is the copy for one run of such an op, which holds only for its reruns."""
    is_predicted: bool = False
    is_measured: bool = False
    has_run: bool = False
    is_worth_timing: bool = False
    settings: Any = ()
    """The backend flags that select the kernel."""
    layouts: tuple[Layout, ...] = ()
    """The layout of each tensor in the call."""
    is_ordinary: bool = True
    """Whether all those tensors are plain and dense."""
    is_flat: bool = False
    """Whether each of them is a positional argument, and not in a list."""
    scalar_bytes: int = 0
    """The bytes of the Python numbers that autograd may save as tensors on the host."""
    result: Value | None = None
    """The op's only result, once a run has shown that to be a new and plain tensor."""
    within: "tuple[OpMemory, ...]" = ()
    """The latest calls at larger sizes that were found to bound this one."""


def memory_of(
    target: Any, args: Any, kwargs: Any, tensors: list[Tensor], settings: Any
) -> OpMemory:
    """Returns the call's op memory, and appends its tensor operands to `tensors`.

    `settings` are the backend flags that select the kernel.
    """
    key = [id(target), settings]  # The fact holds the target, so that its id stays unique.
    _describe(args, key, tensors)
    if kwargs:
        key += kwargs
        _describe(kwargs.values(), key, tensors)
    if not tensors:  # Here a float can decide a shape, as in `arange`.
        key += [arg for arg in args if type(arg) is float]
    memory = FACTS.get(frozen := tuple(key))
    if memory is None:
        FACTS.forget_if_full()
        FACTS.put(frozen, memory := _unknown_memory(target, args, kwargs, tensors))
        memory.settings = settings
    return memory


def _describe(items: Any, key: list[Any], tensors: list[Tensor]) -> None:
    """Appends to `key` what of the arguments can affect memory, and to `tensors` the tensors."""
    for item in items:
        kind = type(item)
        if kind in _PLAIN:
            key.append(item)
        elif kind in SEQUENCES:
            key.append(len(item))
            _describe(item, key, tensors)
        elif isinstance(item, Tensor):
            tensors.append(item)
            if compat.is_ordinary(item):
                key += _describe_ordinary(item), item.stride()
            else:
                key += layout_of(item), kind
        else:
            key.append(kind)


def _stand_in(tensor: Tensor) -> Value:
    return new_value("", layout_of(tensor))


def _unknown_memory(target: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> OpMemory:
    def inert(item: Any) -> Any:
        """Strips an argument, since the store must keep none of the program's objects alive."""
        if type(item) in SEQUENCES:
            return type(item)(map(inert, item))
        if isinstance(item, Tensor):
            return _stand_in(item).whole
        return item if type(item) in _PLAIN or isinstance(item, float | complex) else None

    op = Op(target, inert(args), {name: inert(item) for name, item in kwargs.items()})
    asked = kwargs.get("device")
    device = torch.device(asked) if asked else devices.devices_of([op])[0]
    if devices.is_accelerator(device) and device.index is None:
        device = torch.device(device.type, torch.accelerator.current_device_index())
    traits = traits_of(target)
    return OpMemory(
        op,
        device,
        layouts=tuple(view.layout for view in op.operands),
        is_ordinary=all(map(compat.is_ordinary, tensors)),
        is_flat=len(tensors) == sum(isinstance(arg, Tensor) for arg in args),
        scalar_bytes=arguments.scalar_bytes(traits, args) if traits.saves_scalars else 0,
    )


def is_within(small: OpMemory, large: OpMemory) -> bool:
    """Returns whether one call is another at sizes that are no larger, and so takes no more memory.

    The same is assumed of their backwards. That does not hold for convolutions and custom ops,
    which pick their algorithms by size.
    """
    if small is large or large in small.within:
        return True
    ours, theirs = small.op, large.op
    if ours.target is not theirs.target or small.settings != large.settings:
        return False
    traits = traits_of(ours.target)
    a, b = ((op.args, [*op.kwargs.items()]) for op in (ours, theirs))
    if not _is_no_larger(a, b, may_shrink=not (traits.is_convolution or traits.is_foreign)):
        return False
    small.within = (large, *small.within[:3])
    return True


def _is_no_larger(a: Any, b: Any, may_shrink: bool) -> bool:
    if type(a) is not type(b):
        return False
    if type(a) in SEQUENCES:
        pairs = zip(a, b, strict=False)
        return len(a) == len(b) and all(_is_no_larger(*pair, may_shrink) for pair in pairs)
    if type(a) is View:
        a, b = a.layout, b.layout
        if not may_shrink or (len(a.shape), a[2:], a.is_dense) != (len(b.shape), b[2:], b.is_dense):
            return a == b
        return all(map(operator.le, a.shape, b.shape))
    is_size = type(a) is int and may_shrink and a >= _MOST_DIMENSIONS
    return a <= b if is_size else type(a) is float or a == b


def bound_by(memory: OpMemory, large: OpMemory) -> bool:
    """Takes the figures of a call at larger sizes, if they apply, in place of a prediction."""
    if (
        large.varies
        or large.is_for_its_data
        or not (large.is_measured and is_within(memory, large))
    ):
        return False
    if not memory.is_predicted:
        memory.most, memory.time = large.most, large.time
    return True


def predict(memory: OpMemory, args: Any) -> None:
    """Estimates the memory of an op that has not been measured."""
    op, memory.is_predicted = memory.op, True
    if (traits := traits_of(op.target)).is_literal:  # Its tensor has been allocated already.
        return
    if (results := _meta_results(op)) is None:
        memory.varies, memory.most = True, _guess(op, args)
        return
    memory.least = sum(rounded(value.nbytes, memory.device) for value in results)
    workspace = generous_workspace(op.replace(results=results))
    if traits.has_unsafe_fake or traits.is_library_rnn:
        workspace += _RNN_RESERVE * max(memory.least, op.operands[0].layout.span)
    masks = [view.layout for view in op.operands if view.layout.dtype == torch.bool]
    if masks and not traits.is_pointwise and not traits.takes_any_integers:
        memory.varies = True
        masks = [op.operands[0].layout] if traits.is_masked else masks  # The mask is broadcast.
        workspace += sum(_INDEX_BYTES * len(mask.shape) * mask.numel for mask in masks)
    memory.most = int((memory.least + workspace) * _correction(op))


def _correction(op: Op) -> float:
    """Returns the highest ratio of measured to estimated memory that the op has had at any size."""
    return FACTS.get(("correction", op.target)) or 1


def _meta_results(op: Op) -> list[Value] | None:
    """Returns the new tensors that the op makes, or None if no meta kernel can tell."""

    def on_meta(view: View) -> Tensor:
        shape, stride, dtype, *_ = view.layout
        return torch.empty_strided(shape, stride, dtype=dtype, device=_META)

    traits = traits_of(op.target)
    if traits.is_foreign or traits.overload is None:
        return None
    if traits.reads_value:
        return []
    try:
        with compat.no_dispatch():
            args, kwargs = map_arguments(on_meta, op.args, op.kwargs, View)
            if {"device", "pin_memory"}.issubset(traits.arguments):
                kwargs |= {"device": _META, "pin_memory": None}
            operands = leaves((args, tuple(kwargs.values())), Tensor)
            returned = leaves(op.target(*args, **kwargs), Tensor)
            given = [tensor.untyped_storage() for tensor in operands]
            new = [t for t in returned if all(t.untyped_storage() is not s for s in given)]
    except Exception:  # The real kernel raises what eager raises, if anything.
        return None
    return [Value("", Layout.of(t), t.untyped_storage().nbytes()) for t in new]


def _guess(op: Op, args: Any) -> int:
    """Bounds results whose size depends on the data, as if every element were picked."""
    if op.target is torch.ops.aten.repeat_interleave.Tensor and args[0].numel():
        with compat.no_dispatch():
            return _INDEX_BYTES * (int(args[0].sum()) + 2 * args[0].numel())
    traits, total = traits_of(op.target), 0
    for layout in (view.layout for view in op.operands):
        gives_indices = layout.dtype == torch.bool or traits.name == "nonzero"
        indices = 4 if traits.is_unique else len(layout.shape) if gives_indices else 0
        total += layout.numel * (layout.dtype.itemsize + _INDEX_BYTES * indices)
    return total


def measured(
    memory: OpMemory, run: Callable[[], Any], args: Any, kwargs: Any
) -> tuple[Any, int | None]:
    """Calls `run`. Returns its result, and its peak bytes if they could be measured."""
    if memory.device == CPU and compat.is_profiling():
        # The CPU's allocations are read with a profiler, and a thread can have only one.
        with ThreadPoolExecutor(1, "tracesplit-measure") as host:
            taken = host.submit(_dry_run, memory.op, args, kwargs, torch.is_grad_enabled()).result()
        return run(), taken
    with devices.most_allocated([memory.device] * (memory.device != _META)) as peaks:
        returned = run()
    return returned, peaks.get(memory.device)


def timed(memory: OpMemory, run: Callable[[], Any]) -> Any:
    """Calls `run`, and lets the op's second run replace the estimate of its time."""
    start = time.perf_counter()
    returned = run()
    memory.time, memory.is_worth_timing = time.perf_counter() - start, False
    return returned


def _dry_run(op: Op, args: Any, kwargs: Any, grad_enabled: bool) -> int | None:
    """Returns the peak of an ATen op, run so that it has no effect. The real run reports errors."""
    traits = traits_of(op.target)
    if not traits.is_aten or (traits.returns_nothing and not traits.written):
        return None
    with plain_kernels(), torch.set_grad_enabled(grad_enabled), contextlib.suppress(RuntimeError):
        written = {id(t) for t in leaves(arguments.written(traits, args, kwargs), Tensor)}
        args, kwargs = map_arguments(
            lambda t: primitives.copy_storage(t) if id(t) in written else t, args, kwargs, Tensor
        )
        generators = leaves((args, tuple(kwargs.values())), torch.Generator)
        with (
            preserved([default_generator(CPU), *generators] * traits.may_draw),
            devices.most_allocated([CPU]) as peaks,
        ):
            op.target(*args, **kwargs)
        return peaks[CPU]
    return None


def may_be_tuning(memory: OpMemory, taken: int) -> bool:
    """Returns whether a run may have tried out kernels, so that its peak says nothing of the next.

    Under `cudnn.benchmark`, the first convolution of each shape takes the largest workspace of all.
    """
    if memory.has_run or not devices.is_accelerator(memory.device):
        return False
    is_tuned = torch.backends.cudnn.benchmark and traits_of(memory.op.target).is_convolution
    return taken > memory.most * (1 if is_tuned else _MOST_CORRECTION)


def learn(memory: OpMemory, returned: Any, made: int, taken: int | None) -> OpMemory:
    """Records a run that made `made` bytes of results, with a peak of `taken` bytes if known.

    Returns the memory that a rerun on the same data takes.
    """
    if not memory.has_run:
        memory.has_run = True
        results = leaves(map_leaves(_stand_in, returned, Tensor), Value)
        traits = traits_of(memory.op.target)
        results = results or [view.value for view in memory.op.operands[:1]]
        memory.op = memory.op.replace(results=results, generator=0 if traits.may_draw else None)
        memory.time = estimate(memory.op).time
        memory.is_worth_timing = memory.device == CPU and memory.time > _WORTH_TIMING
        memory.varies |= traits.has_dynamic_shape and not (memory.is_predicted and memory.least)
    if taken is not None and taken > memory.most > 0 and memory.is_predicted and not memory.varies:
        ratio = _correction(memory.op) * taken / memory.most
        FACTS.put(("correction", memory.op.target), min(ratio, _MOST_CORRECTION))
    if taken is None or memory.varies:
        memory.most = max(memory.most, made, taken or 0)
    else:
        memory.least = memory.most = max(taken, made)
        memory.is_measured = memory.is_predicted = True
    if not memory.varies or taken is None:
        return memory
    own = dataclasses.replace(memory, least=taken, most=taken, varies=False)
    own.is_measured = own.is_for_its_data = True
    return own
