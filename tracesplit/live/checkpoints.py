"""The program's own non-reentrant checkpoints, which a live call reruns only if memory runs short.

Each tensor that such a region saves goes to both torch's hooks and the live call's. Backward takes
it from the live call, so the region is planned like any other code.

A region with raw kernels cannot be rebuilt op by op. Its tensors are kept while there is room, and
are otherwise dropped together. Torch then reruns the whole region from its inputs, which is safe
even for kernels that overwrite their operands.
"""

import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import noop_context_fn

from tracesplit import compat
from tracesplit.ir.randomness import default_generator
from tracesplit.kernels.checksums import SMALL
from tracesplit.kernels.traits import traits_of
from tracesplit.live.log import NAMED_BY_SAVE, Entry, StorageVersion
from tracesplit.live.proxies import Proxies, is_stale
from tracesplit.live.watcher import OpWatcher

_OUTPUT = "it is an output of a checkpoint with raw kernels"


class _SavedTwice:
    __slots__ = ("__weakref__", "ours", "theirs")

    def __init__(self, ours: Any, theirs: Any) -> None:
        self.ours, self.theirs = ours, theirs


class CheckpointRun:
    """One run of a region. Only the tensors that it has saved keep this object alive."""

    def __init__(self, proxies: Proxies, restores_generators: bool) -> None:
        self.proxies, self.watcher, recorder = proxies, proxies.watcher, proxies.recorder
        self.torch_pack, self.torch_unpack = compat.saved_tensor_hooks()
        self.restores_generators = restores_generators
        self.saved: weakref.WeakSet[_SavedTwice] = weakref.WeakSet()
        self.inner: list[StorageVersion] = []
        """The versions that the region has made, and that nothing outside it has read."""
        self.first_entry, self.first_draw = len(recorder.entries), len(recorder.generators)
        self.counts = recorder.raw_accesses, recorder.changed_inputs
        self.has_parts = self.has_begun = False

    def pack(self, tensor: Tensor) -> _SavedTwice:
        self.saved.add(saved := _SavedTwice(self.proxies.pack(tensor), self.torch_pack(tensor)))
        return saved

    def unpack(self, saved: _SavedTwice) -> Tensor:
        self.has_begun |= self.watcher.origins.in_backward
        if saved.ours is None or (is_stale(saved.ours) and not self.has_parts):
            self.watcher.note_plain_checkpoint()
            return self.torch_unpack(saved.theirs)
        tensor = self.proxies.unpack(saved.ours)
        if self.inner and self.has_begun and not compat.keeps_graph():
            saved.ours = None  # Torch too frees it as soon as the node has read it.
        return tensor

    def end(self) -> None:
        """Decides who rebuilds the region's tensors. Torch's rerun would not find traced parts'."""
        watcher, recorder = self.watcher, self.watcher.recorder
        entries = recorder.entries[self.first_entry :]
        has_collectives = any(traits_of(e.memory.op.target).is_collective for e in entries)
        has_raw_kernels = recorder.raw_accesses > self.counts[0]
        has_raw_kernels |= not self.has_parts and any(map(_keeps_much, entries))
        changes_inputs = recorder.changed_inputs > self.counts[1]
        # In these cases the rerun shows in eager's results, or other ranks count on it.
        must_rerun = has_collectives or self.draws_anew() or (has_raw_kernels and changes_inputs)
        if not (must_rerun or has_raw_kernels):
            return
        watcher.note_plain_checkpoint()
        if self.has_parts:
            return
        store = watcher.store
        for version in (version for entry in entries for version in entry.made):
            storage = store.storage_of(version)
            if storage is not None and store.is_used(version, storage):
                recorder.may_change(storage, _OUTPUT)
            storage = store.storage_of(version)  # An output that was rebuildable has moved on.
            if storage is None or not store.is_used(version, storage):
                self.inner.append(version)
        own = weakref.WeakMethod(self.drop)
        watcher.manager.evictor.last_resorts.append(lambda: (drop := own()) and drop())
        if must_rerun:
            self.drop()

    def draws_anew(self) -> bool:
        """Returns whether the region has drawn from a generator that its rerun does not restore."""
        return any(
            not self.restores_generators
            or compat.identity(each) != compat.identity(default_generator(each.device))
            for each in self.watcher.recorder.generators[self.first_draw :]
        )

    def drop(self) -> None:
        """Leaves the region to torch. A backward that has begun may have changed its inputs."""
        if self.has_begun:
            return
        store = self.watcher.store
        for saved in self.saved:
            saved.ours = None
        store.sweep()
        for version in self.inner:
            if not version.proxies:
                version.can_rebuild = store.log.entries[version.maker].can_rerun = False
                version.readers.clear()
                store.let_go(version)


def _keeps_much(entry: Entry) -> bool:
    """Returns whether an op that cannot be rerun holds enough to count as a raw kernel."""
    is_pinned = entry.pinned not in ("", NAMED_BY_SAVE)
    return is_pinned and any(version.was_held and version.size > SMALL for version in entry.made)


def steps(watcher: OpWatcher, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Returns the generator at whose `yield` a checkpoint runs its region."""
    theirs, proxies = original(*args, **kwargs), watcher.proxies and watcher.proxies()
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    is_plain = given.get("context_fn", noop_context_fn) is noop_context_fn and not given.get(
        "debug"
    )
    is_planned = watcher.recorder.has_limit and torch.is_grad_enabled() and watcher.inside is None
    if not (is_plain and is_planned and proxies and watcher.has_hooks_on_top()):
        return theirs
    return _around(theirs, proxies, given.get("preserve_rng_state", True))


def _around(theirs: Any, proxies: Proxies, restores_generators: bool) -> Iterator[None]:
    next(theirs)
    watcher = proxies.watcher
    watcher.checkpoint = run = CheckpointRun(proxies, restores_generators)
    try:
        with torch.autograd.graph.saved_tensors_hooks(run.pack, run.unpack):
            yield
    except BaseException:
        theirs.close()
        raise
    finally:
        watcher.checkpoint = None
    next(theirs, None)
    with watcher.store.lock, compat.no_torch_function():
        run.end()
