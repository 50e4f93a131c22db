"""Runs a live forward, and leaves the step ready for its backward."""

import contextlib
import sys
import weakref
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from tracesplit import _torch, costs
from tracesplit.errors import BudgetError
from tracesplit.ir import Op, Origin
from tracesplit.ir.trees import leaves
from tracesplit.kernels.needs import parts_of, size_of, storages_of
from tracesplit.live.backward import Backward
from tracesplit.live.blind_spots import PATCHES
from tracesplit.live.limits import History, Limits
from tracesplit.live.log import Cell
from tracesplit.live.names import Names
from tracesplit.live.proxies import Proxies
from tracesplit.live.recorder import Recorder
from tracesplit.live.room import Room
from tracesplit.live.sharing import limits_for, make_way
from tracesplit.live.store import Store
from tracesplit.live.summary import Summary
from tracesplit.live.watcher import Watcher
from tracesplit.options import Options
from tracesplit.planner.choice import remedy, shortfall
from tracesplit.planner.shared import Visit
from tracesplit.tracer import fields
from tracesplit.tracer.origins import Origins
from tracesplit.tracer.patches import patched

_RETURNED = "the caller may change it"


class Runner:
    """The live calls of one compiled callable."""

    def __init__(self, options: Options, warn: Callable[[object, str], None]) -> None:
        self.options = options
        self.history = History(warn)
        self.last: Summary | None = None

    def call(
        self, function: Callable[..., Any], args: Any, kwargs: Any, cause: str, visit: Visit | None
    ) -> Any:
        options, history = self.options, self.history
        if options.budget == "min" and not history.least_share and self.last is not None:
            history.least_share = self.last.least_share()
        names = Names(function, args, kwargs)
        origins = Origins(names.path_of)
        room = Room(
            Store(),
            Limits(options.budget, history) if visit is None else limits_for(visit, history),
        )
        arguments = {id(s) for s in storages_of(leaves((args, tuple(kwargs.values())), Tensor))}
        watcher = Watcher(Recorder(room, options, arguments), origins)
        origins.top, first = sys._getframe(), _torch.sequence_number()
        try:
            with (
                patched(PATCHES),
                _torch.dynamo_disabled(),
                _saving(watcher),
                # A backward inside the call then numbers its nodes as this thread does.
                torch.autograd.set_multithreading_enabled(False),
                _torch.dispatch_mode(watcher),
            ):
                result = function(*args, **kwargs)
        finally:
            origins.close()
        result = fields.selected(result, options.outputs)
        summary = Summary(watcher.store.log, cause)
        with watcher.store.lock, _torch.no_torch_function():
            self.check_patterns(watcher, names)
            _end_forward(watcher, summary, first, result, visit)
        self.last = summary
        return result

    def check_patterns(self, watcher: Watcher, names: Names) -> None:
        """A module that this call has skipped counts too."""
        for option in ("save", "recompute"):
            patterns = [p for p in getattr(self.options, option) if p not in self.history.matched]
            if patterns:
                entries = watcher.store.log.entries
                ops = [Op(entry.need.op.target, (), origin=entry.origin) for entry in entries]
                ops += [Op(id, (), origin=Origin(a, "", b)) for a, b in names.paths.values()]
                costs.check_patterns(ops, option, patterns)
                self.history.matched.update(patterns)


def _saving(watcher: Watcher) -> contextlib.AbstractContextManager[Any]:
    """Under the caller's own hooks, those decide what is saved."""
    if _torch.saved_tensor_hooks() is not None or not _torch.allows_saved_tensor_hooks():
        return contextlib.nullcontext()
    proxies = Proxies(watcher)
    watcher.proxies = weakref.ref(proxies)
    return torch.autograd.graph.saved_tensors_hooks(proxies.pack, proxies.unpack)


def _end_forward(
    watcher: Watcher, summary: Summary, first: int, result: Any, visit: Visit | None
) -> None:
    """`first` is the sequence number of the call's first node."""
    store, room, log = watcher.store, watcher.room, watcher.store.log
    outputs = [_torch.innermost(tensor) for _, tensor in fields.tensors_in(result)]
    survivors = [tensor for tensor in (ref() for ref in watcher.results) if tensor is not None]
    watcher.results.clear()
    roots = [tensor for tensor in dict.fromkeys(outputs) if tensor.requires_grad]
    roots = [tensor for tensor in roots if not tensor.dim()] or roots
    # A view of a changed tensor gets its node only when that is asked for.
    nodes = [tensor.grad_fn for tensor in (*outputs, *survivors)]
    backward = Backward(watcher, summary, range(first, _torch.sequence_number()))
    backward.attach(nodes, roots)
    del survivors, nodes
    _part_from_caller(watcher)
    log.outputs = list(filter(None, map(store.cell_of, storages_of(outputs))))
    _keep_saved_budget(watcher)
    if visit is not None:
        kept = sum(cell.size for cell in _saved(watcher) if cell not in store.held)
        make_way(room, visit, backward.leaves, kept, _bytes_on(visit.ledger.devices[0], roots))

    room.limits.end_forward(room.fullest())
    if not room.limits.is_bytes and room.fullest().peak > room.limits.most(room.fullest()):
        raise room.refusal(room.fullest().peak, room.limits.ceiling, *room.peak_at)
    for device, pool in list(room.counted().items()):
        coming = _bytes_on(device, roots)
        room.clear(device, room.limits.aim(pool, coming) - coming - room.unseen(device))
    new = [leaf for leaf in backward.leaves if leaf.grad is None]
    room.limits.gradients = max((_bytes_on(device, new) for device in room.counted()), default=0)
    room.held_at_turn = room.fullest().held
    room.publish()
    if proxies := watcher.proxies and watcher.proxies():
        proxies.witnesses.take()
    log.saved = [cell for cell in _saved(watcher) if cell.device == log.device]
    log.wanted = [c for e in log.entries for c in e.made if c.proxies and c.device == log.device]
    log.wanted += [cell for cell in log.saved if not cell.proxies and cell not in store.held]
    log.boundary, log.turn = len(log.entries), len(log.moments)
    watcher.origins.in_backward = store.is_idle = True


def _bytes_on(device: torch.device, tensors: list[Tensor]) -> int:
    return sum(size_of(part) for part in parts_of(tensors) if part.device == device)


def _part_from_caller(watcher: Watcher) -> None:
    """The caller may change what it holds, unless autograd has saved that. No rerun may read it."""
    store = watcher.store
    store.in_hand.clear()
    watcher.room.tidy(thoroughly=True)
    for cell in list(store.blocks):
        if cell.is_shunned and cell.can_rebuild:
            store.let_go(cell)
        storage, stamp = store.storage_of(cell), store.stamps.get(cell)
        is_guarded = cell.proxies and stamp is not None and not stamp.is_stale
        if storage is not None and cell.readers and not is_guarded and _torch.is_in_use(storage):
            watcher.recorder.may_change(storage, _RETURNED)
        elif storage is not None and not is_guarded and _torch.is_in_use(storage):
            cell.can_rebuild = cell.can_rebuild and not cell.proxies
        del storage
    store.in_hand.clear()
    watcher.room.tidy(thoroughly=True)


def _saved(watcher: Watcher) -> list[Cell]:
    """What we hold, and what autograd keeps past our hooks."""
    store, outputs = watcher.store, set(watcher.store.log.outputs)
    entries = store.log.entries

    def is_kept(cell: Cell) -> bool:
        return cell not in outputs and entries[cell.maker].pinned not in ("", _RETURNED)

    return [cell for cell in store.blocks if cell in store.held or is_kept(cell)]


def _keep_saved_budget(watcher: Watcher) -> None:
    store, room, budget = watcher.store, watcher.room, watcher.recorder.options.saved_budget
    if budget is None:
        return
    for device, pool in list(room.counted().items()):
        kept = sum(c.size for c in _saved(watcher) if c not in store.held and c.device == device)
        made = (cell for entry in store.log.entries for cell in entry.made)
        eager = kept + sum(cell.size for cell in made if cell.proxies and cell.device == device)
        limit = (
            0 if budget == "min" else int(budget * (eager if isinstance(budget, Fraction) else 1))
        )
        room.drop_down_to(device, limit - kept)
        least = kept + pool.held
        store.log.saved_limit = least if budget == "min" else limit
        if least > limit and budget != "min":
            op, origin = room.peak_at
            message = shortfall("saved_budget", limit, least) + remedy("saved_budget")
            room.limits.history.refusals += 1
            raise BudgetError(message, room.fullest().peak, op, origin.source)
