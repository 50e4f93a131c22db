"""Runs a traced part inside a live call, where it counts as one op in each pass.

The part's generated code runs unwatched, in the room that its plan asks for. What it saves for
itself is one `Bundle`, which the store holds or drops as it does any storage. Running the part's
forward again rebuilds the bundle and the outputs.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from tracesplit import compat
from tracesplit.errors import changed_input
from tracesplit.ir import Layout, Op
from tracesplit.kernels.checksums import Checksum, differing
from tracesplit.kernels.devices import rounded
from tracesplit.kernels.op_memory import OpMemory
from tracesplit.live.log import Entry, StorageVersion
from tracesplit.live.part_plans import FORWARD_SHARE, PartCall, PartPlan
from tracesplit.live.proxies import Proxies
from tracesplit.live.reruns import SLOT, Operand, Rerun
from tracesplit.live.store import Store
from tracesplit.runtime.chain import Chain
from tracesplit.runtime.eviction import ForwardAgain
from tracesplit.tracer import Bound

_UNREPEATABLE = "the traced part has an op that cannot run twice, or reads a tensor that may change"
_FEW_WEIGHTS = 64
"""A part's rerun checks each of this many weights. A larger part checks its outputs instead."""


def traced_part() -> None:
    """The op that the log names for a part's forward."""


def traced_part_backward() -> None:
    """The op that the log names for a part's backward."""


class Bundle(UntypedStorage):
    """An empty storage that stands for all the tensors which a part saves for itself."""

    tensors: list[Tensor]


def _bundle_of(tensors: list[Tensor]) -> Bundle:
    bundle = Bundle(0, device="cpu")
    bundle.tensors = tensors
    return bundle


class Claim:
    """Keeps a version available for a part's backward, with the contents that it has now."""

    __slots__ = ("operand", "store")

    def __init__(self, store: Store, operand: Operand) -> None:
        self.store, self.operand = store, operand
        store.add_proxy(operand[0], is_claim=True)

    def __del__(self) -> None:
        self.store.release(self.operand[0], is_claim=True)


class PartRun:
    """One call of a part. Only the part's autograd nodes keep this object alive."""

    def __init__(
        self, proxies: Proxies, chain: Chain, plan: PartPlan, eager: PartPlan, key: Hashable
    ) -> None:
        self.proxies, self.watcher, self.chain = proxies, proxies.watcher, chain
        self.store, self.manager = proxies.store, proxies.manager
        self.plan, self.eager, self.key = plan, eager, key
        self.origin = self.watcher.recorder.origin = self.watcher.origins.current()
        self.own: list[int] = []
        """The places of the bundle's tensors among the saved ones, which the reserve follows."""
        self.borrowed: dict[int, Any] = {}
        """The proxy or claim for each other place that the live call has to fill."""
        self.bundle: Claim | None = None
        self.eager_bytes = 0
        """The bytes that eager would hold for the part, which no storage stands for."""

    def forward(self, bound: Bound, is_precious: bool) -> Any:
        """Runs forward with the watcher off, and returns what `bridge.attached` takes."""
        step, store, manager = self.chain.step, self.store, self.manager
        inputs = [*map(bound.__getitem__, step.positions)]
        with store.lock, compat.no_torch_function():
            again = _RerunOfPart(self, bound, inputs)
            memory = self.memory(traced_part, self.plan.forward, FORWARD_SHARE * self.eager.seconds)
            pool, manager.has_parts = store.pools[step.device], True
            store.sweep()
            pool.eager_peak = max(pool.eager_peak, pool.eager + self.eager.forward)
            fits = manager.free_for(memory, self.origin, is_eagers=False)
        outputs, saved, reserve, rng = step.forward(bound)
        with store.lock, compat.no_torch_function():
            kept, before = [*saved, *reserve], pool.live
            entry = self.log_forward(memory, again, outputs, kept, is_precious)
            beyond = max(self.plan.forward - (pool.live - before), 0)
            manager.count(len(store.log.entries) - 1, beyond, fits, is_part=True)
            call = PartCall(self.key, self.eager.held, len(store.log.samples), True)
            call.is_pinned = not entry.can_rerun
            self.watcher.parts.append(call)
            self.call, self.position = call, len(store.log.entries)
            self.borrow(again, kept)
            if is_precious and entry.can_rerun:
                own = weakref.WeakMethod(self.drop)
                manager.evictor.last_resorts.append(lambda: (drop := own()) and drop())
        self.reserve, rng.part = kept[len(saved) :], self
        if self.watcher.checkpoint is not None:
            self.watcher.checkpoint.has_parts = True
        return outputs, kept[: len(saved)], [], rng

    def memory(self, op: Callable[[], None], nbytes: int, seconds: float) -> OpMemory:
        device = self.chain.step.device
        return OpMemory(Op(op, ()), device, nbytes, nbytes, seconds, is_measured=True)

    def log_forward(
        self,
        memory: OpMemory,
        again: "_RerunOfPart",
        outputs: list[Tensor],
        kept: list[Any],
        is_precious: bool,
    ) -> Entry:
        """Logs the outputs and the bundle as one op's results, and takes the bundle from `kept`."""
        step, store, recorder = self.chain.step, self.store, self.watcher.recorder
        device, number = step.device, len(store.log.entries)
        roots = {
            each.views[0].value: t
            for each, t in zip(step.convention.returns.outputs, outputs, strict=True)
        }
        tensors = [roots[value] for value in step.joint.outputs]
        results = recorder.adopt(tensors, [])
        self.own = again.own = step.own_places
        bundle = _bundle_of([kept[place] for place in self.own])
        sizes = {
            id(s): s.nbytes()
            for s in (t.untyped_storage() for t in bundle.tensors if t.device == device)
        }
        size = sum(rounded(nbytes, device) for nbytes in sizes.values())
        for place in self.own:
            kept[place] = None
        version = StorageVersion(
            Layout.contiguous((size,), torch.uint8, device), 0, device, size, number, []
        )
        store.adopt(bundle, version)
        store.note_unused(version)
        made = *filter(None, results), version
        self.eager_bytes = max(self.eager.held - sum(each.size for each in made[:-1]), 0)
        store.pools[device].eager += self.eager_bytes
        reads = tuple(each for each, _, _ in again.operands)
        entry = Entry(memory, self.origin, reads, made, "" if again.is_possible else _UNREPEATABLE)
        if again.is_possible:
            again.note_outputs(tensors)
            flags, slots = compat.numeric_flags(False), [SLOT] * len(reads)
            rerun = Rerun(
                again, slots, {}, again.operands, flags, [*results, version], is_kernel=False
            )
            recorder.record(entry, rerun)
        else:
            recorder.append(entry)
        store.in_hand = ()
        if is_precious:
            store.let_go(version)
            version.is_kept, version.is_precious = None, True
        self.bundle = Claim(store, (version, version.layout, 0))
        return entry

    def borrow(self, again: "_RerunOfPart", kept: list[Any]) -> None:
        """Replaces the inputs and outputs in `kept` that the live call manages."""
        step, store = self.chain.step, self.store
        operands = dict(zip(again.values, again.operands, strict=False))
        for place, value in enumerate(step.kept_values):
            if value in step.root_number or value in operands:
                is_saved = value in step.root_number or value in step.joint.protected
                if not is_saved and not isinstance(kept[place], torch.nn.Parameter):
                    self.borrowed[place], kept[place] = Claim(store, operands[value]), None
                elif store.version_of(kept[place].untyped_storage()) is not None:
                    self.borrowed[place], kept[place] = self.proxies.pack(kept[place]), None

    def drop(self) -> None:
        if self.bundle is not None and self.store.drop(self.bundle.operand[0]):
            self.call.was_dropped = True

    def restore(self, saved: list[Any], is_planned: bool) -> list[Tensor]:
        """Fills the gaps in `saved`, makes room for backward, and returns the reserve.

        Unless the cotangents are as planned, backward may copy them, or use their room.
        """
        store, manager, watcher = self.store, self.manager, self.watcher
        assert self.bundle is not None
        with store.lock, compat.no_torch_function():
            was_idle, store.is_idle = store.is_idle, False
            try:
                manager.end_part()
                watcher.unpacked.clear()
                if watcher.origins.in_backward:
                    manager.move_to(self.position)
                kept = [*saved, *self.reserve]
                for place, each in self.borrowed.items():
                    is_claim = type(each) is Claim
                    kept[place] = self.claimed(each) if is_claim else self.proxies.unpack(each)
                version = self.bundle.operand[0]
                bundle = store.storage_of(version)
                bundle = watcher.recorder.rebuilder.rebuild(version) if bundle is None else bundle
                for place, tensor in zip(self.own, bundle.tensors, strict=True):  # type: ignore[attr-defined]
                    kept[place] = tensor
                self.begin_backward(version, bundle, is_planned)  # type: ignore[arg-type]
            finally:
                store.is_idle = was_idle
        saved[:] = kept[: len(saved)]
        return kept[len(saved) :]

    def claimed(self, claim: Claim) -> Tensor:
        self.watcher.unpacked.append(claim.operand[0])
        return self.watcher.recorder.rebuilder.tensor_of(claim.operand, self.position - 1)

    def begin_backward(self, version: StorageVersion, bundle: Bundle, is_planned: bool) -> None:
        store, manager, pool = self.store, self.manager, self.store.pools[version.device]
        keeps_graph = compat.keeps_graph()
        peak = self.plan.backward + (0 if is_planned else self.plan.cotangents)
        need = max(peak - (0 if keeps_graph else version.size), 0)
        seconds = self.plan.seconds - FORWARD_SHARE * self.eager.seconds
        memory, store.in_hand = self.memory(traced_part_backward, need, seconds), (version,)
        store.sweep()
        pool.eager_peak = max(pool.eager_peak, pool.eager + self.eager.backward - self.eager_bytes)
        fits = manager.free_for(memory, self.origin, is_eagers=False)
        reads = (version, *self.watcher.unpacked)
        number = self.watcher.recorder.append(Entry(memory, self.origin, reads, (), "backward"))
        self.call.backward, self.call.beside = len(store.log.samples), pool.live - pool.held
        manager.count(number, need, fits, is_part=True)
        store.in_hand = ()
        if not keeps_graph:  # The generated code frees the tensors one by one.
            bundle.tensors, self.bundle, self.borrowed = [], None, {}
            store.let_go(version)
            self.forget_eager_bytes()
        manager.begin_part(version.device, need + (0 if keeps_graph else version.size))

    def forget_eager_bytes(self) -> None:
        self.store.pools[self.chain.step.device].eager -= self.eager_bytes
        self.eager_bytes = 0


class _RerunOfPart:
    """Runs a part's forward again, on the live call's versions of its inputs."""

    def __init__(self, run: PartRun, bound: Bound, inputs: list[Tensor]) -> None:
        step, recorder = run.chain.step, run.watcher.recorder
        mutated, self.own = step.convention.effects.mutated, run.own
        self.forward = ForwardAgain(step, bound)
        weights = [isinstance(tensor, torch.nn.Parameter) for tensor in inputs]
        self.checks_outputs = sum(weights) > _FEW_WEIGHTS
        self.is_possible = step.is_repeatable and recorder.is_stable(inputs)
        self.places: list[int] = []
        """The inputs that are operands of the log's entry."""
        self.copies: dict[int, Checksum] = {}
        """The old contents of the buffers that forward changes."""
        for place, value in enumerate(step.joint.inputs):
            if value in mutated:
                recorder.before_change(inputs[place].untyped_storage())
                recorder.changed_inputs += 1
                self.copies[place] = Checksum(inputs[place])
                self.is_possible &= self.copies[place].is_copy
            elif not (weights[place] and (self.checks_outputs or not self.is_possible)):
                self.places.append(place)
                if value in step.joint.protected and weights[place]:
                    recorder.unseen_writes.protected.add(id(inputs[place].untyped_storage()))
        tensors = [inputs[place] for place in self.places]
        self.values = [step.joint.inputs[place] for place in self.places]
        self.operands = recorder.operands_of(tensors, [*map(Layout.of, tensors)])
        self.inputs: list[Any] = list(inputs)
        for place in self.places:
            self.inputs[place] = None
        self.outputs: Sequence[Checksum] = ()

    def note_outputs(self, outputs: list[Tensor]) -> None:
        self.outputs = [Checksum(_memory_of(each), 0) for each in outputs if self.checks_outputs]

    def __call__(self, *operands: Tensor) -> list[Any]:
        inputs = list(self.inputs)
        for place, tensor in zip(self.places, operands, strict=True):
            inputs[place] = tensor
        with compat.no_dispatch_modes(), compat.no_subclass_functions():
            for place, copy in self.copies.items():
                inputs[place] = copy.restored(inputs[place], "A buffer", False)
            roots, saved, reserve = self.forward(inputs)
            pairs = zip(self.outputs, map(_memory_of, roots), strict=False)
            if any(differing(list(pairs))):
                raise changed_input("A parameter")
        kept = [*saved, *reserve]
        return [*roots, _bundle_of([kept[place] for place in self.own])]


def _memory_of(tensor: Tensor) -> Tensor:
    storage = tensor.untyped_storage()
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
