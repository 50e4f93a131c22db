"""Follows calls from their forward to the end of their backward, for limits that span several."""

import dataclasses
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from tracesplit import _torch
from tracesplit.kernels.devices import CPU, is_accelerator
from tracesplit.options import Budget, Options, format_bytes
from tracesplit.planner.shared import Ledger, Visit
from tracesplit.tracer import Call, fields

_SEVERAL = (
    "tracesplit: {} calls are waiting for one backward. Each keeps budget={}, but together they "
    "take about {}. To bound them all, give them one tracesplit.Budget(limit) as their budget."
)
_EARLY = (
    "tracesplit: This step has more calls than the last, or another order of backwards, and may "
    "exceed the shared Budget this once. Later steps plan for it."
)


class Watch:
    """A hook on the nodes of a call's outputs. It dies with their graph."""

    def __init__(self, begins: Callable[[], None]) -> None:
        self.begins = begins
        self.ends: Callable[[bool], None] = lambda has_failed: None
        self.backward = -1

    def attach(self, result: Any, first: int) -> range:
        """`first` is the sequence number of the call's first node. Gives those of all its nodes."""
        tensors = [result] if type(result) is Tensor else [t for _, t in fields.tensors_in(result)]
        bases = [base for base in map(_torch.view_base, tensors) if base is not None]
        nodes = {_torch.innermost(tensor).grad_fn for tensor in (*tensors, *bases)}
        numbers = range(first, _torch.sequence_number())
        for node in filter(None, nodes):
            if _torch.node_number(node) in numbers:
                node.register_prehook(self)
        return numbers

    def __call__(self, grads: Any) -> None:
        if self.backward != _torch.backward_id():
            self.backward = _torch.backward_id()
            self.begins()
            if not _torch.keeps_graph():
                _torch.AfterAnyBackward(self.ends)


class Sharer:
    """One compiled callable's side of a `Budget`."""

    def __init__(self, budget: Budget) -> None:
        self.budget, self.name = budget, object()
        self.devices: tuple[torch.device, ...] = ()
        """Those that its latest call used."""

    def visit(self, call: Call, module: nn.Module | None) -> Visit:
        with _torch.no_torch_function():
            arguments = [tensor for _, tensor in fields.tensors_in(call[:2])]
            devices = self.devices_for(arguments, module)
            ledgers = self.budget._ledgers
            ledger = ledgers.get(devices[0]) or Ledger(self.budget._limit, devices)
            ledgers[devices[0]], ledger.devices = ledger, devices
            if ledger.open:
                _note_gathered(ledger.open[-1])
            visit = ledger.visit(self.name)
            weights = list(module.parameters()) if module is not None and is_sharded(module) else []
            visit.arrive(arguments, _room_for_gathering(weights))
            if weights:
                _GATHERED[visit] = weights
        return visit

    def devices_for(self, arguments: list[Tensor], module: nn.Module | None) -> tuple[Any, ...]:
        weight = None if module is None else next(module.parameters(), None)
        named = [tensor.device for tensor in (*arguments, weight) if tensor is not None]
        if named := list(filter(is_accelerator, dict.fromkeys(named))):
            return self.devices if set(named) <= set(self.devices) else tuple(named)
        if weight is None and not self.devices and not arguments and _torch.accelerators_in_use():
            return (_torch.accelerators_in_use()[torch.accelerator.current_device_index()],)
        return self.devices if weight is None and self.devices else (CPU,)

    def stay(self, visit: Visit, result: Any) -> None:
        def begins() -> None:
            if not visit.ledger.backward_begins(visit):
                warnings.warn(_EARLY, stacklevel=2)
            visit.begin()

        watch = Watch(begins)
        watch.ends = visit.end
        with _torch.no_torch_function():
            visit.nodes = watch.attach(result, visit.nodes.start)
        visit.stay(watch)


def alone(options: Options, call: Call) -> Options:
    """The options for a call that has its `Budget` to itself."""
    assert options.shared is not None
    limit: Any = options.shared._limit
    if limit == "auto":
        module = call[2] if isinstance(call[2], nn.Module) else None
        limit = max(int(Sharer(options.shared).visit(call, module).aim), 1)
    return dataclasses.replace(options, budget=limit, shared=None)


_GATHERED: weakref.WeakKeyDictionary[Visit, list[nn.Parameter]] = weakref.WeakKeyDictionary()


def is_sharded(module: nn.Module) -> bool:
    return any(kind.__name__ == "FSDPModule" for kind in type(module).__mro__)


def _room_for_gathering(weights: Iterable[Tensor]) -> int:
    """FSDP2 holds a block's weights, the next block's as they arrive, and its gradients in a buffer
    that may be of float32. A collective may copy each buffer."""
    return sum(weight.numel() * (3 * weight.element_size() + 2 * 4) for weight in weights)


def _note_gathered(visit: Visit) -> None:
    """Weights that FSDP2 has not freed after their forward are held until backward."""
    if kept := sum(weight.untyped_storage().nbytes() for weight in _GATHERED.pop(visit, ())):
        visit.offer = visit.offer._replace(held=visit.offer.held + kept)
        offers = tuple(each._replace(held=each.held + kept) for each in visit.menu.offers)
        visit.menu = visit.menu._replace(offers=offers)


@dataclasses.dataclass
class _Waiting:
    watch: weakref.ref[Watch]
    held: int
    warned: set[Any]


_waiting: dict[tuple[int, Any], list[_Waiting]] = {}


def warn_of_several(
    key: tuple[int, Any], result: Any, first: int, held: int, peak: int, warned: set[Any]
) -> None:
    """For a call with a plain budget in bytes. `key` has that budget, and the device."""
    for each in [k for k, calls in list(_waiting.items()) if not any(c.watch() for c in calls)]:
        _waiting.pop(each, None)
    calls = [each for each in _waiting.get(key, ()) if (w := each.watch()) and w.backward == -1]
    total = peak + sum(each.held for each in calls)
    if calls and total > key[0]:
        if not any("several" in each for each in (warned, *(each.warned for each in calls))):
            message = _SEVERAL.format(len(calls) + 1, format_bytes(key[0]), format_bytes(total))
            warnings.warn(message, stacklevel=5)
        warned.add("several")
    watch = Watch(lambda: None)
    with _torch.no_torch_function():
        watch.attach(result, first)
    _waiting[key] = [*calls, _Waiting(weakref.ref(watch), held, warned)]
