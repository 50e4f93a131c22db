"""Holds the ops of a trace while they are recorded. `calls.py` turns ATen calls into those ops."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor

from tracesplit import compat
from tracesplit.errors import TraceError, Untraceable
from tracesplit.ir import Op, Value, View, primitives
from tracesplit.ir.randomness import reseed
from tracesplit.ir.trees import map_arguments
from tracesplit.tracer.hollow import (
    Hollow,
)
from tracesplit.tracer.python.global_state import checks_for_nan
from tracesplit.tracer.python.origins import Origins
from tracesplit.tracer.python.profiling import ProfileHook
from tracesplit.tracer.recording import attention, calls, like_cuda
from tracesplit.tracer.recording.inputs import Inputs
from tracesplit.tracer.recording.shapes import Shapes
from tracesplit.tracer.recording.storages import EagerMemory, Slot
from tracesplit.tracer.recording.streams import METHODS, SYNCHRONIZE, Streams
from tracesplit.tracer.recording.trace_options import TraceOptions
from tracesplit.tracer.recording.value_guards import ValueGuards

MAX_OPS = 200_000
MAX_OPS_BEFORE_LIVE = 50_000
_PLAIN_TYPES = frozenset({Hollow, Tensor, torch.nn.Parameter})


class Recorder:
    """The ops of one trace so far, and all that is needed to record the next."""

    wait_names = METHODS

    def __init__(self, inputs: Inputs, origins: Origins, options: TraceOptions) -> None:
        gives_up_soon = options.may_go_live and not options.needs_trace
        self.most_ops = min(MAX_OPS, MAX_OPS_BEFORE_LIVE) if gives_up_soon else MAX_OPS
        self.inputs = inputs
        self.origins = origins
        self.symbols, self.shapes = inputs.symbols, Shapes(inputs.symbols)
        self.symbols.place = origins.note_modules
        self.may_go_live, self.may_chunk = options.may_go_live, options.needs_trace
        self.splits_uses, self.has_gradients = options.splits_uses, options.has_gradients
        self.for_cuda = options.device if options.is_like_cuda else None
        """The device that stands for CUDA, in an estimate."""
        if self.for_cuda:
            attention.follow_alignment()
            compat.wrap_under_modes("dropout", like_cuda.dropout)
        self.on_new_state: list[Callable[[], None]] = []
        """The callbacks to run when the snapshot has grown."""
        self.caches: weakref.WeakSet[Any] = weakref.WeakSet()
        """The functions under `lru_cache` that the program can reach."""
        self.guards = ValueGuards(options.shrink)
        self.streams = Streams()
        self.storages = inputs.storages
        self.ops: list[Op] = []
        self.kept_by_live: set[Value] = set()
        """The values that a live call of the same program could not free."""
        self.checkpoints: list[range] = []
        """The indices of the ops in each region that the program checkpoints."""
        self.reentrant: list[int] = []
        """The index of the first op of each reentrant checkpoint that is running."""
        self.reentrant_regions: list[range] = []
        self.default_dtype = torch.get_default_dtype()
        self.settings: dict[str, Any] = {}
        """The backend flags as they were when this recording began."""
        self.scalar_bytes = 0
        """The bytes of the Python numbers in tensor arithmetic, which autograd saves as tensors."""
        self.borrowed: list[tuple[Tensor, Op, Slot]] = []
        """Tensors on the memory of NumPy arrays, each with its op and its storage in the trace."""
        self.checks_for_nan = checks_for_nan()
        self.refusal: Exception | None = None
        self.memory: EagerMemory | None = None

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
        op = op.replace(origin=self.origins.current(), node=self.origins.built_in_node())
        self.streams.check(op)
        self.ops.append(op)
        if self.memory is not None:
            self.memory.note(op)

    @contextlib.contextmanager
    def kept_whole(self, is_checkpoint: bool = False) -> Iterator[None]:
        """Notes the values that a custom Function or a checkpoint makes."""
        first = len(self.ops)
        yield
        if not is_checkpoint:
            self.kept_by_live.update(value for op in self.ops[first:] for value in op.defines)
        elif torch.is_grad_enabled() and not self.origins.in_backward:
            self.checkpoints.append(range(first, len(self.ops)))

    def note_lists(self, things: Iterable[Any]) -> None:
        """Notes the tensors that the program holds in lists, which a live call could not free."""
        with self.working():
            items = (item for thing in things if type(thing) is list for item in thing)
            self.kept_by_live.update(self.slot(t).value for t in items if type(t) is Hollow)

    def note_state(self) -> None:
        for catch_up in self.on_new_state:
            catch_up()

    def note_waits(self, frame: FrameType, event: str, arg: Any) -> None:
        """Records synchronisation. This is a profile hook, since no dispatch mode sees a wait."""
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
        # A fake mode is on only while a subclass works out shapes for itself.
        if compat.in_fake_mode() or op.namespace == "profiler":
            return op(*args, **kwargs)
        if not _PLAIN_TYPES.issuperset(types) and any(map(_is_wrapper, types)):
            return NotImplemented  # The subclass turns the op into ops on its inner tensors.
        with _Working(self):
            return calls.handle(self, op, args, kwargs)

    def working(self) -> "_Working":
        return _Working(self)

    def call_of(self, target: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Op:
        """Returns an op for the call, with no results yet."""
        args, kwargs = map_arguments(self.view, args, kwargs, Tensor)
        return Op(target, args, kwargs) if kwargs else Op(target, args)

    def read_value(self, reader: Op) -> Any:
        """Returns a tensor's real value to Python, and guards the trace on it."""
        if self.origins.in_backward:
            self.refuse(
                "A backward reads a tensor's value into Python. Use tensor ops such as "
                "torch.where there, or read the value in forward"
            )
        value, guard = self.guards.read(reader, self.ops, self.inputs)
        self.append(guard)
        self.origins.note_modules()
        return value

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


def _is_wrapper(kind: type) -> bool:
    return kind is not Hollow and compat.intercepts_ops(kind)


class _Working(ProfileHook):
    """Hides the recorder's own work from the profile hook and from torch function modes."""

    def __init__(self, recorder: Recorder) -> None:
        self.hook, self.recorder = None, recorder

    def __enter__(self) -> None:
        super().__enter__()
        self.no_modes = compat.no_torch_function()
        self.no_modes.__enter__()

    def __exit__(self, *failure: Any) -> None:
        self.no_modes.__exit__(*failure)
        super().__exit__()
        if isinstance(failure[1], Untraceable):
            self.recorder.refuse(str(failure[1]))
