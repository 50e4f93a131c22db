"""Turns the ATen calls on hollow tensors into ops.

View ops are not recorded: they run as they are, and an operand is the value that its storage holds
now, in whatever layout the tensor has by then.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor

from tracesplit import _torch
from tracesplit.errors import NotYet, TraceError, Untraceable
from tracesplit.ir import Layout, Op, Value, View, primitives
from tracesplit.ir.randomness import default_generator, reseed
from tracesplit.ir.sizes import Size
from tracesplit.ir.trees import leaves, map_arguments, map_leaves
from tracesplit.kernels import infer, op_table
from tracesplit.kernels.facts import Alias, Fresh
from tracesplit.tracer import calls
from tracesplit.tracer.brief import Brief
from tracesplit.tracer.changing_integers import Integers
from tracesplit.tracer.hollow import (
    ANY_SIZE,
    Hollow,
    alias,
    as_hollow,
    hollow,
    layout_of,
    offset_of,
    settled,
)
from tracesplit.tracer.inputs import Inputs
from tracesplit.tracer.origins import Origins
from tracesplit.tracer.profiling import ProfileHook
from tracesplit.tracer.shapes import Shapes
from tracesplit.tracer.storages import Slot
from tracesplit.tracer.streams import METHODS, SYNCHRONIZE, Streams
from tracesplit.tracer.switches import checks_for_nan
from tracesplit.tracer.symbols.integers import SYMBOLIC, for_torch, from_torch
from tracesplit.tracer.value_guards import ValueGuards

MAX_OPS = 200_000
MAX_OPS_BEFORE_LIVE = 50_000

LIBRARY_RNN = (
    "cuDNN's recurrent layers keep state that a trace cannot hold. Compile the code around the "
    "layer, or call it under torch.backends.cudnn.flags(enabled=False)"
)

_RESULTS = (Fresh, Alias)
_PLAIN_TYPES = frozenset({Hollow, Tensor, torch.nn.Parameter})

aten = torch.ops.aten

_PLAIN_SIZES = {aten.size.default: "shape", aten.stride.default: "stride"}
"""How C++ that takes no symbols asks a tensor that has some."""


class Recorder:
    wait_names = METHODS

    def __init__(self, inputs: Inputs, origins: Origins, brief: Brief) -> None:
        self.most_ops = min(MAX_OPS, MAX_OPS_BEFORE_LIVE) if brief.may_go_live else MAX_OPS
        self.inputs = inputs
        self.origins = origins
        self.symbols, self.shapes = inputs.symbols, Shapes(inputs.symbols)
        self.symbols.place = lambda: origins.current().source
        self.integers: Integers | None = None
        self.guards = ValueGuards(brief.shrink)
        self.streams = Streams()
        self.storages = inputs.storages
        self.ops: list[Op] = []
        self.kept_by_live: set[Value] = set()
        self.checkpoints: list[range] = []
        self.default_dtype = torch.get_default_dtype()
        self.settings: dict[str, Any] = {}
        """The kernel switches as they were when this recording began."""
        self.scalar_bytes = 0
        """Autograd saves the Python numbers in tensor arithmetic as real tensors."""
        self.borrowed: list[tuple[Tensor, Op, Slot]] = []
        """Tensors on the memory of NumPy arrays, each with its op and its storage in the trace."""
        self.checks_for_nan = checks_for_nan()
        self.refusal: Exception | None = None

    def refuse(self, problem: str, kind: type[TraceError] = TraceError) -> NoReturn:
        """Raises a TraceError, and remembers it in case the traced code catches it."""
        where = self.origins.current().source
        try:  # A variable that outlived this frame would form a cycle that holds the batch.
            raise kind(f"{problem}.{f' (at {where})' if where else ''}")
        except TraceError as error:
            self.refusal = self.refusal or error
            raise

    def slot(self, tensor: Tensor) -> Slot:
        try:
            return self.storages.slot(tensor)
        except Untraceable as problem:
            self.refuse(str(problem))

    def view(self, tensor: Tensor) -> View:
        return self.slot(tensor).view(tensor)

    def append(self, op: Op) -> None:
        if len(self.ops) >= self.most_ops:
            self.refuse(
                f"The trace has more than {self.most_ops:,} ops. "
                "Compile the body of the loop, not the loop"
            )
        op = op.replace(origin=self.origins.current())
        self.streams.check(op)
        self.ops.append(op)

    @contextlib.contextmanager
    def kept_whole(self, is_checkpoint: bool = False) -> Iterator[None]:
        first = len(self.ops)
        yield
        self.kept_by_live.update(value for op in self.ops[first:] for value in op.defines)
        if is_checkpoint and torch.is_grad_enabled() and not self.origins.in_backward:
            self.checkpoints.append(range(first, len(self.ops)))

    def note_lists(self, things: Iterable[Any]) -> None:
        with self.working():
            items = (item for thing in things if type(thing) is list for item in thing)
            self.kept_by_live.update(self.slot(t).value for t in items if type(t) is Hollow)

    def note_state(self) -> None:
        if self.integers is not None:
            self.integers.catch_up()

    def note_waits(self, frame: FrameType, event: str, arg: Any) -> None:
        """A profile hook, since synchronisation reaches no dispatch mode."""
        if event == "call" and frame.f_code in SYNCHRONIZE:
            ops = self.streams.ops_for_call(frame)
        elif event == "c_call" and getattr(arg, "__name__", None) in METHODS:
            ops = self.streams.ops_for_method(arg)
        else:
            return
        with self.working():
            for op in ops:
                self.append(op)

    def dispatch(self, op: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _torch.in_fake_mode():  # A subclass is working out shapes for itself.
            return op(*args, **kwargs)
        if not _PLAIN_TYPES.issuperset(types):
            return NotImplemented  # The subclass turns the op into ops on its inner tensors.
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        with _Working(self):
            return self._dispatch(op, args, kwargs)

    def working(self) -> "_Working":
        return _Working(self)

    def _dispatch(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op in _PLAIN_SIZES:
            return tuple(map(self.symbols.pin, getattr(layout_of(args[0]), _PLAIN_SIZES[op])))
        name = op_table.short_name(op)
        self.origins.note_node()
        if name == "lift_fresh":
            if self.origins.in_backward and type(args[0]) is Tensor and not args[0].dim():
                return self.fill(Layout.of(args[0]), args[0].item(), "literal")
            made = self.record(aten.clone.default, (self.inputs.literal(args[0]),), {})
            if not args[0].untyped_storage().resizable():
                self.borrowed.append((args[0], self.ops[-1], self.slot(made)))
            return made
        args, kwargs = map_arguments(lambda t: self.inputs.swap(t, True), args, kwargs, Tensor)
        if self.symbols.values:
            args, kwargs = map_arguments(from_torch, args, kwargs, SYMBOLIC)
        if op_table.reads_offset(op, args, kwargs):
            self.inputs.guard_offset(self.slot(args[0]).input)
        if name in op_table.LIBRARY_RNNS:
            self.refuse(LIBRARY_RNN)
        if name not in op_table.VALUE_READERS and calls.is_decomposed(op, args):
            args, kwargs = map_arguments(lambda n: for_torch(n, self.symbols), args, kwargs, Size)
            with Recording(self):  # Only inference mode lets these through whole.
                return op.decompose(*args, **kwargs)
        if op.namespace in op_table.COLLECTIVE_NAMESPACES and name in op_table.COLLECTIVE_ALIASES:
            op, args = aten.alias.default, args[:1]
        if op.is_view or name in op_table.UNDECLARED_VIEWS:
            return self.views(op, args, kwargs)
        if name == "record_stream":
            return self.append(self.draft(op, args, kwargs))
        if op_table.has_tag(op, "inplace_view"):
            return self.change_metadata(op, args, kwargs)
        if name in op_table.VALUE_READERS:
            return self.read_value(self.draft(op, args, kwargs))
        if name == "_linalg_check_errors" and not self.origins.in_backward:
            check = self.draft(op, args, kwargs).with_modes(catches_failure=True)
            if message := self.read_value(check):
                raise torch.linalg.LinAlgError(message)
            return None
        return self.record(op, args, kwargs)

    def views(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        base = args[0]
        if not self.origins.in_backward and (each := self.inputs.by_twin.get(id(base))):
            each.is_viewed = True
        if not self.symbols.is_open:
            with _torch.no_dispatch():
                base = settled(base) if self.symbols.values else base
                return map_leaves(as_hollow, op(base, *args[1:], **kwargs), Tensor)
        places = self.shapes.views(self.draft(op, args, kwargs), offset_of(base))
        return [alias(base, *p) for p in places] if type(places) is list else alias(base, *places)

    def draft(self, target: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Op:
        args, kwargs = map_arguments(self.view, args, kwargs, Tensor)
        return Op(target, args, kwargs) if kwargs else Op(target, args)

    def read_value(self, reader: Op) -> Any:
        """Gives Python a tensor's real value, and guards the trace on it."""
        if self.origins.in_backward:
            self.refuse(
                "A backward reads a tensor's value into Python. Use tensor ops such as "
                "torch.where there, or read the value in forward"
            )
        value, guard = self.guards.read(reader, self.ops, self.inputs)
        self.append(guard)
        return value

    def change_metadata(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op_table.short_name(op) in ("resize_", "resize_as_"):
            self.resize(args[0], infer(self.draft(op, args, kwargs)).operands[0])
            return args[0]
        twin = getattr(aten, op_table.short_name(op).removesuffix("_"), None)
        with _torch.no_dispatch():
            if twin is None or not _torch.has_symbols(args[0]):
                return op(*args, **kwargs)
        view = self.views(twin, args, kwargs)
        _torch.take_layout(args[0], view)
        return args[0]

    def resize(self, tensor: Tensor, layout: Layout) -> None:
        storage, offset = tensor.untyped_storage(), int(tensor.storage_offset())
        if storage.nbytes() == ANY_SIZE:
            raise Untraceable("The program resizes a tensor")
        if offset * tensor.element_size() + layout.span > storage.nbytes():
            grown = self.fill(layout, None, "resized")
            if kept := min(tensor.numel(), grown.numel()):
                with Recording(self):
                    grown.as_strided((kept,), (1,)).copy_(tensor.as_strided((kept,), (1,)))
            storage, offset = grown.untyped_storage(), 0
        with _torch.no_dispatch():
            tensor.set_(storage, offset, layout.shape, layout.stride)

    def fill(self, layout: Layout, fill: Any, hint: str) -> Tensor:
        layout = layout._replace(conj=False, neg=False)
        tensor = hollow(layout, layout.span)
        args = (layout.shape, layout.stride, fill, layout.dtype, layout.device)
        self.append(
            Op(primitives.filled, args, results=self.storages.add(tensor, hint, layout.span))
        )
        return tensor

    def record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = op_table.short_name(op)
        args, kwargs, generator = calls.without_generator(op, args, kwargs)
        if leaves((args, tuple(kwargs.values())), _torch.ScriptObject):
            self.refuse(
                f"{op} takes a handle that a trace cannot hold. For a collective, use "
                "DTensor or torch.distributed's functional collectives"
            )
        draft = self.draft(op, args, kwargs)
        outcome = self.shapes.outcome(draft)
        if not self.origins.in_backward:
            self.scalar_bytes += op_table.scalar_bytes(op, args)
        if name in op_table.FILLS and op.namespace == "aten" and "out" not in kwargs:
            fill = op_table.FILLS[name]
            fill = op_table.bind(op, args, kwargs)[fill] if isinstance(fill, str) else fill
            return self.fill(outcome.results.layout, fill, name)

        operands: list[Tensor] = leaves((args, tuple(kwargs.values())), Tensor)
        if not self.origins.in_backward:
            for each in filter(None, map(self.inputs.by_twin.get, map(id, operands))):
                each.is_operand = True
        written: list[Tensor] = leaves(op_table.written(op, args, kwargs), Tensor)
        writes: tuple[tuple[Value, Value], ...] = ()
        if name in op_table.GROWS_ITS_STATE and not all(t.numel() for t in written):
            self.refuse("An observer gives its buffers their shape in its first call", NotYet)
        if written:
            slots = self.ready_for_writing(written, zip(operands, outcome.operands, strict=True))
            draft = self.draft(op, args, kwargs)
            writes = tuple(self.storages.next_version(slot, name) for slot in slots)

        def result(item: Fresh | Alias) -> Tensor:
            if isinstance(item, Fresh):
                tensor = hollow(item.layout, item.nbytes)
                self.storages.add(tensor, name, item.nbytes)
                operands.append(tensor)
                return tensor
            base = operands[item.index]
            if any(base is tensor for tensor in written):
                return base
            layout = layout_of(base)._replace(shape=item.layout.shape, stride=item.layout.stride)
            return alias(base, layout, offset_of(base) + item.offset)

        returned = map_leaves(result, outcome.results, _RESULTS)  # type: ignore[arg-type]
        results = self.values_of(outcome.results, returned)
        if not (writes or leaves(returned, Tensor) or returned is None):
            is_read = calls.reads_data(op)
            return self.read_value(self.draft(op, args, kwargs)) if is_read else returned
        draft = draft.replace(results=results, writes=writes)
        if reason := op_table.why_pinned(draft, not self.origins.in_backward):
            draft = draft.replace(pinned=reason)
        if op_table.is_random(op, args, kwargs):
            generator = generator or default_generator(draft.defines[0].layout.device)
            draft = draft.replace(generator=self.inputs.generator_slot(generator))
        elif op.namespace not in ("aten", "prims") and not self.origins.in_backward:
            for device in {tensor.device for tensor in operands}:  # It may draw, undeclared.
                self.inputs.generator_slot(default_generator(device))
        self.append(calls.in_its_modes(draft, self.settings, self.default_dtype))
        return returned

    def ready_for_writing(
        self, written: list[Tensor], layouts: Iterable[tuple[Tensor, Layout]]
    ) -> list[Slot]:
        """The storages that an op changes. `layouts` are those that it gives its operands."""
        for tensor, layout in layouts:
            if layout.shape != layout_of(tensor).shape:
                self.resize(tensor, layout)
        slots = list({id(slot): slot for slot in map(self.slot, written)}.values())
        for slot in slots:
            self.detach_from_input(slot)
        return slots

    def values_of(self, described: Any, returned: Any) -> Any:
        if isinstance(described, Fresh):
            return self.slot(returned).value
        if isinstance(described, list | tuple):
            return tuple(self.values_of(*pair) for pair in zip(described, returned, strict=True))
        return None

    def detach_from_input(self, slot: Slot) -> None:
        """Moves a storage that is about to change onto a copy, so that a call can be undone."""
        if slot.input is not None and self.origins.in_backward:
            self.refuse("A backward changes a parameter, buffer or argument. Change it in forward")
        if slot.value is slot.input:
            old, new = self.storages.next_version(slot, f"{slot.value.name}_copy")
            self.append(Op(primitives.copy_storage, (old.whole,), results=new))

    def reseed(self, generator: torch.Generator) -> None:
        slot = self.inputs.generator_slot(generator, is_seeded=True)
        self.append(Op(reseed, (generator.initial_seed(),), generator=slot))


class _Working(ProfileHook):
    """The recorder's own work, which is not part of the program."""

    def __init__(self, recorder: Recorder) -> None:
        self.hook, self.recorder = None, recorder

    def __enter__(self) -> None:
        super().__enter__()
        self.no_modes = _torch.no_torch_function()
        self.no_modes.__enter__()

    def __exit__(self, *failure: Any) -> None:
        self.no_modes.__exit__(*failure)
        super().__exit__()
        if isinstance(failure[1], Untraceable):
            self.recorder.refuse(str(failure[1]))


class Recording(_torch.DispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.recorder.dispatch(op, types, args, kwargs or {})
