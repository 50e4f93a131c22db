"""Turns one ATen call on hollow tensors into ops of the recorder, and makes its hollow results.

View ops are not recorded. They run as they are, and each operand of a recorded op names the value
that its storage holds at that point, in the layout that the tensor has by then.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tracesplit import compat
from tracesplit.errors import NotYet, Untraceable
from tracesplit.ir import Layout, Op, Scalar, Size, Value, leaves, map_leaves, primitives
from tracesplit.ir.randomness import default_generator
from tracesplit.ir.trees import map_arguments
from tracesplit.kernels import arguments, custom_ops, infer
from tracesplit.kernels.arguments import Args, Kwargs
from tracesplit.kernels.facts import Alias, Fresh
from tracesplit.kernels.pinning import why_pinned
from tracesplit.kernels.traits import OpTraits, traits_of
from tracesplit.tracer.hollow import (
    ANY_SIZE,
    alias,
    as_hollow,
    hollow,
    layout_of,
    offset_of,
    settled,
)
from tracesplit.tracer.recording import attention
from tracesplit.tracer.recording.storages import Slot
from tracesplit.tracer.symbols.floats import formula_of, takes_scalars
from tracesplit.tracer.symbols.integers import SYMBOLIC, for_torch, from_torch

if TYPE_CHECKING:
    from tracesplit.tracer.recording.recorder import Recorder

LIBRARY_RNN = (
    "cuDNN's recurrent layers keep state that a trace cannot hold. Compile the code around the "
    "layer, or call it under torch.backends.cudnn.flags(enabled=False)"
)

_RESULTS = (Fresh, Alias)

aten = torch.ops.aten

_PLAIN_SIZES = {aten.size.default: "shape", aten.stride.default: "stride"}
"""The ops by which C++ that takes no symbols asks for the sizes of a symbolic tensor."""


class Recording(compat.DispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.recorder.dispatch(op, types, args, kwargs or {})


def handle(recorder: Recorder, op: Any, args: Args, kwargs: Kwargs) -> Any:
    """Records the call as its traits require, and returns what the program should get."""
    if op in _PLAIN_SIZES:
        return tuple(map(recorder.symbols.pin, getattr(layout_of(args[0]), _PLAIN_SIZES[op])))
    traits = traits_of(op)
    recorder.origins.note_node()
    if traits.is_literal:
        return _literal(recorder, args[0])
    args, kwargs = map_arguments(lambda t: recorder.inputs.swap(t, True), args, kwargs, Tensor)
    if recorder.symbols.floats and traits.is_aten and takes_scalars(traits.name):
        args, kwargs = map_arguments(formula_of, args, kwargs, torch.SymFloat)
    if recorder.symbols.count:
        args, kwargs = map_arguments(from_torch, args, kwargs, SYMBOLIC)
    if arguments.reads_offset(traits, args, kwargs):
        recorder.inputs.guard_offset(recorder.slot(args[0]).input)
    if traits.is_library_rnn:
        recorder.refuse(LIBRARY_RNN)
    if traits.needs_grad_mode and not torch.is_grad_enabled():
        recorder.refuse(
            'With gradients off, an LSTM takes a kernel that is not traced. Pass mode="live"'
        )
    # Only inference mode lets a composite op through whole.
    if not traits.reads_value and _is_decomposed(op, args):
        args, kwargs = map_arguments(lambda n: for_torch(n, recorder.symbols), args, kwargs, Size)
        args, kwargs = map_arguments(recorder.symbols.pin_float, args, kwargs, Scalar)
        with compat.dispatch_mode(Recording(recorder)):
            return op.decompose(*args, **kwargs)
    if traits.is_collective_alias:
        return _views(recorder, aten.alias.default, args[:1], kwargs)
    if traits.is_view:
        return _views(recorder, op, args, kwargs)
    if traits.name == "record_stream":
        return recorder.append(recorder.call_of(op, args, kwargs))
    if traits.is_inplace_view:
        return _change_metadata(recorder, op, args, kwargs)
    if traits.reads_value:
        return recorder.read_value(recorder.call_of(op, args, kwargs))
    if traits.name == "_linalg_check_errors" and not recorder.origins.in_backward:
        check = recorder.call_of(op, args, kwargs).with_modes(catches_failure=True)
        if message := recorder.read_value(check):
            raise torch.linalg.LinAlgError(message)
        return None
    return _record(recorder, op, args, kwargs)


def _literal(recorder: Recorder, tensor: Tensor) -> Tensor:
    """Records a copy of a real tensor that the program has just made from Python data."""
    if recorder.origins.in_backward and type(tensor) is Tensor and not tensor.dim():
        return _fill(recorder, Layout.of(tensor), tensor.item(), "literal")
    made = _record(recorder, aten.clone.default, (recorder.inputs.literal(tensor),), {})
    if not tensor.untyped_storage().resizable():
        recorder.borrowed.append((tensor, recorder.ops[-1], recorder.slot(made)))
    return made


def _views(recorder: Recorder, op: Any, args: Args, kwargs: Kwargs) -> Any:
    base = args[0]
    if not recorder.origins.in_backward and (each := recorder.inputs.by_stand_in.get(id(base))):
        each.is_viewed = True
    if not recorder.symbols.is_open:
        with compat.no_dispatch():
            base = settled(base) if recorder.symbols.values else base
            return map_leaves(as_hollow, op(base, *args[1:], **kwargs), Tensor)
    places = recorder.shapes.views(recorder.call_of(op, args, kwargs), offset_of(base))
    return [alias(base, *p) for p in places] if type(places) is list else alias(base, *places)


def _change_metadata(recorder: Recorder, op: Any, args: Args, kwargs: Kwargs) -> Any:
    """Runs an op such as `t_` or `resize_`, which changes a tensor's layout in place."""
    if traits_of(op).resizes:
        _resize(recorder, args[0], infer(recorder.call_of(op, args, kwargs)).operands[0])
        return args[0]
    out_of_place = getattr(aten, traits_of(op).family, None)
    with compat.no_dispatch():
        if out_of_place is None or not compat.has_symbols(args[0]):
            return op(*args, **kwargs)
    compat.take_layout(args[0], _views(recorder, out_of_place, args, kwargs))
    return args[0]


def _resize(recorder: Recorder, tensor: Tensor, layout: Layout) -> None:
    storage, offset = tensor.untyped_storage(), int(tensor.storage_offset())
    if storage.nbytes() == ANY_SIZE:
        raise Untraceable("The program resizes a tensor")
    if offset * tensor.element_size() + layout.span > storage.nbytes():
        grown = _fill(recorder, layout, None, "resized")
        if kept := min(tensor.numel(), grown.numel()):
            with compat.dispatch_mode(Recording(recorder)):
                grown.as_strided((kept,), (1,)).copy_(tensor.as_strided((kept,), (1,)))
        storage, offset = grown.untyped_storage(), 0
    with compat.no_dispatch():
        tensor.set_(storage, offset, layout.shape, layout.stride)


def _fill(recorder: Recorder, layout: Layout, fill: Any, hint: str) -> Tensor:
    layout = layout._replace(conj=False, neg=False)
    tensor = hollow(layout, layout.span)
    args = (layout.shape, layout.stride, fill, layout.dtype, layout.device)
    value = recorder.storages.add(tensor, hint, layout.span)
    recorder.append(Op(primitives.filled, args, results=value))
    return tensor


def _record(recorder: Recorder, op: Any, args: Args, kwargs: Kwargs) -> Any:
    """Appends an op that runs a kernel, and returns its hollow results."""
    traits = traits_of(op)
    args, kwargs, generator = arguments.without_generator(traits, args, kwargs)
    if leaves((args, tuple(kwargs.values())), torch.ScriptObject):
        recorder.refuse(
            f"{op} takes a handle that a trace cannot hold. For a collective, use "
            "DTensor or torch.distributed's functional collectives"
        )
    if traits.takes_aligned_mask and args[3] is not None:
        attention.follow_alignment()  # This serves later traces, which may have symbols.
    casts = compat.autocast_inside(op) if traits.is_custom else ()
    pending = recorder.call_of(op, args, kwargs)
    pending = pending.with_modes(autocast=casts) if casts else pending
    outcome = recorder.shapes.outcome(pending)
    if not recorder.origins.in_backward:
        recorder.scalar_bytes += arguments.scalar_bytes(traits, args)
    if traits.is_fill and traits.is_aten and "out" not in kwargs:
        fill = arguments.fill_value(traits, args, kwargs)
        return _fill(recorder, outcome.results.layout, fill, traits.name)

    operands: list[Tensor] = leaves((args, tuple(kwargs.values())), Tensor)
    if not recorder.origins.in_backward:
        for each in filter(None, map(recorder.inputs.by_stand_in.get, map(id, operands))):
            each.is_operand = True
    written: list[Tensor] = leaves(arguments.written(traits, args, kwargs), Tensor)
    writes: tuple[tuple[Value, Value], ...] = ()
    if traits.grows_its_state and not all(t.numel() for t in written):
        recorder.refuse("An observer gives its buffers their shape in its first call", NotYet)
    if written:
        _check_checkpoint(recorder, written[0], operands, traits)
        slots = _ready_for_writing(recorder, written, zip(operands, outcome.operands, strict=True))
        pending = recorder.call_of(op, args, kwargs).replace(modes=pending.modes)
        writes = tuple(recorder.storages.next_version(slot, traits.name) for slot in slots)

    result = functools.partial(_result, recorder, operands, written, traits.name)
    returned = map_leaves(result, outcome.results, _RESULTS)  # type: ignore[arg-type]
    results = _values_of(recorder, outcome.results, returned)
    if traits.is_attention:  # Some kernels return their operands' lengths.
        returned = map_leaves(lambda n: for_torch(n, recorder.symbols), returned, Size)
    if not (writes or leaves(returned, Tensor) or returned is None):
        if traits.reads_data:
            return recorder.read_value(recorder.call_of(op, args, kwargs))
        return returned
    pending = pending.replace(results=results, writes=writes)
    reason = why_pinned(pending, not recorder.origins.in_backward)
    if reason and not _counts_as_pure(recorder, pending):
        pending = pending.replace(pinned=reason)
    if arguments.is_random(traits, args, kwargs):
        generator = generator or default_generator(pending.defines[0].layout.device)
        pending = pending.replace(generator=recorder.inputs.generator_slot(generator))
    elif traits.is_foreign and not recorder.origins.in_backward:
        # The op may draw without saying so.
        for device in {tensor.device for tensor in operands}:
            recorder.inputs.generator_slot(default_generator(device))
        if not pending.pinned and not recorder.may_chunk:  # It may draw only for other data.
            own = default_generator(pending.defines[0].layout.device)
            pending = pending.replace(generator=recorder.inputs.generator_slot(own))
    recorder.append(_in_its_modes(pending, recorder.settings, recorder.default_dtype))
    return returned


def _check_checkpoint(
    recorder: Recorder, written: Tensor, operands: list[Tensor], traits: OpTraits
) -> None:
    """Refuses a write that gives an outer tensor history from inside a reentrant checkpoint."""
    if not recorder.reentrant or not torch.is_grad_enabled() or traits.updates_statistics:
        return
    if any(each.requires_grad for each in operands):
        value, inside = recorder.slot(written).value, recorder.ops[recorder.reentrant[-1] :]
        if not any(value in op.defines for op in reversed(inside)):
            recorder.refuse(
                "The program changes a tensor from outside a reentrant checkpoint in place. Return "
                "the new value from the checkpoint, or pass use_reentrant=False"
            )


def _counts_as_pure(recorder: Recorder, op: Op) -> bool:
    """A new custom op is taken for pure. The planner tries it, and traces again if it is not.

    Nothing tries the ops of a backward that is recorded after the call's trace has ended.
    """
    is_pure = custom_ops.purity(op)
    return recorder.inputs.snapshot is not None if is_pure is None else is_pure


def _result(
    recorder: Recorder, operands: list[Tensor], written: list[Tensor], hint: str, item: Any
) -> Tensor:
    """Makes one hollow result. A new tensor joins `operands`, as a later one may alias it."""
    if isinstance(item, Fresh):
        operands.append(tensor := hollow(item.layout, item.nbytes))
        recorder.storages.add(tensor, hint, item.nbytes)
        return tensor
    base = operands[item.index]
    if any(base is tensor for tensor in written):
        return base
    layout = layout_of(base)._replace(shape=item.layout.shape, stride=item.layout.stride)
    return alias(base, layout, offset_of(base) + item.offset)


def _ready_for_writing(
    recorder: Recorder, written: list[Tensor], layouts: Iterable[tuple[Tensor, Layout]]
) -> list[Slot]:
    """Returns the storages that an op writes, after resizing its operands to `layouts`."""
    for tensor, layout in layouts:
        if layout.shape != layout_of(tensor).shape:
            _resize(recorder, tensor, layout)
    slots = list({id(slot): slot for slot in map(recorder.slot, written)}.values())
    for slot in slots:
        recorder.detach_from_input(slot)
    return slots


def _values_of(recorder: Recorder, described: Any, returned: Any) -> Any:
    if isinstance(described, Fresh):
        return recorder.slot(returned).value
    if isinstance(described, list | tuple):
        return tuple(_values_of(recorder, *pair) for pair in zip(described, returned, strict=True))
    return None


def _is_decomposed(op: Any, args: Args) -> bool:
    """Returns whether eager would run other ops instead, as the device has no kernel for this."""
    if not compat.is_composite(op):
        return False
    devices = [tensor.device for tensor in leaves(args, Tensor)]
    device = next((each for each in devices if each.type != "cpu"), torch.device("cpu"))
    return not compat.has_kernel(op, device)


def _in_its_modes(op: Op, usual: dict[str, Any], default_dtype: torch.dtype) -> Op:
    """Returns the op with a note of the global state that it depends on.

    `usual` and `default_dtype` are the backend flags and the dtype at the start of the recording.
    Only what differs from them is noted.
    """
    traits = traits_of(op.target)
    if (settings := compat.kernel_settings()) != usual:
        changed = (item for item in settings.items() if item not in usual.items())
        op = op.with_modes(settings=tuple(changed))
    if traits.is_functional_collective:
        return op.with_modes(awaited=True)
    if traits.needs_grad_mode:
        return op.with_modes(grad_enabled=True).replace(generator=None)
    if torch.get_default_dtype() == default_dtype:
        return op
    if "dtype" in traits.arguments and (op.generator is not None or not op.operands):
        return op.replace(kwargs={**op.kwargs, "dtype": op.defines[0].layout.dtype})
    if op.generator is not None:
        return op
    return op.with_modes(default_dtype=torch.get_default_dtype())
