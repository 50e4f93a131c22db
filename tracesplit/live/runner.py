"""Runs a live forward, and leaves the step ready for its backward."""

import contextlib
import gc
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tracesplit import compat, costs
from tracesplit.budget import CallRecord
from tracesplit.errors import BudgetError, Warner
from tracesplit.ir import Op, Origin
from tracesplit.kernels import offloading
from tracesplit.kernels.storages import parts_of, size_of, storages_of
from tracesplit.live import patches
from tracesplit.live.backward import LiveBackward
from tracesplit.live.limits import LiveHistory
from tracesplit.live.log import StorageVersion
from tracesplit.live.memory_manager import MemoryManager
from tracesplit.live.module_paths import ModulePaths
from tracesplit.live.offloading import Offloader
from tracesplit.live.proxies import Proxies
from tracesplit.live.recorder import LiveRecorder
from tracesplit.live.sharing import join_budget, limits_for
from tracesplit.live.store import Store
from tracesplit.live.summary import Summary
from tracesplit.live.watcher import OpWatcher
from tracesplit.options import Options
from tracesplit.planner.choice import remedy, shortfall
from tracesplit.tracer import Call
from tracesplit.tracer.interrupts import RestoredIfInterrupted
from tracesplit.tracer.python import fields
from tracesplit.tracer.python.origins import Origins

_RETURNED = "the caller may change it"
_MOST_YOUNG = 200_003
"""The collector's first threshold during forward. It is odd, so that no program has chosen it."""


class Runner:
    """The live calls of one compiled callable."""

    def __init__(self, options: Options, warn: Warner) -> None:
        self.options = options
        self.history = LiveHistory(warn, options.exact and options.mode == "auto")
        self.last: Summary | None = None

    def call(self, call: Call, record: CallRecord | None) -> tuple[Any, Summary]:
        (args, kwargs, function), options, history = call, self.options, self.history
        if self.last and history.has_run_backward and not (options.has_limit or options.recompute):
            # Nothing would be dropped, so only the first step is watched, for its report.
            with RestoredIfInterrupted():
                return fields.selected(call.run(), options.outputs), self.last
        if options.budget and options.budget.is_min and self.last and not history.least_share:
            history.least_share = self.last.least_share()
        names = ModulePaths(function, args, kwargs)
        origins = Origins(names.path_of)
        manager = MemoryManager(Store(), limits_for(options.budget, record, history))
        recorder, expected = LiveRecorder(manager, options), []
        if options.offload and (pool := offloading.current_pool()):
            manager.evictor.offloader = Offloader(manager.store, pool, recorder.exposed)
        for earlier in history.records.all[:1]:
            if manager.limits.budget is not None and manager.evictor.offloader is None:
                earlier.plan_if_due(manager.limits.budget.is_min)
            recorder.plan, expected = earlier.plan, earlier.log.entries[: earlier.log.boundary]
        watcher = OpWatcher(recorder, origins, expected)
        origins.top, first = sys._getframe(), compat.sequence_number()
        try:
            with (
                RestoredIfInterrupted(),
                _few_collections(),
                patches.applied(),
                compat.dynamo_disabled(),
                _saving(watcher),
                # A backward inside the call then numbers its nodes as this thread does.
                torch.autograd.set_multithreading_enabled(False),
                compat.dispatch_mode(watcher),
            ):
                result = function(*args, **kwargs)
        finally:
            origins.close()
        result = fields.selected(result, options.outputs)
        summary = Summary(watcher.store.log, options.training)
        with watcher.store.lock, compat.no_torch_function():
            self.check_patterns(watcher, names)
            _end_forward(watcher, summary, first, result, record)
        self.last = summary
        return result, summary

    def check_patterns(self, watcher: OpWatcher, names: ModulePaths) -> None:
        """Raises for a pattern that names nothing. A module that the call skipped counts too."""
        for option in ("save", "recompute"):
            patterns = [p for p in getattr(self.options, option) if p not in self.history.matched]
            if patterns:
                entries = watcher.store.log.entries
                ops = [Op(entry.memory.op.target, (), origin=entry.origin) for entry in entries]
                ops += [Op(id, (), origin=Origin(a, "", b)) for a, b in names.all()]
                costs.check_patterns(ops, option, patterns)
                self.history.matched.update(patterns)


@contextlib.contextmanager
def _few_collections() -> Iterator[None]:
    """Keeps the log young. Otherwise it would cause a full collection every few steps."""
    threshold = gc.get_threshold()[0]
    is_raised = 0 < threshold < _MOST_YOUNG
    try:
        if is_raised:
            gc.set_threshold(_MOST_YOUNG)
        yield
    finally:
        if is_raised and gc.get_threshold()[0] == _MOST_YOUNG:
            gc.set_threshold(threshold)


def _saving(watcher: OpWatcher) -> contextlib.AbstractContextManager[Any]:
    """Returns the saved-tensor hooks to run under. A caller's own hooks are left in charge."""
    if compat.saved_tensor_hooks() is not None or not compat.allows_saved_tensor_hooks():
        return contextlib.nullcontext()
    proxies = Proxies(watcher)
    watcher.proxies = weakref.ref(proxies)
    return torch.autograd.graph.saved_tensors_hooks(proxies.pack, proxies.unpack)


def _end_forward(
    watcher: OpWatcher, summary: Summary, first: int, result: Any, record: CallRecord | None
) -> None:
    """Hooks the graph, applies the limits that hold between the passes, and fills in the log.

    `first` is the sequence number of the call's first autograd node.
    """
    store, manager, log = watcher.store, watcher.manager, watcher.store.log
    outputs = [compat.innermost(tensor) for _, tensor in fields.tensors_in(result)]
    survivors = [tensor for tensor in (ref() for ref in watcher.results) if tensor is not None]
    watcher.results.clear()
    roots = [tensor for tensor in dict.fromkeys(outputs) if tensor.requires_grad]
    roots = [tensor for tensor in roots if not tensor.dim()] or roots
    # A view of a changed tensor gets its node only when that is asked for.
    nodes = [tensor.grad_fn for tensor in (*outputs, *survivors)]
    backward = LiveBackward(watcher, summary, range(first, compat.sequence_number()))
    backward.attach(nodes, roots)
    summary.backward = weakref.ref(backward)
    backward.survivors = [weakref.ref(tensor) for tensor in survivors if tensor.requires_grad]
    del survivors, nodes
    watcher.recorder.end_forward()
    watcher.expected = ()
    _protect_from_caller(watcher)
    log.outputs = list(filter(None, map(store.version_of, storages_of(outputs))))
    _keep_saved_budget(watcher)
    if record is not None:
        kept = sum(version.size for version in _saved(watcher) if version not in store.held)
        cotangents = _bytes_on(record.budget.devices[0], roots)
        join_budget(manager, record, backward.leaves, kept, cotangents)

    limits, fullest = manager.limits, manager.fullest()
    limits.end_forward(fullest)
    if not limits.is_bytes and fullest.peak > limits.allowed(fullest):
        raise manager.refusal(fullest.peak, limits.hard_limit, *manager.peak_at)
    for device, pool in list(manager.counted().items()):
        coming = _bytes_on(device, roots)
        manager.evictor.clear(device, limits.target(pool, coming) - coming - manager.unseen(device))
    new = [leaf for leaf in backward.leaves if leaf.grad is None]
    limits.gradients = max((_bytes_on(device, new) for device in manager.counted()), default=0)
    manager.evictor.held_at_boundary = manager.fullest().held
    manager.publish()
    log.saved = [version for version in _saved(watcher) if version.device == log.device]
    log.offloaded = list(store.parked)
    log.wanted = [c for e in log.entries for c in e.made if c.proxies and c.device == log.device]
    log.wanted += [v for v in log.saved if not v.proxies and v not in store.held]
    log.boundary = store.boundary = len(log.entries)
    log.first_of_backward, backward.eager_held = len(log.samples), manager.fullest().eager
    backward.record = limits.history.records.repeated_by(log)
    watcher.origins.in_backward = store.is_idle = True


def _bytes_on(device: torch.device, tensors: list[Tensor]) -> int:
    return sum(size_of(part) for part in parts_of(tensors) if part.device == device)


def _protect_from_caller(watcher: OpWatcher) -> None:
    """Keeps reruns from reading what the caller holds, since `.data` can change it unseen."""
    store = watcher.store
    store.in_hand = ()
    watcher.manager.evictor.tidy(thoroughly=True)
    for version in list(store.existing):
        if version.must_rerun and version.can_rebuild:
            store.let_go(version)
        storage = store.storage_of(version)
        if storage is not None and store.is_used(version, storage):
            if version.readers:
                watcher.recorder.may_change(storage, _RETURNED)
            else:
                version.can_rebuild = version.can_rebuild and not version.proxies
        del storage
    watcher.manager.evictor.tidy(thoroughly=True)


def _saved(watcher: OpWatcher) -> list[StorageVersion]:
    """Returns the held versions, and those that autograd keeps without the saved-tensor hooks."""
    store, outputs = watcher.store, set(watcher.store.log.outputs)
    entries = store.log.entries

    def is_kept(version: StorageVersion) -> bool:
        return version not in outputs and entries[version.maker].pinned not in ("", _RETURNED)

    present = (version for version in store.existing if version not in store.parked)
    return [version for version in present if version in store.held or is_kept(version)]


def _keep_saved_budget(watcher: OpWatcher) -> None:
    store, manager = watcher.store, watcher.manager
    if (budget := watcher.recorder.options.saved_budget) is None:
        return
    for device, pool in list(manager.counted().items()):
        kept = sum(c.size for c in _saved(watcher) if c not in store.held and c.device == device)
        made = (version for entry in store.log.entries for version in entry.made)
        eager = kept + sum(v.size for v in made if v.proxies and v.device == device)
        limit, most = budget.at(eager)
        manager.evictor.drop_down_to(device, limit - kept)
        least = kept + pool.held
        store.log.saved_limit = least if budget.is_min else limit
        if least > most:
            op, origin = manager.peak_at
            message = shortfall("saved_budget", limit, least) + remedy("saved_budget")
            manager.limits.history.refusals += 1
            raise BudgetError(message, manager.fullest().peak, op, origin.source)
