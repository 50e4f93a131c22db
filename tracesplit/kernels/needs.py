"""The memory that a call of an op takes, for ops that are about to run on the program's own data.

Before its first run a meta kernel gives the size of its results, and an estimate its workspace.
That first run is measured. Nothing runs on made-up data, for which a budget may have no room.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tracesplit import _torch
from tracesplit.ir import Layout, Op, Value, View, primitives
from tracesplit.ir.interpreter import plain_kernels
from tracesplit.ir.operators import family, is_pointwise
from tracesplit.ir.randomness import default_generator, preserved
from tracesplit.ir.trees import SEQUENCES, leaves, map_arguments, map_leaves
from tracesplit.kernels import devices, op_table
from tracesplit.kernels.devices import CPU, rounded
from tracesplit.kernels.estimates import estimate, generous_workspace

_MOST_KNOWN = 20_000
_META = torch.device("meta")
_INDEX_BYTES = 8
_MOST_CORRECTION = 4
"""A small op's fixed workspace can be any multiple of its estimate. A large op's is not."""
_RNN_RESERVE = 16
"""A fused RNN keeps up to this many times its results or its input, unseen by a meta kernel."""


@dataclass(eq=False, slots=True)
class Need:
    """Shared by all calls of one op on operands with the same layouts."""

    op: Op
    """Such a call, on values that stand for no tensor."""
    device: torch.device
    least: int = 0
    """The bytes that the call is certain to take."""
    most: int = 0
    """The bytes to make room for."""
    time: float = 0.0
    varies: bool = False
    """Its memory depends on the data, so one measurement does not bound the next."""
    is_predicted: bool = False
    is_measured: bool = False
    has_run: bool = False


_known: dict[tuple[Any, ...], Need] = {}
_underestimates: dict[Any, float] = {}
"""Op -> the highest ratio of measured to estimated memory. It corrects estimates at other sizes."""


def need_of(target: Any, args: Any, kwargs: Any, tensors: list[Tensor], settings: Any) -> Need:
    """Also fills `tensors` with the call's. `settings` is whatever else picks the kernel."""
    key = [target, settings]
    _describe(args, key, tensors)
    if kwargs:
        key += kwargs
        _describe(kwargs.values(), key, tensors)
    if not tensors:  # Here a float can decide a shape, as in `arange`.
        key += [arg for arg in args if type(arg) is float]
    need = _known.get(frozen := tuple(key))
    if need is None:
        if len(_known) > _MOST_KNOWN:
            _known.clear()
        need = _known[frozen] = _new_need(target, args, kwargs)
    return need


_PLAIN = frozenset({int, bool, str, type(None), torch.dtype, torch.device, torch.layout})
_PLAIN |= {torch.memory_format}


def _describe(items: Any, key: list[Any], tensors: list[Tensor]) -> None:
    for item in items:
        kind = type(item)
        if kind in _PLAIN:
            key.append(item)
        elif kind in SEQUENCES:
            key.append(len(item))
            _describe(item, key, tensors)
        elif isinstance(item, Tensor):
            tensors.append(item)
            key.append(layout_of(item))
        else:
            key.append(kind)


def layout_of(tensor: Tensor) -> Layout:
    """A sparse or nested tensor stands in as a vector of what it stores."""
    if tensor.layout is torch.strided and not tensor.is_nested:
        return Layout.of(tensor)
    count = sum(part.numel() for part in parts_of([tensor]))
    return Layout.contiguous((count,), tensor.dtype, tensor.device)


def parts_of(tensors: list[Tensor]) -> list[Tensor]:
    """The tensors with memory of their own that these consist of."""
    if all(map(_torch.is_ordinary, tensors)):
        return tensors
    parts = []
    for tensor in tensors:
        if _torch.intercepts_ops(tensor):
            parts += parts_of([item for item in vars(tensor).values() if isinstance(item, Tensor)])
        elif tensor.layout is not torch.strided and not tensor.is_mkldnn:
            parts += _torch.sparse_parts(tensor)
        if _torch.has_memory(tensor):
            parts.append(_torch.as_plain(tensor))
    return parts


def size_of(tensor: Tensor) -> int:
    """The bytes of a dense tensor like this one, such as its gradient."""
    return rounded(tensor.numel() * tensor.itemsize, tensor.device)


def storages_of(tensors: list[Tensor]) -> list[torch.UntypedStorage]:
    return [part.untyped_storage() for part in parts_of(tensors)]


def _stand_in(tensor: Tensor) -> Value:
    layout = layout_of(tensor)
    return Value("", layout, layout.span)


def _new_need(target: Any, args: Any, kwargs: Any) -> Need:
    def inert(item: Any) -> Any:
        """The cache must keep nothing of the program's alive."""
        if type(item) in SEQUENCES:
            return type(item)(map(inert, item))
        if isinstance(item, Tensor):
            return _stand_in(item).whole
        return item if type(item) in _PLAIN or isinstance(item, float | complex) else None

    op = Op(target, inert(args), {name: inert(item) for name, item in kwargs.items()})
    asked = [torch.device(kwargs["device"])] if kwargs.get("device") else []
    device = asked[0] if asked else devices.devices_of([op])[0]
    if devices.is_accelerator(device) and device.index is None:
        device = torch.device(device.type, torch.accelerator.current_device_index())
    return Need(op, device)


def predict(need: Need, args: Any) -> None:
    """Fills in a need that has not been measured."""
    op, need.is_predicted = need.op, True
    results = _meta_results(op)
    if results is None:
        need.varies, need.most = True, _guess(op, args)
        return
    need.least = sum(rounded(value.nbytes, need.device) for value in results)
    workspace = generous_workspace(op.replace(results=results))
    if family(op) in op_table.FAKES_UNSAFE | op_table.LIBRARY_RNNS:
        workspace += _RNN_RESERVE * max(need.least, op.operands[0].layout.span)
    masks = [view.layout for view in op.operands if view.layout.dtype == torch.bool]
    if masks and not is_pointwise(op) and family(op) not in op_table.TAKES_ANY_INTEGERS:
        need.varies = True
        is_broadcast = family(op).startswith("masked_")
        masks = [op.operands[0].layout] if is_broadcast else masks
        workspace += sum(_INDEX_BYTES * len(mask.shape) * mask.numel for mask in masks)
    need.most = int((need.least + workspace) * _underestimates.get(op.target, 1))


def _meta_results(op: Op) -> list[Value] | None:
    def on_meta(view: View) -> Tensor:
        shape, stride, dtype, *_ = view.layout
        return torch.empty_strided(shape, stride, dtype=dtype, device=_META)

    if not op.name.startswith(("aten.", "prims.")):
        return None
    if family(op) in op_table.VALUE_READERS:
        return []
    try:
        with _torch.no_dispatch():
            args, kwargs = map_arguments(on_meta, op.args, op.kwargs, View)
            if op_table.takes_device(op.target):
                kwargs |= {"device": _META, "pin_memory": None}
            operands = leaves((args, tuple(kwargs.values())), Tensor)
            returned = leaves(op.target(*args, **kwargs), Tensor)
            given = [tensor.untyped_storage() for tensor in operands]
            new = [t for t in returned if all(t.untyped_storage() is not s for s in given)]
    except Exception:  # The real kernel raises what eager raises, if anything.
        return None
    return [Value("", Layout.of(t), t.untyped_storage().nbytes()) for t in new]


def _guess(op: Op, args: Any) -> int:
    """For results whose size depends on the data: each element may be picked, with its indices."""
    if op.target is torch.ops.aten.repeat_interleave.Tensor and args[0].numel():
        with _torch.no_dispatch():
            return _INDEX_BYTES * (int(args[0].sum()) + 2 * args[0].numel())
    name, total = family(op), 0
    for layout in (view.layout for view in op.operands):
        gives_indices = layout.dtype == torch.bool or name == "nonzero"
        indices = 4 if "unique" in name else len(layout.shape) if gives_indices else 0
        total += layout.numel * (layout.dtype.itemsize + _INDEX_BYTES * indices)
    return total


def measured(need: Need, run: Callable[[], Any], args: Any, kwargs: Any) -> tuple[Any, int | None]:
    """What `run` returns, and the most bytes that it had live, if that can be known."""
    if need.is_measured:
        return run(), None
    if need.device == CPU and _torch.is_profiling():
        # The CPU's allocations are read with a profiler, and a thread can have only one.
        with ThreadPoolExecutor(1, "tracesplit-measure") as host:
            taken = host.submit(_rehearse, need.op, args, kwargs, torch.is_grad_enabled()).result()
        return run(), taken
    with devices.most_allocated([need.device] * (need.device != _META)) as peaks:
        returned = run()
    return returned, peaks.get(need.device)


def _rehearse(op: Op, args: Any, kwargs: Any, grad_enabled: bool) -> int | None:
    """Runs an ATen op with no effect. If it raises, so will the real run."""
    target: Any = op.target
    if not op.name.startswith("aten.") or op_table.is_effect(target):
        return None
    with plain_kernels(), torch.set_grad_enabled(grad_enabled), contextlib.suppress(RuntimeError):
        written = {id(t) for t in leaves(op_table.written(target, args, kwargs), Tensor)}
        args, kwargs = map_arguments(
            lambda t: primitives.copy_storage(t) if id(t) in written else t, args, kwargs, Tensor
        )
        generators = leaves((args, tuple(kwargs.values())), torch.Generator)
        is_random = op_table.has_tag(target, "nondeterministic_seeded")
        with (
            preserved([default_generator(CPU), *generators] * is_random),
            devices.most_allocated([CPU]) as peaks,
        ):
            target(*args, **kwargs)
        return peaks[CPU]
    return None


def learn(need: Need, returned: Any, made: int, taken: int | None) -> Need:
    """Notes a run, which made `made` bytes of results and had `taken` bytes live at most.

    Gives what another run on the same data needs.
    """
    if not need.has_run:
        need.has_run = True
        results = leaves(map_leaves(_stand_in, returned, Tensor), Value)
        is_random = torch.Tag.nondeterministic_seeded in getattr(need.op.target, "tags", ())
        results = results or [view.value for view in need.op.operands[:1]]
        need.op = need.op.replace(results=results, generator=0 if is_random else None)
        need.time = estimate(need.op).time
        need.varies |= torch.Tag.dynamic_output_shape in getattr(need.op.target, "tags", ()) and (
            not need.is_predicted or not need.least
        )
    if taken is not None and taken > need.most > 0 and need.is_predicted and not need.varies:
        known = _underestimates.get(need.op.target, 1)
        _underestimates[need.op.target] = min(known * taken / need.most, _MOST_CORRECTION)
    if taken is None or need.varies:
        need.most = max(need.most, made, taken or 0)
    else:
        need.least = need.most = max(taken, made)
        need.is_measured = need.is_predicted = True
    if not need.varies or taken is None:
        return need
    return dataclasses.replace(need, least=taken, most=taken, varies=False, is_measured=True)
