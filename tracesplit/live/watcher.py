"""The dispatch mode. For each op it makes room, runs the kernel, and has the op recorded."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from tracesplit import _torch
from tracesplit.ir import Origin, Value
from tracesplit.ir.trees import leaves
from tracesplit.kernels import needs, op_table
from tracesplit.kernels.devices import is_accelerator
from tracesplit.kernels.needs import Need, storages_of
from tracesplit.live import regions
from tracesplit.live.drafts import Draft
from tracesplit.live.habits import Habits, habits_of
from tracesplit.live.log import Cell, Entry
from tracesplit.live.recorder import Recorder, Rerun
from tracesplit.live.sums import Sums
from tracesplit.tracer.origins import Origins

_BACKWARD = "it is part of backward"
_UNSTABLE = "it reads or makes a tensor that is not plain, or that may change unseen"
_SIDE_STREAM = "it ran on another stream"
_CHANGES_INPUT = "it changes an input"


class Watcher(_torch.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder, origins: Origins) -> None:
        super().__init__()
        self.recorder, self.origins = recorder, origins
        self.store, self.room = recorder.store, recorder.room
        self.inside: regions.Inside | None = None
        self.proxies: weakref.ref[Any] | None = None
        self.backward: weakref.ref[Any] | None = None
        """Both refer to this object."""
        self.results: list[weakref.ref[Tensor]] = []
        """All that forward has made. Those that outlive it lead to its autograd nodes."""
        self.sums = Sums(self.room)
        self.unpacked: list[Cell] = []
        """What the running node of backward has in hand."""
        self.streams = {
            d: torch.accelerator.current_stream(d) for d in _torch.accelerators_in_use()
        }

    def has_hooks_on_top(self) -> bool:
        hooks, proxies = _torch.saved_tensor_hooks(), self.proxies and self.proxies()
        return bool(hooks and proxies) and getattr(hooks[0], "__self__", None) is proxies

    def before_hooks(self, grad: Tensor | None) -> None:
        if self.backward is not None and (backward := self.backward()) is not None:
            backward.before_hooks(grad)

    @_torch.hidden_from_dynamo
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and all(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # The subclass goes first, and we see its ops on plain tensors.
        habits, kwargs, is_plain = habits_of(func), kwargs or {}, types in ((), (Tensor,))
        with _torch.no_torch_function():
            if habits.is_view and is_plain:
                returned = func(*args, **kwargs)
            elif habits.is_added_in_place and self.origins.in_backward:
                func, args = self.sums.in_place(func, args)
                returned = self.run(func, habits_of(func), args, kwargs)
            elif habits.is_custom and is_plain:
                returned = regions.custom_op(self, func, habits, args, kwargs)
            elif habits.is_control_flow:
                returned = regions.control_flow(self, func, habits, args, kwargs)
            else:
                returned = self.run(func, habits, args, kwargs)
        if not self.origins.in_backward:
            self.results += map(weakref.ref, leaves(returned, Tensor))
        return returned

    def run(self, func: Any, habits: Habits, args: Any, kwargs: dict[str, Any]) -> Any:
        """The lock is not held while the kernel runs, which may wait for another thread's ops."""
        recorder, room, store = self.recorder, self.room, self.store
        tensors: list[Tensor] = []
        switches = _torch.numeric_switches(habits.is_pointwise)
        with store.lock:
            store.sweep()
            need = needs.need_of(func, args, kwargs, tensors, switches)
            if not need.is_predicted and room.limits.budget is not None and not habits.is_literal:
                needs.predict(need, args)
            if habits.uses_blas and is_accelerator(need.device):
                room.allow_for_blas(need.device)
            origin = recorder.origin = self.origin()
            pinned = self.why_pinned(habits, need, tensors)
            written = (
                self.before_writing(func, habits, args, kwargs, tensors) if habits.writes else []
            )
            draft = None if pinned else Draft(recorder, habits, need, (func, args, kwargs), written)
            is_surplus = habits.is_added_in_place and self.origins.in_backward
            had_room = room.make(need, origin, is_eagers=not is_surplus)
        run = draft.run if draft else functools.partial(func, *args, **kwargs)
        returned, taken = needs.measured(need, run, args, kwargs)
        with store.lock:
            store.sweep()
            reads = draft.reads if draft else self.cells_of(tensors)
            entry = Entry(need, origin, (*reads.values(), *self.unpacked), (), pinned)
            nbytes = self.take_in(
                entry, draft, returned, [] if habits.is_literal else tensors, written
            )
            if not need.is_measured:
                entry.need = needs.learn(need, returned, nbytes, taken)
            for cell in entry.made if habits.is_blank and not entry.pinned else ():
                cell.is_blank = True
            if draft is None or entry.pinned:
                number = recorder.append(entry)
                if self.inside is None:
                    store.in_hand.clear()
            else:
                number = recorder.record(entry, Rerun(draft.op, switches))
            if habits.is_collective and habits.writes_all:
                recorder.exposed.update(storages_of(tensors))  # It may still be writing.
            beyond = max((need.most if taken is None else taken) - nbytes, 0)
            room.count(number, beyond, had_room, surplus=nbytes * is_surplus)
            if habits.reads_value and room.script is not None:
                room.script.is_repeatable = False
            if habits.saves_scalars and not self.origins.in_backward:
                room.overhead += op_table.scalar_bytes(func, args)
        return returned

    def origin(self) -> Origin:
        origin = self.origins.current()
        if not self.origins.in_backward:  # Autograd has just made the op's node, if it gets one.
            self.origins.by_node.setdefault(_torch.sequence_number() - 1, origin)
        return origin

    def take_in(
        self,
        entry: Entry,
        draft: Draft | None,
        returned: Any,
        operands: list[Tensor],
        written: list[Tensor],
    ) -> int:
        """Gives the entry the cells that its op has made. Returns the bytes that are new."""
        made: list[Cell] = []
        tensors = leaves(returned, Tensor)
        if draft is not None and all(map(_torch.is_ordinary, tensors)):
            results = self.recorder.adopt(returned, operands, made)
        else:
            results, entry.pinned = None, entry.pinned or _UNSTABLE
            self.adopt_any(tensors, operands, made)
        nbytes = sum([cell.size for cell in made])
        writes = self.after_writing(entry, written, made) if written else []
        entry.made = tuple(made)
        if draft is not None and not entry.pinned:
            entry.pinned = draft.finish(results, writes)
        return nbytes

    def why_pinned(self, habits: Habits, need: Need, tensors: list[Tensor]) -> str:
        if self.origins.in_backward:
            return _BACKWARD
        if is_accelerator(need.device):
            stream = torch.accelerator.current_stream(need.device)
            if stream != self.streams.setdefault(need.device, stream):
                # A rerun, or a free that comes sooner than eager's, would race with that stream.
                for cell in self.cells_of(tensors).values():
                    if cell.can_rebuild:
                        self.recorder.pin(cell, _SIDE_STREAM)
                return _SIDE_STREAM
        if self.inside is not None:
            return self.inside.cause
        if _torch.in_custom_forward():
            return regions.FUNCTION
        return habits.pinned or ("" if self.recorder.is_stable(tensors) else _UNSTABLE)

    def before_writing(
        self, func: Any, habits: Habits, args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> list[Tensor]:
        written = tensors if habits.writes_all else op_table.written(func, args, kwargs)
        if written:
            written = leaves(written, Tensor)
            for storage in storages_of(written):
                self.recorder.before_change(storage)
        return written

    def after_writing(
        self, entry: Entry, written: list[Tensor], made: list[Cell]
    ) -> list[tuple[Value, Value]]:
        """Gives each storage that the op wrote to its next version."""
        store, recorder, writes = self.store, self.recorder, []
        for storage in dict.fromkeys(storages_of(written)):
            if (old := store.cell_of(storage)) is not None:
                made.append(store.supersede(old, len(store.log.entries), storage.nbytes()))
                writes.append((old.value, made[-1].value))
                continue
            cells = list(recorder.inputs.pop(storage, {}).values())
            if len(cells) == 1 and cells[0] in store.held:  # Reruns will write to a copy.
                value = cells[0].value
                writes.append((value, Value("", value.layout, value.nbytes)))
            else:
                entry.pinned = entry.pinned or _CHANGES_INPUT
                if not self.origins.in_backward:
                    recorder.exposed.add(storage)  # Such as weights that FSDP2 is about to free.
        return writes

    def cells_of(self, tensors: list[Tensor]) -> dict[Value, Cell]:
        cells = map(self.store.cell_of, storages_of(tensors))
        return {cell.value: cell for cell in cells if cell is not None}

    def adopt_any(self, results: list[Tensor], operands: list[Tensor], made: list[Cell]) -> None:
        """As `Recorder.adopt`, for tensors of any kind."""
        parts = needs.parts_of(results)
        self.recorder.adopt(parts, needs.parts_of(operands), made)
